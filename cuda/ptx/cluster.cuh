// Clusters of blocks, and the overlap of one launch with the next. Before Hopper a cluster is one block.
#pragma once

#include "arch.cuh"
#include "ptx/address.cuh"

namespace nybble::ptx {

NYBBLE_DEVICE void cluster_sync() {
  if constexpr (Arch::kClusters) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Reads this place in the shared memory of the cluster's block `rank`.
NYBBLE_DEVICE float4 load_from_rank(const float4* place, int rank) {
  if constexpr (!Arch::kClusters) {
    return *place;
  } else {
    float4 v;
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %4, %5; "
        "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there]; }"
        : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
        : "r"(shared_address(place)), "r"(rank)
        : "memory");
    return v;
  }
}

// A kernel that is launched to overlap must call this before it reads or writes what earlier ones may touch.
NYBBLE_DEVICE void wait_for_previous_kernel() {
  if constexpr (Arch::kClusters) asm volatile("griddepcontrol.wait;" ::: "memory");
}

NYBBLE_DEVICE void let_next_kernel_start() {
  if constexpr (Arch::kClusters) asm volatile("griddepcontrol.launch_dependents;");
}

NYBBLE_DEVICE void follow_previous_kernel() { let_next_kernel_start(), wait_for_previous_kernel(); }

NYBBLE_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace nybble::ptx
