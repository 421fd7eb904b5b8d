// Attention for many queries, with a running softmax, so that the scores never leave registers.
//
// The rows of a block are the query heads of one group for a run of tokens. They share every key that the block reads,
// and with few tokens to a block little work falls above the diagonal.
#pragma once

#include "activations.cuh"
#include "attention/attention.h"
#include "formats/dense.h"
#include "formats/tiles.cuh"
#include "ptx/cluster.cuh"
#include "warp.cuh"

namespace nybble::flash {

// Shared memory is the limit, so a warp uses each tile of keys for as many rows as its registers hold.
template <class Number, int kHeadDim, bool kFromPages>
struct Config {
  static constexpr bool kPaged = kFromPages;
  using T = Number;
  static constexpr int kDim = kHeadDim, kBands = kDim <= 128 ? 2 : 1;
  static constexpr bool kRoomy = Arch::kVersion >= 90;
  static constexpr int kWarps = kDim == 256 && kRoomy ? 8 : 4, kThreads = 32 * kWarps, kRows = 16 * kBands * kWarps;
  static constexpr int kKeys = kDim == 256 && !kRoomy ? 32 : 64;

  // The queries, then two stages of keys and values.
  static constexpr int kQueryBytes = kRows * kDim * 2, kKeyBytes = kKeys * kDim * 2;
  static constexpr int kBytes = kQueryBytes + 4 * kKeyBytes;
};

template <class C>
class Block {
  using T = typename C::T;
  using Matrix = SharedMatrix<C::kDim, C::kPaged>;
  static constexpr int kKeyTiles = C::kKeys / 16, kDimTiles = C::kDim / 16;

 public:
  // The last rows see the most keys, so they start first.
  NYBBLE_DEVICE explicit Block(const AttentionParams& p)
      : p_(p),
        lane_(threadIdx.x % 32),
        own_row_(own_warp() * 16 * C::kBands),
        sequence_(blockIdx.x / p.kv_heads % p.sequences),
        kv_head_(blockIdx.x % p.kv_heads),
        first_row_((gridDim.x - 1 - blockIdx.x) / (p.kv_heads * p.sequences) * C::kRows),
        rows_(p.queries * p.group - first_row_) {}

  NYBBLE_DEVICE void run() {
    const int end = visible(C::kRows - 1), own_end = own_row_ < rows_ ? visible(own_row_ + 16 * C::kBands - 1) : 0;
    const int unmasked = visible(own_row_);
#pragma unroll
    for (auto& band : peaks_) band[0] = band[1] = -INFINITY;
    ptx::wait_for_previous_kernel();
    queries().template request<C::kRows, C::kThreads>(threadIdx.x, rows_, p_.head_dim,
                                                      [&](int row, int column) { return head(p_.q, row) + column; });
    request(0, end);
#pragma unroll 1
    for (int first = 0; first < end; first += C::kKeys) {
      ptx::wait_for_pieces<0>();
      __syncthreads();
      request(first + C::kKeys, end);
      if (first >= own_end) continue;
      Sums scores[C::kBands][kKeyTiles] = {};
      score(scores, first);
      if (first + C::kKeys > unmasked) mask(scores, first);
      weigh(scores);
      gather(scores, first);
    }
    ptx::wait_for_pieces<0>();
    write();
  }

 private:
  NYBBLE_DEVICE SharedMatrix<C::kDim> queries() const { return {ptx::dynamic_shared_memory(), lane_}; }
  NYBBLE_DEVICE Matrix staged(unsigned first, bool values) const {
    return {ptx::dynamic_shared_memory() + C::kQueryBytes + (first / C::kKeys % 2 * 2 + values) * C::kKeyBytes, lane_};
  }

  NYBBLE_DEVICE auto* head(const auto& array, int row) const {
    const unsigned index = first_row_ + row, token = index / p_.group;
    return array(sequence_, token, kv_head_ * p_.group + (index - token * p_.group));
  }

  // How many keys a row sees.
  NYBBLE_DEVICE int visible(int row) const {
    return p_.causal ? least(p_.keys, p_.keys - p_.queries + (first_row_ + row) / p_.group + 1) : p_.keys;
  }

  NYBBLE_DEVICE void request(int first, int end) const {
#pragma unroll 1
    for (int values = 0; values < 2 && first < end; ++values) {
      const Heads<const uint16_t>& array = values ? p_.v : p_.k;
      const uint16_t* start = array(sequence_, first >> p_.page_shift, kv_head_);
      const int64_t stride = array.token_stride;
      auto source = [&, shift = p_.page_shift, dim = p_.head_dim](int row, int column) {
        if constexpr (!C::kPaged) return start + row * stride + column;
        return start + (int(stride) * (row >> shift) + Dense::offset((first + row) & ((1 << shift) - 1), column, dim));
      };
      staged(first, values).template request<C::kKeys, C::kThreads>(threadIdx.x, end - first, p_.head_dim, source);
    }
    ptx::commit_pieces();
  }

  NYBBLE_DEVICE void score(Sums (&scores)[C::kBands][kKeyTiles], int first) const {
    const Matrix keys = staged(first, false);
#pragma unroll
    for (int column = 0; column < C::kDim; column += 16) {
      Operand q[C::kBands], k;
#pragma unroll
      for (int band = 0; band < C::kBands; ++band) queries().load_a(q[band], own_row_ + 16 * band, column);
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

  NYBBLE_DEVICE void mask(Sums (&scores)[C::kBands][kKeyTiles], int first) const {
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      const int limit = visible(own_row_ + 8 * i + lane_ / 4) - first - lane_ % 4 * 2;
      along_row(scores[i / 2], i % 2, [&](float& score, int column) { score = column < limit ? score : -INFINITY; });
    }
  }

  // Turns scores into weights relative to the highest so far, and brings the earlier sums to that scale.
  NYBBLE_DEVICE void weigh(Sums (&scores)[C::kBands][kKeyTiles]) {
    const float scale = fmaxf(p_.scale * kLog2E, 1e-30f);  // zero would make NaN of the mask
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      float &peak = peaks_[i / 2][i % 2], &total = totals_[i / 2][i % 2], highest = peak;
      along_row(scores[i / 2], i % 2, [&](float score, int) { highest = fmaxf(highest, score); });
      highest = warp_max(highest, 4);
      const float offset = highest == -INFINITY ? 0.0f : highest * scale, shrink = ptx::exp2(peak * scale - offset);
      // Once a row has seen some keys its peak seldom moves.
      if (__ballot_sync(kAllLanes, highest != peak)) {
        const float factor = highest == peak ? 1.0f : shrink;
        along_row(out_[i / 2], i % 2, [&](float& sum, int) { sum *= factor; });
        peak = highest, total *= factor;
      }
      along_row(scores[i / 2], i % 2, [&](float& score, int) { total += score = ptx::exp2(score * scale - offset); });
    }
  }

  NYBBLE_DEVICE void gather(const Sums (&weights)[C::kBands][kKeyTiles], int first) {
    const Matrix values = staged(first, true);
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Operand w[C::kBands], v;
#pragma unroll
      for (int band = 0; band < C::kBands; ++band) round_tile<T>(w[band], weights[band][tile]);
#pragma unroll
      for (int column = 0; column < kDimTiles; ++column) {
        values.load_b_transposed(v, 16 * tile, 16 * column);
#pragma unroll
        for (int band = 0; band < C::kBands; ++band) multiply_tile<T>(out_[band][column], w[band], v);
      }
    }
  }

  NYBBLE_DEVICE void write() const {
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      const int row = own_row_ + 8 * i + lane_ / 4, left = p_.head_dim - lane_ % 4 * 2;
      const float total = warp_sum(totals_[i / 2][i % 2], 4), scale = total == 0.0f ? 0.0f : 1.0f / total;
      if (row >= rows_) continue;
      uint32_t gates[2 * kDimTiles];
      if (p_.gate.data) {
        const uint16_t* gate = head(p_.gate, row) + lane_ % 4 * 2;
#pragma unroll
        for (int j = 0; j < 2 * kDimTiles; ++j) gates[j] = load_pair(gate + 8 * j, left - 8 * j);
      }
      uint16_t* y = head(p_.y, row) + lane_ % 4 * 2;
#pragma unroll
      for (int j = 0; j < 2 * kDimTiles; ++j) {
        auto output = [&](int half) {
          const float gate = p_.gate.data ? sigmoid(T::value(gates[j] >> 16 * half & 0xffff)) : 1.0f;
          return out_[i / 2][j / 2][j % 2][i % 2 * 2 + half] * scale * gate;
        };
        store_pair(y + 8 * j, left - 8 * j, T::pack(output(0), output(1)));
      }
    }
  }

  const AttentionParams& p_;
  int lane_, own_row_, sequence_, kv_head_, first_row_, rows_;
  float peaks_[C::kBands][2], totals_[C::kBands][2] = {};
  Sums out_[C::kBands][kDimTiles] = {};
};

}  // namespace nybble::flash

namespace nybble::NYBBLE_TIER {

template <class C>
__global__ void __launch_bounds__(C::kThreads) attention_kernel(const __grid_constant__ AttentionParams p) {
  ptx::let_next_kernel_start();
  flash::Block<C>(p).run();
}

}  // namespace nybble::NYBBLE_TIER
