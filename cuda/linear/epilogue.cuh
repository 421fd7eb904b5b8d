// Adds up a tile's partial sums, from this block's shared memory and its cluster's, in a fixed order, and writes y.
// A thread has four neighboring outputs of some tokens.
#pragma once

#include "activations.cuh"
#include "linear/work.cuh"
#include "ptx/cluster.cuh"

namespace nybble::linear {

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
  auto pack = [&](float low, float high) {
    return p.y_dtype == Dtype::kFloat16 ? Fp16::pack(low, high) : Bf16::pack(low, high);
  };
  const Words<2> pairs = {pack(y[0], y[1]), pack(y[2], y[3])};
  uint16_t* to = static_cast<uint16_t*>(p.y) + at;
  if (whole && reinterpret_cast<uintptr_t>(to) % 8 == 0) {
    *reinterpret_cast<Words<2>*>(to) = pairs;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (exists(i)) to[i] = pairs.at[i / 2] >> i % 2 * 16;
}

template <class C>
NYBBLE_DEVICE void write_tile(const Launch& p, const Work<C>& work, const float* sums) {
  constexpr int kBatch = C::kTokens >= 64 ? 4 : 1;  // tokens whose loads are in flight together
  const bool fused = p.up_offset != 0;
  const unsigned sharers = C::kRows / 4 >> fused, local = threadIdx.x % (C::kRows / 4) % sharers * 4;
  const int stride = (C::kThreads * 4 / C::kRows << fused) * p.splits;
  const int tokens = least(C::kTokens, p.tokens - work.first_token);
  const int row = work.first_tile * kTileRows + local, first = row - p.first_row;

  // Thread i of rank r starts at token (r * kThreads + i) / sharers.
  const int start = (work.rank * C::kThreads + threadIdx.x) * (4u << fused) / C::kRows;
  for (int base = start; base < tokens && first < p.outputs; base += kBatch * stride) {
    auto token = [&](int i) { return least(base + i * stride, tokens - 1); };
    float y[kBatch][4];
#pragma unroll 1
    for (int half = 0; half <= fused; ++half) {
      float h[kBatch][4] = {};
#pragma unroll 1
      for (int rank = 0; rank < p.splits; ++rank) {
#pragma unroll
        for (int i = 0; i < kBatch * C::kDepth; ++i) {
          const int at = (i / kBatch * C::kTokens + token(i % kBatch)) * C::kSumStride + half * C::kRows / 2 + local;
          const auto* place = reinterpret_cast<const float4*>(sums + at);
          const float4 part = p.splits == 1 ? *place : ptx::load_from_rank(place, rank);
          float (&sum)[4] = h[i % kBatch];
          sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        }
      }
      auto each = [&](auto update) {
#pragma unroll
        for (int i = 0; i < kBatch * 4; ++i)
          update(h[i / 4][i % 4], y[i / 4][i % 4], work.first_token + token(i / 4), i % 4);
      };
      auto output = [&](int j) { return least(greatest(first + j, 0), p.outputs - 1); };
      if (p.token_scales) each([&](float& h, float, int t, int) { h *= p.token_scales[t]; });
      if (p.bias) {
        float bias[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          bias[j] = load_float(p.bias, p.bias_dtype, (p.first_row + half * p.up_offset + output(j)) * p.bias_stride);
        each([&](float& h, float, int, int j) { h += bias[j]; });
      }
      if (p.gate) each([&](float, float& y, int t, int j) { y = p.gate[int64_t{t} * p.outputs + output(j)]; });
      if (half || p.gate) each([&](float& h, float y, int, int) { h *= silu(y); });
      each([&](float h, float& y, int, int) { y = h; });
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (base + i * stride < tokens) store_outputs(p, work.first_token + token(i), first, y[i]);
  }
}

}  // namespace nybble::linear
