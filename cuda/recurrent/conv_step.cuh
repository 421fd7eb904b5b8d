// The causal convolution for a batch that decodes: about one token for each of several sequences, and no drafts.
//
// The states are most of the bytes. Those of a thread's four channels are three pieces of 16 bytes, and its taps four.
#pragma once

#include "activations.cuh"
#include "formats/tiles.cuh"
#include "ptx/cluster.cuh"
#include "recurrent/recurrent.h"

namespace nybble::conv_step {

constexpr int kThreads = 128;

struct alignas(16) States {
  float at[4][kMaxConvTaps - 1];
};
struct alignas(16) Taps {
  float at[4][kMaxConvTaps];
};
struct alignas(8) Channels {
  uint32_t pairs[2];
};

inline bool suits(const ConvParams& p) {
  auto is_aligned = [](const void* data, int bytes, int64_t strides) {  // to four elements of so many bytes
    return (reinterpret_cast<uintptr_t>(data) | bytes * strides) % (4 * bytes) == 0;
  };
  const Sequences& sequences = p.sequences;
  const Strided& taps = p.weight;
  const bool decodes = sequences.count > 1 && sequences.tokens <= (sequences.is_ragged() ? sequences.count : 1);
  const bool has_packed_taps = p.taps == kMaxConvTaps && taps.dtype == Dtype::kFloat32 && taps.column_stride == 1 &&
                               taps.row_stride == kMaxConvTaps && !taps.leap && is_aligned(taps.data, 4, 0);
  return decodes && has_packed_taps && !p.drafts.data && !p.checkpoints.data && p.channels > 0 &&
         is_aligned(p.state.data, 4, p.state.stride | p.channels) &&
         is_aligned(p.x.data, 2, p.x.sequence_stride | p.x.token_stride) &&
         is_aligned(p.y.data, 2, p.y.sequence_stride | p.y.token_stride);
}

template <class T>
NYBBLE_DEVICE void convolve(const ConvParams& p, const Span& span, int channel) {
  const int slot = p.state.slot(span.sequence);
  if (span.count <= 0) return;  // an empty sequence, such as pads a batch, may name the slot of another
  auto* stored = reinterpret_cast<States*>(p.state.data + slot * p.state.stride) + channel / 4;
  const Taps taps = static_cast<const Taps*>(p.weight.data)[channel / 4];
  States past = {};
  if (slot >= 0) past = *stored;
#pragma unroll 1
  for (int token = span.first; token < span.first + span.count; ++token) {
    const Channels x = *reinterpret_cast<const Channels*>(p.x(span.sequence, token, 0) + channel);
    float y[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float window[] = {past.at[i][0], past.at[i][1], past.at[i][2],
                              T::value(x.pairs[i / 2] >> i % 2 * 16 & 0xffff)};
#pragma unroll
      for (int j = 0; j < kMaxConvTaps; ++j) y[i] += taps.at[i][j] * window[j];
      if (p.silu) y[i] = silu(y[i]);
      past.at[i][0] = window[1], past.at[i][1] = window[2], past.at[i][2] = window[3];
    }
    *reinterpret_cast<Channels*>(p.y(span.sequence, token, 0) + channel) =
        slot < 0 ? Channels{} : Channels{T::pack(y[0], y[1]), T::pack(y[2], y[3])};
  }
  if (slot >= 0) *stored = past;
}

}  // namespace nybble::conv_step

namespace nybble::NYBBLE_TIER {

template <class T>
__global__ void __launch_bounds__(conv_step::kThreads) conv_step_kernel(const __grid_constant__ ConvParams p) {
  const unsigned across = ceil_div(p.channels, 4 * conv_step::kThreads);
  const int channel = 4 * (blockIdx.x % across * conv_step::kThreads + threadIdx.x), sequence = blockIdx.x / across;
  ptx::follow_previous_kernel();
  if (channel >= p.channels) return;
  conv_step::convolve<T>(p, p.sequences.span(sequence), channel);
  // There are no more tokens than sequences, so one that no sequence has gets its zeros from that with its number.
  if (p.sequences.is_padding(sequence)) *reinterpret_cast<conv_step::Channels*>(p.y(0, sequence, 0) + channel) = {};
}

}  // namespace nybble::NYBBLE_TIER
