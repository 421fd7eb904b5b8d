// From a tile's sums to y.
#pragma once

#include "activations.cuh"
#include "linear/work.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"

namespace nybble::linear {

NYBBLE_DEVICE uint32_t pack_outputs(const Launch& p, float low, float high) {
  return p.y_dtype == Dtype::kFloat16 ? Fp16::pack(low, high) : Bf16::pack(low, high);
}

// Writes outputs `first` to `first + 3` of a row of y, as far as they exist.
NYBBLE_DEVICE void store_outputs(const Launch& p, int token, int first, const float (&y)[4]) {
  const int64_t at = token * p.y_stride + first;
  const bool whole = first >= 0 && first + 4 <= p.outputs;
  auto exists = [&](int i) { return first + i >= 0 && first + i < p.outputs; };
  if (p.y_dtype == Dtype::kFloat32) {
    float* to = static_cast<float*>(p.y) + at;
    if (whole && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
      *reinterpret_cast<float4*>(to) = {y[0], y[1], y[2], y[3]};
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (exists(i)) to[i] = y[i];
    return;
  }
  const Words<2> pairs = {pack_outputs(p, y[0], y[1]), pack_outputs(p, y[2], y[3])};
  uint16_t* to = static_cast<uint16_t*>(p.y) + at;
  if (whole && reinterpret_cast<uintptr_t>(to) % 8 == 0) {
    *reinterpret_cast<Words<2>*>(to) = pairs;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (exists(i)) to[i] = pairs.at[i / 2] >> i % 2 * 16;
}

// Adds up partial sums, from this block's shared memory and its cluster's, in a fixed order. A thread has four
// neighboring outputs of some tokens.
template <class C>
NYBBLE_DEVICE void write_tokens(const Launch& p, const Work<C>& work, int first_token, const float* sums) {
  constexpr int kBatch = C::kTokens >= 64 ? 4 : 1;  // tokens whose loads are in flight together
  const int splits = C::kPersistent ? 1 : p.splits;
  const bool fused = p.up_offset != 0;
  const unsigned sharers = C::kRows / 4 >> fused, local = threadIdx.x % (C::kRows / 4) % sharers * 4;
  const int stride = (C::kConsumers * 4 / C::kRows << fused) * splits;
  const int tokens = least(C::kRoundTokens, p.tokens - first_token);
  const int row = work.first_tile * kTileRows + local, first = row - p.first_row;

  // Thread i of rank r starts at token (r * kConsumers + i) / sharers.
  const int start = (work.rank * C::kConsumers + threadIdx.x) * (4u << fused) / C::kRows;
  for (int base = start; base < tokens && first < p.outputs; base += kBatch * stride) {
    auto token = [&](int i) { return least(base + i * stride, tokens - 1); };
    float y[kBatch][4];
#pragma unroll 1
    for (int half = 0; half <= fused; ++half) {
      float h[kBatch][4] = {};
#pragma unroll 1
      for (int rank = 0; rank < splits; ++rank) {
#pragma unroll
        for (int i = 0; i < kBatch * C::kDepth; ++i) {
          const int at =
              (i / kBatch * C::kRoundTokens + token(i % kBatch)) * C::kSumStride + half * C::kRows / 2 + local;
          const auto* place = reinterpret_cast<const float4*>(sums + at);
          const float4 part = splits == 1 ? *place : ptx::load_from_rank(place, rank);
          float (&sum)[4] = h[i % kBatch];
          sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        }
      }
      auto each = [&](auto update) {
#pragma unroll
        for (int i = 0; i < kBatch * 4; ++i)
          update(h[i / 4][i % 4], y[i / 4][i % 4], first_token + token(i / 4), i % 4);
      };
      auto output = [&](int j) { return least(greatest(first + j, 0), p.outputs - 1); };
      if (p.token_scales) each([&](float& h, float, int t, int) { h *= p.token_scales[t]; });
      if (p.bias) {
        float bias[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int before = p.interleaved ? (output(j) & -kTileRows) + half * kTileRows : half * p.up_offset;
          bias[j] = load_float(p.bias, p.bias_dtype, (p.first_row + before + output(j)) * p.bias_stride);
        }
        each([&](float& h, float, int, int j) { h += bias[j]; });
      }
      if (p.gate) each([&](float, float& y, int t, int j) { y = p.gate[int64_t{t} * p.outputs + output(j)]; });
      if (half || p.gate) each([&](float& h, float y, int, int) { h *= silu(y); });
      each([&](float h, float& y, int, int) { y = h; });
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (base + i * stride < tokens) store_outputs(p, first_token + token(i), first, y[i]);
  }
}

template <class C>
NYBBLE_DEVICE void write_peaks(const Launch& p, const Work<C>& work, int first_token, const float* sums) {
  constexpr int kSharers = C::kRows / 4;
  const int tokens = least(C::kRoundTokens, p.tokens - first_token), local = threadIdx.x % kSharers * 4;
  const int row = work.first_tile * kTileRows + local;
#pragma unroll 1
  for (int token = threadIdx.x / kSharers; token - int(threadIdx.x % 32 / kSharers) < tokens;
       token += C::kConsumers / kSharers) {
    float y[4] = {}, peak = -INFINITY;
#pragma unroll
    for (int turn = 0; turn < C::kDepth; ++turn) {
      const int at = (turn * C::kRoundTokens + least(token, tokens - 1)) * C::kSumStride + local;
      const float4 part = *reinterpret_cast<const float4*>(sums + at);
      y[0] += part.x, y[1] += part.y, y[2] += part.z, y[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) peak = row + i < p.outputs ? fmaxf(peak, y[i]) : peak;
    peak = warp_max(peak, p.peak_rows / 4);
    if (token < tokens && row < p.outputs && !(row & (p.peak_rows - 1)))
      static_cast<float*>(p.y)[(first_token + token) * p.y_stride + (row >> __popc(p.peak_rows - 1))] = peak;
  }
}

// Where a warp's sums are whole, it writes them by itself, since the tensor cores wait meanwhile. They run along the
// tokens and y along the rows, so it transposes four 8 x 8 matrices at a time, into 16 bytes of y for each lane.
// pair(tile, group) gives a lane's two outputs among 8 tokens.
template <int kTiles, class C>
NYBBLE_DEVICE void write_transposed(const Launch& p, const Work<C>& work, int warp_tile, auto pair) {
  constexpr int kStep = 32 / kTiles;  // tokens
  const int lane = threadIdx.x % 32, first_row = (work.first_tile + warp_tile) * kTileRows;

  // Matrices start at different banks, so that the lanes of a token can read side by side.
  auto* slots = reinterpret_cast<Words<4>*>(ptx::dynamic_shared_memory() + C::kTransposeAt) + threadIdx.x / 32 * 32;
  auto slot = [&](int matrix, int token) { return slots + matrix * 8 + (token + matrix * 8 / kTiles) % 8; };
  const int token = lane / kTiles, row = first_row + lane % kTiles * kTileRows;
  const int tokens_left = row < p.outputs ? p.tokens - work.first_token - token : 0;
  uint16_t* y = static_cast<uint16_t*>(p.y) + (work.first_token + token) * p.y_stride + row;

#pragma unroll
  for (int first = 0; first < C::kTokens; first += kStep, y += kStep * p.y_stride) {
    uint32_t matrices[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) matrices[i] = pair(i % kTiles, first / 8 + i / kTiles);
    __syncwarp();
    ptx::store_matrices_transposed(slot(lane / 8, lane % 8), matrices);
    __syncwarp();
    const Words<4> outputs = *slot(token / 8 * kTiles + lane % kTiles, token % 8);
    if (first < tokens_left) *reinterpret_cast<Words<4>*>(y) = outputs;
  }
}

template <class C, int kTiles>
NYBBLE_DEVICE void write_plain(const Launch& p, const Work<C>& work, int warp_tile,
                               const float (&sums)[kTiles / 2][C::kTokens / 8][4], const float (&scales)[kTiles]) {
  const int lane = threadIdx.x % 32, row = (work.first_tile + warp_tile) * kTileRows + lane / 4;
  float bias[kTiles] = {};
  if (p.bias) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      bias[i] = load_float(p.bias, p.bias_dtype, least(row + i * kTileRows, p.outputs - 1) * p.bias_stride);
  }
  // Lane i loads the scale of token i of every 32, all before the first is needed.
  float token_scales[C::kTokens / 32];
#pragma unroll
  for (int i = 0; i < C::kTokens / 32; ++i)
    token_scales[i] = p.token_scales ? p.token_scales[least(work.first_token + 32 * i + lane, p.tokens - 1)] : 1;
  float factors[2] = {1, 1};
  write_transposed<kTiles>(p, work, warp_tile, [&](int tile, int group) {
    if (tile == 0 && (C::kFp8 || p.token_scales)) {
#pragma unroll
      for (int j = 0; j < 2; ++j)
        factors[j] = __shfl_sync(kAllLanes, token_scales[group / 4], group % 4 * 8 + lane % 4 * 2 + j);
    }
    auto h = [&](int j) { return sums[tile / 2][group][tile % 2 * 2 + j] * scales[tile] * factors[j] + bias[tile]; };
    return pack_outputs(p, h(0), h(1));
  });
}

template <class C>
NYBBLE_DEVICE void write_gated(const Launch& p, const Work<C>& work, int warp_tile,
                               const float (&sums)[C::kTokens / 8][4], const float (&scales)[2]) {
  write_transposed<1>(p, work, warp_tile, [&](int, int group) {
    auto h = [&](int j) { return silu(sums[group][j] * scales[0]) * (sums[group][2 + j] * scales[1]); };
    return pack_outputs(p, h(0), h(1));
  });
}

}  // namespace nybble::linear
