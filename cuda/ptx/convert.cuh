// Conversions between number types. All round to nearest even.
#pragma once

#include "arch.cuh"

namespace nybble::ptx {

NYBBLE_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  if constexpr (Arch::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    auto round = [](float x) {
      return x != x ? ~0u >> 1 : __float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1);
    };
    pair = __byte_perm(round(low), round(high), 0x7632);
  }
  return pair;
}

NYBBLE_DEVICE uint32_t pack_fp16(float low, float high) {
  uint32_t pair;
  if constexpr (Arch::kVersion >= 80) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %2; cvt.rn.f16.f32 high, %1; mov.b32 %0, {low, high}; }"
        : "=r"(pair)
        : "f"(high), "f"(low));
  }
  return pair;
}

// Saturates. Needs sm_89.
NYBBLE_DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; "
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

// Two pairs of fp16 to four E4M3 bytes, in the order a.low, b.low, a.high, b.high. Needs sm_89.
NYBBLE_DEVICE uint32_t interleave_as_e4m3(uint32_t a, uint32_t b) {
  uint16_t narrow_a, narrow_b;
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(narrow_a) : "r"(a));
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(narrow_b) : "r"(b));
  return __byte_perm(narrow_a, narrow_b, 0x5140);
}

// Each nibble of `picks` names one of the eight bytes. __byte_perm would spend an instruction on masking them.
NYBBLE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(picks));
  return bytes;
}

NYBBLE_DEVICE float fp16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

}  // namespace nybble::ptx
