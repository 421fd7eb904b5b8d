// A GEMV's input, from the exchange into shared memory. Every block gathers and normalizes all of it for itself,
// which saves a hand-off.
#pragma once

#include "megakernel/chunks.cuh"
#include "megakernel/consumer.cuh"
#include "ptx/convert.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

// Four neighboring columns, at the input_index of the first.
NYBBLE_DEVICE void land(uint32_t* to, const float (&x)[4], float& peak) {
  to[0] = ptx::pack_bf16(x[0], x[1]), to[4] = ptx::pack_bf16(x[2], x[3]);
  peak = fmaxf(peak, fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3]))));
}

NYBBLE_DEVICE void note_peak(const Consumer& self, float peak) {
  if constexpr (!Arch::kBf16) {
    if (peak = warp_max(peak); self.lane == 0) control().peaks[self.warp] = peak;
  }
}

// Each thread has kDepth tagged loads in flight. RMSNorm's divisor is one number, so it is left for the epilogue.
template <Prologue kPrologue, int kDepth>
NYBBLE_DEVICE void gather_input(const Consumer& self, const Task& task, uint16_t* input) {
  const Gemv& p = task.gemv;
  const unsigned columns = p.columns, padded = round_up<unsigned>(columns, kChunkColumns);
  auto* own = reinterpret_cast<uint32_t*>(input + input_index(self.lane * 4));
  const bool normed = kPrologue == Prologue::kNorm || (kPrologue == Prologue::kGated && p.norm);
  float squares = 0, peak = 0;
  for (unsigned base = self.warp * 128; base < padded; base += kDepth * kConsumers * 4) {
    auto column = [&](int i) { return base + i * kConsumers * 4 + self.lane * 4; };
    TaggedLoad<4> in[kDepth];
    float4 factors[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      bool wanted = column(i) < columns;
      if constexpr (kPrologue == Prologue::kSelected) {
        const int stride = p.selected.chunks * kChunkColumns;
        wanted &= column(i) - small_quotient(column(i), stride) * stride < p.selected.width;
      }
      in[i] = self.exchange().expect<4>(task.input, column(i), wanted);
      factors[i] = normed && wanted ? __ldg(reinterpret_cast<const float4*>(p.norm + column(i))) : float4{1, 1, 1, 1};
      if constexpr (kPrologue == Prologue::kGated) {  // the gate comes first, and need not keep its registers
        auto gate = self.exchange().expect<4>(task.side, column(i), wanted);
        self.exchange().await(gate);
        factors[i].x *= gate[0], factors[i].y *= gate[1], factors[i].z *= gate[2], factors[i].w *= gate[3];
      }
    }
    self.exchange().await(in);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      float x[4] = {in[i][0], in[i][1], in[i][2], in[i][3]}, scale = 1;
      if (normed) {
        const float sum = x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
        squares += sum;
        if constexpr (kPrologue == Prologue::kGated)
          scale = ptx::rsqrt(warp_sum_of(sum, p.norm_width / 4) * ptx::reciprocal(p.norm_width) + p.eps);
      }
      if (normed || kPrologue == Prologue::kGated)
        x[0] *= factors[i].x, x[1] *= factors[i].y, x[2] *= factors[i].z, x[3] *= factors[i].w;
      if constexpr (kPrologue == Prologue::kGated) {
#pragma unroll
        for (int j = 0; j < 4; ++j) x[j] = column(i) < columns ? x[j] * scale : 0.0f;
      }
      if (column(i) < padded) land(own + (base + i * kConsumers * 4) / 2, x, peak);
    }
  }
  if constexpr (kPrologue == Prologue::kNorm) control().squares[self.thread] = squares;
  note_peak(self, peak);
}

// A norm after a branch needs the whole of it, which the blocks that make it do not have. So every reader adds it to
// the stream for itself, and one publishes the sum for the next such prologue. While the block sums the branch's
// squares, both terms wait in shared memory, after the place where the input lands.
NYBBLE_DEVICE void gather_sandwich(const Consumer& self, const Task& task, uint16_t* input) {
  const Gemv& p = task.gemv;
  const unsigned columns = round_up<unsigned>(p.columns, 4), padded = round_up<unsigned>(columns, kChunkColumns);
  auto* terms = reinterpret_cast<float4*>(input + padded);
  auto weights = [&](unsigned at, bool wanted) {
    return wanted ? __ldg(reinterpret_cast<const float4*>(p.norm + at)) : float4{};
  };
  float squares = 0, peak = 0;
#pragma unroll 1
  for (unsigned base = self.warp * 128; base < padded; base += kConsumers * 4) {
    const unsigned column = base + self.lane * 4;
    const float4 w = weights(columns + column, column < columns);
    auto r = self.exchange().expect<4>(task.side, column, column < columns);
    self.exchange().await(r);  // it has long been there
    terms[column / 4] = {r[0], r[1], r[2], r[3]};
    auto b = self.exchange().expect<4>(task.input, column, column < columns);
    self.exchange().await(b);
    terms[(padded + column) / 4] = {b[0] * w.x, b[1] * w.y, b[2] * w.z, b[3] * w.w};
    squares += b[0] * b[0] + b[1] * b[1] + b[2] * b[2] + b[3] * b[3];
  }
  if (squares = warp_sum(squares); self.lane == 0) control().branch_squares[self.warp] = squares;
  float4 w = weights(self.thread * 4, self.thread * 4 < columns);
  self.sync();
  const float total = warp_sum(control().branch_squares[self.lane % kWarps], kWarps);
  const float scale = ptx::rsqrt(total * ptx::reciprocal(p.columns) + p.eps);

  squares = 0;
#pragma unroll 1
  for (unsigned base = self.warp * 128; base < padded; base += kConsumers * 4) {
    const unsigned column = base + self.lane * 4;
    const float4 r = terms[column / 4], b = terms[(padded + column) / 4];
    const float x[4] = {r.x + b.x * scale, r.y + b.y * scale, r.z + b.z * scale, r.w + b.w * scale};
    if (task.range.first == 0 && p.published.stream.tag && column < columns) {
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy)
        self.exchange().publish_copy(p.published.stream, copy, column, x[0], x[1], x[2], x[3]);
    }
    squares += x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
    land(reinterpret_cast<uint32_t*>(input + input_index(column)), {x[0] * w.x, x[1] * w.y, x[2] * w.z, x[3] * w.w},
         peak);
    w = weights(column + kConsumers * 4, column + kConsumers * 4 < columns);
  }
  control().squares[self.thread] = squares;
  note_peak(self, peak);
}

// The power of two that a GEMV's input carries.
NYBBLE_DEVICE float input_gain(int lane) {
  if constexpr (Arch::kBf16) return 1;
  return gain_for_fp16(warp_max(control().peaks[lane % kWarps], kWarps));
}

// Activations outgrow fp16 in many models that were trained in bf16. So they land as bf16 on every tier, and where the
// tensor cores lack that, they are scaled to fit once the largest is known.
NYBBLE_DEVICE void fit_to_fp16(const Consumer& self, uint16_t* input, int columns) {
  self.sync();
  const float gain = input_gain(self.lane);
  auto* pairs = reinterpret_cast<uint32_t*>(input);
#pragma unroll 1
  for (int i = self.thread; i < round_up(columns, kChunkColumns) / 2; i += kConsumers)
    pairs[i] = Fp16::pack(Bf16::value(pairs[i] & 0xffff) * gain, Bf16::value(pairs[i] >> 16) * gain);
}

// A weight with its own order of columns gets a second copy of the input, in the second half of its memory.
NYBBLE_DEVICE uint8_t* ordered_input(const Consumer& self, const Gemv& p) {
  return input_memory() + (p.order ? self.launch.input_bytes >> 1 : 0);
}

template <bool kOptions>
NYBBLE_DEVICE void receive_input(const Consumer& self, const Task& task) {
  const Gemv& p = task.gemv;
  const bool is_in_order = !p.order;
  auto* landing = reinterpret_cast<uint16_t*>(input_memory());
  if (p.prologue == Prologue::kNorm) {
    gather_input<Prologue::kNorm, 1>(self, task, landing);
  } else if (p.prologue == Prologue::kPlain) {
    gather_input<Prologue::kPlain, 2>(self, task, landing);
  } else if (p.prologue == Prologue::kGated) {
    gather_input<Prologue::kGated, 1>(self, task, landing);
  } else if (kOptions && p.prologue == Prologue::kSandwich) {
    gather_sandwich(self, task, landing);
  } else {
    gather_input<Prologue::kSelected, 2>(self, task, landing);
  }
  if constexpr (!Arch::kBf16) fit_to_fp16(self, landing, p.columns);
  if (is_in_order) return;
  self.sync();
  auto* input = reinterpret_cast<uint16_t*>(ordered_input(self, p));
  const int stored = p.blocks * Codes::kColumns;
#pragma unroll 1
  for (int i = self.thread; i < round_up(stored, kChunkColumns); i += kConsumers) {
    const int column = i < stored ? __ldg(p.order + i) : -1;
    input[input_index(i)] = column < 0 ? 0 : landing[input_index(column)];
  }
}

}  // namespace nybble::megakernel
