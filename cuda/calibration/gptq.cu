// GPTQ: a Cholesky factorization, triangular solves, the search for scales, and the rounding.
//
// Rounding is a triangular solve too, in which each unknown is replaced by its rounding error before it is passed on.
// So all but the search are one blocked loop. A small kernel does the 64 rows that must come one after another, and a
// GEMM, which has nearly all of the work, takes their results out of the rows that remain.
#include <ptx/address.cuh>

#include "calibration/elementwise.cuh"
#include "calibration/grids.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

using namespace calibration;

constexpr int kBlock = 64;
using Square = float[kBlock][kBlock + 1];

// Only the lower triangle. Thread j loads column j.
NYBBLE_DEVICE void load_triangle(Square& square, const Matrix& lower) {
  const int j = threadIdx.x;
#pragma unroll 8
  for (int i = 0; i < lower.rows; ++i) square[i][j] = j <= i ? lower.at(i, j) : 0;
  __syncthreads();
}

// Factors a diagonal block in place, a column at a time. Thread i has row i.
__global__ void __launch_bounds__(kBlock) factor_kernel(const __grid_constant__ Matrix h) {
  Square& square = *reinterpret_cast<Square*>(ptx::dynamic_shared_memory());
  const int i = threadIdx.x;
  load_triangle(square, h);
  for (int j = 0; j < h.rows; ++j) {
    const bool is_live = j <= i && i < h.rows;
    float rest = is_live ? square[i][j] : 0;
    for (int k = 0; is_live && k < j; ++k) rest -= square[i][k] * square[j][k];
    if (i == j) square[j][j] = sqrtf(rest);
    __syncthreads();
    if (is_live) h.at(i, j) = i == j ? square[j][j] : square[i][j] = rest / square[j][j];
    __syncthreads();
  }
}

// What becomes of an unknown before it is passed on.
struct Exactly {
  Exactly row_slice(int, int) const { return {}; }
  NYBBLE_DEVICE float operator()(int, int, float x) const { return x; }
};

// x is the error that would cancel those so far. The nearest that the format allows takes its place.
struct ToLevels {
  Format format;
  Matrix weights, scales, levels;

  ToLevels row_slice(int first, int end) const {
    return {format, weights.row_slice(first, end), scales.row_slice(first, end), levels.row_slice(first, end)};
  }
  NYBBLE_DEVICE float operator()(int row, int column, float x = 0) const {
    const float weight = weights.at(row, column), scale = scales.at(row, column);
    const float level = levels.at(row, column) = nearest_level(format, (weight - x) / scale);
    return weight - level * scale;
  }
};

template <class Finish>
struct SubstituteParams {
  Matrix lower, x;
  Finish finish;
};

// Forward substitution with a diagonal block, in place. A thread has a column of x.
template <class Finish>
__global__ void __launch_bounds__(kBlock) substitute_kernel(const __grid_constant__ SubstituteParams<Finish> p) {
  auto* squares = reinterpret_cast<Square*>(ptx::dynamic_shared_memory());
  Square &lower = squares[0], &x = squares[1];
  load_triangle(lower, p.lower);
  const int own = threadIdx.x, column = blockIdx.x * kBlock + own;
  if (column >= p.x.columns) return;
#pragma unroll 8
  for (int i = 0; i < p.x.rows; ++i) x[i][own] = p.x.at(i, column);
  for (int i = 0; i < p.x.rows; ++i) {
    float rest = x[i][own];
    for (int k = 0; k < i; ++k) rest -= lower[i][k] * x[k][own];
    p.x.at(i, column) = x[i][own] = p.finish(i, column, rest / lower[i][i]);
  }
}

// x becomes the solution of lower solution = x.
template <class Finish = Exactly>
void substitute(const Matrix& lower, const Matrix& x, Stream stream, const Finish& finish = {}) {
  for (int first = 0; first < x.rows && x.columns; first += kBlock) {
    const int end = least(first + kBlock, x.rows);
    const Matrix panel = lower.column_slice(first, end), solved = x.row_slice(first, end);
    launch_kernel<substitute_kernel<Finish>>("substitute",
                                             {panel.row_slice(first, end), solved, finish.row_slice(first, end)},
                                             {ceil_div(x.columns, kBlock), kBlock, 2 * sizeof(Square)}, stream);
    matmul({panel.row_slice(end, x.rows), solved, x.row_slice(end, x.rows), -1}, stream);
  }
}

// The transpose of a lower triangle, with both axes reversed, is another. So back substitution needs no kernel.
Matrix backwards(const Matrix& lower) { return lower.upside_down().transposed().upside_down(); }

struct CopyLower : CholeskyParams {
  NYBBLE_DEVICE void operator()(int row, int column) const {
    factor.at(row, column) = column <= row ? h.at(row, column) : 0;
  }
};

struct Search : SearchParams {
  NYBBLE_DEVICE void operator()(int group, int column) const {
    const int size = weights.rows / scales.rows, first = group * size, end = first + size;
    float high = -INFINITY, low = INFINITY;
    for (int k = first; k < end; ++k)
      high = fmaxf(high, weights.at(k, column)), low = fminf(low, weights.at(k, column));
    const float extreme = high > -low ? high : low, unit = candidate_scale(format, extreme, 0);

    float best = unit, least_error = INFINITY;
    for (int i = 0; i < candidate_count(format); ++i) {
      const float scale = candidate_scale(format, extreme, i);
      float error = 0;
      for (int k = first; k < end; ++k) {
        const float x = weights.at(k, column) / scale, miss = x - nearest_level(format, x);
        error += importance.at(k, 0) * (miss * miss);
      }
      error *= (scale / unit) * (scale / unit);  // in units of the first candidate, so that it stays finite
      if (error < least_error) best = scale, least_error = error;
    }
    scales.at(group, column) = best;
  }
};

}  // namespace

void cholesky(const CholeskyParams& p, Stream stream) {
  for_each_element("cholesky", p.factor, CopyLower{p}, stream);
  for (int first = 0, size = p.h.rows; first < size; first += kBlock) {
    const int end = least(first + kBlock, size);
    const Matrix panel = p.factor.column_slice(first, end);
    const Matrix diagonal = panel.row_slice(first, end), below = panel.row_slice(end, size);
    launch_kernel<factor_kernel>("cholesky", diagonal, {1, kBlock, sizeof(Square)}, stream);
    substitute(diagonal, below.transposed(), stream);
    matmul({below, below.transposed(), p.factor.row_slice(end, size).column_slice(end, size), -1, true}, stream);
  }
}

void cholesky_solve(const SolveParams& p, Stream stream) {
  elementwise({Operation::kCopy, p.b, {}, p.x}, stream);
  substitute(p.factor, p.x, stream);
  substitute(backwards(p.factor), p.x.upside_down(), stream);
}

void search_scales(const SearchParams& p, Stream stream) {
  for_each_element("search_scales", p.scales, Search{p}, stream);
}

// The loss is |factor' errors|^2, so the errors are to solve factor' errors = 0 as nearly as the levels allow.
void round_columns(const RoundParams& p, Stream stream) {
  if (!p.factor.data)
    return for_each_element("round_columns", p.levels, ToLevels{p.format, p.weights, p.scales, p.levels}, stream);
  zero_memory(p.errors.data, sizeof(float) * p.errors.rows * p.errors.columns, stream);
  substitute(backwards(p.factor), p.errors, stream,
             ToLevels{p.format, p.weights.upside_down(), p.scales.upside_down(), p.levels.upside_down()});
}

}  // namespace nybble::NYBBLE_TIER
