#pragma once

#include "rows/rows.h"

namespace nybble {

// y = (x - mean) / sqrt(variance + eps) * weight + bias
struct LayerNormParams {
  Strided x, weight, bias;  // the last two may be null
  int rows, columns;
  float eps;
  Destination y;
};

}  // namespace nybble
