// A GEMM with a weight, within another op.
#pragma once

#include "ops/matrices.h"
#include "ops/weight.h"

namespace nybble {

// x as a weight's kernels read it: aligned, in whole pieces, and in the weight's order of columns.
class FittedInput {
 public:
  // Takes room in the arena for a copy, if that is needed.
  FittedInput(const Strided& x, int tokens, const WeightArgument& w, Arena& arena);

  // The parameters of x @ w.T, with y left open. An x within the scratch has its address only now.
  LinearParams gemm(uint8_t* scratch, Target target, const void* x) const;

 private:
  Strided x_;
  int tokens_, width_;
  WeightArgument w_;
  int64_t copy_at_ = -1;
};

}  // namespace nybble
