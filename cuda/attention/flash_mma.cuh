// Attention for many queries, where there is no wgmma. All warps copy the next keys and values while they work on
// these.
#pragma once

#include <bit>

#include "attention/query_tile.cuh"

namespace nybble::flash {

// Shared memory is the limit, so a warp uses each tile of keys for as many rows as its registers hold.
template <class Number, int kHeadDim, bool kFromPages, bool kHasOptions>
struct MmaConfig {
  static constexpr bool kPaged = kFromPages, kOptions = kHasOptions;
  using T = Number;
  static constexpr int kDim = kHeadDim, kBands = kDim <= 128 && Arch::kAsyncCopy ? 2 : 1;
  static constexpr int kWarps = 4, kThreads = 32 * kWarps, kRows = 16 * kBands * kWarps;
  static constexpr unsigned kMostKeys = Arch::kVolta ? 4096 / kDim : kDim == 128 ? 32 : 64;

  // The queries, then two stages of keys and values.
  static constexpr int kQueryBytes = kRows * kDim * 2;
  static constexpr int kKeys =
      least(std::bit_floor<unsigned>((Arch::kSharedBytes - kQueryBytes) / (8 * kDim)), kMostKeys);
  static constexpr int kKeyBytes = kKeys * kDim * 2;
  static constexpr int kBytes = kQueryBytes + 4 * kKeyBytes;
};

template <class C>
NYBBLE_DEVICE SharedMatrix<C::kDim> staged(unsigned first, bool values) {
  return {ptx::dynamic_shared_memory() + C::kQueryBytes + (first / C::kKeys % 2 * 2 + values) * C::kKeyBytes,
          int(threadIdx.x % 32)};
}

template <class C>
NYBBLE_DEVICE void request_stage(const AttentionParams& p, const QueryTile<C>& tile, int first, int end) {
  const unsigned thread = ptx::own_thread();  // with two bands, no address can be kept
#pragma unroll 1
  for (int values = 0; values < 2 && first < end; ++values) {
    const Heads<const uint16_t>& array = values ? p.v : p.k;
    if constexpr (C::kPaged) {
      constexpr int kRun = C::kKeys / C::kWarps;
      const int row = thread / 32 * kRun;
      tile.template request_run<kRun>(staged<C>(first, values), array, thread % 32, row, first + row, end);
    } else {
      tile.template request_tile<C::kThreads>(staged<C>(first, values), array, thread, first, end);
    }
  }
  ptx::commit_pieces();
}

template <class C>
NYBBLE_DEVICE void attend_by_mma(const AttentionParams& p, const QueryTile<C>& tile) {
  const int end = tile.visible(C::kRows - 1);
  const int own_end = tile.own_row() < tile.rows() ? tile.visible(tile.own_row() + 16 * C::kBands - 1) : 0;
  const SharedMatrix<C::kDim> queries = {ptx::dynamic_shared_memory(), int(threadIdx.x % 32)};
  Softmax<C> softmax;
  ptx::wait_for_previous_kernel();
  tile.template request_queries<C::kThreads>(queries);
  tile.add_sinks(softmax);
  request_stage(p, tile, tile.first_key(), end);
  const int unmasked = tile.unmasked_keys(end);
#pragma unroll 1
  for (int first = tile.first_key(); first < end; first += C::kKeys) {
    ptx::wait_for_pieces<0>();
    __syncthreads();
    request_stage(p, tile, first + C::kKeys, end);
    if (first >= own_end) continue;
    typename Softmax<C>::Scores scores = {};
    softmax.score(scores, queries, tile.own_row(), staged<C>(first, false), p.head_dim);
    tile.cap_and_mask(scores, first, unmasked, end);
    softmax.weigh(scores, p.scale);
    softmax.gather(scores, staged<C>(first, true), p.head_dim);
  }
  ptx::wait_for_pieces<0>();
  tile.write(softmax);
}

}  // namespace nybble::flash
