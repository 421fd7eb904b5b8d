#pragma once

#include <string>

#include "launch.h"
#include "ptx/barrier.cuh"

namespace nybble::ptx {

struct TensorMap : TensorShape {};

inline void prefetch_map(const TensorMap&) {}
inline void prefetch_box(const TensorMap&, const int (&)[3]) {}
inline void expect_bytes(Mbarrier& landed, int bytes) { landed.pieces += bytes / 16, landed.arrive(); }

inline void copy_box_anywhere(void* to, const TensorMap& t, int a, int b, Mbarrier& landed, int c = 0, int first = 0) {
  const int rows = t.box[1] * t.box[2] * t.box[3], bytes = t.box[0] * 8;
  std::string data(rows * bytes, 0);
  for (int row = 0; row < rows; ++row) {
    const int64_t i = a + row % t.box[1], j = b + row / t.box[1] % t.box[2], k = c + row / t.box[1] / t.box[2];
    if (i >= t.sizes[1] || j >= t.sizes[2] || k < 0 || k >= t.sizes[3]) continue;
    const char* from = static_cast<const char*>(t.data) + i * t.strides[0] + j * t.strides[1] + k * t.strides[2];
    for (int at = 0; at < bytes && 8 * first + at < 8 * t.sizes[0]; at += 16)
      std::memcpy(&data[row * bytes + (t.swizzled ? at ^ row % 8 * 16 : at)], from + 8 * first + at, 16);
  }
  std::memset(to, 0xff, data.size());
  emulator::defer([to, data, &landed] {
    std::memcpy(to, data.data(), data.size());
    landed.receive(data.size());
  });
}

inline void copy_box(void* to, const TensorMap& t, const int (&at)[3], Mbarrier& landed, int first = 0) {
  if ((static_cast<uint8_t*>(to) - emulator::shared_memory()) % (t.swizzled ? 1024 : 128)) std::abort();
  copy_box_anywhere(to, t, at[0], at[1], landed, at[2], first);
}

inline void copy_box(void* to, const TensorMap& t, int a, int b, Mbarrier& landed, uint64_t) {
  copy_box(to, t, {a, b}, landed);
}

inline void copy_box_to_pair(void* to, const TensorMap& t, int a, int b, Mbarrier& landed) {
  for (int rank : {0, 1})
    copy_box_anywhere(emulator::at_rank(static_cast<uint8_t*>(to), rank), t, a, b, *emulator::at_rank(&landed, rank));
}

// These land at once.
inline void copy_piece(void* to, const void* from, bool valid) {
  *static_cast<uint4*>(to) = valid ? *static_cast<const uint4*>(from) : uint4{};
}
inline void arrive_after_pieces(Mbarrier& landed) { landed.arrive(); }
inline void wait_for_all_pieces() {}
inline void commit_pieces() {}
template <int kPending>
void wait_for_pieces() {}

}  // namespace nybble::ptx
