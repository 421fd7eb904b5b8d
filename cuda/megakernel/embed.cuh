// Starts the residual stream from the token's row of the embedding. A block keeps the same rows of the stream for the
// whole step, so they stay in fp32 and only a copy crosses the exchange.
#pragma once

#include "formats/visit.cuh"
#include "megakernel/consumer.cuh"

namespace nybble::megakernel {

NYBBLE_DEVICE void run_embed(const Consumer& self, const Task& task, int token) {
  const int end = (task.range.first + task.range.count) * 8;
#pragma unroll 1
  for (int column = task.range.first * 8 + self.thread; column < end; column += kConsumers) {
    const float value =
        column < task.embed.columns ? weight_value(task.embed.view(), token, column) * task.embed.scale : 0.0f;
    self.exchange().tagged_store(task.output, column).publish(value);
    self.launch.residual[column] = value;
  }
}

}  // namespace nybble::megakernel
