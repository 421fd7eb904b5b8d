// Starts the residual stream from the token's row of the embedding. A block keeps the same rows of the stream for the
// whole step, so they stay in fp32 and only a copy crosses the exchange.
#pragma once

#include "formats/visit.cuh"
#include "megakernel/consumer.cuh"

namespace nybble::megakernel {

// `id` is the step's token, unless it has several.
template <class V>
NYBBLE_DEVICE void run_embed(const Consumer& self, const Task& task, int id) {
  constexpr int kShare = kConsumers / V::kTokens;  // the threads of one token
  const Launch& launch = self.launch;
  const Embed& p = task.embed;
  const int token = V::kSeveral ? self.thread / kShare : 0;
  const int end = token < tokens_of<V>(task) ? (task.range.first + task.range.count) * 8 : 0;
  if constexpr (V::kSeveral) id = control().stage.ids[token];
  self.record(task, Moment::kBegun);
#pragma unroll 1
  for (int column = task.range.first * 8 + self.thread % kShare; column < end; column += kShare) {
    float* own = launch.residual + (token * launch.residual_stride + column);
    float value = column < p.columns ? weight_value<typename V::Layout>(p.view(), id, column) * p.scale : 0.0f;
    self.exchange(token).tagged_store(task.output, column).publish(value);
    if (V::kSeveral && p.feeds_mtp) {
      const float hidden = own[control().stage.source * launch.residual_stride];
      self.exchange(token).tagged_store(task.output, p.columns + column).publish(hidden);
      value = 0;
    }
    *own = value;
  }
  self.record(task, Moment::kDone);
  sync_with_epilogue();  // for the residual stream
}

}  // namespace nybble::megakernel
