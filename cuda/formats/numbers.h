// Small floating-point types, with the same results on the host and the device.
#pragma once

#include <cmath>

#include "portable.h"

#ifdef __CUDA_ARCH__
#include "ptx/convert.cuh"
#include "ptx/pairs.cuh"
#endif

namespace nybble {

// For exponents from -126 to 127.
NYBBLE_HOST_DEVICE float power_of_two(int exponent) { return bit_cast<float>((exponent + 127) << 23); }

// A sign, kExponent bits with the usual bias, and kMantissa bits. kLargest is the code of the largest finite value.
template <int kExponent, int kMantissa, uint32_t kLargest>
struct Minifloat {
  static constexpr int kExponentBits = kExponent, kMantissaBits = kMantissa, kBias = (1 << (kExponent - 1)) - 1;
  static constexpr uint32_t kSign = 1u << (kExponent + kMantissa), kLargestCode = kLargest;

  // Of a finite code. Placed under a float's wider exponent, subnormals included, it is off by a power of two.
  NYBBLE_HOST_DEVICE static float value(uint32_t code) {
    const uint32_t bits = (code & kSign) << (31 - kExponent - kMantissa) | (code & (kSign - 1)) << (23 - kMantissa);
#ifndef __CUDA_ARCH__
    // Multiplying a subnormal takes some CPUs a hundred cycles.
    if (!(code & (kSign - 1) >> kMantissa << kMantissa) && kExponent < 8)
      return std::copysign((code & (kSign - 1)) * power_of_two(1 - kBias - kMantissa), bit_cast<float>(bits));
#endif
    return kExponent < 8 ? bit_cast<float>(bits) * power_of_two(127 - kBias) : bit_cast<float>(bits);
  }

  // The nearest code, ties to even, but none beyond `limit`.
  NYBBLE_HOST_DEVICE static uint32_t nearest(float x, uint32_t limit = kLargest) {
    constexpr int kDropped = 23 - kMantissa;
    const uint32_t bits = bit_cast<uint32_t>(x) & 0x7fffffff;
    uint32_t code =
        ((bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped) - ((127 - kBias) << kMantissa);
    if constexpr (kExponent < 8) {
      // Adding a float whose last place is our smallest subnormal lets the adder do the rounding.
      const float magic = power_of_two(24 - kBias - kMantissa);
      if (fabsf(x) < power_of_two(1 - kBias)) code = bit_cast<uint32_t>(fabsf(x) + magic) - bit_cast<uint32_t>(magic);
    }
    return least(code, limit) | (bit_cast<uint32_t>(x) >> 31 ? kSign : 0);
  }
};

using E2M1 = Minifloat<2, 1, 7>;
using E4M3 = Minifloat<4, 3, 0x7e>;

// A bare exponent. It has no zero: code 0 is 2^-127.
struct E8M0 {
  NYBBLE_HOST_DEVICE static float value(uint32_t code) { return bit_cast<float>(greatest(code << 23, 1u << 22)); }
};

// A 16-bit float. Tensor cores take these two to a register, the lower column in the low half.
template <Dtype kDtype, int kExponent>
struct Half : Minifloat<kExponent, 15 - kExponent, (((1 << kExponent) - 1) << (15 - kExponent)) - 1> {
  using Base = typename Half::Minifloat;
  static constexpr Dtype kType = kDtype;
  static constexpr uint32_t kInfinity = Base::kLargestCode + 1, kOnes = (Base::kBias << Base::kMantissaBits) * 0x10001;

  NYBBLE_HOST_DEVICE static float value(uint32_t code) {
    if constexpr (kDtype == Dtype::kBfloat16) return bit_cast<float>(code << 16);
#ifdef __CUDA_ARCH__
    return ptx::fp16_to_float(code);
#else
    if ((code & 0x7fff) < kInfinity) return Base::value(code);
    return (code & 0x7fff) > kInfinity ? NAN : code & 0x8000 ? -INFINITY : INFINITY;
#endif
  }

  NYBBLE_HOST_DEVICE static uint32_t pack(float low, float high) {
#ifdef __CUDA_ARCH__
    return kDtype == Dtype::kBfloat16 ? ptx::pack_bf16(low, high) : ptx::pack_fp16(low, high);
#else
    auto round = [](float x) { return x != x ? 0x7fff : Base::nearest(x, kInfinity); };
    return round(low) | round(high) << 16;
#endif
  }

  NYBBLE_HOST_DEVICE static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
#ifdef __CUDA_ARCH__
    return ptx::fma_pairs<kDtype>(a, b, c);
#else
    auto half = [&](int by) {
      return double{value(a >> by & 0xffff)} * value(b >> by & 0xffff) + value(c >> by & 0xffff);
    };
    return pack(half(0), half(16));
#endif
  }
  NYBBLE_HOST_DEVICE static uint32_t mul(uint32_t a, uint32_t b) { return fma(a, b, 0x80008000); }
  NYBBLE_HOST_DEVICE static uint32_t add(uint32_t a, uint32_t b) { return fma(a, kOnes, b); }
  NYBBLE_HOST_DEVICE static uint32_t sub(uint32_t a, uint32_t b) { return fma(b, kOnes | 0x80008000, a); }
};

using Bf16 = Half<Dtype::kBfloat16, 8>;
using Fp16 = Half<Dtype::kFloat16, 5>;

// Calls visitor(Bf16{}) or visitor(Fp16{}).
void visit_half(Dtype dtype, auto visitor) { dtype == Dtype::kFloat16 ? visitor(Fp16{}) : visitor(Bf16{}); }

struct Fp32 {
  NYBBLE_HOST_DEVICE static float value(uint32_t code) { return bit_cast<float>(code); }
};

NYBBLE_HOST_DEVICE float load_float(const void* array, Dtype dtype, int64_t index) {
  if (dtype == Dtype::kFloat32) return static_cast<const float*>(array)[index];
  const uint32_t code = static_cast<const uint16_t*>(array)[index];
  return dtype == Dtype::kFloat16 ? Fp16::value(code) : Bf16::value(code);
}

NYBBLE_HOST_DEVICE void store_float(void* array, Dtype dtype, int64_t index, float x) {
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(array)[index] = x;
  } else {
    static_cast<uint16_t*>(array)[index] = dtype == Dtype::kFloat16 ? Fp16::pack(x, 0) : Bf16::pack(x, 0);
  }
}

template <int kHalf>
NYBBLE_HOST_DEVICE uint32_t spread(uint32_t pair) {
#ifdef __CUDA_ARCH__
  return ptx::spread<kHalf>(pair);
#else
  return (pair >> 16 * kHalf & 0xffff) * 0x10001;
#endif
}

NYBBLE_HOST_DEVICE uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
#ifdef __CUDA_ARCH__
  return ptx::and_or(a, mask, b);
#else
  return (a & mask) | b;
#endif
}

// Moves bit `from` of a word to bit `to`.
NYBBLE_HOST_DEVICE constexpr uint32_t move_bit(uint32_t word, int from, int to) {
  return from < to ? word << (to - from) : word >> (from - to);
}

}  // namespace nybble
