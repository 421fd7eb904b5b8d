// The delta rule for a batch that decodes: about one token for each of many sequences, and no drafts.
//
// Reading and writing the states is all that must take time. So a warp has 16 rows in flight at once, and prepares the
// token's inputs for itself meanwhile, which spares the block its shared memory and its barriers.
//
// Requires: rows that are aligned to 16 bytes, and no more tokens than sequences.
#pragma once

#include "recurrent/token.cuh"

namespace nybble::steps {

constexpr int kSweepWarps = 4, kSweepRows = 16;

// Row 4r + i of the warp is row r of rows[i], so the lanes of row r load four neighboring values.
NYBBLE_DEVICE void sweep(const Launch& p, int sequence, int head, int first_row, int lane) {
  const int slot = p.own_slot(sequence), first = p.first_token(sequence), end = p.first_token(sequence + 1);
  if (first >= end) return;  // an empty sequence, such as pads a batch, may name the slot of another

  const int own_rows = slot >= 0 && lane * 4 < p.key_dim ? p.value_dim - first_row : 0;
  float* state = p.state + slot * p.state_stride + ((head * p.value_dim + first_row) * p.key_dim + lane * 4);
  Rows rows[4] = {};
  auto each_row = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kSweepRows; ++i)
      if (i < own_rows) visit(rows[i % 4].at[i / 4], *reinterpret_cast<float4*>(state + i * p.key_dim));
  };
  each_row([](float4& own, const float4& stored) { own = stored; });

  const int column = first_row + lane / 8 * 4;
#pragma unroll 1
  for (int t = first; t < end; ++t) {
    const Token token(p, t, head, lane, column, kAllFields);
    const float4 q = token.query(), k = token.key(), v = token.values(), kept = token.decay();
    const float beta = token.beta(), values[] = {v.x, v.y, v.z, v.w};
    float y = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows[i].step(kept, k, values[i], beta, lane);
      const float result = rows[i].recall(q, lane);
      if (lane % 8 == i && slot >= 0) y = result;
    }
    if (lane % 8 < least(4, p.value_dim - column)) store_float(p.result(t, head), p.y.dtype, column + lane % 8, y);
  }
  each_row([](const float4& own, float4& stored) { stored = own; });
}

// A token that no sequence has gets zeros, from the warps of the sequence with its number.
NYBBLE_DEVICE void clear_padding(const Launch& p, int token, int head, int first_row, int lane) {
  const bool is_padding = Sequences{p.offsets, p.sequences, p.tokens}.is_padding(token);
  if (is_padding && lane < least(kSweepRows, p.value_dim - first_row))
    store_float(p.result(token, head), p.y.dtype, first_row + lane, 0.0f);
}

}  // namespace nybble::steps

namespace nybble::NYBBLE_TIER {

__global__ void __launch_bounds__(steps::kSweepWarps * 32, Arch::kVolta ? 2 : 3)
    delta_sweep_kernel(const __grid_constant__ steps::Launch p) {
  using namespace steps;
  const int sequence = blockIdx.x / p.parts / p.value_heads, head = blockIdx.x / p.parts % p.value_heads;
  const int first_row = (blockIdx.x % p.parts * kSweepWarps + own_warp()) * kSweepRows;
  ptx::follow_previous_kernel();
  if (first_row >= p.value_dim) return;
  sweep(p, sequence, head, first_row, threadIdx.x % 32);
  clear_padding(p, sequence, head, first_row, threadIdx.x % 32);
}

}  // namespace nybble::NYBBLE_TIER
