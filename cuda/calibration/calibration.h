// The linear algebra of calibrated quantization, in float32.
#pragma once

#include "formats/numbers.h"

namespace nybble::calibration {

// A view of floats of any type. Strides count elements, and may be zero or negative.
struct Matrix {
  void* data;
  Dtype dtype;
  int rows, columns;
  int64_t row_stride, column_stride;

  NYBBLE_HOST_DEVICE int64_t offset(int row, int column) const { return row * row_stride + column * column_stride; }
  NYBBLE_HOST_DEVICE float operator()(int row, int column) const {
    return load_float(data, dtype, offset(row, column));
  }
  // Only of float32.
  NYBBLE_HOST_DEVICE float& at(int row, int column) const { return static_cast<float*>(data)[offset(row, column)]; }

  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
  Matrix upside_down() const {
    return {row_slice(rows - 1, rows).data, dtype, rows, columns, -row_stride, column_stride};
  }
  Matrix row_slice(int first, int end) const {
    void* start = static_cast<uint8_t*>(data) + offset(first, 0) * size_of(dtype);
    return {start, dtype, end - first, columns, row_stride, column_stride};
  }
  Matrix column_slice(int first, int end) const { return transposed().row_slice(first, end).transposed(); }
};

enum class Format { kNvfp4, kMxfp4, kMxfp8, kFp8, kInt4, kInt8 };
enum class Operation { kAdd, kSubtract, kMultiply, kDivide, kCopy };

// y = a op b, or a copy of a. All have one shape.
struct ElementwiseParams {
  Operation operation;
  Matrix a, b, y;
};

// y = a b, or with a `sign`, y += sign * a b.
struct MatmulParams {
  Matrix a, b, y;
  float sign = 0;
  bool only_lower = false;  // what lies above y's diagonal is left alone
};

// The lower triangular factor of h = factor factor'. If h is not positive definite, its diagonal has a NaN or a zero.
struct CholeskyParams {
  Matrix h, factor;
};

// factor factor' x = b
struct SolveParams {
  Matrix factor, b, x;
};

// Weights are transposed from here on, [K, N], so that a warp reads neighbors when each lane has an output.

// For each group of rows and each column, the candidate scale with the least squared error, weighted by `importance`.
struct SearchParams {
  Format format;
  Matrix weights, importance, scales;
};

// levels * scales comes close to the weights: in the metric of factor factor', or without a factor one by one.
struct RoundParams {
  Format format;
  Matrix weights, scales, levels;
  Matrix factor, errors;  // the second is scratch
};

}  // namespace nybble::calibration
