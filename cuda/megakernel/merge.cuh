// Joins the splits of attention, and applies the output gate if the model has one.
//
// A warp makes kUnit outputs of one head, with its lanes across the splits. It waits only for those that the sequence
// has reached, with its drafts. One that has no token for this query weighs nothing.
#pragma once

#include "activations.cuh"
#include "megakernel/consumer.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

template <class V>
NYBBLE_DEVICE void run_merge(const Consumer& self, const Task& task) {
  constexpr int kDepth = kMaxSplits / 32;
  const Attention& p = task.attention;
  const int tokens = tokens_of<V>(task);
  const bool gated = p.query_stride > p.head_dim;

  for (int own = self.warp; own < task.range.count * tokens; own += kWarps) {
    const int unit = V::kSeveral ? small_quotient(own, tokens) : own, token = own - unit * tokens;
    const Exchange exchange = self.exchange(token);
    const int end = position_of<V>(self.launch, self.step, has_drafts<V>(self.launch) ? tokens - 1 : token);
    const int reached = min(p.splits, (end >> self.launch.pages[0].tile_shift) + 1);
    const int output = (task.range.first + unit) * kUnit, head = small_quotient(output, p.head_dim);
    const int column = output - head * p.head_dim, group = small_quotient(head, p.group);
    TaggedLoad<kUnit> parts[kDepth];
    TaggedLoad<2> stats[kDepth];
    auto gate = exchange.expect<1>(task.side, head * p.query_stride + p.head_dim + column + self.lane / 8, gated);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int split = i * 32 + self.lane, item = group * p.splits + split;
      const int at = ((item - group) * p.group + head) * (p.head_dim + kPartialExtra);
      parts[i] = exchange.expect<kUnit>(task.input, at + column, split < reached);
      stats[i] = exchange.expect<2>(task.input, at + p.head_dim, split < reached);
    }
    exchange.await(parts, stats, gate);
    self.record(task, Moment::kFed);

    float peaks[kDepth], peak = -INFINITY;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      peaks[i] = i * 32 + self.lane < reached ? stats[i][0] : -INFINITY;
      peak = fmaxf(peak, peaks[i]);
    }
    peak = warp_max(peak);
    float total = 0, out[kUnit] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const float weight = ptx::exp2(peaks[i] - peak);
      total = fmaf(weight, stats[i][1], total);
#pragma unroll
      for (int j = 0; j < kUnit; ++j) out[j] = fmaf(weight, parts[i][j], out[j]);
    }
    const float y = warp_sums(out, self.lane) * ptx::reciprocal(warp_sum(total)) * (gated ? sigmoid(gate[0]) : 1.0f);
    if (self.lane % 8 < exchange.copies()) exchange.publish_copy(task.output, self.lane % 8, output + self.lane / 8, y);
  }
}

}  // namespace nybble::megakernel
