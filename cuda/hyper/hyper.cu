#include "rows/vec8.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kMixThreads = 64, kProjectThreads = 512, kProjectTokens = 8, kMostMhcThreads = 512;

__global__ void __launch_bounds__(kMixThreads + 32) low_rank_kernel(const __grid_constant__ LowRankParams p) {
  const Row products(p.products, blockIdx.x, p.rank);
  const float share = 1.0f / p.streams;
  ptx::follow_previous_kernel();
  if (const int logit = threadIdx.x - kMixThreads; logit >= 0) {  // a warp of their own
    if (logit < p.logit_count) p.logits[blockIdx.x * p.logit_count + logit] = p.products(blockIdx.x, p.rank + logit);
    return;
  }
  for (int column = threadIdx.x * 8; column < p.z.columns; column += kMixThreads * 8)
    products[column].map([&](float x) { return silu(x * share); }).store(p.z, blockIdx.x, column);
}

// Eight neighboring lanes have the streams of 8 columns, so that all loads are in flight together.
template <bool kPairs>
__global__ void __launch_bounds__(kMixThreads) mix_kernel(const __grid_constant__ MixParams p) {
  const int parts = ceil_div(p.x.columns, kMixThreads), token = blockIdx.x / parts, stream = threadIdx.x % kMaxStreams;
  const int column = blockIdx.x % parts * kMixThreads + threadIdx.x - stream, row = token * p.streams + stream;
  const Row<kPairs> normed(p.normed, row, stream < p.streams ? p.x.columns : 0);
  const Row gates(p.gates, row, stream < p.streams ? p.x.columns : 0);
  const float share = 1.0f / p.streams;
  ptx::follow_previous_kernel();
  const Words<4> pairs = normed.pairs(column);  // widened only once the gates are on their way too
  Vec8 x = gates[column].map([](float g) { return sigmoid(g); }) * Vec8::of(pairs, p.x.dtype);
  x = x.map([&](float part) { return warp_sum(part, kMaxStreams) * share; });
  if (stream == 0) x.store(p.x, token, column);
}

// A block has 64 columns of all streams of 8 tokens. It updates them, and multiplies them by its part of the weight.
__global__ void __launch_bounds__(kProjectThreads) project_kernel(const __grid_constant__ MhcParams p) {
  constexpr int kChunk = MhcParams::kChunk, kPieces = kChunk / 8;
  const int n = p.streams, chunk = blockIdx.x % p.chunks(), first_token = blockIdx.x / p.chunks() * kProjectTokens;
  const int tokens = least(p.tokens - first_token, kProjectTokens), lane = threadIdx.x % 32;
  const int column = chunk * kChunk + threadIdx.x % kPieces * 8;
  auto part_of = [&](int mix, int stream) { return Row(p.weight, mix * n + stream, p.columns); };
  ptx::let_next_kernel_start();
  for (int i = threadIdx.x; i < 2 * n * p.mixes() && !first_token; i += kProjectThreads)
    part_of(i / 2 / n, i / 2 % n).prefetch(chunk * kChunk + i % 2 * kChunk / 2);
  ptx::wait_for_previous_kernel();

  auto* streams = reinterpret_cast<Vec8(*)[kMaxStreams * kPieces]>(ptx::dynamic_shared_memory());
  const int token = threadIdx.x / (kMaxStreams * kPieces), own = threadIdx.x % (kMaxStreams * kPieces),
            stream = own / kPieces;
  const int row = (first_token + token) * n + stream;
  const bool live = token < tokens && stream < n;
  Vec8 x = live ? Row(p.residual, row, p.columns)[column] : Vec8{};
  streams[token][own] = x;
  if (p.y.data) {
    // The eight lanes of a stream hold its column of the mixing matrix.
    const float mixing = live && lane % 8 < n ? p.comb(row - stream + lane % 8, stream) : 0.0f;
    x = live ? Row(p.y, first_token + token, p.columns)[column] * p.post(first_token + token, stream) : Vec8{};
    __syncthreads();
    for (int i = 0; i < n; ++i)
      x = x.plus(streams[token][i * kPieces + own % kPieces], __shfl_sync(kAllLanes, mixing, i, 8));
    if (live) x.store(p.new_residual, row, column);
    __syncthreads();
    streams[token][own] = x;
  }
  __syncthreads();

  for (int mix = own_warp(); mix <= p.mixes(); mix += kProjectThreads / 32) {
    float sums[2][4] = {};
    for (int i = lane; i < n * kPieces; i += 32) {
      const Vec8 w = mix < p.mixes() ? part_of(mix, i / kPieces)[column] : Vec8{};
#pragma unroll
      for (int t = 0; t < kProjectTokens; ++t)
        if (t < tokens) sums[t / 4][t % 4] += mix < p.mixes() ? streams[t][i].dot(w) : streams[t][i].squares();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int t = half * 4 + lane / 8;
      const float sum = half * 4 < tokens ? warp_sums(sums[half], lane) : 0.0f;
      if (lane % 8 == 0 && t < tokens)
        p.partials[(int64_t{first_token + t} * (p.mixes() + 1) + mix) * p.chunks() + chunk] = sum;
    }
  }
}

// Lane 4i + c holds columns c and c + 4 of row i. Sums skip the lanes that up to 4 streams leave empty.
NYBBLE_DEVICE void sinkhorn(const MhcParams& p, int token, const float* logits) {
  const int n = p.streams, lane = threadIdx.x, i = lane / 4;
  auto exists = [&](int half) { return i < n && lane % 4 + 4 * half < n; };
  float c[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) c[half] = exists(half) ? logits[i * n + lane % 4 + 4 * half] : -INFINITY;
  const float peak = warp_max(fmaxf(c[0], c[1]), 4);
#pragma unroll
  for (int half = 0; half < 2; ++half) c[half] = exists(half) ? fast_exp(c[half] - peak) : 0.0f;
  const float total = warp_sum(c[0] + c[1], 4);
#pragma unroll
  for (int half = 0; half < 2; ++half) c[half] = exists(half) ? c[half] / total + p.eps : 0.0f;

  for (int round = 0; round < p.iterations; ++round) {
    const float inverse = round ? ptx::reciprocal(warp_sum(c[0] + c[1], 4) + p.eps) : 1.0f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (4 * half >= n) continue;
      float sum = c[half] = exists(half) ? c[half] * inverse : 0.0f;
      sum += __shfl_xor_sync(kAllLanes, sum, 4), sum += __shfl_xor_sync(kAllLanes, sum, 8);
      if (n > 4) sum += __shfl_xor_sync(kAllLanes, sum, 16);
      c[half] = exists(half) ? c[half] * ptx::reciprocal(sum + p.eps) : 0.0f;
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half)
    if (exists(half)) p.new_comb[(int64_t{token} * n + i) * n + lane % 4 + 4 * half] = c[half];
}

// Two blocks for each token, since Sinkhorn's chain in one warp takes as long as the block's input does in all.
__global__ void __launch_bounds__(kMostMhcThreads) mhc_kernel(const __grid_constant__ MhcParams p) {
  ptx::follow_previous_kernel();
  const int n = p.streams, token = blockIdx.x / 2, lane = threadIdx.x % 32, count = blockIdx.x % 2 ? p.mixes() : n;
  float* logits = reinterpret_cast<float*>(ptx::dynamic_shared_memory() + 128);
  const float* partials = p.partials + int64_t{token} * (p.mixes() + 1) * p.chunks();
  for (int mix = own_warp(); mix < count; mix += blockDim.x / 32) {
    const float scale = p.scale(0, least(mix / n, 2)), base = p.base(0, mix);
    float sum = 0, squares = 0;
    for (int i = lane; i < p.chunks(); i += 32)
      sum += partials[mix * p.chunks() + i], squares += partials[p.mixes() * p.chunks() + i];
    const float logit = warp_sum(sum) * rsqrtf(warp_sum(squares) / (n * p.columns) + p.rms_eps) * scale + base;
    if (lane == 0) logits[mix] = logit;
  }
  __syncthreads();
  if (blockIdx.x % 2) {
    if (threadIdx.x < n) p.new_post[token * n + threadIdx.x] = p.post_scale * sigmoid(logits[n + threadIdx.x]);
    if (threadIdx.x < 32) sinkhorn(p, token, logits + 2 * n);
    return;
  }

  auto mixed = [&](int column) {
    Vec8 x = {};
    for (int i = 0; i < n; ++i)
      x = x.plus(Row(p.stored_residual, token * n + i, p.columns)[column], sigmoid(logits[i]) + p.eps);
    return x;
  };
  const int first = threadIdx.x * 8, step = blockDim.x * 8;
  const Row weight(p.norm_weight, 0, p.columns);
  const Vec8 first_weight = weight[first], kept = mixed(first);
  float squares = kept.squares();
  for (int column = first + step; column < p.columns; column += step) squares += mixed(column).squares();
  const float scale = rsqrtf(block_sum(squares) / p.columns + p.norm_eps);
  (kept * scale * first_weight).store(p.x, token, first);
  for (int column = first + step; column < p.columns; column += step)
    (mixed(column) * scale * weight[column]).store(p.x, token, column);
}

}  // namespace

void activate_low_rank(const LowRankParams& p, Stream stream) {
  launch_kernel<low_rank_kernel>(
      "hyper_mix", p, {.blocks = p.tokens, .threads = kMixThreads + 32, .overlaps = Arch::kClusters}, stream);
}

void mix_streams(const MixParams& p, Stream stream) {
  const int64_t blocks = int64_t{p.tokens} * ceil_div(p.x.columns, kMixThreads);
  const Grid grid = {.blocks = blocks, .threads = kMixThreads, .overlaps = Arch::kClusters};
  if (p.normed.has_pairs(p.x.columns)) return launch_kernel<mix_kernel<true>>("hyper_mix", p, grid, stream);
  launch_kernel<mix_kernel<false>>("hyper_mix", p, grid, stream);
}

void mhc(const MhcParams& params, Stream stream) {
  MhcParams p = params;
  p.stored_residual = p.y.data ? strided(p.new_residual) : p.residual;
  const int64_t blocks = int64_t{ceil_div(p.tokens, kProjectTokens)} * p.chunks();
  launch_kernel<project_kernel>(
      "mhc", p, {blocks, kProjectThreads, kProjectThreads * sizeof(Vec8), 1, false, Arch::kClusters}, stream);
  const int threads = least(round_up(ceil_div(p.columns, 8), 32), kMostMhcThreads);
  launch_kernel<mhc_kernel>("mhc", p, {2 * int64_t{p.tokens}, threads, 128 + 4 * p.mixes(), 1, false, Arch::kClusters},
                            stream);
}

}  // namespace nybble::NYBBLE_TIER
