// A GEMV's epilogue, in two warps of its own, with a thread for each row.
//
// A lone warp runs an instruction in some five clocks, so a hundred of them cost a third of a hand-off. These warps
// fetch their operands and work out their addresses while the others multiply, and the others dequantize the next
// phase's weights while these publish.
#pragma once

#include "activations.cuh"
#include "megakernel/input.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

template <bool kOptions>
struct EpilogueThread {
  const Launch& launch;
  int thread, step = 0;

  NYBBLE_DEVICE Exchange exchange() const { return {launch, unsigned(step)}; }
  NYBBLE_DEVICE void record(const Task& task, Moment moment) const { record_moment(launch, task, moment, thread); }

  NYBBLE_DEVICE static bool is_sandwich(const Gemv& p) { return kOptions && p.prologue == Prologue::kSandwich; }
  NYBBLE_DEVICE float activation(float x) const { return kOptions && launch.options.gelu ? gelu(x) : silu(x); }
};

// RMSNorm's divisor, and the inverse of the gains.
NYBBLE_DEVICE float gemv_scale(const Gemv& p, bool is_sandwich, int lane) {
  const float inverse = inverse_of_gain(p.gain) * (Arch::kBf16 ? 1.0f : inverse_of_gain(input_gain(lane)));
  if (p.prologue != Prologue::kNorm && !is_sandwich) return inverse;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kWarps / 4; ++i) {
    const float4 four = reinterpret_cast<const float4*>(control().squares)[i * 32 + lane];
    total += (four.x + four.y) + (four.z + four.w);
  }
  return ptx::rsqrt(warp_sum(total) * ptx::reciprocal(p.columns) + p.eps) * inverse;
}

// A row's chunks, added in a fixed order.
class RowSum {
 public:
  NYBBLE_DEVICE RowSum(int batch, int row, int chunks)
      : first_(ptx::opaque((batch % 2 * kBatchChunks + (row >> 3) * chunks) * 8 + (row & 7))), chunks_(chunks) {}

  // With kScaled, each times the multiplier that lies kSelectedChunks after it.
  template <bool kScaled = false>
  NYBBLE_DEVICE float get() const {
    const float* sums = &control().sums[0][0][0] + first_;
    auto four = [&](int i) {
      auto one = [&](int j) {
        return i + j < chunks_ ? sums[8 * (i + j)] * (kScaled ? sums[8 * (i + j + kSelectedChunks)] : 1.0f) : 0.0f;
      };
      return (one(0) + one(1)) + (one(2) + one(3));
    };
    float sum = four(0);
#pragma unroll 1
    for (int i = 4; i < chunks_; i += 4) sum += four(i);
    return sum;
  }

 private:
  int first_, chunks_;
};

// Waits for the block's input, the first time, and then for a batch's sums.
NYBBLE_DEVICE void await_batch(const auto& self, const Task& task, int batch, float& scale) {
  if (batch == 0) {
    sync_with_epilogue();
    scale = ptx::opaque(gemv_scale(task.gemv, self.is_sandwich(task.gemv), self.thread % 32));
    self.record(task, Moment::kFed);
  }
  sync_with_epilogue();
}

// In a sum over selected experts, each chunk of a row has its own expert's multiplier.
NYBBLE_DEVICE void fetch_multipliers(const auto& self, const Gemv& p, int batch, int first_tile, int tiles) {
  const Chunks chunks(p);
  ptx::named_sync<3, kEpilogueThreads>();  // the other warp may still be reading sums
#pragma unroll 2
  for (int chunk = self.thread / 8; chunk < tiles * chunks.per_tile(); chunk += kEpilogueThreads / 8) {
    int place = chunks.place_in_tile(chunk);
    const int row = down_tile(p.selected, first_tile + chunks.tile_of(chunk), place) * 8 + self.thread % 8;
    control().sums[batch % 2][kSelectedChunks + chunk][self.thread % 8] =
        p.factors ? __ldg(&p.factors[row].multiplier) : 1.0f;
  }
}

template <Epilogue kEpilogue, bool kOptions>
NYBBLE_DEVICE void finish_gemv(const EpilogueThread<kOptions>& self, const Task& task) {
  using enum Epilogue;
  constexpr bool kAdds = kEpilogue == kResidual || kEpilogue == kSharedExpert || kEpilogue == kSelectedSum;
  constexpr bool kGates = kEpilogue == kSwiglu || kEpilogue == kSelectedSwiglu;
  const Gemv& p = task.gemv;
  if constexpr (kEpilogue >= kSelectedSwiglu) await_selection(self.launch, self.step, p.selected);
  float scale = 0;
#pragma unroll 1
  for (int batch = 0; batch * p.tiling.batch_tiles < task.range.count; ++batch) {
    const int done = batch * p.tiling.batch_tiles, row = (task.range.first + done) * 8 + self.thread;
    const int tiles = least<int>(p.tiling.batch_tiles, task.range.count - done);
    const int conv_rows = kEpilogue == kPublish && !self.is_sandwich(p) ? p.published.conv.conv_rows : 0;
    const bool live = self.thread < tiles * 8, convolved = kEpilogue == kPublish && live && row < conv_rows;
    const bool activated = row < p.published.activated_rows;
    auto conv_state = [&] { return self.launch.state + (p.published.conv.conv_state + (kTaps - 1) * row); };
    int stored_row = row, output = kGates ? (row >> 4 << 3) + (row & 7) : row, choice = 0;
    if constexpr (kEpilogue == kSelectedSwiglu) {
      const SelectedTile tile(p.selected, task.range.first + done);
      choice = tile.choice, stored_row = tile.in_stack(p.selected) * 8 + self.thread;
      output += choice * (p.selected.chunks * kChunkColumns - p.selected.width);
    }
    if constexpr (kEpilogue == kSelectedSum) fetch_multipliers(self, p, batch, task.range.first + done, tiles);
    const bool is_scaled = kEpilogue != kSelectedSum && live && p.factors;
    const float multiplier = is_scaled ? __ldg(&p.factors[stored_row].multiplier) : 1.0f;
    float4 past = {}, taps = {0.0f, 0.0f, 0.0f, 1.0f};
    if (kAdds && live) past.x = __ldcg(self.launch.residual + row);
    if (kOptions && (kEpilogue == kPublish || kEpilogue == kResidual) && !conv_rows && p.bias && live)
      past.x += __ldg(p.bias + row), taps.x = 1;
    if (convolved) {
      past = {__ldcg(conv_state()), __ldcg(conv_state() + 1), __ldcg(conv_state() + 2)};
      taps = __ldg(reinterpret_cast<const float4*>(p.taps) + row);
    }
    const RowSum sum(batch, self.thread, live ? Chunks(p).per_tile() : 0);
    const TaggedStore tagged_store = self.exchange().tagged_store(task.output, output);
    const float earlier = ptx::opaque(kAdds ? past.x : taps.x * past.x + taps.y * past.y + taps.z * past.z);

    await_batch(self, task, batch, scale);
    const float y = sum.get<kEpilogue == kSelectedSum>() * scale * multiplier;
    if constexpr (kGates) {
      const float up =
          __shfl_xor_sync(kAllLanes, y, 8) * (kEpilogue == kSwiglu ? 1.0f : control().selection.weights[choice]);
      if (live && !(self.thread & 8)) tagged_store.publish(self.activation(y) * up);
    } else if constexpr (kEpilogue == kSharedExpert) {
      if (live) self.launch.residual[row] = earlier + y * control().selection.shared_weight;
    } else if constexpr (kAdds) {
      if (live) tagged_store.publish(earlier + y), self.launch.residual[row] = earlier + y;
    } else {
      const float z = earlier + taps.w * y;
      if (live) tagged_store.publish(activated ? self.activation(z) : z);
      if (convolved) conv_state()[0] = past.y, conv_state()[1] = past.z, conv_state()[2] = y;
    }
  }
  // The next phase's batches may give a row to another thread.
  if constexpr (kAdds) ptx::named_sync<3, kEpilogueThreads>();
}

// The head has far more rows, so here a thread has several.
template <bool kOptions>
NYBBLE_DEVICE void finish_logits(const EpilogueThread<kOptions>& self, const Task& task) {
  const Gemv& p = task.gemv;
  const Launch& launch = self.launch;
  float scale = 0;
#pragma unroll 1
  for (int batch = 0; batch * p.tiling.batch_tiles < task.range.count; ++batch) {
    const int done = batch * p.tiling.batch_tiles, first = (task.range.first + done) * 8;
    const int rows = least(least<int>(p.tiling.batch_tiles, task.range.count - done) * 8, p.rows - first);
    auto multiplier = [&](int i) {
      const int row = self.thread + i * kEpilogueThreads;
      return row < rows && p.factors ? __ldg(&p.factors[first + row].multiplier) : 1.0f;
    };
    static_assert(kLogitRows == 4 * kEpilogueThreads);
    float4 multipliers = {multiplier(0), multiplier(1), multiplier(2), multiplier(3)};
    await_batch(self, task, batch, scale);
#pragma unroll 1
    for (int row = self.thread; row < rows; row += kEpilogueThreads) {
      float y = RowSum(batch, row, Chunks(p).per_tile()).get() * scale * multipliers.x;
      if (const float cap = launch.options.logit_cap; kOptions && cap) y = cap * fast_tanh(y * ptx::reciprocal(cap));
      launch.logits[first + row] = y;
      if (launch.all_logits) launch.all_logits[int64_t{self.step} * p.rows + first + row] = y;
      multipliers = {multipliers.y, multipliers.z, multipliers.w, 0.0f};
    }
  }
}

NYBBLE_DEVICE void finish(const auto& self, const Task& task) {
  switch (task.gemv.epilogue) {
    case Epilogue::kResidual:
      return finish_gemv<Epilogue::kResidual>(self, task);
    case Epilogue::kSwiglu:
      return finish_gemv<Epilogue::kSwiglu>(self, task);
    case Epilogue::kPublish:
      return finish_gemv<Epilogue::kPublish>(self, task);
    case Epilogue::kLogits:
      return finish_logits(self, task);
    case Epilogue::kSharedExpert:
      return finish_gemv<Epilogue::kSharedExpert>(self, task);
    case Epilogue::kSelectedSwiglu:
      return finish_gemv<Epilogue::kSelectedSwiglu>(self, task);
    case Epilogue::kSelectedSum:
      return finish_gemv<Epilogue::kSelectedSum>(self, task);
  }
}

}  // namespace nybble::megakernel
