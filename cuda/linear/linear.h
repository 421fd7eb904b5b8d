#pragma once

#include "formats/layouts.h"

namespace nybble {

// Which kernel runs a GEMM. Zeros leave it to the heuristic, and so does a choice that this tier cannot take.
struct LinearChoice {
  int tile;    // from 1 to the tier's `linear_tiles`
  int splits;  // blocks that share one tile's columns
};
constexpr int kMaxLinearSplits = 8;

// y[t, i] = h(first_row + i), where h(r) = (x[t] . w[r]) * token_scales[t] + bias[r]. With `up_offset` it is
// silu(h(i)) * h(up_offset + i), and with `gate` it is silu(gate[t, i]) * h(first_row + i).
struct LinearParams {
  WeightView w;
  const void* x;  // rows are aligned to 16 bytes
  Dtype x_dtype;
  bool x_is_fp8;     // as stage_input leaves it; only where the tier's `prefers_fp8` says so
  int64_t x_stride;  // in bytes
  int tokens;
  int x_pieces;  // of 128 bytes in a row; what the weight has beyond them counts as zero
  int first_row, outputs;
  int up_offset;     // a multiple of 8
  bool interleaved;  // in memory, each tile of gate rows is followed by its up rows
  const float* token_scales;
  const void* bias;
  Dtype bias_dtype;
  int64_t bias_stride;
  const float* gate;  // [tokens, outputs]
  void* y;
  Dtype y_dtype;
  int64_t y_stride;  // in elements
  LinearChoice choice;
  bool x_is_fp4;  // Fp4Blocks, which then are the pieces; only for NVFP4 weights, where the tier `has_fp4`
  int peak_rows;  // 8 to 64, or 0. With it y is float32, and has only the largest of each so many outputs
};

// How stage_input writes each value.
enum class Staging {
  kCopy,
  kNative,        // rounded to the tier's native type
  kScaledToFp16,  // divided by the token's scale, a power of two that makes that exact
  kRoundedToFp8,  // divided by the token's scale, amax / 448, and rounded to E4M3, but still in 16 bits
  kFp8,           // the same as bytes, in the order in which the FP8 GEMM wants them
};

constexpr int kMaxTokenDims = 11;

// Makes of any x what `linear` can read: contiguous, padded with zeros, and in the weight's order of columns.
struct StageParams {
  const uint16_t* x;
  Dtype dtype;
  int tokens, columns, token_dims;
  int64_t token_sizes[kMaxTokenDims], token_strides[kMaxTokenDims], column_stride;  // in elements
  const int32_t* order;  // [width]: a column of x, or -1; may be null
  Staging staging;
  int width;  // a multiple of 128
  void* staged;
  float* token_scales;
};

}  // namespace nybble
