// Warp-level tensor-core instructions. With g = lane / 4 and c = lane % 4, a register holds columns 2c and 2c + 1 of
// row g of an 8 x 8 matrix of 16-bit values.
#pragma once

#include "arch.cuh"
#include "ptx/address.cuh"
#include "volta.cuh"

namespace nybble::ptx {

// Loads four 8 x 8 matrices. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
NYBBLE_DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  if constexpr (Arch::kVolta) return volta::load_matrices<false>(m, row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

NYBBLE_DEVICE void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  if constexpr (Arch::kVolta) return volta::load_matrices<true>(m, row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// Hopper's inverse of the above.
NYBBLE_DEVICE void store_matrices_transposed(void* row, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(m[0]), "r"(m[1]),
               "r"(m[2]), "r"(m[3]), "r"(shared_address(row))
               : "memory");
}

// d[16 x 8] += a[16 x 16] * b[8 x 16]^T. The matrices of `a` run down, then across; those of `b` run across.
template <Dtype kType>
NYBBLE_DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define NYBBLE_MMA(types)                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                   \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  static_assert(Arch::kBf16 || kType == Dtype::kFloat16);
  if constexpr (Arch::kVolta) {
    volta::mma(d, a, b0, b1);
  } else if constexpr (Arch::kVersion < 80) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  } else if constexpr (kType == Dtype::kFloat16) {
    NYBBLE_MMA("f16.f16");
  } else {
    NYBBLE_MMA("bf16.bf16");
  }
#undef NYBBLE_MMA
}

}  // namespace nybble::ptx
