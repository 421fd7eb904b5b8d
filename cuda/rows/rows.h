// Rows of activations: where they come from, how they are rounded, and where they go.
#pragma once

#include "formats/numbers.h"

namespace nybble {

// A matrix of any float type. Strides count elements.
struct Strided {
  const void* data;
  Dtype dtype;
  int64_t row_stride, column_stride;

  NYBBLE_HOST_DEVICE float operator()(int64_t row, int64_t column) const {
    return load_float(data, dtype, row * row_stride + column * column_stride);
  }
  // Whether rows of this many 16-bit values can be read 16 bytes at a time.
  bool is_aligned(int columns) const {
    return column_stride == 1 && row_stride >= 0 && row_stride < 1ll << 30 &&
           (reinterpret_cast<uintptr_t>(data) | 2 * row_stride | 2 * columns) % 16 == 0;
  }
  Strided from(int64_t row, int64_t column = 0) const {
    const int64_t offset = (row * row_stride + column * column_stride) * size_of(dtype);
    return {static_cast<const uint8_t*>(data) + offset, dtype, row_stride, column_stride};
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
    const int64_t at = row * row_stride + column * column_stride;
    const int64_t value = is_wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
    return value >= 0 && value < limit ? value : -1;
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

enum class Rounding { kNone, kFp8, kMxfp8, kNvfp4 };

// Scales that the caller has calibrated: one for each expert, or with a stride of 0 one for all.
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

// Rows that arrive rounded. FP8 has a float32 scale for each row, and the others a byte for each group.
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

// Row r of y is row r / repeats of x, or of swiglu(x, up), or of `packed`, padded with zeros.
struct RowsParams {
  Strided x, up;
  float limit;
  Packed packed;
  int rows, columns, repeats;
  Indices experts;  // of each row, if the scales have a stride
  Destination y;
};

}  // namespace nybble
