#pragma once

#include "formats/layouts.h"

namespace nybble {

// Rounds a matrix to the tier's native type and writes it into tiles 0, tile_step, ... of a Dense one. For fp16 each
// row is first scaled by a power of two, so that no bf16 is too large or too small for it.
struct PackParams {
  const void* source;
  Dtype dtype;
  int64_t rows, columns;
  int64_t row_stride, column_stride;  // of the source, in elements
  uint16_t* target;
  RowFactors* factors;  // only for fp16
  int64_t tile_step;
};

}  // namespace nybble
