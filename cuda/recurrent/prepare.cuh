// What chunk.cuh needs of one chunk of one head, whatever the state.
#pragma once

#include "activations.cuh"
#include "ptx/cluster.cuh"
#include "recurrent/chunk.cuh"
#include "warp.cuh"

namespace nybble::delta {

struct PrepareMemory {
  uint8_t keys[kKeyBytes], queries[kKeyBytes];
  alignas(16) float lower[kDeltaChunk][kDeltaChunk + 4];  // A, by columns. The padding spreads them over the banks.
  float running[kDeltaChunk], beta[kDeltaChunk];
  float scales[2][kDeltaChunk];  // of keys and of queries
};

// The diagonal of (I + A)^-1 diag(beta) is beta, rounded for the tensor cores. A must hold that same value: where keys
// repeat, each write undoes the one before, and any difference between the two would add up.
NYBBLE_DEVICE float rounded_beta(float beta) { return Native::value(Native::pack(beta, 0.0f) & 0xffff); }

// One warp, with two tokens to a lane. Those past the end neither decay nor write.
NYBBLE_DEVICE void load_gates(const Head& head, Chunk chunk, int lane, PrepareMemory& memory) {
  constexpr float kForgotten = -60.0f;  // lower values change nothing, but would cost the running sum its precision
  const DeltaRuleParams& p = head.p;
  float g[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int sequence = head.span.sequence, token = chunk.first + 2 * lane + i;
    float beta = 0;
    if (2 * lane + i < chunk.count) {
      g[i] = load_float(p.log_decay.data, p.log_decay_dtype, p.log_decay.offset(sequence, token, head.value_head));
      beta = load_float(p.beta.data, p.beta_dtype, p.beta.offset(sequence, token, head.value_head));
      if (p.a_log.data) {
        g[i] = -fast_exp(p.a_log(0, head.value_head)) * softplus(g[i] + p.dt_bias(0, head.value_head));
        beta = sigmoid(beta);
      }
    }
    memory.beta[2 * lane + i] = rounded_beta(beta);
    g[i] = g[i] < kForgotten ? kForgotten : g[i];
  }
  float sum = g[0] + g[1];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_sync(kAllLanes, sum, (lane - distance) & 31);
    if (lane >= distance) sum += earlier;
  }
  memory.running[2 * lane] = sum - g[1], memory.running[2 * lane + 1] = sum;
}

NYBBLE_DEVICE float inverse_length(const Keys& matrix, int row) {
  float squares = 0;
#pragma unroll 4
  for (int column = 0; column < kMaxDeltaKeyDim; column += 8) {
    const auto pairs = *reinterpret_cast<const Words<4>*>(matrix.at(row, column));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float x = Native::value(pairs.at[i / 2] >> i % 2 * 16 & 0xffff);
      squares += x * x;
    }
  }
  return rsqrtf(squares + 1e-6f);
}

// One tile of A into shared memory, and of P into `prepared`.
NYBBLE_DEVICE void overlap_tile(PrepareMemory& memory, Prepared& prepared, int down, int across, int lane) {
  const Keys keys = {memory.keys, lane}, queries = {memory.queries, lane};
  Sums lower = {}, reads = {};
#pragma unroll
  for (int column = 0; column < kMaxDeltaKeyDim; column += 16) {
    Operand k, q, earlier;
    keys.load_a(k, 16 * down, column), queries.load_a(q, 16 * down, column), keys.load_b(earlier, 16 * across, column);
    multiply_tile<Native>(lower, k, earlier), multiply_tile<Native>(reads, q, earlier);
  }
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const int i = 16 * down + row_in_tile(lane, n / 2), j = 16 * across + column_in_tile(lane, n / 2) + n % 2;
    const float factor = fast_exp(memory.running[i] - memory.running[j]) * memory.scales[0][j];
    memory.lower[j][i] = lower[n / 4][n % 4] * factor * memory.scales[0][i] * memory.beta[i];
    reads[n / 4][n % 4] = j <= i ? reads[n / 4][n % 4] * factor * memory.scales[1][i] : 0.0f;
  }
  Words<4> rounded;
  round_tile<Native>(rounded.at, reads);
  prepared.reads(down, across, lane) = rounded;
}

// A thread finds one column by substitution. It is in fp32, since with similar keys the terms nearly cancel.
NYBBLE_DEVICE void invert(const float (&lower)[kDeltaChunk][kDeltaChunk + 4], const float* betas,
                          const SharedMatrix<kDeltaChunk>& inverse, int column) {
  const float beta = betas[column];
  float x[kDeltaChunk];
#pragma unroll
  for (int i = 0; i < kDeltaChunk; ++i) x[i] = i == column ? beta : 0.0f;
#pragma unroll
  for (int j = 0; j < kDeltaChunk; ++j) {
#pragma unroll
    for (int i = (j + 1) / 4 * 4; i < kDeltaChunk; i += 4) {
      const float4 a = *reinterpret_cast<const float4*>(&lower[j][i]);
      if (i > j) x[i] -= a.x * x[j];
      if (i + 1 > j) x[i + 1] -= a.y * x[j];
      if (i + 2 > j) x[i + 2] -= a.z * x[j];
      x[i + 3] -= a.w * x[j];
    }
  }
#pragma unroll
  for (int i = 0; i < kDeltaChunk; ++i) *inverse.at(i, column) = Native::pack(x[i], 0.0f);
}

NYBBLE_DEVICE void store_triangle(Triangle& triangle, const SharedMatrix<kDeltaChunk>& matrix, int warp) {
#pragma unroll 1
  for (int across = 0; across <= warp; ++across) {
    Words<4> tile;
    matrix.load_a(tile.at, 16 * warp, 16 * across);
    triangle(warp, across, matrix.lane) = tile;
  }
}

// Zeros for one token's result, from two threads.
NYBBLE_DEVICE void clear_result(const DeltaRuleParams& p, int sequence, int token, int value_head) {
  for (int row = threadIdx.x / kDeltaChunk * 2; row < p.value_dim; row += 4)
    store_pair(p.y(sequence, token, value_head) + row, p.value_dim - row, 0);
}

// Padding, and the tokens of a sequence without a slot, which the scan never visits.
NYBBLE_DEVICE void clear_skipped(const Head& head, Chunk chunk, int tile) {
  const DeltaRuleParams& p = head.p;
  const int token = threadIdx.x % kDeltaChunk;
  if (p.sequences.is_padding(tile * kDeltaChunk + token))
    clear_result(p, 0, tile * kDeltaChunk + token, head.value_head);
  if (head.slot < 0 && token < chunk.count) clear_result(p, head.span.sequence, chunk.first + token, head.value_head);
}

}  // namespace nybble::delta

namespace nybble::NYBBLE_TIER {

__global__ void __launch_bounds__(delta::kWarpThreads, Arch::kAsyncCopy ? 4 : 1)
    delta_prepare_kernel(const __grid_constant__ DeltaRuleParams p) {
  using namespace delta;
  auto& memory = *reinterpret_cast<PrepareMemory*>(ptx::dynamic_shared_memory());
  const int warp = own_warp(), lane = threadIdx.x % 32;
  const int tile = blockIdx.x / p.value_heads, token = threadIdx.x % kDeltaChunk;
  ptx::follow_previous_kernel();
  const Head head(p, p.chunks().locate(tile), blockIdx.x % p.value_heads);
  const Chunk chunk = head.chunk(head.span.tile);
  clear_skipped(head, chunk, tile);
  if (head.slot < 0 || chunk.count <= 0) return;
  Prepared& prepared = *head.prepared(head.span.tile);

  head.request_keys(memory.keys, chunk, threadIdx.x);
  ptx::commit_pieces();
  if (warp == 0) load_gates(head, chunk, lane, memory);
  ptx::wait_for_pieces<0>();
  __syncthreads();

  const bool is_query = threadIdx.x >= kDeltaChunk;
  const float length = p.normalize ? inverse_length({is_query ? memory.queries : memory.keys}, token) : 1.0f;
  memory.scales[is_query][token] = is_query ? length * p.scale : length;
  __syncthreads();

#pragma unroll 1
  for (int across = 0; across <= warp; ++across) overlap_tile(memory, prepared, warp, across, lane);
  __syncthreads();

  const SharedMatrix<kDeltaChunk> inverse = {memory.keys, lane};
  if (is_query) {
    const float running = memory.running[token], last = memory.running[kDeltaChunk - 1], key = memory.scales[0][token];
    prepared.factors[token] = {fast_exp(running) * key, fast_exp(running) * memory.scales[1][token],
                               fast_exp(last - running) * key, fast_exp(last)};
  } else {
    invert(memory.lower, memory.beta, inverse, token);
  }
  __syncthreads();
  store_triangle(prepared.writes, inverse, warp);
}

}  // namespace nybble::NYBBLE_TIER
