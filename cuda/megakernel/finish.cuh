// A product's epilogue, in two warps of its own, with a thread for each row.
//
// A lone warp runs an instruction in some five clocks, so a hundred of them cost a third of a hand-off. These warps
// fetch their operands and work out their addresses while the others multiply, and the others decode the next phase's
// weights while these publish.
#pragma once

#include "activations.cuh"
#include "megakernel/input.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

struct Finisher {
  const Launch& launch;
  int thread, step = 0;

  NYBBLE_DEVICE Exchange exchange() const { return {launch, unsigned(step)}; }
  NYBBLE_DEVICE void record(const Task& task, Moment moment) const { record_moment(launch, task, moment, thread); }
};

// RMSNorm's divisor, and the inverse of the gains.
NYBBLE_DEVICE float product_scale(const Product& p, int lane) {
  const float inverse = inverse_of_gain(p.gain) * (Arch::kBf16 ? 1.0f : inverse_of_gain(input_gain(lane)));
  if (p.prologue != Prologue::kNorm) return inverse;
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

  // With kScaled, each times the multiplier that lies kPickedChunks after it.
  template <bool kScaled = false>
  NYBBLE_DEVICE float get() const {
    const float* sums = &control().sums[0][0][0] + first_;
    auto four = [&](int i) {
      auto one = [&](int j) {
        return i + j < chunks_ ? sums[8 * (i + j)] * (kScaled ? sums[8 * (i + j + kPickedChunks)] : 1.0f) : 0.0f;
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
NYBBLE_DEVICE void await_batch(const Finisher& self, const Task& task, int batch, float& scale) {
  if (batch == 0) {
    sync_with_finishers();
    scale = ptx::opaque(product_scale(task.product, self.thread % 32));
    self.record(task, Moment::kFed);
  }
  sync_with_finishers();
}

// In a sum over picks, each chunk of a row has its own expert's multiplier.
NYBBLE_DEVICE void fetch_multipliers(const Finisher& self, const Product& p, int batch, int first_tile, int tiles) {
  const Chunks chunks(p);
  ptx::named_sync<3, kFinishers>();  // the other warp may still be reading sums
#pragma unroll 2
  for (int chunk = self.thread / 8; chunk < tiles * chunks.per_tile(); chunk += kFinishers / 8) {
    int place = chunks.place_in_tile(chunk);
    const int row = down_tile(p.picked, first_tile + chunks.tile_of(chunk), place) * 8 + self.thread % 8;
    control().sums[batch % 2][kPickedChunks + chunk][self.thread % 8] =
        p.factors ? __ldg(&p.factors[row].multiplier) : 1.0f;
  }
}

template <Epilogue kEpilogue>
NYBBLE_DEVICE void finish_product(const Finisher& self, const Task& task) {
  using enum Epilogue;
  constexpr bool kAdds = kEpilogue == kResidual || kEpilogue == kSharedExpert || kEpilogue == kPickedSum;
  constexpr bool kGates = kEpilogue == kSwiglu || kEpilogue == kPickedSwiglu;
  const Product& p = task.product;
  if constexpr (kEpilogue >= kPickedSwiglu) await_picks(self.launch, self.step, p.picked);
  float scale = 0;
#pragma unroll 1
  for (int batch = 0; batch * p.cuts.batch_tiles < task.share.count; ++batch) {
    const int done = batch * p.cuts.batch_tiles, row = (task.share.first + done) * 8 + self.thread;
    const int tiles = least<int>(p.cuts.batch_tiles, task.share.count - done);
    const bool live = self.thread < tiles * 8, filtered = kEpilogue == kPublish && live && row < p.filter.filtered_rows;
    const bool activated = row < p.filter.activated_rows;
    auto history = [&] { return self.launch.state + (p.filter.history + (kTaps - 1) * row); };
    int stored_row = row, output = kGates ? (row >> 4 << 3) + (row & 7) : row, pick = 0;
    if constexpr (kEpilogue == kPickedSwiglu) {
      const PickedTile tile(p.picked, task.share.first + done);
      pick = tile.pick, stored_row = tile.in_stack(p.picked) * 8 + self.thread;
      output += pick * (p.picked.chunks * kChunkColumns - p.picked.width);
    }
    if constexpr (kEpilogue == kPickedSum) fetch_multipliers(self, p, batch, task.share.first + done, tiles);
    const bool is_scaled = kEpilogue != kPickedSum && live && p.factors;
    const float multiplier = is_scaled ? __ldg(&p.factors[stored_row].multiplier) : 1.0f;
    float4 past = {}, taps = {0.0f, 0.0f, 0.0f, 1.0f};
    if (kAdds && live) past.x = __ldcg(self.launch.residual + row);
    if (filtered) {
      past = {__ldcg(history()), __ldcg(history() + 1), __ldcg(history() + 2)};
      taps = __ldg(reinterpret_cast<const float4*>(p.taps) + row);
    }
    const RowSum sum(batch, self.thread, live ? Chunks(p).per_tile() : 0);
    const Outlet outlet = self.exchange().outlet(task.output, output);
    const float earlier = ptx::opaque(kAdds ? past.x : taps.x * past.x + taps.y * past.y + taps.z * past.z);

    await_batch(self, task, batch, scale);
    const float y = sum.get<kEpilogue == kPickedSum>() * scale * multiplier;
    if constexpr (kGates) {
      const float up = __shfl_xor_sync(kAllLanes, y, 8) * (kEpilogue == kSwiglu ? 1.0f : control().picks.weights[pick]);
      if (live && !(self.thread & 8)) outlet.publish(silu(y) * up);
    } else if constexpr (kEpilogue == kSharedExpert) {
      if (live) self.launch.residual[row] = earlier + y * control().picks.shared_weight;
    } else if constexpr (kAdds) {
      if (live) outlet.publish(earlier + y), self.launch.residual[row] = earlier + y;
    } else {
      const float z = earlier + taps.w * y;
      if (live) outlet.publish(activated ? silu(z) : z);
      if (filtered) history()[0] = past.y, history()[1] = past.z, history()[2] = y;
    }
  }
  // The next phase's batches may give a row to another thread.
  if constexpr (kAdds) ptx::named_sync<3, kFinishers>();
}

// The head has far more rows, so here a thread has several.
NYBBLE_DEVICE void finish_logits(const Finisher& self, const Task& task) {
  const Product& p = task.product;
  const Launch& launch = self.launch;
  float scale = 0;
#pragma unroll 1
  for (int batch = 0; batch * p.cuts.batch_tiles < task.share.count; ++batch) {
    const int done = batch * p.cuts.batch_tiles, first = (task.share.first + done) * 8;
    const int rows = least(least<int>(p.cuts.batch_tiles, task.share.count - done) * 8, p.rows - first);
    auto multiplier = [&](int i) {
      const int row = self.thread + i * kFinishers;
      return row < rows && p.factors ? __ldg(&p.factors[first + row].multiplier) : 1.0f;
    };
    static_assert(kLogitRows == 4 * kFinishers);
    float4 multipliers = {multiplier(0), multiplier(1), multiplier(2), multiplier(3)};
    await_batch(self, task, batch, scale);
#pragma unroll 1
    for (int row = self.thread; row < rows; row += kFinishers) {
      const float y = RowSum(batch, row, Chunks(p).per_tile()).get() * scale * multipliers.x;
      launch.logits[first + row] = y;
      if (launch.all_logits) launch.all_logits[int64_t{self.step} * p.rows + first + row] = y;
      multipliers = {multipliers.y, multipliers.z, multipliers.w, 0.0f};
    }
  }
}

NYBBLE_DEVICE void finish(const Finisher& self, const Task& task) {
  switch (task.product.epilogue) {
    case Epilogue::kResidual:
      return finish_product<Epilogue::kResidual>(self, task);
    case Epilogue::kSwiglu:
      return finish_product<Epilogue::kSwiglu>(self, task);
    case Epilogue::kPublish:
      return finish_product<Epilogue::kPublish>(self, task);
    case Epilogue::kLogits:
      return finish_logits(self, task);
    case Epilogue::kSharedExpert:
      return finish_product<Epilogue::kSharedExpert>(self, task);
    case Epilogue::kPickedSwiglu:
      return finish_product<Epilogue::kPickedSwiglu>(self, task);
    case Epilogue::kPickedSum:
      return finish_product<Epilogue::kPickedSum>(self, task);
  }
}

}  // namespace nybble::megakernel
