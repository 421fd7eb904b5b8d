#pragma once

namespace nybble::ptx {

inline void cluster_sync() { emulator::barrier_of_all_blocks(); }

inline float4 load_from_rank(const float4* place, int rank) {
  const auto offset = reinterpret_cast<const uint8_t*>(place) - emulator::shared_memory();
  return *reinterpret_cast<const float4*>(emulator::shared_memory(rank) + offset);
}

inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void prefetch_to_l2(const void*) {}

}  // namespace nybble::ptx
