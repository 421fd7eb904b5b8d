// Rounds activations to the formats of low-bit tensor cores. Neighboring lanes hold neighboring columns, and all lanes
// of a warp take part.
#pragma once

#include "arch.cuh"
#include "ptx/convert.cuh"
#include "rows/vec8.cuh"

namespace nybble {

constexpr float kLargestE4M3 = 448, kLargestE2M1 = 6;

// The scale that puts `peak` at `largest`.
NYBBLE_DEVICE float scale_for(float peak, float largest) { return peak < 0x1p-100f ? 1.0f : peak / largest; }

// a / b for finite numbers, in three instructions. An exact quotient, such as a tie, comes out exact.
NYBBLE_DEVICE float quotient(float a, float b, float inverse) {
  const float guess = a * inverse;
  return fmaf(fmaf(-guess, b, a), inverse, guess);
}

// These two keep a NaN, and the first saturates.
NYBBLE_DEVICE uint32_t e4m3_code(float x) {
  if constexpr (Arch::kVersion >= 89) return ptx::pack_e4m3(x, 0, 0, 0);
  return x != x ? 0x7f : E4M3::nearest(x);
}
NYBBLE_DEVICE float e4m3_value(uint32_t code) { return (code & 0x7f) == 0x7f ? NAN : E4M3::value(code); }

NYBBLE_DEVICE Words<2> e4m3_codes(const Vec8& x) {
  if constexpr (Arch::kVersion >= 89)
    return {ptx::pack_e4m3(x.at[0], x.at[1], x.at[2], x.at[3]), ptx::pack_e4m3(x.at[4], x.at[5], x.at[6], x.at[7])};
  Words<2> codes = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) codes.at[i / 4] |= e4m3_code(x.at[i]) << i % 4 * 8;
  return codes;
}

NYBBLE_DEVICE Vec8 e4m3_values(Words<2> codes) {
  Vec8 x;
#pragma unroll
  for (int i = 0; i < 8; ++i) x.at[i] = e4m3_value(codes.at[i / 4] >> i % 4 * 8 & 0xff);
  return x;
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low byte.
NYBBLE_DEVICE Words<2> int8_codes(const Vec8& x) {
  auto byte = [&](int i) {
    return bit_cast<uint32_t>(x.at[i] == x.at[i] ? fminf(fmaxf(x.at[i], -127), 127) + 0x1.8p23f : 0.0f);
  };
  auto two = [&](int i) { return ptx::permute_bytes(byte(i), byte(i + 1), 0x40); };
  return {ptx::permute_bytes(two(0), two(2), 0x5410), ptx::permute_bytes(two(4), two(6), 0x5410)};
}

NYBBLE_DEVICE Vec8 int8_values(Words<2> codes) {
  Vec8 x;
#pragma unroll
  for (int i = 0; i < 8; ++i) x.at[i] = int8_t(codes.at[i / 4] >> i % 4 * 8);
  return x;
}

// A quarter of a block of Q8_1.
struct Q8Eight {
  Words<2> codes;
  float step, limit;  // the block's numbers saturate in float16, unless it holds an infinity

  NYBBLE_DEVICE static Q8Eight of(const Vec8& x) {
    const float peak = x.peak(4), limit = peak < INFINITY ? largest_finite(Dtype::kFloat16) : INFINITY;
    const float step = clip(peak / 127, limit), factor = step == 0 ? 0.0f : __frcp_rn(step);
    // With its last bit set, a tie lies just further from zero, and nothing else crosses one.
    return {int8_codes((x * factor).map([](float y) { return bit_cast<float>(bit_cast<uint32_t>(y) | 1); })), step,
            limit};
  }
  NYBBLE_DEVICE Vec8 values() const { return int8_values(codes) * Fp16::value(Fp16::pack(step, 0) & 0xffff); }
};

// The exponent of the least power of two that is no smaller.
NYBBLE_DEVICE uint32_t exponent_above(float x) { return x < INFINITY ? (bit_cast<uint32_t>(x) + 0x7fffff) >> 23 : 127; }

// A quarter of a group of MXFP8.
struct Mxfp8Eight {
  Words<2> codes;
  uint32_t scale;

  NYBBLE_DEVICE static Mxfp8Eight of(const Vec8& x) {
    const uint32_t scale = greatest(exponent_above(x.peak(4) / kLargestE4M3), 1u);
    return {e4m3_codes(x * E8M0::value(254 - scale)), scale};
  }
  NYBBLE_DEVICE Vec8 values() const { return e4m3_values(codes) * E8M0::value(scale); }
};

// Where a group's scale lies in a matrix's tiles of 128 x 4, given the bytes of a row of tiles.
NYBBLE_DEVICE int64_t tiled_scale_at(int64_t row, int group, int64_t stride) {
  return row / 128 * stride + group / 4 * 512 + row % 32 * 16 + row / 32 % 4 * 4 + group % 4;
}

// Half of a group of NVFP4.
struct Nvfp4Eight {
  static constexpr float kBeyond = 4096;  // the largest code times the largest scale
  uint32_t codes, scale;

  // Of x * factor.
  NYBBLE_DEVICE static Nvfp4Eight of(const Vec8& x, float factor) {
    return of(x, factor, scale_of(x.peak(2) * factor));
  }

  NYBBLE_DEVICE static uint32_t scale_of(float peak) {
    return e4m3_code(quotient(peak > kBeyond ? kBeyond : peak, kLargestE2M1, 1 / kLargestE2M1));
  }

  // A code is the sum of three ramps, each rounded to an integer by adding it to 2^23. That keeps the work on the
  // multipliers, which saturate for free and are twice as many as the units that take minima.
  NYBBLE_DEVICE static Nvfp4Eight of(const Vec8& x, float factor, uint32_t scale) {
    constexpr float kMagic = 0x1p23f;
    const float step = E4M3::value(scale) * (2 / kBeyond), inverse = ptx::reciprocal(step);
    uint32_t codes = 0;
#pragma unroll
    for (int i = 7; i >= 0; --i) {
      const float q = quotient(__saturatef(fabsf(x.at[i]) * (factor / kBeyond)), step, inverse);
      const float code = fmaf(__saturatef(q - 1), 2, fmaf(__saturatef(q), 4, kMagic)) + __saturatef(q - 2);
      codes = __funnelshift_l(bit_cast<uint32_t>(x.at[i]), codes, 1) * 8 + bit_cast<uint32_t>(code);
    }
    return {scale ? codes - bit_cast<uint32_t>(kMagic) * 0x11 : 0, scale};  // the other six have been shifted out
  }

  NYBBLE_DEVICE Vec8 values() const {
    Vec8 x;
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = E2M1::value(codes >> 4 * i & 15);
    return x * e4m3_value(scale);
  }

  // The same values with a scale that is not negative, as the FP4 tensor cores need.
  NYBBLE_DEVICE Nvfp4Eight with_unsigned_scale() const { return {codes ^ (scale >> 7) * 0x88888888, scale & 0x7f}; }

  NYBBLE_DEVICE void pack(const Destination& y, int64_t row, int column) const {
    auto& block = reinterpret_cast<Fp4Block*>(static_cast<uint8_t*>(y.data) + row * y.stride)[column / 128];
    block.codes[column / 8 % 16] = codes;
    if (column % 16 == 0) block.scales[column / 16 % 8] = scale;
  }
};

}  // namespace nybble
