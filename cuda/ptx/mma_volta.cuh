// Volta's tensor-core instruction.
#pragma once

#include "portable.h"

namespace nybble::ptx {

// Four MMAs side by side, d[8 x 8] += a[8 x 4] * b[8 x 4]^T in fp16. A lane belongs to MMA lane / 4 % 4, and
// holds row lane % 4 + lane / 16 * 4 of its a and b. d[i] is row (lane & 1) + (i & 2) + lane / 16 * 4 and column
// (i & 5) + (lane & 2).
NYBBLE_DEVICE void mma_quads(float (&d)[8], uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, "
      "{%0, %1, %2, %3, %4, %5, %6, %7};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
}

}  // namespace nybble::ptx
