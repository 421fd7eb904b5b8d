#pragma once

#include <type_traits>

#include "portable.h"

namespace nybble::ptx {

NYBBLE_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The same value, which the compiler can neither work out later than here nor look into.
template <class T>
NYBBLE_DEVICE T opaque(T x) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(x));
  } else if constexpr (std::is_same_v<T, float>) {
    asm volatile("" : "+f"(x));
  } else {
    asm volatile("" : "+r"(x));
  }
  return x;
}

// threadIdx.x, read here and now, so that neither it nor what follows from it holds a register until then.
NYBBLE_DEVICE unsigned own_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

NYBBLE_DEVICE uint8_t* dynamic_shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}

}  // namespace nybble::ptx
