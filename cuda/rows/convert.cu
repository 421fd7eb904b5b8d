// Rows of activations, brought into the form that a GEMM reads.
#include "rows/rounding.cuh"
#include "rows/thread_groups.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kUnpackThreads = 256;

NYBBLE_DEVICE uint32_t group_scale(const Packed& x, int64_t row, int group) {
  if (!x.tiled) return x.scales[row * x.scale_strides[0] + group * x.scale_strides[1]];
  return x.scales[tiled_scale_at(row, group, x.scale_strides[0])];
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

__global__ void __launch_bounds__(kUnpackThreads) unpack_kernel(const __grid_constant__ RowsParams p) {
  ptx::follow_previous_kernel();
  const Packed& x = p.packed;
  const int64_t row = x.first_row + blockIdx.x;
  if (threadIdx.x == 0)
    p.y.row_scales[blockIdx.x] = x.format == Rounding::kFp8 || x.format == Rounding::kInt8
                                     ? *reinterpret_cast<const float*>(x.scales + row * x.scale_strides[0])
                                     : p.y.scales(row);
  for (int column = threadIdx.x * 8; column < p.y.columns; column += kUnpackThreads * 8) {
    if (x.format == Rounding::kNvfp4) {
      const Nvfp4Eight part = {load_codes<1>(x, row, column / 2, p.source.columns / 2).at[0],
                               column < p.source.columns ? group_scale(x, row, column / 16) : 0};
      p.y.packs ? part.with_unsigned_scale().pack(p.y, blockIdx.x, column)
                : part.values().store(p.y, blockIdx.x, column);
    } else if (x.format == Rounding::kInt8) {
      int8_values(load_codes<2>(x, row, column, p.source.columns)).store(p.y, blockIdx.x, column);
    } else if (x.format == Rounding::kQ8_1) {
      const int block = column / 32 * 36, end = p.source.columns / 32 * 36;
      const float step = Fp16::value(load_codes<1>(x, row, block, end).at[0] & 0xffff);
      (int8_values(load_codes<2>(x, row, block + 4 + column % 32, end)) * step).store(p.y, blockIdx.x, column);
    } else {
      const bool has_scale = x.format == Rounding::kMxfp8 && column < p.source.columns;
      const float scale = has_scale ? E8M0::value(group_scale(x, row, column / 32)) : 1.0f;
      (e4m3_values(load_codes<2>(x, row, column, p.source.columns)) * scale).store(p.y, blockIdx.x, column);
    }
  }
}

// Of the formats that have a scale for each row, the largest level. Of the others 0.
NYBBLE_HOST_DEVICE float largest_level(Rounding format) {
  using enum Rounding;
  return format == kFp8 ? kLargestE4M3 : format == kNvfp4 ? kLargestE4M3 * kLargestE2M1 : format == kInt8 ? 127 : 0;
}

template <bool kPairs, bool kRounds>
__global__ void __launch_bounds__(kMostRowThreads)
    convert_kernel(const __grid_constant__ WithThreadGroups<RowsParams> p) {
  const ThreadGroup thread_group(p.thread_groups, p.rows, p.y.columns);
  SourceRow<kPairs> x(p.source, thread_group.row / p.repeats, thread_group);
  const Rounding rounding = kRounds ? p.y.rounding : Rounding::kNone;
  float scale = 1;
  if (const float largest = largest_level(rounding)) {
    scale = p.y.scales.given ? p.y.scales(p.y.scales.stride ? p.experts[thread_group.row] : 0)
                             : scale_for(x.peak(thread_group), largest);
  }
  if (thread_group.leads() && p.y.row_scales) p.y.row_scales[thread_group.row] = scale;
  const float factor = 1 / scale;
  thread_group.for_each([&](int column, bool live) {
    Vec8 y = x[column];
    if (rounding == Rounding::kFp8) y = e4m3_values(e4m3_codes(y * factor));
    if (rounding == Rounding::kMxfp8) y = Mxfp8Eight::of(y).values();
    if (rounding == Rounding::kInt8) y = (y * factor).map([](float z) { return rintf(clip(z, 127)); });
    if (rounding == Rounding::kQ8_1) y = Q8Eight::of(y).values();
    if (rounding == Rounding::kNvfp4) {
      const Nvfp4Eight part = Nvfp4Eight::of(y, factor);
      if (p.y.packs && live) return part.pack(p.y, thread_group.row, column);
      y = part.values();
    }
    if (live) y.store(p.y, thread_group.row, column);
  });
}

}  // namespace

void convert_rows(const RowsParams& p, Stream stream) {
  if (p.packed.format == Rounding::kNone) {
    const bool reduces = largest_level(p.y.rounding) && !p.y.scales.given;
    const RowWork work = work_on(p.source, p.y.columns, reduces);
    if (!has_pairs(p.source))
      return launch_thread_groups<convert_kernel<false, true>>("converting rows", p, work, stream);
    if (p.y.rounding != Rounding::kNone)
      return launch_thread_groups<convert_kernel<true, true>>("rounding", p, work, stream);
    return launch_thread_groups<convert_kernel<true, false>>("swiglu", p, work, stream);
  }
  const Grid grid = {.blocks = p.rows, .threads = kUnpackThreads, .overlaps = Arch::kClusters};
  launch_kernel<unpack_kernel>("unpacking", p, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
