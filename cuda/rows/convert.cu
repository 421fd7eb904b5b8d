// convert_rows: a block for each row.
#include "ptx/cluster.cuh"
#include "rows/rounding.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kConvertThreads = 256;

NYBBLE_DEVICE uint32_t group_scale(const Packed& x, int64_t row, int group) {
  if (!x.tiled) return x.scales[row * x.scale_strides[0] + group * x.scale_strides[1]];
  return x.scales[row / 128 * x.scale_strides[0] + group / 4 * 512 + row % 32 * 16 + row / 32 % 4 * 4 + group % 4];
}

template <int kWords>
NYBBLE_DEVICE Words<kWords> load_codes(const Packed& x, int64_t row, int first, int end) {
  const uint8_t* from = x.codes + row * x.code_strides[0] + first * x.code_strides[1];
  if (x.code_strides[1] == 1 && first + 4 * kWords <= end && reinterpret_cast<uintptr_t>(from) % (4 * kWords) == 0)
    return *reinterpret_cast<const Words<kWords>*>(from);
  Words<kWords> codes = {};
#pragma unroll
  for (int i = 0; i < 4 * kWords; ++i)
    if (first + i < end) codes.at[i / 4] |= uint32_t{from[i * x.code_strides[1]]} << i % 4 * 8;
  return codes;
}

__global__ void __launch_bounds__(kConvertThreads) unpack_kernel(const __grid_constant__ RowsParams p) {
  ptx::follow_previous_kernel();
  const Packed& x = p.packed;
  const int64_t row = x.first_row + blockIdx.x;
  if (threadIdx.x == 0)
    p.y.row_scales[blockIdx.x] = x.format == Rounding::kFp8
                                     ? *reinterpret_cast<const float*>(x.scales + row * x.scale_strides[0])
                                     : p.y.scales(0);
  for (int column = threadIdx.x * 8; column < p.y.columns; column += kConvertThreads * 8) {
    if (x.format == Rounding::kNvfp4) {
      const Nvfp4Eight part = {load_codes<1>(x, row, column / 2, p.columns / 2).at[0],
                               column < p.columns ? group_scale(x, row, column / 16) : 0};
      p.y.packs ? part.pack(p.y, blockIdx.x, column) : part.values().store(p.y, blockIdx.x, column);
    } else {
      const bool has_scale = x.format == Rounding::kMxfp8 && column < p.columns;
      const float scale = has_scale ? E8M0::value(group_scale(x, row, column / 32)) : 1.0f;
      (e4m3_values(load_codes<2>(x, row, column, p.columns)) * scale).store(p.y, blockIdx.x, column);
    }
  }
}

NYBBLE_DEVICE Eight load_source(const RowsParams& p, int row, int column) {
  const Eight x = Eight::of(p.x, row, column, p.columns);
  if (!p.up.data) return x;
  const Eight h = swiglu(x, Eight::of(p.up, row, column, p.columns), p.limit);
  return p.y.dtype == Dtype::kFloat32 ? h : Eight::of(h.pairs(p.y.dtype), p.y.dtype);
}

NYBBLE_DEVICE float row_scale(const RowsParams& p, int source) {
  if (p.y.rounding == Rounding::kNone || p.y.rounding == Rounding::kMxfp8) return 1;
  if (p.y.scales.given) return p.y.scales(p.y.scales.stride ? p.experts[blockIdx.x] : 0);
  float peak = 0;
  for (int column = threadIdx.x * 8; column < p.columns; column += kConvertThreads * 8)
    peak = larger_magnitude(peak, load_source(p, source, column).peak());
  peak = across_block(peak, [](float x) { return warp_peak(x); });
  return scale_for(peak, p.y.rounding == Rounding::kFp8 ? kLargestE4M3 : kLargestE4M3 * kLargestE2M1);
}

__global__ void __launch_bounds__(kConvertThreads) convert_kernel(const __grid_constant__ RowsParams p) {
  ptx::follow_previous_kernel();
  const int row = blockIdx.x, source = row / p.repeats;
  const float scale = row_scale(p, source), factor = 1 / scale;
  if (threadIdx.x == 0 && p.y.row_scales) p.y.row_scales[row] = scale;
  for (int first = threadIdx.x / 32 * 256; first < p.y.columns; first += kConvertThreads * 8) {
    const int column = first + threadIdx.x % 32 * 8;
    Eight x = load_source(p, source, column) * factor;
    if (p.y.rounding == Rounding::kFp8) x = e4m3_values(e4m3_codes(x));
    if (p.y.rounding == Rounding::kMxfp8) x = rounded_to_mxfp8(x);
    if (p.y.rounding == Rounding::kNvfp4) {
      const Nvfp4Eight part = Nvfp4Eight::of(x);
      if (p.y.packs && column < p.y.columns) part.pack(p.y, row, column);
      x = part.values();
    }
    if (!p.y.packs) x.store(p.y, row, column);
  }
}

}  // namespace

void convert_rows(const RowsParams& p, Stream stream) {
  const Grid grid = {.blocks = p.rows, .threads = kConvertThreads, .shared_bytes = 128, .overlaps = Arch::kClusters};
  if (!p.rows) return;
  if (p.packed.format != Rounding::kNone) return launch_kernel<unpack_kernel>("unpacking", p, grid, stream);
  launch_kernel<convert_kernel>("rounding", p, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
