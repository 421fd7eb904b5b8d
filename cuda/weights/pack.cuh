#pragma once

#include "formats/dense.h"
#include "ptx/convert.cuh"
#include "weights/pack.h"

namespace nybble::NYBBLE_TIER {

NYBBLE_DEVICE float source_element(const PackParams& p, int64_t row, int64_t column) {
  if (column >= p.columns) return 0.0f;
  const int64_t at = row * p.row_stride + column * p.column_stride;
  if (p.dtype == Dtype::kFloat32) return static_cast<const float*>(p.source)[at];
  const uint16_t bits = static_cast<const uint16_t*>(p.source)[at];
  return p.dtype == Dtype::kFloat16 ? ptx::fp16_to_float(bits) : __uint_as_float(uint32_t{bits} << 16);
}

// A thread writes one row of one core.
__global__ void pack_kernel(const PackParams p) {
  const int64_t padded = round_up<int64_t>(p.columns, Dense::kColumnMultiple), cores = padded / 8;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < p.rows * cores; i += gridDim.x * blockDim.x) {
    const int64_t row = i / cores, column = i % cores * 8;
    auto pair = [&](int j) {
      return ptx::pack_bf16(source_element(p, row, column + j), source_element(p, row, column + j + 1));
    };
    uint16_t* to = p.target + Dense::offset((row & ~7) * p.tile_step + row % 8, column, padded);
    *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

}  // namespace nybble::NYBBLE_TIER
