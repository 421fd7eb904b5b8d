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

NYBBLE_DEVICE float sum_of_squares(const auto& x) {
  return fmaf(x[3], x[3], fmaf(x[2], x[2], fmaf(x[1], x[1], x[0] * x[0])));
}

// For the epilogue, from the thread that has columns 4 * `place` and on. Several tokens have room only for the sums of
// four threads, which is how the epilogue of one token begins.
template <class V>
NYBBLE_DEVICE void note_squares(int token, int place, float squares) {
  if constexpr (V::kSeveral) {
    squares += __shfl_xor_sync(kAllLanes, squares, 1), squares += __shfl_xor_sync(kAllLanes, squares, 2);
    if (place % 4 == 0) control().quad_squares[token][place / 4 % 32][place / 128] = squares;
  } else {
    control().squares[place] = squares;
  }
}

// A thread's first poll of an input that is to be normalized. Sixteen warps take longer to dequantize their first
// chunks than the input takes to come, so the poll goes out when they are half done, and is back when they finish.
struct EarlyPoll {
  uint32_t words[4] = {};
  float4 factors = {};
  bool is_made = false;

  NYBBLE_DEVICE void make(const Consumer& self, const Task& task) {
    const Gemv& p = task.gemv;
    if (p.prologue != Prologue::kNorm || (self.warp + 1) * 128 > p.columns) return;
    const int column = ptx::opaque(threadIdx.x) * 4;
    ptx::load_relaxed(words, self.exchange().expect<4>(task.input, column).from);
    factors = __ldg(reinterpret_cast<const float4*>(p.norm + column)), is_made = true;
  }
};

// Each thread has kDepth tagged loads in flight: of as many tokens from `first` on, or else of one token's columns.
// RMSNorm's divisor is one number, so it is left for the epilogue.
template <class V, Prologue kPrologue, int kDepth>
NYBBLE_DEVICE void gather_tokens(const Consumer& self, const Task& task, uint16_t* input, int first, int warp,
                                 const EarlyPoll& early) {
  constexpr int kOwnTokens = V::kSeveral ? kDepth : 1, kStride = kConsumers * 4;
  constexpr bool kGated = kPrologue == Prologue::kGated;
  const Gemv& p = task.gemv;
  const unsigned columns = p.columns, padded = round_up<unsigned>(columns, kChunkColumns);
  auto* own = reinterpret_cast<uint32_t*>(input + first * padded + input_index(self.lane * 4));
  const bool normed = kPrologue == Prologue::kNorm || (kGated && p.norm);
  auto is_live = [&](int i) { return i % kOwnTokens == 0 || first + i < task.tokens; };
  float squares[kOwnTokens] = {}, peak = 0;
#pragma unroll 1
  for (unsigned base = warp * 128; base < padded; base += kDepth / kOwnTokens * kStride) {
    auto span = [&](int i) { return base + i / kOwnTokens * kStride; };
    auto column = [&](int i) { return span(i) + self.lane * 4; };
    const Exchange exchange = self.exchange(first);
    TaggedLoad<4> in[kDepth], gates[kDepth];
    float4 factors[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (V::kSeveral && i) {
        in[i] = of_later_token(in[0], i, is_live(i)), factors[i] = factors[0];
        if constexpr (kGated) gates[i] = of_later_token(gates[0], i, is_live(i));
        continue;
      }
      bool wanted = column(i) < columns;
      if constexpr (kPrologue == Prologue::kSelected) {
        const int stride = p.selected.chunks * kChunkColumns;
        wanted &= column(i) - small_quotient(column(i), stride) * stride < p.selected.width;
      }
      in[i] = exchange.expect<4>(task.input, column(i), wanted);
      if (early.is_made && base < kStride) {
#pragma unroll
        for (int j = 0; j < 4; ++j) in[i].words[j] = early.words[j];
        factors[i] = early.factors;
      } else {
        factors[i] = normed && wanted ? __ldg(reinterpret_cast<const float4*>(p.norm + column(i))) : float4{1, 1, 1, 1};
      }
      if constexpr (kGated) gates[i] = exchange.expect<4>(task.side, column(i), wanted);
    }
    if constexpr (kGated) {  // the gate comes first, and need not keep its registers
      if constexpr (V::kSeveral) poll(in);
      exchange.await(gates);
#pragma unroll
      for (int i = 0; i < kDepth; ++i)
        factors[i] = {factors[i].x * gates[i][0], factors[i].y * gates[i][1], factors[i].z * gates[i][2],
                      factors[i].w * gates[i][3]};
    }
    exchange.await(in);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      float x[4] = {in[i][0], in[i][1], in[i][2], in[i][3]}, scale = 1;
      if (normed) {
        const float sum = sum_of_squares(x);
        squares[i % kOwnTokens] += sum;
        if constexpr (kGated)
          scale = ptx::rsqrt(fmaf(warp_sum_of(sum, p.norm_width / 4), ptx::reciprocal(p.norm_width), p.eps));
      }
      if (normed || kGated) x[0] *= factors[i].x, x[1] *= factors[i].y, x[2] *= factors[i].z, x[3] *= factors[i].w;
      if constexpr (kGated) {
#pragma unroll
        for (int j = 0; j < 4; ++j) x[j] = column(i) < columns ? x[j] * scale : 0.0f;
      }
      if (column(i) < padded && is_live(i)) land(own + (i % kOwnTokens * padded + span(i)) / 2, x, peak);
    }
  }
#pragma unroll
  for (int i = 0; i < kOwnTokens * (kPrologue == Prologue::kNorm); ++i)
    note_squares<V>(first + i, V::kSeveral ? warp * 32 + self.lane : self.thread, squares[i]);
  note_peak(self, peak);
}

// A narrow input keeps only half of the warps busy, so the halves swap for the next tokens.
template <class V, Prologue kPrologue, int kDepth>
NYBBLE_DEVICE void gather_input(const Consumer& self, const Task& task, uint16_t* input, const EarlyPoll& early = {}) {
  if constexpr (!V::kSeveral) {
    gather_tokens<V, kPrologue, kDepth>(self, task, input, 0, self.warp, early);
  } else {
    constexpr int kAtOnce = kPrologue == Prologue::kNorm ? 2 : 4;
#pragma unroll 1
    for (int first = 0, warp = self.warp; first < task.tokens; first += kAtOnce, warp ^= kWarps / 2)
      gather_tokens<V, kPrologue, kAtOnce>(self, task, input, first, warp, {});
  }
}

// A norm after a branch needs the whole of it, which the blocks that make it do not have. So every reader adds it to
// the stream for itself, and one publishes the sum for the next such prologue. While the block sums the branch's
// squares, both terms wait in shared memory, after the place where the input lands.
template <class V>
NYBBLE_DEVICE void gather_sandwich(const Consumer& self, const Task& task, uint16_t* input, int token) {
  const Gemv& p = task.gemv;
  const unsigned columns = round_up<unsigned>(p.columns, 4), padded = round_up<unsigned>(columns, kChunkColumns);
  auto* terms = reinterpret_cast<float4*>(input + tokens_of<V>(task) * padded);
  auto weights = [&](unsigned at, bool wanted) {
    return wanted ? __ldg(reinterpret_cast<const float4*>(p.norm + at)) : float4{};
  };
  float squares = 0, peak = 0;
#pragma unroll 1
  for (unsigned base = self.warp * 128; base < padded; base += kConsumers * 4) {
    const unsigned column = base + self.lane * 4;
    const float4 w = weights(columns + column, column < columns);
    auto r = self.exchange(token).expect<4>(task.side, column, column < columns);
    self.exchange().await(r);  // it has long been there
    terms[column / 4] = {r[0], r[1], r[2], r[3]};
    auto b = self.exchange(token).expect<4>(task.input, column, column < columns);
    self.exchange().await(b);
    terms[(padded + column) / 4] = {b[0] * w.x, b[1] * w.y, b[2] * w.z, b[3] * w.w};
    squares += sum_of_squares(b);
  }
  if (squares = warp_sum(squares); self.lane == 0) control().branch_squares[token % 2][self.warp] = squares;
  float4 w = weights(self.thread * 4, self.thread * 4 < columns);
  self.sync();
  const float total = warp_sum(control().branch_squares[token % 2][self.lane % kWarps], kWarps);
  const float scale = ptx::rsqrt(fmaf(total, ptx::reciprocal(p.columns), p.eps));

  squares = 0;
#pragma unroll 1
  for (unsigned base = self.warp * 128; base < padded; base += kConsumers * 4) {
    const unsigned column = base + self.lane * 4;
    const float4 r = terms[column / 4], b = terms[(padded + column) / 4];
    const float x[4] = {fmaf(b.x, scale, r.x), fmaf(b.y, scale, r.y), fmaf(b.z, scale, r.z), fmaf(b.w, scale, r.w)};
    if (task.range.first == 0 && p.published.stream.tag && column < columns) {
#pragma unroll
      for (int copy = 0; copy < self.exchange().copies(); ++copy)
        self.exchange(token).publish_copy(p.published.stream, copy, column, x[0], x[1], x[2], x[3]);
    }
    squares += sum_of_squares(x);
    land(reinterpret_cast<uint32_t*>(input + token * padded + input_index(column)),
         {x[0] * w.x, x[1] * w.y, x[2] * w.z, x[3] * w.w}, peak);
    w = weights(column + kConsumers * 4, column + kConsumers * 4 < columns);
  }
  note_squares<V>(token, self.thread, squares);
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

// The columns from one token's input to the next, where the tensor cores read them.
NYBBLE_DEVICE int input_stride(const Gemv& p) { return p.tiling.tile_chunks * kChunkColumns; }

// With several tokens, some prologues need the registers in which the others leave a dequantized chunk.
template <class V>
NYBBLE_DEVICE bool precedes_chunks(Prologue prologue) {
  return V::kSeveral && prologue != Prologue::kPlain && prologue != Prologue::kNorm;
}

template <class V, bool kPrecedesChunks>
NYBBLE_DEVICE void receive_input(const Consumer& self, const Task& task, const EarlyPoll& early) {
  const Gemv& p = task.gemv;
  const bool is_in_order = !p.order;
  auto* landing = reinterpret_cast<uint16_t*>(input_memory());
  auto is = [&](Prologue prologue) {
    return precedes_chunks<V>(prologue) == kPrecedesChunks && p.prologue == prologue;
  };
  if (is(Prologue::kNorm)) {
    gather_input<V, Prologue::kNorm, 1>(self, task, landing, early);
  } else if (is(Prologue::kPlain)) {
    gather_input<V, Prologue::kPlain, 2>(self, task, landing);
  } else if (is(Prologue::kGated)) {
    gather_input<V, Prologue::kGated, 1>(self, task, landing);
  } else if (V::kOptions && is(Prologue::kSandwich)) {
#pragma unroll 1
    for (int token = 0; token < tokens_of<V>(task); ++token) gather_sandwich<V>(self, task, landing, token);
  } else if constexpr (!V::kSeveral) {
    gather_input<V, Prologue::kSelected, 2>(self, task, landing);
  }
  if constexpr (!Arch::kBf16) fit_to_fp16(self, landing, p.columns);
  if (V::kSeveral ? !p.order : is_in_order) return;  // reading it early takes two registers
  self.sync();
  auto* input = reinterpret_cast<uint16_t*>(ordered_input(self, p));
  const int stored = p.blocks * Codes::kColumns, padded = round_up(p.columns, kChunkColumns);
#pragma unroll 1
  for (int i = self.thread; i < input_stride(p); i += kConsumers) {
    const int column = i < stored ? __ldg(p.order + i) : -1;
#pragma unroll 1
    for (int token = 0; token < tokens_of<V>(task); ++token)
      input[token * input_stride(p) + input_index(i)] = column < 0 ? 0 : landing[token * padded + input_index(column)];
  }
}

}  // namespace nybble::megakernel
