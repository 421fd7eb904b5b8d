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

  float peaks[C::kBands][2], totals[C::kBands][2];  // a row's total is spread over its four lanes
  Sums out[C::kBands][kDimTiles];

  NYBBLE_DEVICE Softmax() {
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      peaks[i / 2][i % 2] = -INFINITY, totals[i / 2][i % 2] = 0;
      along_row(out[i / 2], i % 2, [](float& sum, int) { sum = 0; });
    }
  }

  // sink(row) is a score that the row has from the start.
  NYBBLE_DEVICE void start_from(auto sink, float score_scale) {
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      const float score = sink(8 * i + threadIdx.x % 32 / 4);
      peaks[i / 2][i % 2] = score * ptx::reciprocal(score_scale);
      totals[i / 2][i % 2] = threadIdx.x % 4 == 0 && score != -INFINITY;
    }
  }

  // Volta's MMAs are slow enough to skip the padding, and the branch keeps their shuffles from piling up in
  // registers.
  NYBBLE_DEVICE static bool skips(int column, int dim) { return Arch::kVolta && column >= dim; }

  NYBBLE_DEVICE void score(Scores& scores, const auto& queries, int first_row, const auto& keys, int dim) const {
#pragma unroll
    for (int column = 0; column < C::kDim; column += 16) {
      if (skips(column, dim)) break;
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

  NYBBLE_DEVICE static void cap(Scores& scores, float scale) {
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i)
      along_row(scores[i / 2], i % 2, [&](float& score, int) { score = fast_tanh(score * scale); });
  }

  // seen_by(row) gives a test of keys, which count from the lane's first.
  NYBBLE_DEVICE static void mask(Scores& scores, auto seen_by) {
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      const auto sees = seen_by(8 * i + threadIdx.x % 32 / 4);
      along_row(scores[i / 2], i % 2, [&](float& score, int column) { score = sees(column) ? score : -INFINITY; });
    }
  }

  // Turns the scores of one of the lane's rows into weights relative to its highest so far. shrink(factor) must bring
  // the row's output to that scale.
  NYBBLE_DEVICE void weigh_row(Scores& scores, int row, float score_scale, auto shrink) {
    const float scale = fmaxf(score_scale * kLog2E, 1e-30f);  // zero would make NaN of the mask
    float &peak = peaks[row / 2][row % 2], &total = totals[row / 2][row % 2], highest = peak;
    along_row(scores[row / 2], row % 2, [&](float score, int) { highest = fmaxf(highest, score); });
    highest = warp_max(highest, 4);
    const float offset = highest == -INFINITY ? 0.0f : highest * scale;
    const float factor = highest == peak ? 1.0f : ptx::exp2(peak * scale - offset);
    shrink(factor);
    peak = highest, total *= factor;
    along_row(scores[row / 2], row % 2, [&](float& score, int) { total += score = ptx::exp2(score * scale - offset); });
  }

  NYBBLE_DEVICE void shrink_row(int row, float factor) {
    along_row(out[row / 2], row % 2, [&](float& sum, int) { sum *= factor; });
  }

  // Once a row has seen some keys its peak seldom moves.
  NYBBLE_DEVICE void weigh(Scores& scores, float score_scale) {
#pragma unroll
    for (int row = 0; row < 2 * C::kBands; ++row) {
      weigh_row(scores, row, score_scale, [&](float factor) {
        if (__any_sync(kAllLanes, factor != 1.0f)) shrink_row(row, factor);
      });
    }
  }

  NYBBLE_DEVICE void gather(const Scores& weights, const auto& values, int dim) {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Operand w[C::kBands], v;
#pragma unroll
      for (int band = 0; band < C::kBands; ++band) round_tile<T>(w[band], weights[band][tile]);
#pragma unroll
      for (int column = 0; column < kDimTiles; ++column) {
        if (skips(16 * column, dim)) break;
        values.load_b_transposed(v, 16 * tile, 16 * column);
#pragma unroll
        for (int band = 0; band < C::kBands; ++band) multiply_tile<T>(out[band][column], w[band], v);
      }
    }
  }

  NYBBLE_DEVICE void gather_together(const Scores& weights, const auto& values) {
    auto& sums = reinterpret_cast<float (&)[2 * kDimTiles][4]>(out);
    Operand w[kKeyTiles];
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) round_tile<T>(w[tile], weights[0][tile]);
    ptx::pin(w), ptx::pin(sums), ptx::wgmma_fence();
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile)
      ptx::wgmma_transposed<T::kType>(sums, w[tile], values.down_columns(16 * tile));
    ptx::wgmma_commit(), ptx::wgmma_wait<0>(), ptx::pin(sums);
  }
};

}  // namespace nybble::flash
