// One instruction each, good to a few units in the last place. CUDA's own spend three more on subnormal numbers.
#pragma once

#include "arch.cuh"

namespace nybble::ptx {

NYBBLE_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

NYBBLE_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

NYBBLE_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

NYBBLE_DEVICE float rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Exact. fmaxf would drop a NaN.
NYBBLE_DEVICE float max_or_nan(float a, float b) {
  if constexpr (Arch::kVersion < 80) {
    return a > b || a != a ? a : b;
  } else {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
}

}  // namespace nybble::ptx
