// Rounds activations to the formats of low-bit tensor cores. Neighboring lanes hold neighboring columns, and all lanes
// of a warp take part.
#pragma once

#include "arch.cuh"
#include "ptx/convert.cuh"
#include "rows/eight.cuh"

namespace nybble {

constexpr float kLargestE4M3 = 448, kLargestE2M1 = 6;

// The scale that puts `peak` at `largest`.
NYBBLE_DEVICE float scale_for(float peak, float largest) { return peak < 0x1p-100f ? 1.0f : peak / largest; }

// These two keep a NaN, and the first saturates.
NYBBLE_DEVICE uint32_t e4m3_code(float x) { return x != x ? 0x7f : E4M3::nearest(x); }
NYBBLE_DEVICE float e4m3_value(uint32_t code) { return (code & 0x7f) == 0x7f ? NAN : E4M3::value(code); }

NYBBLE_DEVICE Words<2> e4m3_codes(const Eight& x) {
  if constexpr (Arch::kVersion >= 89)
    return {ptx::pack_e4m3(x.at[0], x.at[1], x.at[2], x.at[3]), ptx::pack_e4m3(x.at[4], x.at[5], x.at[6], x.at[7])};
  Words<2> codes = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) codes.at[i / 4] |= e4m3_code(x.at[i]) << i % 4 * 8;
  return codes;
}

NYBBLE_DEVICE Eight e4m3_values(Words<2> codes) {
  Eight x;
#pragma unroll
  for (int i = 0; i < 8; ++i) x.at[i] = e4m3_value(codes.at[i / 4] >> i % 4 * 8 & 0xff);
  return x;
}

NYBBLE_DEVICE Eight rounded_to_mxfp8(const Eight& x) {
  const float least_scale = x.peak(4) / kLargestE4M3;
  const uint32_t exponent = least_scale < INFINITY ? (bit_cast<uint32_t>(least_scale) + 0x7fffff) >> 23 : 127;
  const uint32_t code = greatest(exponent, 1u);
  return e4m3_values(e4m3_codes(x * E8M0::value(254 - code))) * E8M0::value(code);
}

// Half of a group of NVFP4.
struct Nvfp4Eight {
  uint32_t codes, scale;

  // Comparing with the midpoints between values saves a division for each.
  NYBBLE_DEVICE static Nvfp4Eight of(const Eight& x) {
    Nvfp4Eight y = {0, e4m3_code(x.peak(2) / kLargestE2M1)};
    const float s = y.scale ? E4M3::value(y.scale) : INFINITY;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float a = fabsf(x.at[i]);
      const uint32_t magnitude = (a > 0.25f * s) + (a >= 0.75f * s) + (a > 1.25f * s) + (a >= 1.75f * s) +
                                 (a > 2.5f * s) + (a >= 3.5f * s) + (a > 5.0f * s);
      y.codes |= (magnitude | bit_cast<uint32_t>(x.at[i]) >> 31 << 3) << 4 * i;
    }
    return y;
  }

  NYBBLE_DEVICE Eight values() const {
    Eight x;
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = E2M1::value(codes >> 4 * i & 15);
    return x * e4m3_value(scale);
  }

  NYBBLE_DEVICE void pack(const Destination& y, int64_t row, int column) const {
    auto& block = reinterpret_cast<Fp4Block*>(static_cast<uint8_t*>(y.data) + row * y.stride)[column / 128];
    block.codes[column / 8 % 16] = codes;
    if (column % 16 == 0) block.scales[column / 16 % 8] = scale;
  }
};

}  // namespace nybble
