// Joins the splits of attention, and applies the output gate if the model has one.
//
// A warp makes kUnit outputs of one head, with its lanes across the splits. It waits only for those that the sequence
// has reached.
#pragma once

#include "activations.cuh"
#include "megakernel/consumer.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

NYBBLE_DEVICE void run_merge(const Consumer& self, const Task& task) {
  constexpr int kDepth = kMaxSplits / 32;
  const Attention& p = task.attention;
  const Exchange exchange = self.exchange();
  const int reached = min(p.splits, (self.position() >> self.launch.pages.tile_shift) + 1);
  const bool gated = p.query_stride > p.head_dim;

  for (int unit = self.warp; unit < task.range.count; unit += kWarps) {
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
      total += weight * stats[i][1];
#pragma unroll
      for (int j = 0; j < kUnit; ++j) out[j] += weight * parts[i][j];
    }
    const float y = warp_sums(out, self.lane) * ptx::reciprocal(warp_sum(total)) * (gated ? sigmoid(gate[0]) : 1.0f);
    if (self.lane % 8 < kCopies) exchange.publish_copy(task.output, self.lane % 8, output + self.lane / 8, y);
  }
}

}  // namespace nybble::megakernel
