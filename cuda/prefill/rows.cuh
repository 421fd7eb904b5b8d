// The prefill's work on single tokens, which the decode kernel folds into its products.
#pragma once

#include "activations.cuh"
#include "formats/dense.h"
#include "formats/visit.cuh"
#include "megakernel/rotary.cuh"
#include "prefill/prefill.h"
#include "ptx/cluster.cuh"
#include "rows/eight.cuh"

namespace nybble::NYBBLE_TIER {

using megakernel::Rows;

constexpr int kRowThreads = 128;

// A phase's output is what the next norm adds to the residual stream, so the embedding's is zeros.
struct EmbedRows {
  megakernel::Embed table;
  const int32_t* prompt;
  float* residual;
  Rows output;
};

__global__ void __launch_bounds__(kRowThreads) embed_kernel(const __grid_constant__ EmbedRows p) {
  ptx::follow_previous_kernel();
  const int64_t token = blockIdx.x, width = round_up(p.table.columns, 8);
  const int id = p.prompt[token];
#pragma unroll 2
  for (int column = threadIdx.x; column < width; column += kRowThreads) {
    p.residual[token * width + column] =
        column < p.table.columns ? weight_value(p.table.view(), id, column) * p.table.scale : 0.0f;
    p.output.data[token * p.output.stride + column] = 0;
  }
}

// residual += addend;  output = RMSNorm(residual)
struct NormRows {
  float* residual;
  Rows addend, output;
  const float* norm;
  int columns;
  float eps;
};

__global__ void __launch_bounds__(kRowThreads) norm_kernel(const __grid_constant__ NormRows p) {
  ptx::follow_previous_kernel();
  const int64_t token = blockIdx.x;
  float* residual = p.residual + token * round_up(p.columns, 8);
  float squares = 0;
  for (int column = threadIdx.x * 8; column < p.columns; column += kRowThreads * 8) {
    Eight x = Eight::of(residual + column);
    const Eight addend = Eight::of(p.addend.data + token * p.addend.stride + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] += addend.at[i];
    x.store(residual + column);
    squares += x.squares();
  }
  auto* sums = reinterpret_cast<float*>(ptx::dynamic_shared_memory());
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = squares;
  __syncthreads();
  const float scale = rsqrtf(((sums[0] + sums[1]) + (sums[2] + sums[3])) / p.columns + p.eps);
  for (int column = threadIdx.x * 8; column < p.columns; column += kRowThreads * 8) {
    Eight x = Eight::of(residual + column);
    const Eight norm = Eight::of(p.norm + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = column + i < p.columns ? x.at[i] * scale * norm.at[i] : 0.0f;
    x.store<Native>(p.output.data + token * p.output.stride + column);
  }
}

// output = input * silu(side), after an RMSNorm over each head if there is one.
struct GateRows {
  Rows input, side, output;
  const float* norm;
  int columns, norm_width;
  float eps;
};

__global__ void __launch_bounds__(kRowThreads) gate_kernel(const __grid_constant__ GateRows p) {
  ptx::follow_previous_kernel();
  const unsigned across = ceil_div(p.columns, kRowThreads * 8);
  const int64_t token = blockIdx.x / across, column = (blockIdx.x % across * kRowThreads + threadIdx.x) * 8;
  const bool live = column < p.columns;
  Eight x = {}, side = {}, norm = {};
  if (live) x = Eight::of<Native>(p.input.data + token * p.input.stride + column);
  if (live) side = Eight::of<Native>(p.side.data + token * p.side.stride + column);
  if (live && p.norm) norm = Eight::of(p.norm + column);
  const float scale = p.norm ? rsqrtf(warp_sum_of(x.squares(), p.norm_width / 8) / p.norm_width + p.eps) : 0.0f;
#pragma unroll
  for (int i = 0; i < 8; ++i) x.at[i] *= (p.norm ? scale * norm.at[i] : 1.0f) * silu(side.at[i]);
  uint16_t* to = p.output.data + token * p.output.stride + column;
  if (live) Arch::kBf16 || p.output.dtype == Dtype::kBfloat16 ? x.store(to) : x.store<Fp16>(to);
}

// Rotates the queries where they are, and appends the keys and values to their caches. A warp has one head.
struct RotateRows {
  megakernel::Attention attention;
  Rows qkv;
  uint8_t* caches;  // the layer's
  int64_t cache_bytes;
  int cache_count, position;
};

__global__ void __launch_bounds__(kRowThreads) rotate_kernel(const __grid_constant__ RotateRows p) {
  using megakernel::HeadRotation;
  const auto& a = p.attention;
  const int queries = p.cache_count * a.group, heads = queries + 2 * p.cache_count;
  const unsigned across = ceil_div(heads, kRowThreads / 32);
  const int token = blockIdx.x / across, head = blockIdx.x % across * (kRowThreads / 32) + threadIdx.x / 32;
  ptx::follow_previous_kernel();
  if (head >= heads) return;

  const int position = p.position + token, cache = (head - queries) / 2;
  const bool is_query = head < queries, is_value = !is_query && (head - queries) % 2;
  const int key_at = (is_value ? a.value_offset : a.key_offset) + cache / a.caches_per_kv_head * a.head_dim;
  uint16_t* from = p.qkv.data + token * p.qkv.stride + (is_query ? head * a.query_stride : key_at);
  uint16_t* to = from;
  if (!is_query) {
    const int64_t half_page = 2 * (position >> a.page_shift) + is_value;
    to = reinterpret_cast<uint16_t*>(p.caches + cache * p.cache_bytes) + (half_page * a.head_dim << a.page_shift) +
         Dense::offset(position & ((1 << a.page_shift) - 1), 0, a.head_dim);
  }
  const float* norm = is_query ? a.query_norm : is_value ? nullptr : a.key_norm;
  const HeadRotation rotation(a, norm, is_value ? 0 : a.rotating_pairs, position, threadIdx.x % 32);
  float x[2 * HeadRotation::kPairs];
#pragma unroll
  for (int i = 0; i < 2 * HeadRotation::kPairs; ++i)
    x[i] = rotation.holds(i) ? Native::value(from[rotation.dimension(i)]) : 0;
  rotation.apply(
      [&](int i) { return x[i]; },
      [&](int dimension, uint16_t bits) { to[(dimension & ~7) * (is_query ? 1 : 8) + (dimension & 7)] = bits; });
}

}  // namespace nybble::NYBBLE_TIER
