// The warpgroup MMAs that attention needs beside those of wgmma.cuh: A from shared memory, and B transposed.
#pragma once

#include "ptx/wgmma.cuh"

namespace nybble::ptx {

// A 16-bit matrix of 8 x 8 cores, or of panels of 64 columns with the 128-byte swizzle. What the two distances mean
// depends on that and on which way it is read: see formats/tiles.cuh. Adding n moves it by 16n bytes.
NYBBLE_DEVICE uint64_t descriptor(const void* matrix, uint64_t leading_bytes, uint64_t stride_bytes, bool swizzled) {
  return (shared_address(matrix) & 0x3ffff) >> 4 | leading_bytes >> 4 << 16 | stride_bytes >> 4 << 32 |
         uint64_t{swizzled} << 62;
}

// clang-format off
#define NYBBLE_WGMMA_SHARED_AS(n, sums, inputs, flag, types)                                                      \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n types    \
               " {" sums "}, " inputs ", keep, 1, 1, 0, 0; }"                                                     \
               : NYBBLE_SUMS_##n(0) : "l"(a), "l"(b), "r"(int{keep}))

// d[64 x n] = a[64 x 16] * b[n x 16]^T, plus d if `keep`.
#define NYBBLE_WGMMA_SHARED(n, ...)                                                                               \
  template <Dtype kType>                                                                                          \
  NYBBLE_DEVICE void wgmma_shared(float (&d)[n / 8][4], uint64_t a, uint64_t b, bool keep) {                      \
    if constexpr (kType == Dtype::kBfloat16) NYBBLE_WGMMA_SHARED_AS(n, __VA_ARGS__, "k16.f32.bf16.bf16");         \
    if constexpr (kType == Dtype::kFloat16) NYBBLE_WGMMA_SHARED_AS(n, __VA_ARGS__, "k16.f32.f16.f16");            \
  }

// d[64 x n] += a[64 x 16] * b[16 x n].
#define NYBBLE_WGMMA_TRANSPOSED(n, ...)                                                                           \
  template <Dtype kType>                                                                                          \
  NYBBLE_DEVICE void wgmma_transposed(float (&d)[n / 8][4], const uint32_t (&a)[4], uint64_t b) {                 \
    constexpr bool keep = true;                                                                                   \
    if constexpr (kType == Dtype::kBfloat16) NYBBLE_WGMMA_AS(n, __VA_ARGS__, "k16.f32.bf16.bf16", ", 1");         \
    if constexpr (kType == Dtype::kFloat16) NYBBLE_WGMMA_AS(n, __VA_ARGS__, "k16.f32.f16.f16", ", 1");            \
  }

NYBBLE_WGMMA_SHARED(64, NYBBLE_UP_TO_29 ", %30, %31", "%32, %33", "%34")
NYBBLE_WGMMA_SHARED(128, NYBBLE_UP_TO_59 ", %60, %61, %62, %63", "%64, %65", "%66")
NYBBLE_WGMMA_TRANSPOSED(64, NYBBLE_UP_TO_29 ", %30, %31", "{%32, %33, %34, %35}, %36", "%37")
NYBBLE_WGMMA_TRANSPOSED(128, NYBBLE_UP_TO_59 ", %60, %61, %62, %63", "{%64, %65, %66, %67}, %68", "%69")
NYBBLE_WGMMA_TRANSPOSED(256, NYBBLE_UP_TO_119 ", %120, %121, %122, %123, %124, %125, %126, %127", "{%128, %129, %130, %131}, %132", "%133")
// clang-format on

}  // namespace nybble::ptx
