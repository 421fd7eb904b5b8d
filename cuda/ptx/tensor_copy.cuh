// Copies of boxes of a tensor by Hopper's TMA, and of 16-byte pieces by threads on older GPUs.
#pragma once

#include "ptx/barrier.cuh"

namespace nybble::ptx {

// A CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

NYBBLE_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Arrives, and makes the phase wait for this many bytes too.
NYBBLE_DEVICE void expect_bytes(Mbarrier& landed, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&landed)), "r"(bytes)
               : "memory");
}

// The box of a 4-dimensional map that starts at (first, at[0], at[1], at[2]).
NYBBLE_DEVICE void copy_box(void* to, const TensorMap& map, const int (&at)[3], Mbarrier& landed, int first = 0) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%6, %2, %3, %4}], [%5];"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(shared_address(&landed)), "r"(first)
      : "memory");
}

// These two start at (0, a, b, 0).
NYBBLE_DEVICE void copy_box(void* to, const TensorMap& map, int a, int b, Mbarrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {0, %2, %3, 0}], [%4], %5;"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(a), "r"(b), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}

// To the same place and barrier in both blocks of a cluster, for one read of L2.
NYBBLE_DEVICE void copy_box_to_pair(void* to, const TensorMap& map, int a, int b, Mbarrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {0, %2, %3, 0}], [%4], %5;"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(a), "r"(b), "r"(shared_address(&landed)), "h"(uint16_t{0b11})
      : "memory");
}

// Brings a box as far as L2.
NYBBLE_DEVICE void prefetch_box(const TensorMap& map, const int (&at)[3]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, %1, %2, %3}];" ::"l"(&map), "r"(at[0]), "r"(at[1]),
               "r"(at[2])
               : "memory");
}

// Writes zeros instead, and reads nothing, unless `valid`. `from` may then lie outside the array. Before Ampere the
// piece passes through registers, and there is nothing to wait for afterwards.
NYBBLE_DEVICE void copy_piece(void* to, const void* from, bool valid) {
  if constexpr (Arch::kAsyncCopy) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    *static_cast<uint4*>(to) = valid ? __ldcg(static_cast<const uint4*>(from)) : uint4{};
  }
}

// One of the barrier's arrivals, once this thread's pieces have landed.
NYBBLE_DEVICE void arrive_after_pieces(Mbarrier& landed) {
  if constexpr (Arch::kAsyncCopy) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
  } else {
    landed.arrive();
  }
}

NYBBLE_DEVICE void wait_for_all_pieces() {
  if constexpr (Arch::kAsyncCopy) asm volatile("cp.async.wait_all;" ::: "memory");
}

NYBBLE_DEVICE void commit_pieces() {
  if constexpr (Arch::kAsyncCopy) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are on their way.
template <int kPending>
NYBBLE_DEVICE void wait_for_pieces() {
  if constexpr (Arch::kAsyncCopy) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace nybble::ptx
