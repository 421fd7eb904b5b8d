// A warp's bands of 16 queries, with a running softmax, so that the scores never leave registers.
#pragma once

#include "activations.cuh"
#include "formats/tiles.cuh"
#include "warp.cuh"

namespace nybble::flash {

// C has the type T, and kBands, kKeys at a time and kDim.
template <class C>
struct Softmax {
  using T = typename C::T;
  static constexpr int kKeyTiles = C::kKeys / 16, kDimTiles = C::kDim / 16;
  using Scores = Sums[C::kBands][kKeyTiles];

  float peaks[C::kBands][2], totals[C::kBands][2] = {};  // a row's total is spread over its four lanes
  Sums out[C::kBands][kDimTiles] = {};

  NYBBLE_DEVICE Softmax() {
#pragma unroll
    for (auto& band : peaks) band[0] = band[1] = -INFINITY;
  }

  NYBBLE_DEVICE void score(Scores& scores, const auto& queries, int first_row, const auto& keys) const {
#pragma unroll
    for (int column = 0; column < C::kDim; column += 16) {
      Operand q[C::kBands], k;
#pragma unroll
      for (int band = 0; band < C::kBands; ++band) queries.load_a(q[band], first_row + 16 * band, column);
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) {
        keys.load_b(k, 16 * tile, column);
#pragma unroll
        for (int band = 0; band < C::kBands; ++band) multiply_tile<T>(scores[band][tile], q[band], k);
      }
    }
  }

  // Calls visit(value, column) for the lane's part of one of its two rows in some tiles.
  template <int kTiles>
  NYBBLE_DEVICE static void along_row(Sums (&tiles)[kTiles], int lower, auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) visit(tiles[i / 4][i / 2 % 2][2 * lower + i % 2], i / 2 * 8 + i % 2);
  }

  // seen_by(row) gives a test of keys, which count from the lane's first.
  NYBBLE_DEVICE void mask(Scores& scores, auto seen_by) const {
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      const auto sees = seen_by(8 * i + threadIdx.x % 32 / 4);
      along_row(scores[i / 2], i % 2, [&](float& score, int column) { score = sees(column) ? score : -INFINITY; });
    }
  }

  // Turns scores into weights relative to the highest so far, and brings the earlier sums to that scale.
  NYBBLE_DEVICE void weigh(Scores& scores, float score_scale) {
    const float scale = fmaxf(score_scale * kLog2E, 1e-30f);  // zero would make NaN of the mask
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      float &peak = peaks[i / 2][i % 2], &total = totals[i / 2][i % 2], highest = peak;
      along_row(scores[i / 2], i % 2, [&](float score, int) { highest = fmaxf(highest, score); });
      highest = warp_max(highest, 4);
      const float offset = highest == -INFINITY ? 0.0f : highest * scale, shrink = ptx::exp2(peak * scale - offset);
      // Once a row has seen some keys its peak seldom moves.
      if (__ballot_sync(kAllLanes, highest != peak)) {
        const float factor = highest == peak ? 1.0f : shrink;
        along_row(out[i / 2], i % 2, [&](float& sum, int) { sum *= factor; });
        peak = highest, total *= factor;
      }
      along_row(scores[i / 2], i % 2, [&](float& score, int) { total += score = ptx::exp2(score * scale - offset); });
    }
  }

  NYBBLE_DEVICE void gather(const Scores& weights, const auto& values) {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Operand w[C::kBands], v;
#pragma unroll
      for (int band = 0; band < C::kBands; ++band) round_tile<T>(w[band], weights[band][tile]);
#pragma unroll
      for (int column = 0; column < kDimTiles; ++column) {
        values.load_b_transposed(v, 16 * tile, 16 * column);
#pragma unroll
        for (int band = 0; band < C::kBands; ++band) multiply_tile<T>(out[band][column], w[band], v);
      }
    }
  }
};

}  // namespace nybble::flash
