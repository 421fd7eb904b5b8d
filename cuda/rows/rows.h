// Rows of activations: where they come from, how they are rounded, and where they go.
#pragma once

#include "formats/numbers.h"

namespace nybble {

// A matrix of any float type. Strides count elements. Its rows may be two axes, such as tokens and heads: after every
// `inner` of them comes a further `leap`.
struct Strided {
  const void* data;
  Dtype dtype;
  int64_t row_stride, column_stride;
  Divisor inner;
  int64_t leap;

  NYBBLE_HOST_DEVICE int64_t offset(unsigned row) const { return row * row_stride + row / inner * leap; }
  NYBBLE_HOST_DEVICE float operator()(int row, int column) const {
    return load_float(data, dtype, offset(row) + column * column_stride);
  }
  // has_pairs: the values have 16 bits, and rows of so many can be read 16 bytes at a time. is_aligned: they are also
  // evenly spaced.
  bool is_aligned(int columns) const {
    return has_pairs(columns) && !leap && row_stride >= 0 && row_stride < 1ll << 30;
  }
  bool has_pairs(int columns) const {
    return dtype != Dtype::kFloat32 && column_stride == 1 &&
           (reinterpret_cast<uintptr_t>(data) | 2 * (row_stride | leap | columns)) % 16 == 0;
  }
  // Each row as several shorter ones. With a row stride of 0, as a vector has, those then repeat.
  Strided cut(int parts, int columns) const {
    const int64_t step = columns * column_stride;
    return {data, dtype, step, column_stride, Divisor(parts), row_stride - parts * step};
  }
  Strided from(int64_t row, int64_t column = 0) const {
    const int64_t offset = (row * row_stride + column * column_stride) * size_of(dtype);
    return {static_cast<const uint8_t*>(data) + offset, dtype, row_stride, column_stride, inner, leap};
  }
};

// A matrix of int32 or int64, whose valid values are below `limit`.
struct Indices {
  const void* data;
  bool is_wide;
  int64_t row_stride, column_stride;
  int columns, limit;

  // -1 for any other value.
  NYBBLE_HOST_DEVICE int operator()(int64_t row, int column) const {
    const int64_t value = raw(row, column);
    return value >= 0 && value < limit ? value : -1;
  }
  NYBBLE_HOST_DEVICE int clamped(int column) const {
    return least<int64_t>(greatest<int64_t>(raw(0, column), 0), limit);
  }
  NYBBLE_HOST_DEVICE int64_t raw(int64_t row, int column) const {
    const int64_t at = row * row_stride + column * column_stride;
    return is_wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }
  NYBBLE_HOST_DEVICE int operator[](unsigned i) const {
    return row_stride == columns * column_stride ? (*this)(0, i) : (*this)(i / columns, i % columns);
  }
  Indices from(int64_t row) const {
    Indices rest = *this;
    rest.data = static_cast<const uint8_t*>(data) + row * row_stride * (is_wide ? 8 : 4);
    return rest;
  }
};

enum class Rounding { kNone, kFp8, kMxfp8, kNvfp4, kInt8, kQ8_1 };

// Scales that the caller has calibrated: one for each expert or row, or with a stride of 0 one for all.
struct GivenScales {
  bool given;
  const float* data;
  int64_t stride;

  // Checkpoints have zeros and infinities for the experts that calibration never reached.
  NYBBLE_HOST_DEVICE float operator()(int expert) const {
    const float scale = given && expert >= 0 ? data[expert * stride] : 1;
    return scale >= 0x1p-100f && scale <= 0x1p100f ? scale : 1;
  }
};

// Rows that arrive rounded. FP8 and int8 have a float32 scale for each row, Q8_1 has its scales among its codes, and
// the others have a byte for each group.
struct Packed {
  Rounding format;
  const uint8_t *codes, *scales;
  int64_t code_strides[2], scale_strides[2];  // in bytes
  bool tiled;                                 // the scales lie in tiles of 128 x 4
  int64_t first_row;
};

// 128 columns of NVFP4 for the FP4 tensor cores. At this size, eight rows in shared memory meet in no bank.
struct alignas(16) Fp4Block {
  uint32_t codes[16];
  uint8_t scales[8];
};

// Rounded values keep their type and their groups' scales, which is exact, and leave their row's scale aside.
struct Destination {
  void* data;
  Dtype dtype;
  int64_t stride;  // in bytes
  int columns;
  Rounding rounding;
  GivenScales scales;  // without them, a row's scale comes from its largest magnitude
  float* row_scales;
  bool packs;  // NVFP4 as Fp4Blocks
};

inline Strided strided(const Destination& y) { return {y.data, y.dtype, y.stride / size_of(y.dtype), 1}; }

// Rows of x, or of swiglu(x, up) * weights, rounded to `dtype`.
struct RowSource {
  Strided x, up, weights;  // the last two may be null; weights are one column
  float limit;
  Dtype dtype;
  int columns;
  bool interleaved;   // x has twice the columns, gate and up in turn
  Indices counts;     // if so, the rows are matrices of `counts.limit`, and those past a count are zeros
  Divisor by_matrix;  // the rows of one
};

// Row r of y is row r / repeats of the source, or of `packed`, padded with zeros.
struct RowsParams {
  RowSource source;
  Packed packed;
  int rows;
  Divisor repeats;
  Indices experts;  // of each row, if the scales have a stride
  Destination y;
};

// y[t] = scale * table[ids[t]], or zeros for an id out of range.
struct GatherParams {
  Strided table;
  Indices ids;
  int rows;
  float scale;
  Destination y;
};

enum class Glu { kSwiglu, kGeglu, kSwigluOai };

// Any gated activation, as a pass of its own. The GEMMs' epilogues know only plain SwiGLU.
struct GluParams {
  Glu activation;
  float limit;
  int run;  // with 1 or 8, `gate` has so many columns of the gate and of up in turn, and `up` is not read
  Strided gate_bias, up_bias;  // both or neither; a row for each expert
  Indices experts;             // of each row, if there are biases
  Strided gate, up;
  int rows, columns;
  Destination y;  // any further columns get zeros
};

// y = cap * tanh(x / cap)
struct SoftCapParams {
  Strided x;
  int rows;
  float cap;
  Destination y;
};

enum class ScaleLayout { kRows, kTiles, kColumns, kExponents };

struct QuantizeRowsParams {
  RowSource source;
  int rows, matrix_rows;
  Rounding format;
  GivenScales given;
  int group_size;  // 0 for a whole row
  bool power_of_two;
  float largest_scale;
  ScaleLayout layout;
  uint8_t *codes, *scales;
  float* global_scales;
  int64_t padded_scale_bytes;  // their size, if some of it is padding
};

// y = rms(r) * (offset + weight) * activation(gate), where r is x, or else residual + x * 2 sigmoid(logit / streams).
struct NormParams {
  Strided x, residual, weight, gate, logits;  // all but x may be null; logits are one column
  int rows, columns, streams;
  float eps, offset;
  bool sigmoid_gate;
  Destination sum, y;  // the sum is r, if there is a residual
};

// residual = (residual + rms(x) * (offset + post_weight)) * scale, and y = rms(residual) * (offset + weight). A norm
// without its weight is left out.
struct SandwichParams {
  Strided x, post_weight, scale, weight;  // each may be null; the scale is one number
  int rows, columns;
  float eps, offset;
  Destination residual, y;
};

}  // namespace nybble
