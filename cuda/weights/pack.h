#pragma once

#include "portable.h"

namespace nybble {

// Rounds a matrix to bf16 and writes it into tiles 0, tile_step, ... of a Dense one.
struct PackParams {
  const void* source;
  Dtype dtype;
  int64_t rows, columns;
  int64_t row_stride, column_stride;  // of the source, in elements
  uint16_t* target;
  int64_t tile_step;
};

}  // namespace nybble
