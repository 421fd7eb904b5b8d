// Attention for many queries.
//
// The rows of a block are the query heads of one group for a run of tokens. They share every key that the block reads,
// and with few tokens to a block little work falls above the diagonal.
#pragma once

#include <bit>

#include "attention/attention.h"
#include "attention/softmax.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"

namespace nybble::flash {

// With mma shared memory is the limit, so a warp uses each tile of keys for as many rows as its registers hold. With
// wgmma there are two warpgroups, or four in two blocks, so that one's softmax runs beside another's product.
template <class Number, int kHeadDim, bool kFromPages>
struct Config {
  static constexpr bool kPaged = kFromPages;
  using T = Number;
  static constexpr int kDim = kHeadDim, kBands = kDim <= 128 && Arch::kAsyncCopy && !Arch::kWgmma ? 2 : 1;
  static constexpr int kWarps = Arch::kWgmma ? 8 : 4, kThreads = 32 * kWarps, kRows = 16 * kBands * kWarps;
  static constexpr int kResident = Arch::kWgmma && kDim == 64 ? 2 : 1;
  static constexpr unsigned kMostKeys = Arch::kVolta ? 4096 / kDim : kDim != 128 ? 64 : Arch::kWgmma ? 128 : 32;

  // The queries, then two stages of keys and values.
  static constexpr int kQueryBytes = kRows * kDim * 2;
  static constexpr int kKeys =
      least(std::bit_floor<unsigned>((Arch::kSharedBytes - kQueryBytes) / (8 * kDim)), kMostKeys);
  static constexpr int kKeyBytes = kKeys * kDim * 2;
  static constexpr int kBytes = kQueryBytes + 4 * kKeyBytes;
};

template <class C>
class Block {
  using T = typename C::T;
  using Queries = SharedMatrix<C::kDim, false, Arch::kWgmma * C::kRows>;
  using Matrix = SharedMatrix<C::kDim, C::kPaged, Arch::kWgmma * C::kKeys>;
  static constexpr int kDimTiles = C::kDim / 16;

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
    ptx::wait_for_previous_kernel();
    queries().template request<C::kRows, C::kThreads>(threadIdx.x, rows_, p_.head_dim,
                                                      [&](int row, int column) { return head(p_.q, row) + column; });
    request(0, end);
#pragma unroll 1
    for (int first = 0; first < end; first += C::kKeys) {
      ptx::wait_for_pieces<0>();
      ptx::fence_shared_for_copies();  // wgmma reads through the other proxy
      __syncthreads();
      typename Softmax<C>::Scores scores = {};
      if constexpr (Arch::kWgmma) {
        // The second warpgroup makes its requests first, which sets the two apart for the rest of the turn.
        if (own_row_ >= 64) request(first + C::kKeys, end);
        softmax_.score_together(scores, queries(), own_row_ / 64 * 64, staged(first, false), [&] {
          if (own_row_ < 64) request(first + C::kKeys, end);
        });
      } else {
        request(first + C::kKeys, end);
        if (first >= own_end) continue;
        softmax_.score(scores, queries(), own_row_, staged(first, false), p_.head_dim);
      }
      if (first + C::kKeys > unmasked) {
        softmax_.mask(scores, [&](int row) {
          return [limit = visible(own_row_ + row) - first - lane_ % 4 * 2](int key) { return key < limit; };
        });
      }
      softmax_.weigh(scores, p_.scale);
      if constexpr (Arch::kWgmma) {
        softmax_.gather_together(scores, staged(first, true));
      } else {
        softmax_.gather(scores, staged(first, true), p_.head_dim);
      }
    }
    ptx::wait_for_pieces<0>();
    write();
  }

 private:
  NYBBLE_DEVICE Queries queries() const { return {ptx::dynamic_shared_memory(), lane_}; }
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
    const unsigned thread = Arch::kWgmma ? threadIdx.x : ptx::own_thread();  // with two bands, no address can be kept
#pragma unroll 1
    for (int values = 0; values < 2 && first < end; ++values) {
      const Heads<const uint16_t>& array = values ? p_.v : p_.k;
      const uint16_t* start = array(sequence_, first >> p_.page_shift, kv_head_);
      const int64_t stride = array.token_stride;
      auto source = [&, shift = p_.page_shift, dim = p_.head_dim](int row, int column) {
        if constexpr (!C::kPaged) return start + row * stride + column;
        return start + (int(stride) * (row >> shift) + Dense::offset((first + row) & ((1 << shift) - 1), column, dim));
      };
      staged(first, values).template request<C::kKeys, C::kThreads>(thread, end - first, p_.head_dim, source);
    }
    ptx::commit_pieces();
  }

  NYBBLE_DEVICE void write() const {
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      const int row = own_row_ + 8 * i + lane_ / 4, left = p_.head_dim - lane_ % 4 * 2;
      const float total = warp_sum(softmax_.totals[i / 2][i % 2], 4), scale = total == 0.0f ? 0.0f : 1.0f / total;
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
          return softmax_.out[i / 2][j / 2][j % 2][i % 2 * 2 + half] * scale * gate;
        };
        store_pair(y + 8 * j, left - 8 * j, T::pack(output(0), output(1)));
      }
    }
  }

  const AttentionParams& p_;
  int lane_, own_row_, sequence_, kv_head_, first_row_, rows_;
  Softmax<C> softmax_;
};

}  // namespace nybble::flash

namespace nybble::NYBBLE_TIER {

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    attention_kernel(const __grid_constant__ AttentionParams p) {
  ptx::let_next_kernel_start();
  flash::Block<C>(p).run();
}

}  // namespace nybble::NYBBLE_TIER
