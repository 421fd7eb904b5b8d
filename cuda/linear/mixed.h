#pragma once

#include "formats/layouts.h"
#include "rows/rows.h"

namespace nybble {

// y = x @ concatenate(weights)^T + bias, for a few tokens and weights of any layouts.
struct MixedParams {
  static constexpr int kMostTokens = 8, kMostWeights = 4;
  static constexpr int kMostValues = 5'000'000;  // beyond this, the tiled kernel's pipeline pays for its launches

  WeightView weights[kMostWeights];
  int count;
  const uint16_t* x;  // rows are aligned to 4 bytes
  Dtype x_dtype;
  int64_t x_stride;
  int tokens, columns;  // the columns are a multiple of 64
  Strided bias;         // may be null
  Destination y;
};

}  // namespace nybble
