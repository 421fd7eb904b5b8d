// The causal convolution. A thread has two channels of a run of tokens, and all of its loads in flight at once.
//
// Only a sequence's first run reads its state, so the same threads replace it: no others could know when that is safe.
#include "activations.cuh"
#include "formats/tiles.cuh"
#include "ptx/cluster.cuh"
#include "recurrent/conv_step.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kConvThreads = 128, kLongRun = 32, kShortRun = kMaxDrafts, kPast = kMaxConvTaps - 1;

// The inputs before some token, oldest first, for each of a thread's channels.
template <int kWidth>
struct Window {
  float at[kPast][kWidth] = {};

  NYBBLE_DEVICE void push(auto input) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) at[0][i] = at[1][i], at[1][i] = at[2][i], at[2][i] = input(i);
  }

  // Calls visit(own value, stored value). With fewer than kMaxConvTaps taps, the oldest inputs have no place.
  NYBBLE_DEVICE void with_slot(const ConvParams& p, int slot, int channel, auto visit) {
    const int stored = p.taps - 1;
    float* state = p.state.data + slot * p.state.stride + channel * stored - (kPast - stored);
#pragma unroll
    for (int n = 0; n < kWidth * kPast; ++n)
      if (slot >= 0 && n % kPast >= kPast - stored)
        visit(at[n % kPast][n / kPast], state[n / kPast * stored + n % kPast]);
  }
};

// Without kPaired, a thread has one channel, which needs no alignment.
template <class T, bool kPaired, int kRun>
class Run {
  using Word = std::conditional_t<kPaired, uint32_t, uint16_t>;
  static constexpr int kWidth = 1 + kPaired;

 public:
  NYBBLE_DEVICE Run(const ConvParams& p, const Span& span, int channel)
      : p_(p), span_(span), channel_(channel), first_(span.tile * kRun), slot_(p.state.slot(span.sequence)) {}

  NYBBLE_DEVICE void run() {
    if (first_ && first_ >= span_.count) return;
    // Pointers step from token to token, since an address of 64 bits takes twenty instructions from scratch.
    const uint16_t* x = input(first_ - kPast);
#pragma unroll
    for (int i = 0; i < kPast + kRun; ++i, x += p_.x.token_stride)
      words_[i] = (first_ || i >= kPast) && i - kPast < span_.count - first_ ? load(x) : 0;
    const int unused = kMaxConvTaps - p_.taps;
    float taps[kMaxConvTaps][kWidth] = {};
#pragma unroll
    for (int n = 0; n < kMaxConvTaps * kWidth; ++n)
      if (n / kWidth >= unused) taps[n / kWidth][n % kWidth] = p_.weight(channel_ + n % kWidth, n / kWidth - unused);

    Window<kWidth> past;
#pragma unroll
    for (int j = 0; j < kPast; ++j) past.push([&](int i) { return value(words_[j], i); });
    if (!first_ && slot_ >= 0) past = exchange_state();

    uint16_t* out = p_.y(span_.sequence, span_.first + first_, 0) + channel_;
#pragma unroll
    for (int t = 0; t < kRun; ++t, out += p_.y.token_stride) {
      float y[2] = {};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
#pragma unroll
        for (int j = 0; j < kMaxConvTaps; ++j)
          if (j >= unused) y[i] += taps[j][i] * (t + j < kPast ? past.at[(t + j) % kPast][i] : value(words_[t + j], i));
        if (p_.silu) y[i] = silu(y[i]);
      }
      if (t < span_.count - first_) *reinterpret_cast<Word*>(out) = slot_ < 0 ? 0 : T::pack(y[0], y[1]);
    }
  }

  NYBBLE_DEVICE static void clear_padding(const ConvParams& p, int tile, int channel) {
    if (!p.sequences.is_ragged()) return;
    const int begin = p.sequences.offsets.clamped(0), end = p.sequences.offsets.clamped(p.sequences.count);
    if (tile * kRun >= begin && (tile + 1) * kRun <= end) return;
#pragma unroll 1
    for (int token = tile * kRun; token < least((tile + 1) * kRun, p.sequences.tokens); ++token)
      if (token < begin || token >= end) *reinterpret_cast<Word*>(p.y(0, token, 0) + channel) = 0;
  }

 private:
  NYBBLE_DEVICE static uint32_t load(const uint16_t* from) { return *reinterpret_cast<const Word*>(from); }
  NYBBLE_DEVICE static float value(uint32_t word, int i) { return T::value(word >> 16 * i & 0xffff); }
  NYBBLE_DEVICE const uint16_t* input(int token) const {
    return p_.x(span_.sequence, span_.first + token, 0) + channel_;
  }

  NYBBLE_DEVICE Window<kWidth> after(Window<kWidth> window, int tokens) const {
#pragma unroll
    for (int token = tokens - kPast; token < tokens; ++token)
      if (token >= 0) window.push([word = load(input(token))](int i) { return value(word, i); });
    return window;
  }

  // Returns the inputs before the sequence's first token. All loads come first, since each would wait for a store.
  NYBBLE_DEVICE Window<kWidth> exchange_state() const {
    Window<kWidth> past;
    past.with_slot(p_, slot_, channel_, [](float& own, float stored) { own = stored; });
    float* drafts = p_.drafts.data + slot_ * p_.drafts.stride + channel_ * p_.draft_count;
    const int accepted = p_.accepted.data ? p_.accepted.clamped(span_.sequence) : 0;
#pragma unroll 1
    for (int t = 0; t < accepted; ++t) past.push([&](int i) { return drafts[i * p_.draft_count + t]; });
    Window<kWidth> last = p_.drafts.data ? past : after(past, span_.count);

    auto store = [](float own, float& stored) { stored = own; };
    if (const Checkpoint marked = Checkpoint::of(p_.checkpoints, span_); marked.slot >= 0)
      after(past, marked.tokens).with_slot(p_, marked.slot, channel_, store);
    // An empty sequence, such as pads a batch, may name the slot of another.
    last.with_slot(p_, span_.count > 0 || accepted ? slot_ : -1, channel_, store);
#pragma unroll
    for (int n = 0; n < kMaxDrafts * kWidth; ++n)
      if (n / kWidth < least(p_.draft_count, span_.count))
        drafts[n % kWidth * p_.draft_count + n / kWidth] = value(words_[kPast + n / kWidth], n % kWidth);
    return past;
  }

  const ConvParams& p_;
  Span span_;
  int channel_, first_, slot_;
  uint32_t words_[kPast + kRun];
};

template <class T, bool kPaired, int kRun>
__global__ void __launch_bounds__(kConvThreads) conv_kernel(const __grid_constant__ ConvParams p) {
  const unsigned across = ceil_div(p.channels, kConvThreads << kPaired);
  const int channel = (blockIdx.x % across * kConvThreads + threadIdx.x) << kPaired, tile = blockIdx.x / across;
  ptx::follow_previous_kernel();
  const Span span = Tiling<kRun>{p.sequences}.locate(tile);
  if (channel >= p.channels) return;
  if (p.sequences.count) Run<T, kPaired, kRun>(p, span, channel).run();
  Run<T, kPaired, kRun>::clear_padding(p, tile, channel);
}

template <class T, int kRun>
void launch_conv(const ConvParams& p, Stream stream) {
  auto is_paired = [](const auto& a) {
    return (reinterpret_cast<uintptr_t>(a.data) / 2 | a.sequence_stride | a.token_stride) % 2 == 0;
  };
  const bool paired = is_paired(p.x) && is_paired(p.y) && p.channels % 2 == 0;
  const int64_t tiles = Tiling<kRun>{p.sequences}.tiles(p.sequences.is_ragged());
  const Grid grid = {tiles * ceil_div(p.channels, kConvThreads << paired), kConvThreads, 0, 1, false, Arch::kClusters};
  if (!grid.blocks) return;
  if (paired) return launch_kernel<conv_kernel<T, true, kRun>>("causal_conv", p, grid, stream);
  launch_kernel<conv_kernel<T, false, kRun>>("causal_conv", p, grid, stream);
}

}  // namespace

void causal_conv(const ConvParams& p, Stream stream) {
  if (conv_step::suits(p)) {
    const int64_t blocks = int64_t{p.sequences.count} * ceil_div(p.channels, 4 * conv_step::kThreads);
    const Grid grid = {.blocks = blocks, .threads = conv_step::kThreads, .overlaps = Arch::kClusters};
    return visit_half(p.dtype, [&]<class T>(T) { launch_kernel<conv_step_kernel<T>>("causal_conv", p, grid, stream); });
  }
  const bool is_short = p.sequences.tokens <= int64_t{kShortRun} * (p.sequences.is_ragged() ? p.sequences.count : 1);
  visit_half(p.dtype, [&]<class T>(T) {
    is_short ? launch_conv<T, kShortRun>(p, stream) : launch_conv<T, kLongRun>(p, stream);
  });
}

}  // namespace nybble::NYBBLE_TIER
