// Which part of the product a job is.
#pragma once

#include "linear/linear.h"
#include "linear/tiles.cuh"
#include "ptx/tensor_copy.cuh"

namespace nybble::linear {

struct Launch : LinearParams {
  int row_tiles, token_tiles, splits;
  bool is_plain;  // y is sums of single rows in 16 bits, and can be written 16 bytes at a time
  ptx::TensorMap x_map, w_map;

  NYBBLE_HOST_DEVICE unsigned jobs() const { return row_tiles * token_tiles * splits; }
};

// Without the maps, which only Hopper needs.
template <class C>
Launch plan_launch(const LinearParams& p, int splits) {
  const int rows = p.first_row % kTileRows + p.outputs;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(p.y) | 2 * p.y_stride | 2 * p.outputs) % 16 == 0;
  const bool is_plain = is_aligned && p.y_dtype != Dtype::kFloat32 && !p.up_offset && !p.gate && !p.first_row;
  const int row_tiles = round_up(ceil_div(rows, p.up_offset ? C::kRows / 2 : C::kRows), C::kSharers);
  return {p, row_tiles, ceil_div(p.tokens, C::kTokens), splits, is_plain};
}

template <class C>
struct Work {
  int rank;  // among the blocks that split the columns
  int first_token, first_tile;
  int first_stage, stages;

  // Blocks that run together cover a patch of 16 token tiles, so that they find each other's reads in L2.
  NYBBLE_DEVICE Work(const Launch& p, unsigned job) {
    if (!C::kPersistent && job >= p.jobs()) job -= p.jobs();
    const unsigned splits = C::kPersistent ? 1 : p.splits, index = job / splits / C::kSharers;
    const unsigned patch = 16 * p.row_tiles / C::kSharers;
    const unsigned first = index / patch * 16, width = least(16u, p.token_tiles - first);
    const unsigned total = ceil_div<unsigned>(p.w.blocks, C::kDepth);
    const unsigned row_tile = index % patch / width * C::kSharers + job % C::kSharers;
    rank = job % splits;
    first_token = (first + index % patch % width) * C::kTokens;
    first_tile = p.first_row / kTileRows + row_tile * (C::kRows / kTileRows >> (p.up_offset != 0));
    first_stage = rank * total / splits;
    stages = (rank + 1) * total / splits - first_stage;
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
