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

template <class V>
struct EpilogueThread {
  const Launch& launch;
  int thread, step = 0, routings = 0;

  NYBBLE_DEVICE Exchange exchange() const { return {launch, unsigned(step), V::kTokens, 0}; }
  NYBBLE_DEVICE void record(const Task& task, Moment moment) const { record_moment(launch, task, moment, thread); }

  NYBBLE_DEVICE static bool is_sandwich(const Gemv& p) { return V::kOptions && p.prologue == Prologue::kSandwich; }
  NYBBLE_DEVICE float activation(float x) const {
    return x * sigmoid(V::kOptions && launch.options.gelu ? gelu_logit(x) : x);
  }
};

// Calls visit(token, whether the phase has it). There is no branch, so the tokens' instructions can overlap.
template <class V>
NYBBLE_DEVICE void for_each_token(const Task& task, auto visit) {
  const int tokens = tokens_of<V>(task);
#pragma unroll
  for (int token = 0; token < V::kTokens; ++token) visit(token, token == 0 || token < tokens);
}

// RMSNorm's divisor, and the inverse of the gains. Each token's is in its own run of lanes.
template <class V>
NYBBLE_DEVICE float gemv_scale(const Gemv& p, bool is_sandwich, int lane) {
  const float inverse = inverse_of_gain(p.gain) * (Arch::kBf16 ? 1.0f : inverse_of_gain(input_gain(lane)));
  if (p.prologue != Prologue::kNorm && !is_sandwich) return inverse;
  float totals[V::kTokens];
#pragma unroll
  for (int token = 0; token < V::kTokens; ++token) {
    float4 quads = *reinterpret_cast<const float4*>(control().quad_squares[token][lane]);
    if constexpr (!V::kSeveral) {
      auto quad = [&](int i) {
        const float4 four = reinterpret_cast<const float4*>(control().squares)[i * 32 + lane];
        return (four.x + four.y) + (four.z + four.w);
      };
      quads = {quad(0), quad(1), quad(2), quad(3)};
    }
    totals[token] = quads.x + quads.y + quads.z + quads.w;
  }
  return ptx::rsqrt(fmaf(warp_sums(totals, lane), ptx::reciprocal(p.columns), p.eps)) * inverse;
}

template <class V>
NYBBLE_DEVICE PerToken<V::kTokens> scales_of(float scale) {
  PerToken<V::kTokens> scales;
#pragma unroll
  for (int t = 0; t < V::kTokens; ++t)
    scales.of[t] = V::kSeveral ? __shfl_sync(kAllLanes, scale, 32 / V::kTokens * t) : scale;
  return scales;
}

// A row's chunks, added in a fixed order.
template <int kTokens>
class RowSum {
 public:
  NYBBLE_DEVICE RowSum(int batch, int row, int chunks)
      : first_(ptx::opaque((batch % 2 * kBatchChunks / kTokens + (row >> 3) * chunks) * 8 + (row & 7))),
        chunks_(chunks) {}

  // With kScaled, each times the multiplier that lies kSelectedChunks after it.
  template <bool kScaled = false>
  NYBBLE_DEVICE PerToken<kTokens> get() const {
    PerToken<kTokens> all;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Sums sums = of_part<kScaled>(reinterpret_cast<const Sums*>(batch_sums<kTokens>(0) + first_) + part);
#pragma unroll
      for (int t = 0; t < kTokens / kParts; ++t) all.of[part * kMmaTokens + t] = sums.of[t];
    }
    return all;
  }

 private:
  static constexpr int kParts = ceil_div(kTokens, kMmaTokens);  // since there are not the registers for all at once
  using Sums = PerToken<kTokens / kParts>;

  template <bool kScaled>
  NYBBLE_DEVICE Sums of_part(const Sums* sums) const {
    auto one = [&](int i) {
      Sums sum = {};
      if (i < chunks_) sum = sums[8 * kParts * i];
      if (kScaled && i < chunks_) sum.of[0] *= sums[8 * (i + kSelectedChunks)].of[0];
      return sum;
    };
    auto four = [&](int i) { return (one(i) + one(i + 1)) + (one(i + 2) + one(i + 3)); };
    Sums sum = four(0);
#pragma unroll 1
    for (int i = 4; i < chunks_; i += 4) sum = sum + four(i);
    return sum;
  }

  int first_, chunks_;
};

// Waits for the block's input, the first time, and then for a batch's sums.
template <class V>
NYBBLE_DEVICE void await_batch(const EpilogueThread<V>& self, const Task& task, int batch, float& scale) {
  if (batch == 0) {
    sync_with_epilogue();
    scale = ptx::opaque(gemv_scale<V>(task.gemv, self.is_sandwich(task.gemv), self.thread % 32));
    self.record(task, Moment::kFed);
  }
  sync_with_epilogue();
}

// In a sum over selected experts, each chunk of a row has its own expert's multiplier.
NYBBLE_DEVICE void fetch_multipliers(const auto& self, const Gemv& p, int batch, int first_tile, int tiles) {
  const Chunks chunks(p);
  sync_epilogue();  // the other warp may still be reading sums
#pragma unroll 2
  for (int chunk = self.thread / 8; chunk < tiles * chunks.per_tile(); chunk += kEpilogueThreads / 8) {
    int place = chunks.place_in_tile(chunk);
    const int row = down_tile(p.selected, first_tile + chunks.tile_of(chunk), place) * 8 + self.thread % 8;
    control().sums[batch % 2][kSelectedChunks + chunk][self.thread % 8] =
        p.factors ? __ldg(&p.factors[row].multiplier) : 1.0f;
  }
}

// The inputs that a row's convolution has seen, oldest first.
struct Past {
  float x, y, z;

  NYBBLE_DEVICE float dot(const float4& taps) const { return fmaf(taps.z, z, fmaf(taps.y, y, taps.x * x)); }
  NYBBLE_DEVICE Past then(float input) const { return {y, z, input}; }
};

template <Epilogue kEpilogue, class V>
NYBBLE_DEVICE void finish_gemv(const EpilogueThread<V>& self, const Task& task) {
  using enum Epilogue;
  constexpr bool kAdds = kEpilogue == kResidual || kEpilogue == kSharedExpert || kEpilogue == kSelectedSum;
  constexpr bool kGates = kEpilogue == kSwiglu || kEpilogue == kSelectedSwiglu;
  const Launch& launch = self.launch;
  const Gemv& p = task.gemv;
  if constexpr (kEpilogue >= kSelectedSwiglu) control().selections.await(self.routings);
  float scale = 0;
#pragma unroll 1
  for (int batch = 0; batch * p.tiling.batch_tiles < task.range.count; ++batch) {
    const int done = batch * p.tiling.batch_tiles, row = (task.range.first + done) * 8 + self.thread;
    const int tiles = least<int>(p.tiling.batch_tiles, task.range.count - done);
    const int conv_rows = kEpilogue == kPublish && !self.is_sandwich(p) ? p.published.conv.conv_rows : 0;
    const bool live = self.thread < tiles * 8, convolved = kEpilogue == kPublish && live && row < conv_rows;
    const bool activated = row < p.published.activated_rows;
    auto conv_state = [&](auto* state) { return state + (p.published.conv.conv_state + (kTaps - 1) * row); };
    auto residual = [&](int token) { return launch.residual + (token * launch.residual_stride + row); };
    auto is_draft = [&](int token) { return token && launch.has_drafts(); };
    int stored_row = row, output = kGates ? (row >> 4 << 3) + (row & 7) : row, choice = 0;
    if constexpr (kEpilogue == kSelectedSwiglu) {
      const SelectedTile tile(p.selected, task.range.first + done);
      choice = tile.choice, stored_row = tile.in_stack(p.selected) * 8 + self.thread;
      output += choice * (p.selected.chunks * kChunkColumns - p.selected.width);
    }
    if constexpr (kEpilogue == kSelectedSum) fetch_multipliers(self, p, batch, task.range.first + done, tiles);
    const bool is_scaled = kEpilogue != kSelectedSum && live && p.factors;
    const float multiplier = is_scaled ? __ldg(&p.factors[stored_row].multiplier) : 1.0f;
    const bool has_bias = V::kOptions && (kEpilogue == kPublish || kEpilogue == kResidual) && !conv_rows && p.bias;
    const float bias = has_bias && live ? __ldg(p.bias + row) : 0.0f;
    const float4 taps = convolved ? __ldg(reinterpret_cast<const float4*>(p.taps) + row) : float4{1, 0, 0, 1};
    Past pasts[V::kTokens];
    for_each_token<V>(task, [&](int token, bool exists) {
      pasts[token] = {bias};
      if (kAdds && live) pasts[token].x = V::kOptions ? __ldcg(residual(token)) + bias : __ldcg(residual(token));
      if (convolved) {
        const float* from = conv_state(state_before<V>(launch, exists ? token : 0));
        pasts[token] = {__ldcg(from), __ldcg(from + 1), __ldcg(from + 2)};
      }
    });
    const RowSum<V::kTokens> sum(batch, self.thread, live ? Chunks(p).per_tile() : 0);
    const TaggedStore tagged_store = self.exchange().tagged_store(task.output, output);
    auto state_after = [&](int token) { return conv_state(launch.sequences[token].state); };
    auto keep_older = [&](int token, Past past) { state_after(token)[0] = past.y, state_after(token)[1] = past.z; };
    PerToken<V::kTokens> earliers = {};
    for_each_token<V>(task, [&](int token, bool exists) {
      if constexpr (!kGates) earliers.of[token] = ptx::opaque(kAdds ? pasts[token].x : pasts[token].dot(taps));
      if (convolved && exists && !is_draft(token)) keep_older(token, pasts[token]);
    });

    await_batch(self, task, batch, scale);
    PerToken<V::kTokens> ys = sum.template get<kEpilogue == kSelectedSum>();
    const auto scales = scales_of<V>(scale);
    PerToken<V::kTokens> results;
    Past past = pasts[0];
    for_each_token<V>(task, [&](int token, bool) {
      const float y = ys.of[token] = ys.of[token] * scales.of[token] * multiplier;
      const float earlier = convolved && is_draft(token) ? past.dot(taps) : earliers.of[token];
      past = past.then(y);
      if constexpr (kGates) {
        const float weight = kEpilogue == kSwiglu ? 1.0f : control().selection.weights[choice];
        results.of[token] = self.activation(y) * (__shfl_xor_sync(kAllLanes, y, 8) * weight);
      } else if constexpr (kAdds) {
        results.of[token] =
            kEpilogue == kSharedExpert ? fmaf(y, control().selection.shared_weight, earlier) : earlier + y;
      } else {
        const float z = fmaf(taps.w, y, earlier);
        results.of[token] = activated ? self.activation(z) : z;
      }
    });
    // Tokens that the phase lacks have room too, and storing their nonsense takes less time than a branch.
    if (live && !(kGates && self.thread & 8)) {
      for_each_token<V>(task, [&](int token, bool) {
        if constexpr (kEpilogue != kSharedExpert) tagged_store.publish(results.of[token], token);
      });
      for_each_token<V>(task, [&](int token, bool) {
        if constexpr (kAdds) *residual(token) = results.of[token];
      });
    }
    past = pasts[0];
    for_each_token<V>(task, [&](int token, bool exists) {
      if (convolved && exists && is_draft(token)) keep_older(token, past);
      if (convolved && exists) state_after(token)[2] = ys.of[token];
      past = past.then(ys.of[token]);
    });
  }
  // The next phase's batches may give a row to another thread.
  if constexpr (kAdds) sync_epilogue();
}

// The head has far more rows, so here a thread has several.
template <class V>
NYBBLE_DEVICE void finish_logits(const EpilogueThread<V>& self, const Task& task) {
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
    const auto scales = scales_of<V>(scale);
#pragma unroll 1
    for (int row = self.thread; row < rows; row += kEpilogueThreads) {
      const auto sums = RowSum<V::kTokens>(batch, row, Chunks(p).per_tile()).get();
      for_each_token<V>(task, [&](int token, bool exists) {
        const float cap = V::kOptions ? launch.options.logit_cap : 0.0f;
        float y = sums.of[token] * scales.of[token] * multipliers.x;
        if (cap) y = cap * fast_tanh(y * ptx::reciprocal(cap));
        if (exists) launch.logits_of((V::kSeveral ? p.logits_row : 0) + token)[first + row] = y;
        if (!V::kSeveral && launch.all_logits) launch.all_logits[int64_t{self.step} * p.rows + first + row] = y;
      });
      multipliers = {multipliers.y, multipliers.z, multipliers.w, 0.0f};
    }
  }
}

template <class V>
NYBBLE_DEVICE void finish(const EpilogueThread<V>& self, const Task& task) {
  using enum Epilogue;
  switch (task.gemv.epilogue) {
    case kResidual:
      return finish_gemv<kResidual>(self, task);
    case kSwiglu:
      return finish_gemv<kSwiglu>(self, task);
    case kPublish:
      return finish_gemv<kPublish>(self, task);
    case kLogits:
      return finish_logits(self, task);
    case kSharedExpert:
      if constexpr (!V::kSeveral) finish_gemv<kSharedExpert>(self, task);
      return;
    case kSelectedSwiglu:
      if constexpr (!V::kSeveral) finish_gemv<kSelectedSwiglu>(self, task);
      return;
    case kSelectedSum:
      if constexpr (!V::kSeveral) finish_gemv<kSelectedSum>(self, task);
      return;
  }
}

}  // namespace nybble::megakernel
