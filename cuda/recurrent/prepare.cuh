// What chunk.cuh needs of one chunk of one head, whatever the state.
#pragma once

#include "activations.cuh"
#include "ptx/cluster.cuh"
#include "recurrent/chunk.cuh"
#include "warp.cuh"

namespace nybble::delta {

using Columns = float[kDeltaChunk][kDeltaChunk + 4];  // the padding spreads them over the banks

struct PrepareMemory {
  uint8_t keys[kKeyBytes], queries[kKeyBytes];
  alignas(16) Columns lower;  // A
  float running[kDeltaChunk], beta[kDeltaChunk];
  float scales[2][kDeltaChunk];  // of keys and of queries
};

// The diagonal of (I + A)^-1 diag(beta) is beta, rounded for the tensor cores. A must hold that same value: where keys
// repeat, each write undoes the one before, and any difference between the two would add up.
NYBBLE_DEVICE float rounded_beta(float beta) { return Native::value(Native::pack(beta, 0.0f) & 0xffff); }

// A thread for each token's decay, and one for its beta. Tokens past the end neither decay nor write.
NYBBLE_DEVICE void load_gates(const Head& head, Chunk chunk, PrepareMemory& memory) {
  constexpr float kForgotten = -60.0f;  // lower values change nothing, but would cost the running sum its precision
  const DeltaRuleParams& p = head.p;
  const int own = threadIdx.x % kDeltaChunk;
  auto load = [&](const Heads<const void>& gates, Dtype dtype) {
    const int token = chunk.first + least(own, chunk.count - 1);
    return load_float(gates.data, dtype, gates.offset(head.span.sequence, token, head.value_head));
  };
  if (threadIdx.x < kDeltaChunk) {
    float g = load(p.log_decay, p.log_decay_dtype);
    if (p.a_log.data) g = -fast_exp(p.a_log(0, head.value_head)) * softplus(g + p.dt_bias(0, head.value_head));
    memory.running[own] = own >= chunk.count ? 0.0f : g < kForgotten ? kForgotten : g;
  } else {
    const float beta = load(p.beta, p.beta_dtype);
    memory.beta[own] = own < chunk.count ? rounded_beta(p.a_log.data ? sigmoid(beta) : beta) : 0.0f;
  }
}

// One warp, with two tokens to a lane.
NYBBLE_DEVICE void accumulate_decays(float* running, int lane) {
  const float second = running[2 * lane + 1], sum = warp_prefix_sum(running[2 * lane] + second, lane);
  running[2 * lane] = sum - second, running[2 * lane + 1] = sum;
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

// X = (I + A)^-1 diag(beta), by the whole block, and in fp32, since with similar keys the terms nearly cancel. In
// quarters, with L = I + A, three warps find X11, X22 and W = L22^-1 L21 by substitution, a column to a thread. Then
// X21 = -W X11 is a plain product. W and X11 take the places of L21 and L11.
NYBBLE_DEVICE void invert(Columns& lower, const float* betas, const SharedMatrix<kDeltaChunk>& inverse, int warp) {
  constexpr int kHalf = kDeltaChunk / 2, kOwnRows = kHalf / kTiles;
  auto four = [](float& first) -> float4& { return reinterpret_cast<float4&>(first); };
  const int lane = inverse.lane;
  alignas(16) float x[kHalf];
  if (warp < 3) {
    const bool finds_w = warp == 2;
    const int corner = warp ? kHalf : 0;
    const float beta = betas[corner + lane];
#pragma unroll
    for (int i = 0; i < kHalf; ++i) x[i] = i == lane ? beta : 0.0f;
#pragma unroll
    for (int i = 0; i < kHalf; i += 4)
      if (finds_w) four(x[i]) = four(lower[lane][kHalf + i]);
#pragma unroll
    for (int j = 0; j < kHalf; ++j) {
#pragma unroll
      for (int i = (j + 1) / 4 * 4; i < kHalf; i += 4) {
        const float4 a = four(lower[corner + j][corner + i]);
        if (i > j) x[i] -= a.x * x[j];
        if (i + 1 > j) x[i + 1] -= a.y * x[j];
        if (i + 2 > j) x[i + 2] -= a.z * x[j];
        x[i + 3] -= a.w * x[j];
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHalf; i += 4)
      if (warp != 1) four(lower[lane][corner + i]) = four(x[i]);
#pragma unroll
    for (int i = 0; i < kHalf; ++i)
      if (!finds_w) *inverse.at(corner + i, corner + lane) = Native::pack(x[i], 0.0f);
  }
  __syncthreads();

  const int first = kHalf + warp * kOwnRows;
  float sums[kOwnRows] = {};
#pragma unroll 2
  for (int k = 0; k < kHalf; k += 4) {
    four(x[0]) = four(lower[lane][k]);
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      const int j = n / 2, i = n % 2 * 4;
      const float4 w = four(lower[k + j][first + i]);
      sums[i] -= w.x * x[j], sums[i + 1] -= w.y * x[j], sums[i + 2] -= w.z * x[j], sums[i + 3] -= w.w * x[j];
    }
  }
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) *inverse.at(first + i, lane) = Native::pack(sums[i], 0.0f);
  __syncthreads();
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
  load_gates(head, chunk, memory);
  ptx::wait_for_pieces<0>();
  __syncthreads();

  if (warp == 0) accumulate_decays(memory.running, lane);
  const bool is_query = threadIdx.x >= kDeltaChunk;
  const float length = p.normalize ? inverse_length({is_query ? memory.queries : memory.keys}, token) : 1.0f;
  memory.scales[is_query][token] = is_query ? length * p.scale : length;
  __syncthreads();

#pragma unroll 1
  for (int i = warp; i < kTiles * (kTiles + 1) / 2; i += kTiles) {
    const int down = (i >= 1) + (i >= 3) + (i >= 6);
    overlap_tile(memory, prepared, down, i - down * (down + 1) / 2, lane);
  }
  if (is_query) {
    const float running = memory.running[token], last = memory.running[kDeltaChunk - 1], key = memory.scales[0][token];
    prepared.factors[token] = {fast_exp(running) * key, fast_exp(running) * memory.scales[1][token],
                               fast_exp(last - running) * key, fast_exp(last)};
  }
  __syncthreads();

  const SharedMatrix<kDeltaChunk> inverse = {memory.keys, lane};
  invert(memory.lower, memory.beta, inverse, warp);
  store_triangle(prepared.writes, inverse, warp);
}

}  // namespace nybble::NYBBLE_TIER
