// The causal filter. A thread has two channels of a run of tokens, and all of its loads in flight at once.
#include "activations.cuh"
#include "formats/tiles.cuh"
#include "ptx/cluster.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kConvThreads = 128, kConvRun = 32, kPast = kMaxConvTaps - 1;

// Without kPaired, a thread has one channel, which needs no alignment.
template <class T, bool kPaired>
__global__ void __launch_bounds__(kConvThreads) conv_kernel(const __grid_constant__ ConvParams p) {
  using Word = std::conditional_t<kPaired, uint32_t, uint16_t>;
  constexpr int kWidth = 1 + kPaired;
  const unsigned across = ceil_div(p.channels, kWidth * kConvThreads), runs = ceil_div(p.tokens, kConvRun);
  const int channel = (blockIdx.x % across * kConvThreads + threadIdx.x) * kWidth;
  const int first = blockIdx.x / across % runs * kConvRun, sequence = blockIdx.x / across / runs;
  const int unused = kMaxConvTaps - p.taps;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (channel >= p.channels) return;

  // Pointers step from token to token, since an address of 64 bits takes twenty instructions from scratch.
  const uint16_t* x = p.x(sequence, first - kPast, 0) + channel;
  uint16_t* out = p.y(sequence, first, 0) + channel;
  auto load = [](const uint16_t* from) -> uint32_t { return *reinterpret_cast<const Word*>(from); };
  auto value = [](uint32_t word, int i) { return T::value(word >> 16 * i & 0xffff); };
  uint32_t words[kPast + kConvRun];
#pragma unroll
  for (int i = 0; i < kPast + kConvRun; ++i, x += p.x.token_stride)
    words[i] = (first || i >= kPast) && i - kPast < p.tokens - first ? load(x) : 0;

  auto history = [&](int i) {
    return p.history + (int64_t{sequence} * p.channels + channel + i) * p.history_stride - unused;
  };
  float taps[kWidth][kMaxConvTaps] = {}, past[kWidth][kPast] = {}, next[kWidth][kPast] = {};
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
#pragma unroll
    for (int j = 0; j < kMaxConvTaps; ++j) {
      if (j < unused) continue;
      taps[i][j] = load_float(p.weight, p.weight_dtype,
                              (channel + i) * p.weight_strides[0] + (j - unused) * p.weight_strides[1]);
      if (j == kPast) continue;
      past[i][j] = first ? value(words[j], i) : history(i)[j];
      if (const int token = p.tokens + j - kPast; !first)
        next[i][j] = token < 0 ? history(i)[token + kPast] : value(load(p.x(sequence, token, 0) + channel), i);
    }
  }
  // The thread that has read the history replaces it, since no other could know when that is safe. A store among the
  // loads would make each wait for the one before.
#pragma unroll
  for (int n = 0; n < kWidth * kPast; ++n)
    if (!first && n % kPast >= unused) history(n / kPast)[n % kPast] = next[n / kPast][n % kPast];

#pragma unroll
  for (int t = 0; t < kConvRun; ++t, out += p.y.token_stride) {
    float y[2] = {};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
#pragma unroll
      for (int j = 0; j < kMaxConvTaps; ++j)
        if (j >= unused) y[i] += taps[i][j] * (t + j < kPast ? past[i][(t + j) % kPast] : value(words[t + j], i));
      if (p.silu) y[i] = silu(y[i]);
    }
    if (t < p.tokens - first) *reinterpret_cast<Word*>(out) = T::pack(y[0], y[1]);
  }
}

template <class T>
void launch_conv(const ConvParams& p, Stream stream) {
  auto is_paired = [](const auto& a) {
    return (reinterpret_cast<uintptr_t>(a.data) / 2 | a.sequence_stride | a.token_stride) % 2 == 0;
  };
  const bool paired = is_paired(p.x) && is_paired(p.y) && p.channels % 2 == 0;
  const int64_t across = ceil_div(p.channels, kConvThreads << paired);
  const Grid grid = {.blocks = across * ceil_div(p.tokens, kConvRun) * p.sequences,
                     .threads = kConvThreads,
                     .overlaps = Arch::kClusters};
  if (!grid.blocks) return;
  if (paired) return launch_kernel<conv_kernel<T, true>>("causal_conv", p, grid, stream);
  launch_kernel<conv_kernel<T, false>>("causal_conv", p, grid, stream);
}

}  // namespace

void causal_conv(const ConvParams& p, Stream stream) {
  p.dtype == Dtype::kFloat16 ? launch_conv<Fp16>(p, stream) : launch_conv<Bf16>(p, stream);
}

}  // namespace nybble::NYBBLE_TIER
