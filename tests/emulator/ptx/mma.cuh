// The fragment layouts of the PTX manual.
#pragma once

#include <array>

#include "arch.cuh"
#include "formats/numbers.h"
#include "volta.cuh"

namespace nybble::ptx {

inline void load_fragments(uint32_t (&m)[4], const void* row, bool transposed) {
  if (reinterpret_cast<uintptr_t>(row) % 16) std::abort();
  if (Arch::kVolta) return transposed ? volta::load_matrices<true>(m, row) : volta::load_matrices<false>(m, row);
  const auto rows = emulator::gather(static_cast<const uint16_t*>(row));
  const int g = emulator::lane() / 4, c = emulator::lane() % 4;
  for (int i = 0; i < 4; ++i) {
    auto at = [&](int column) -> uint32_t { return transposed ? rows(8 * i + column)[g] : rows(8 * i + g)[column]; };
    m[i] = at(2 * c) | at(2 * c + 1) << 16;
  }
}

inline void load_matrices(uint32_t (&m)[4], const void* row) { load_fragments(m, row, false); }
inline void load_matrices_transposed(uint32_t (&m)[4], const void* row) { load_fragments(m, row, true); }

inline void store_matrices_transposed(void* row, const uint32_t (&m)[4]) {
  const auto rows = emulator::gather(static_cast<uint16_t*>(row));
  const int g = emulator::lane() / 4, c = emulator::lane() % 4;
  for (int i = 0; i < 8; ++i) rows(i / 2 * 8 + 2 * c + i % 2)[g] = m[i / 2] >> i % 2 * 16;
}

// A lane's four columns of the summed dimension. Both operands give the same columns to the same lane of a quad.
using Quarter [[gnu::vector_size(16)]] = float;

template <class T>
Quarter quarter_of(uint32_t first, uint32_t second) {
  return Quarter{T::value(first & 0xffff), T::value(first >> 16), T::value(second & 0xffff), T::value(second >> 16)};
}

template <Dtype kType>
[[gnu::noinline]] void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if (Arch::kVolta) return volta::mma(d, a, b0, b1);
  using T = std::conditional_t<kType == Dtype::kFloat16, Fp16, Bf16>;
  struct Fragments {
    Quarter rows[2], column;
  };
  const auto lanes =
      emulator::gather(Fragments{{quarter_of<T>(a[0], a[2]), quarter_of<T>(a[1], a[3])}, quarter_of<T>(b0, b1)});
  const int g = emulator::lane() / 4, c = emulator::lane() % 4;
  for (int i = 0; i < 4; ++i) {
    Quarter sums = {};
    for (int k = 0; k < 4; ++k) sums += lanes(4 * g + k).rows[i / 2] * lanes(4 * (2 * c + i % 2) + k).column;
    d[i] += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

}  // namespace nybble::ptx
