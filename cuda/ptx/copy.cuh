// Copies from global to shared memory, which before Ampere pass through registers and are over when they return.
#pragma once

#include "ptx/barrier.cuh"

namespace nybble::ptx {

// A cache policy for data that is read once: it leaves L2 before anything else does.
NYBBLE_DEVICE uint64_t evict_first() {
  uint64_t policy = 0;
  if constexpr (Arch::kAsyncCopy) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// How many lanes of a warp take part in `copy_async`. Each arrives once on its barrier.
constexpr int kCopyLanes = Arch::kBulkCopy ? 1 : 32;

// `copy_async` without TMA, from anywhere: source(at) is the address of the 16 bytes that land at `at`.
NYBBLE_DEVICE void copy_pieces(void* to, int bytes, Mbarrier& landed, int lane, bool is_last, auto source) {
  if constexpr (Arch::kAsyncCopy) {
    const uint32_t target = shared_address(to), barrier = shared_address(&landed);
    for (int at = lane * 16; at < bytes; at += 32 * 16)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(target + at), "l"(source(at)) : "memory");
    if (is_last) asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
  } else {
    constexpr int kBatch = 8, kStep = 32 * 16;  // loads in flight
#pragma unroll 1
    for (int at = lane * 16; at < bytes; at += kBatch * kStep) {
      uint4 pieces[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        pieces[i] = __ldcg(reinterpret_cast<const uint4*>(source(least(at + i * kStep, bytes - 16))));
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (at + i * kStep < bytes) static_cast<uint4*>(to)[(at + i * kStep) / 16] = pieces[i];
    }
    if (is_last) landed.arrive();
  }
}

// Copies `bytes`, a multiple of 16. The last of a run of copies completes a phase of `landed`, once all have landed.
NYBBLE_DEVICE void copy_async(void* to, const void* from, int bytes, Mbarrier& landed, uint64_t policy, int lane,
                              bool is_last = true) {
  if constexpr (Arch::kBulkCopy) {
    const uint32_t target = shared_address(to), barrier = shared_address(&landed);
    if (is_last) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    } else {
      asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    }
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
        :
        : "r"(target), "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
        : "memory");
  } else {
    copy_pieces(to, bytes, landed, lane, is_last, [from](int at) { return static_cast<const uint8_t*>(from) + at; });
  }
}

// TMA is a separate proxy: it is ordered with a thread's ordinary stores only through these fences.
NYBBLE_DEVICE void fence_shared_for_copies() {
  if constexpr (Arch::kBulkCopy) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

NYBBLE_DEVICE void fence_global_for_copies() {
  __threadfence();
  if constexpr (Arch::kBulkCopy) asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace nybble::ptx
