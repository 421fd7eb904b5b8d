#pragma once

#include "formats/dense.h"
#include "formats/native.cuh"
#include "ptx/convert.cuh"
#include "warp.cuh"
#include "weights/pack.h"

namespace nybble::NYBBLE_TIER {

NYBBLE_DEVICE float source_element(const PackParams& p, int64_t row, int64_t column) {
  if (column >= p.columns) return 0.0f;
  const int64_t at = row * p.row_stride + column * p.column_stride;
  if (p.dtype == Dtype::kFloat32) return static_cast<const float*>(p.source)[at];
  const uint16_t bits = static_cast<const uint16_t*>(p.source)[at];
  return p.dtype == Dtype::kFloat16 ? ptx::fp16_to_float(bits) : __uint_as_float(uint32_t{bits} << 16);
}

NYBBLE_DEVICE int64_t target_row(const PackParams& p, int64_t row) { return (row & ~7) * p.tile_step + row % 8; }

// A warp has a row.
__global__ void scale_rows_kernel(const PackParams p) {
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / 32;
  if (row >= p.rows) return;
  float peak = 0;
  for (int64_t column = threadIdx.x % 32; column < p.columns; column += 32)
    peak = fmaxf(peak, fabsf(source_element(p, row, column)));
  peak = warp_max(peak);
  if (threadIdx.x % 32 == 0) p.factors[target_row(p, row)] = {inverse_of_gain(gain_for_fp16(peak)), 1};
}

// A thread writes one row of one core.
__global__ void pack_kernel(const PackParams p) {
  const int64_t padded = round_up<int64_t>(p.columns, Dense::kColumnMultiple), cores = padded / 8;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < p.rows * cores; i += gridDim.x * blockDim.x) {
    const int64_t row = i / cores, column = i % cores * 8;
    const float gain = Arch::kBf16 ? 1.0f : inverse_of_gain(p.factors[target_row(p, row)].multiplier);
    auto pair = [&](int j) {
      return Native::pack(source_element(p, row, column + j) * gain, source_element(p, row, column + j + 1) * gain);
    };
    uint16_t* to = p.target + Dense::offset(target_row(p, row), column, padded);
    *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

}  // namespace nybble::NYBBLE_TIER
