#pragma once

#include "portable.h"

namespace nybble::ptx {

NYBBLE_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

NYBBLE_DEVICE uint8_t* dynamic_shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}

}  // namespace nybble::ptx
