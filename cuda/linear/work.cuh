// Which part of the GEMM a job is.
#pragma once

#include "linear/linear.h"
#include "linear/tiles.cuh"
#include "ptx/tensor_copy.cuh"

namespace nybble::linear {

struct Launch : LinearParams {
  int row_tiles, token_tiles, splits;
  Divisor by_splits, by_patch, by_last_width;

  bool is_plain;  // y is in 16 bits, and a warp can write its own part, 16 bytes at a time
  ptx::TensorMap x_map, w_map;

  NYBBLE_HOST_DEVICE unsigned jobs() const { return row_tiles * token_tiles * splits; }
};

// Blocks that run together cover a patch of so many token tiles, whose x stays in L2 while the weight passes through.
template <class C>
constexpr unsigned kPatch = least(1024 / C::kTokens, 16);

// Without the maps, which only Hopper needs.
template <class C>
Launch plan_launch(const LinearParams& p, int splits) {
  const int rows = p.first_row % kTileRows + p.outputs;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(p.y) | 2 * p.y_stride | 2 * p.outputs) % 16 == 0;
  const bool can_gate = C::kGatesAlone && !p.bias && !p.token_scales;
  const bool is_plain =
      is_aligned && p.y_dtype != Dtype::kFloat32 && (!p.up_offset || can_gate) && !p.gate && !p.first_row;
  const int row_tiles = round_up(ceil_div(rows, p.up_offset ? C::kRows / 2 : C::kRows), C::kSharers);
  const int token_tiles = ceil_div(p.tokens, C::kTokens);
  const Divisor by_patch(kPatch<C> * row_tiles / C::kSharers), by_last_width(greatest(token_tiles % kPatch<C>, 1u));
  return {p, row_tiles, token_tiles, splits, Divisor(splits), by_patch, by_last_width, is_plain};
}

template <class C>
struct Work {
  int rank;  // among the blocks that split the columns
  int first_token, first_tile;
  int first_stage, stages;

  NYBBLE_DEVICE Work(const Launch& p, unsigned job) {
    const unsigned whole = C::kPersistent ? job : job / p.by_splits, index = whole / C::kSharers;
    const unsigned first = index / p.by_patch * kPatch<C>, within = index - first * (p.row_tiles / C::kSharers);
    const unsigned width = least(kPatch<C>, p.token_tiles - first);
    const unsigned down = width < kPatch<C> ? within / p.by_last_width : within / kPatch<C>;
    const unsigned total = ceil_div<unsigned>(p.w.blocks, C::kDepth), row_tile = down * C::kSharers + job % C::kSharers;
    rank = C::kPersistent ? 0 : job - whole * p.splits;
    first_token = (first + within - down * width) * C::kTokens;
    first_tile = p.first_row / kTileRows + row_tile * (C::kRows / kTileRows >> (p.up_offset != 0));
    first_stage = C::kPersistent ? 0 : rank * total / p.by_splits;
    stages = C::kPersistent ? total : (rank + 1) * total / p.by_splits - first_stage;
  }

  // The weight's tile behind this block's tile `local`, or -1. With a fused SwiGLU the second half are up rows.
  NYBBLE_DEVICE int tile(const Launch& p, int local) const {
    constexpr int kHalf = C::kRows / kTileRows / 2;
    if (!p.up_offset) return first_tile + local < p.w.tiles() ? first_tile + local : -1;
    const int gate = first_tile + local % kHalf, gates = p.up_offset / kTileRows;
    return gate >= gates ? -1 : p.interleaved ? 2 * gate + local / kHalf : gate + local / kHalf * gates;
  }
};

}  // namespace nybble::linear
