// mma_fp4.cuh for GPUs that lack the instruction, by the fragment layouts of the PTX manual. It is only for tests.
#pragma once

#include "formats/numbers.h"
#include "warp.cuh"

namespace nybble::ptx {

NYBBLE_DEVICE void mma_nvfp4(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, uint32_t a_scales,
                             uint32_t b_scales) {
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  auto from = [](uint32_t word, int group, int member) { return __shfl_sync(kAllLanes, word, 4 * group + member); };
  auto scale = [](uint32_t word, int k) {
    return (word >> k / 16 * 8 & 0x7f) == 0x7f ? NAN : E4M3::value(word >> k / 16 * 8 & 0x7f);
  };
  const uint32_t row_scales[] = {from(a_scales, g, 0), from(a_scales, g, 1)};
  const uint32_t column_scales[] = {from(b_scales, 2 * c, 0), from(b_scales, 2 * c + 1, 0)};
#pragma unroll 1
  for (int k = 0; k < 64; k += 8) {
    const uint32_t rows[] = {from(k < 32 ? a[0] : a[2], g, k / 8 % 4), from(k < 32 ? a[1] : a[3], g, k / 8 % 4)};
    const uint32_t columns[] = {from(k < 32 ? b0 : b1, 2 * c, k / 8 % 4), from(k < 32 ? b0 : b1, 2 * c + 1, k / 8 % 4)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float sum = 0;
#pragma unroll 1
      for (int at = 0; at < 32; at += 4)
        sum += E2M1::value(rows[i / 2] >> at & 15) * E2M1::value(columns[i % 2] >> at & 15);
      d[i] += sum * scale(row_scales[i / 2], k) * scale(column_scales[i % 2], k);
    }
  }
}

}  // namespace nybble::ptx
