// Routing. Every block that has work among the experts selects them for itself, from the router's logits, which saves a
// hand-off. Its producers wait for that before they can fetch any expert's weights.
#pragma once

#include "activations.cuh"
#include "megakernel/consumer.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

// A run of gate and up tiles lies in one selected expert.
struct SelectedTile {
  int choice, within;

  NYBBLE_DEVICE SelectedTile(const Selected& selected, int tile)
      : choice(small_quotient(tile, selected.tiles)), within(tile - choice * selected.tiles) {}

  NYBBLE_DEVICE int in_stack(const Selected& selected) const {
    return control().selection.ids[choice] * selected.tiles + within;
  }
};

// The tile of the stack that a chunk of the down projection comes from, and the chunk's place in that.
NYBBLE_DEVICE int down_tile(const Selected& selected, int tile, int& chunk) {
  const int choice = small_quotient(chunk, selected.chunks);
  chunk -= choice * selected.chunks;
  return control().selection.ids[choice] * selected.tiles + tile;
}

// A lane has kOwn of the logits.
template <int kOwn>
NYBBLE_DEVICE void select_experts(const Consumer& self, const Task& task) {
  const Router& p = task.router;
  auto expert = [&](int i) { return i / 4 * 128 + self.lane * 4 + i % 4; };
  TaggedLoad<4> logits[kOwn / 4];
#pragma unroll
  for (int i = 0; i < kOwn; i += 4)
    logits[i / 4] = self.exchange().expect<4>(task.input, expert(i), expert(i) < p.experts);
  auto gate = self.exchange().expect<1>(task.input, p.gate_offset, p.gate_offset);
  self.exchange().await(logits, gate);
  self.record(task, Moment::kFed);

  // A key is a logit over its expert's number, so no two are equal. Less the last selected expert's, the next is the
  // largest.
  uint32_t keys[kOwn], last = 0, own = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    keys[i] = expert(i) < p.experts ? (ordered_bits(logits[i / 4][i % 4]) | (kMaxExperts - 1)) - expert(i) : 0;
#pragma unroll 1
  for (int j = 0; j < p.top_k; ++j) {
    uint32_t best[4] = {};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) best[i % 4] = max(best[i % 4], keys[i] - last);
    last += warp_max_integer(max(max(best[0], best[1]), max(best[2], best[3])));
    if (self.lane == j) own = last;
  }
  Selection& selection = control().selection;
  control().selections.write(self.lane, [&] {
    if (self.lane < p.top_k) selection.ids[self.lane] = ~own % kMaxExperts;
  });

  // The epilogue warps read the rest only after their next barrier.
  auto logit_of = [](uint32_t key) {
    return __uint_as_float((key >> 31 ? key << 1 >> 1 : ~key) & ~(kMaxExperts - 1u));
  };
  const float peak = logit_of(__shfl_sync(kAllLanes, own, 0));
  const float score = self.lane < p.top_k ? fast_exp(logit_of(own) - peak) : 0.0f;
  float total = score;
  if (!p.renormalize) {
    total = 0;
#pragma unroll
    for (const uint32_t key : keys) total += key ? fast_exp(logit_of(key) - peak) : 0.0f;
  }
  total = warp_sum(total);
  if (self.lane < p.top_k) selection.weights[self.lane] = score * ptx::reciprocal(total);
  if (self.lane == 0) selection.shared_weight = sigmoid(gate[0]);
}

NYBBLE_DEVICE void run_router(const Consumer& self, const Task& task) {
  if (self.warp) return;
  task.router.experts <= kMaxExperts / 2 ? select_experts<kMaxExperts / 64>(self, task)
                                         : select_experts<kMaxExperts / 32>(self, task);
}

}  // namespace nybble::megakernel
