#pragma once

namespace nybble::ptx {

inline void cluster_sync() { emulator::barrier_of_all_blocks(); }

inline float4 load_from_rank(const float4* place, int rank) { return *emulator::at_rank(place, rank); }

inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void follow_previous_kernel() {}
inline void prefetch_to_l2(const void*) {}

}  // namespace nybble::ptx
