// stage_input: a block for each token, and 16 columns at a time for each thread.
#pragma once

#include "arch.cuh"
#include "formats/native.cuh"
#include "linear/linear.h"
#include "ptx/address.cuh"
#include "ptx/cluster.cuh"
#include "ptx/convert.cuh"
#include "warp.cuh"

namespace nybble::NYBBLE_TIER {

constexpr int kStageThreads = 256;

NYBBLE_DEVICE const uint16_t* token_row(const StageParams& p) {
  const uint16_t* row = p.x;
  unsigned token = blockIdx.x;
  for (int i = p.token_dims - 1; i > 0; token /= unsigned(p.token_sizes[i--]))
    row += token % unsigned(p.token_sizes[i]) * p.token_strides[i];
  return row + token * p.token_strides[0];
}

NYBBLE_DEVICE Words<8> load_sixteen(const StageParams& p, const uint16_t* row, int first) {
  if (!p.order && p.column_stride == 1 && first + 16 <= p.columns && reinterpret_cast<uintptr_t>(row) % 16 == 0)
    return *reinterpret_cast<const Words<8>*>(row + first);
  Words<8> pairs = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int column = p.order ? p.order[first + i] : first + i;
    if (column >= 0 && column < p.columns) pairs.at[i / 2] |= uint32_t{row[column * p.column_stride]} << i % 2 * 16;
  }
  return pairs;
}

// The bits of the largest magnitude. Compared as integers, a NaN wins, and so reaches the result.
NYBBLE_DEVICE uint32_t token_peak(const StageParams& p, const uint16_t* row) {
  uint32_t peak = 0;
  for (int first = threadIdx.x * 16; first < p.width; first += kStageThreads * 16) {
    const Words<8> pairs = load_sixteen(p, row, first);
#pragma unroll
    for (const uint32_t pair : pairs.at) peak = max(peak, max(pair & 0x7fff, pair >> 16 & 0x7fff));
  }
  auto* peaks = reinterpret_cast<uint32_t*>(ptx::dynamic_shared_memory());
#pragma unroll
  for (int distance = 16; distance; distance /= 2) peak = max(peak, __shfl_xor_sync(kAllLanes, peak, distance));
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kStageThreads / 32; ++warp) peak = max(peak, peaks[warp]);
  return peak;
}

template <class T>
__global__ void __launch_bounds__(kStageThreads) stage_kernel(const __grid_constant__ StageParams p) {
  const uint16_t* row = token_row(p);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  float factor = 1;
  if (p.staging >= Staging::kScaledToFp16) {
    const float peak = T::value(token_peak(p, row));
    const float scale = p.staging == Staging::kScaledToFp16 ? inverse_of_gain(gain_for_fp16(peak))
                        : peak < 0x1p-100f                  ? 1.0f
                                                            : peak / 448;
    if (threadIdx.x == 0) p.token_scales[blockIdx.x] = scale;
    factor = 1 / scale;
  }
  for (int first = threadIdx.x * 16; first < p.width; first += kStageThreads * 16) {
    const int64_t at = (int64_t{blockIdx.x} * p.width + first) / 16;
    Words<8> pairs = load_sixteen(p, row, first);
    auto scaled = [&](int i) { return T::value(pairs.at[i / 2] >> i % 2 * 16 & 0xffff) * factor; };
    if constexpr (Arch::kVersion >= 90) {
      if (p.staging == Staging::kFp8) {
        // Lane c of the MMA holds columns 2c, 2c + 8, 2c + 1 and 2c + 9 of the weight in one register.
        auto quad = [&](int c) {
          return ptx::pack_e4m3(scaled(2 * c), scaled(2 * c + 8), scaled(2 * c + 1), scaled(2 * c + 9));
        };
        static_cast<Words<4>*>(p.staged)[at] = {quad(0), quad(1), quad(2), quad(3)};
        continue;
      }
    }
    if (p.staging == Staging::kRoundedToFp8) {
      auto rounded = [&](int i) { return E4M3::value(E4M3::nearest(scaled(i))); };
#pragma unroll
      for (int i = 0; i < 8; ++i) pairs.at[i] = T::pack(rounded(2 * i), rounded(2 * i + 1));
    }
    if (p.staging == Staging::kNative || p.staging == Staging::kScaledToFp16) {
      const bool is_native = p.staging == Staging::kNative;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        pairs.at[i] =
            is_native ? Native::pack(scaled(2 * i), scaled(2 * i + 1)) : Fp16::pack(scaled(2 * i), scaled(2 * i + 1));
    }
    static_cast<Words<8>*>(p.staged)[at] = pairs;
  }
}

}  // namespace nybble::NYBBLE_TIER
