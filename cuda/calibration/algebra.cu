// Elementwise arithmetic and a GEMM, on views with any strides.
//
// The GEMM runs on the FMA units: a Cholesky factorization needs all 24 bits of its operands, and tensor cores take at
// most 11. Each sum has one thread and one order.
#include <ptx/address.cuh>

#include "calibration/elementwise.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

using namespace calibration;

struct Elementwise : ElementwiseParams {
  NYBBLE_DEVICE void operator()(int row, int column) const {
    float x = a(row, column);
    if (operation == Operation::kAdd) x += b(row, column);
    if (operation == Operation::kSubtract) x -= b(row, column);
    if (operation == Operation::kMultiply) x *= b(row, column);
    if (operation == Operation::kDivide) x /= b(row, column);
    store_float(y.data, y.dtype, y.offset(row, column), x);
  }
};

// A block has 128 x 128 sums. A thread has four squares of 4 x 4, half a tile apart, so that a warp's 16-byte loads
// from shared memory are neighbors.
constexpr int kTile = 128, kStep = 16, kMatmulThreads = 256;
constexpr int kLongestSum = 8192;  // a longer one is added up in parts, or its last terms would lose their digits

using Panel = float[kStep][kTile + 4];

// A thread's share of the next panel of an operand, [tile, depth]. It waits in registers while this one is multiplied.
class PanelLoader {
 public:
  // Neighboring threads take neighboring elements, along whichever axis those lie.
  NYBBLE_DEVICE PanelLoader(const Matrix& matrix, int first_row) : matrix_(matrix), first_row_(first_row) {
    const bool along_depth = matrix.column_stride == 1 || matrix.column_stride == -1;
    const int thread = threadIdx.x;
    row_ = along_depth ? thread / kStep : thread % kTile, row_step_ = along_depth ? kMatmulThreads / kStep : 0;
    depth_ = along_depth ? thread % kStep : thread / kTile, depth_step_ = along_depth ? 0 : kMatmulThreads / kTile;
  }

  NYBBLE_DEVICE void request(int first_depth) {
    matrix_.dtype == Dtype::kFloat32 ? request_as<uint32_t>(first_depth) : request_as<uint16_t>(first_depth);
  }

  NYBBLE_DEVICE void store(Panel& panel) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      panel[depth_ + i * depth_step_][row_ + i * row_step_] = matrix_.dtype == Dtype::kFloat32 ? Fp32::value(bits_[i])
                                                              : matrix_.dtype == Dtype::kFloat16
                                                                  ? Fp16::value(bits_[i])
                                                                  : Bf16::value(bits_[i]);
  }

 private:
  static constexpr int kCount = kTile * kStep / kMatmulThreads;

  template <class Bits>
  NYBBLE_DEVICE void request_as(int first_depth) {
    int row = first_row_ + row_, depth = first_depth + depth_;
    int64_t at = matrix_.offset(row, depth);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      bits_[i] = row < matrix_.rows && depth < matrix_.columns ? static_cast<const Bits*>(matrix_.data)[at] : 0;
      row += row_step_, depth += depth_step_, at += matrix_.offset(row_step_, depth_step_);
    }
  }

  const Matrix& matrix_;
  int first_row_, row_, row_step_, depth_, depth_step_;
  uint32_t bits_[kCount];
};

// Where the i-th of a thread's 8 rows or columns lies in the tile.
NYBBLE_DEVICE int place_in_tile(int thread, int i) { return i / 4 * (kTile / 2) + 4 * thread + i % 4; }

NYBBLE_DEVICE void load_eight(float (&values)[8], const float* row, int thread) {
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(row + place_in_tile(thread, i));
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

// p.b is transposed here, so that both operands are [tile, depth].
__global__ void __launch_bounds__(kMatmulThreads, 1) matmul_kernel(const __grid_constant__ MatmulParams p) {
  const int across = ceil_div(p.y.columns, kTile);
  const int first_row = blockIdx.x / across * kTile, first_column = blockIdx.x % across * kTile;
  if (p.only_lower && first_column > first_row) return;

  auto* panels = reinterpret_cast<Panel*>(ptx::dynamic_shared_memory());
  const int thread_row = threadIdx.x / 16, thread_column = threadIdx.x % 16;
  PanelLoader a(p.a, first_row), b(p.b, first_column);
  float sums[8][8] = {};
#pragma unroll 1
  for (int depth = -kStep; depth < p.a.columns; depth += kStep) {
    a.request(depth + kStep), b.request(depth + kStep);
#pragma unroll 4
    for (int k = 0; k < (depth < 0 ? 0 : kStep); ++k) {
      float left[8], right[8];
      load_eight(left, panels[0][k], thread_row), load_eight(right, panels[1][k], thread_column);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i / 8][i % 8] += left[i / 8] * right[i % 8];
    }
    __syncthreads();
    a.store(panels[0]), b.store(panels[1]);
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = first_row + place_in_tile(thread_row, i);
    const int end = row >= p.y.rows ? 0 : p.only_lower ? least(row + 1, p.y.columns) : p.y.columns;
    // All of a row's loads come before its stores, which might alias them for all that the compiler knows.
#pragma unroll
    for (int j = 0; j < 8; ++j)
      if (const int column = first_column + place_in_tile(thread_column, j); p.sign && column < end)
        sums[i][j] = p.y.at(row, column) + p.sign * sums[i][j];
#pragma unroll
    for (int j = 0; j < 8; ++j)
      if (const int column = first_column + place_in_tile(thread_column, j); column < end)
        p.y.at(row, column) = sums[i][j];
  }
}

}  // namespace

void elementwise(const ElementwiseParams& p, Stream stream) {
  for_each_element("elementwise", p.y, Elementwise{p}, stream);
}

void matmul(const MatmulParams& p, Stream stream) {
  const int64_t blocks = int64_t{ceil_div(p.y.rows, kTile)} * ceil_div(p.y.columns, kTile);
  for (int first = 0; blocks && (first < p.a.columns || !first); first += kLongestSum) {
    const int end = least(first + kLongestSum, p.a.columns);
    const MatmulParams part = {p.a.column_slice(first, end), p.b.row_slice(first, end).transposed(), p.y,
                               first && !p.sign ? 1 : p.sign, p.only_lower};
    launch_kernel<matmul_kernel>("matmul", part, {blocks, kMatmulThreads, 2 * sizeof(Panel)}, stream);
  }
}

}  // namespace nybble::NYBBLE_TIER
