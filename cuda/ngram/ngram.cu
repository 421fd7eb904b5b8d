// The kernels of an n-gram layer. A model has only one or two of those, so these are short rather than tuned.
#include "rows/vec8.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kThreads = 128;

// A block has one stream of one token. It reads it twice: for four sums, and for the results.
__global__ void __launch_bounds__(kThreads) gate_kernel(const __grid_constant__ NgramGateParams p) {
  ptx::follow_previous_kernel();
  const int row = blockIdx.x, token = row / p.streams;
  const float share = p.y.data ? 2 * sigmoid(p.logits(token, row % p.streams) / p.streams) : 0;
  auto load = [&](const Strided& x, int row, int column) { return Row(x, row, p.columns)[column]; };
  auto scaled = [&](const Vec8& x, const Strided& weight, int column) { return x.plus(x * load(weight, row, column)); };
  auto stream = [&](int column) {
    const Vec8 x = load(p.residual, row, column);
    return p.y.data ? x.plus(load(p.y, token, column), share).rounded_to(p.residual.dtype) : x;
  };

  float sums[4] = {};
#pragma unroll 1
  for (int column = threadIdx.x * 8; column < p.columns; column += kThreads * 8) {
    const Vec8 query = stream(column), key = load(p.key, row, column);
    sums[0] += query.squares(), sums[1] += key.squares(), sums[2] += load(p.value, token, column).squares();
    sums[3] += scaled(query, p.query_weight, column).dot(scaled(key, p.key_weight, column));
  }
#pragma unroll
  for (float& sum : sums) sum = block_sum(sum), __syncthreads();

  auto inverse_rms = [&](float squares) { return rsqrtf(squares / p.columns + p.eps); };
  const float score = sums[3] * inverse_rms(sums[0]) * inverse_rms(sums[1]) * rsqrtf(p.columns);
  const float root = sqrtf(fmaxf(fabsf(score), 1e-6f));
  const float gate = sigmoid(score > 0 ? root : score < 0 ? -root : score), factor = inverse_rms(gate * gate * sums[2]);
#pragma unroll 1
  for (int column = threadIdx.x * 8; column < p.columns; column += kThreads * 8) {
    const Vec8 gated = load(p.value, token, column) * gate;
    stream(column).plus(gated).store(p.new_residual, row, column);
    scaled(gated * factor, p.output_weight, column).store(p.normed, row, column);
  }
}

// A thread has one channel of a run of tokens. Only a sequence's first run reaches its state, and so replaces it.
__global__ void __launch_bounds__(kThreads, 1) dilated_kernel(const __grid_constant__ DilatedConvParams p) {
  ptx::follow_previous_kernel();
  const int across = ceil_div(p.channels, kThreads), tile = blockIdx.x / across;
  const int channel = blockIdx.x % across * kThreads + threadIdx.x, reach = (p.taps - 1) * p.dilation;
  const Span span = Tiling<kMaxConvReach>{p.sequences}.locate(tile);
  if (channel >= p.channels) return;
#pragma unroll 1
  for (int token = tile * kMaxConvReach; token < least((tile + 1) * kMaxConvReach, p.sequences.tokens); ++token)
    if (p.sequences.is_padding(token)) p.y(0, token, 0)[channel] = 0;
  const int first = span.tile * kMaxConvReach;
  if (!p.sequences.count || first >= span.count) return;

  const int slot = p.state.slot(span.sequence);
  auto state = [&](int slot) { return p.state.data + slot * p.state.stride + int64_t{channel} * reach; };
  auto input = [&](int t) {
    return t < 0 ? state(slot)[reach + t] : load_float(p.x(span.sequence, span.first + t, 0), p.dtype, channel);
  };
  for (int t = first; t < least(first + kMaxConvReach, span.count); ++t) {
    float sum = 0;
    for (int j = 0; j < p.taps && slot >= 0; ++j) sum += p.weight(channel, j) * input(t - reach + j * p.dilation);
    if (p.silu) sum = silu(sum);
    p.y(span.sequence, span.first + t, 0)[channel] =
        p.dtype == Dtype::kFloat16 ? Fp16::pack(sum, 0) : Bf16::pack(sum, 0);
  }
  if (first || slot < 0) return;
  auto save = [&](int target, int tokens) {
    for (int i = 0; i < reach; ++i) state(target)[i] = input(tokens - reach + i);  // from a later place, if the same
  };
  if (const Checkpoint marked = Checkpoint::of(p.checkpoints, span); marked.slot >= 0 && marked.slot != slot)
    save(marked.slot, marked.tokens);
  save(slot, span.count);
}

}  // namespace

void ngram_gate(const NgramGateParams& p, Stream stream) {
  const Grid grid = {
      .blocks = p.tokens * p.streams, .threads = kThreads, .shared_bytes = 128, .overlaps = Arch::kClusters};
  launch_kernel<gate_kernel>("ngram_gate", p, grid, stream);
}

void dilated_conv(const DilatedConvParams& p, Stream stream) {
  const int64_t tiles = Tiling<kMaxConvReach>{p.sequences}.tiles(p.sequences.is_ragged());
  const Grid grid = {
      .blocks = tiles * ceil_div(p.channels, kThreads), .threads = kThreads, .overlaps = Arch::kClusters};
  if (grid.blocks) launch_kernel<dilated_kernel>("causal_conv", p, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
