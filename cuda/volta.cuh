// The fragments of ptx/mma.cuh on Volta, which has neither that MMA nor ldmatrix. Weights keep one layout on all
// tiers, so the lanes trade registers by shuffles.
#pragma once

#include <ptx/mma_volta.cuh>  // by the search path, on which the emulator puts its own first

#include "warp.cuh"

namespace nybble::volta {

// A lane's place in ptx::mma_quads. MMAs 0 and 2 take the upper 8 rows of a, and 1 and 3 the lower.
struct Place {
  int lane, row, lower, second;

  NYBBLE_DEVICE Place()
      : lane(threadIdx.x % 32), row(lane % 4 + lane / 16 * 4), lower(lane >> 2 & 1), second(lane >> 3 & 1) {}

  // The quarter of its row that this lane's MMA takes in a step: the columns of the lane c that it names. The
  // upper and lower rows differ in that, so no lane is asked for both in one shuffle.
  NYBBLE_DEVICE int quarter(int step) const { return step ^ lower; }

  // A lane's row of `a` for a step. MMAs may be two steps apart.
  NYBBLE_DEVICE void fetch_rows(uint32_t (&own)[2], const uint32_t (&a)[4], int step) const {
    const bool sends_lower = (lane ^ step) & 1;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      own[i] = __shfl_sync(kAllLanes, sends_lower ? a[2 * i + 1] : a[2 * i], 4 * row + quarter(step));
  }

  // What one MMA holds of the sums that ptx::mma would give this lane, for its upper or lower row.
  NYBBLE_DEVICE float2 fetch_sums(const float (&d)[8], int of_lower, int of_second) const {
    const int g = lane / 4, c = lane % 4, from = (g & 1) + (c & 1) * 2 + of_lower * 4 + of_second * 8 + g / 4 * 16;
    float2 sums = {};
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float2 offer = {__shfl_sync(kAllLanes, d[i], from), __shfl_sync(kAllLanes, d[i + 1], from)};
      if (i == (g & 2) + (c & 2) * 2) sums = offer;
    }
    return sums;
  }
};

// Any 16 x 8 x 16 MMA, at the cost of 16 shuffles. The second pair of MMAs takes the other half of the columns.
NYBBLE_DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const Place place;
  float parts[8] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int step = i + 2 * place.second, from = 4 * place.row + place.quarter(step);
    uint32_t rows[2];
    place.fetch_rows(rows, a, step);
    ptx::mma_quads(parts, rows[0], rows[1], __shfl_sync(kAllLanes, b0, from), __shfl_sync(kAllLanes, b1, from));
  }
  // The halves meet such that a lane is left with two columns of rows r and r + 2.
  float sums[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sums[i] = (place.second ? parts[4 + i] : parts[i]) +
              __shfl_xor_sync(kAllLanes, place.second ? parts[i] : parts[4 + i], 8);
  // Rows whose bit 1 is set fetch their lower half first, so that again no lane is asked for two values at once.
  const int g = place.lane / 4, c = place.lane % 4, flip = g >> 1 & 1;
#pragma unroll
  for (int column = 0; column < 2; ++column) {
    float got[2];
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      const int from = (g & 1) + (c & 1) * 2 + (turn ^ flip) * 4 + c / 2 * 8 + g / 4 * 16;
      got[turn] = __shfl_sync(kAllLanes, place.lower != turn ? sums[2 + column] : sums[column], from);
    }
    d[column] += flip ? got[1] : got[0], d[2 + column] += flip ? got[0] : got[1];
  }
}

// Each lane's own dot product of four values, with no shuffle: it lies on the diagonal.
struct Dots {
  float d[8] = {};

  NYBBLE_DEVICE void add(uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) { ptx::mma_quads(d, a0, a1, b0, b1); }
  NYBBLE_DEVICE float get(int lane) const { return lane & 2 ? (lane & 1 ? d[3] : d[2]) : (lane & 1 ? d[1] : d[0]); }
};

// As ptx::load_matrices.
template <bool kTransposed>
NYBBLE_DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  const uint8_t* memory = ptx::dynamic_shared_memory();
  // From a shuffle, or ptxas would work out a dozen source lanes at the kernel's start and hold them in registers.
  const int lane = __shfl_sync(kAllLanes, threadIdx.x % 32, threadIdx.x % 32);
  const int g = lane / 4, c = lane % 4, own = static_cast<const uint8_t*>(row) - memory;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    auto start = [&](int row) { return memory + __shfl_sync(kAllLanes, own, 8 * i + row); };
    if constexpr (kTransposed) {
      const uint32_t low = reinterpret_cast<const uint16_t*>(start(2 * c))[g];
      m[i] = low | uint32_t{reinterpret_cast<const uint16_t*>(start(2 * c + 1))[g]} << 16;
    } else {
      m[i] = reinterpret_cast<const uint32_t*>(start(g))[c];
    }
  }
}

}  // namespace nybble::volta
