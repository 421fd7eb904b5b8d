// Blackwell's block-scaled FP4 MMA.
#pragma once

#include "portable.h"

namespace nybble::ptx {

// d[16 x 8] += a[16 x 64] * b[8 x 64]^T. With g = lane / 4 and c = lane % 4, a register holds the eight codes from
// column 8c of row g, in matrices that run as in mma.cuh. A word of scales is the four E4M3 of one row: for row g of
// `a` from c = 0, for its row g + 8 from c = 1, and for row g of `b` from c = 0.
NYBBLE_DEVICE void mma_nvfp4(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, uint32_t a_scales,
                             uint32_t b_scales) {
  asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(a_scales), "r"(b_scales));
}

}  // namespace nybble::ptx
