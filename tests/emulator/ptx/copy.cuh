#pragma once

#include <string>

#include "ptx/barrier.cuh"

namespace nybble::ptx {

constexpr int kCopyLanes = 1;

inline uint64_t evict_first() { return 0; }

// Reads as early and writes as late as a real copy might, and spoils the target in between.
inline void copy_async(void* to, const void* from, int bytes, Mbarrier& landed, uint64_t, int, bool is_last = true) {
  std::memset(to, 0xff, bytes);
  landed.pieces += bytes / 16;
  if (is_last) landed.arrive();
  emulator::defer([to, &landed, data = std::string(static_cast<const char*>(from), bytes)] {
    std::memcpy(to, data.data(), data.size());
    landed.receive(data.size());
  });
}

void copy_pieces(void* to, int bytes, Mbarrier& landed, int lane, bool is_last, auto source) {
  std::string data(bytes, 0);
  for (int at = 0; at < bytes; at += 16) std::memcpy(&data[at], source(at), 16);
  copy_async(to, data.data(), bytes, landed, 0, lane, is_last);
}

inline void fence_shared_for_copies() {}
inline void fence_global_for_copies() {}

}  // namespace nybble::ptx
