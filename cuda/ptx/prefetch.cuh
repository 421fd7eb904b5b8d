#pragma once

#include "ptx/copy.cuh"

namespace nybble::ptx {

// By TMA, where there is one. `bytes` is a multiple of 16.
NYBBLE_DEVICE void prefetch_run_to_l2(const void* from, int bytes, uint64_t policy) {
  if constexpr (Arch::kBulkCopy)
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(policy));
}

}  // namespace nybble::ptx
