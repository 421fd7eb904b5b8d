#pragma once

#include "formats/numbers.h"

namespace nybble::ptx {

inline uint32_t pack_bf16(float low, float high) { return Bf16::pack(low, high); }
inline float fp16_to_float(uint16_t bits) { return Fp16::value(bits); }

inline uint32_t pack_e4m3(float a, float b, float c, float d) {
  auto code = [](float x) { return x != x ? 0x7f : E4M3::nearest(x); };
  return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  auto byte = [&](int i) { return ((uint64_t{high} << 32 | low) >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i; };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

inline uint32_t interleave_as_e4m3(uint32_t a, uint32_t b) {
  return pack_e4m3(Fp16::value(a & 0xffff), Fp16::value(b & 0xffff), Fp16::value(a >> 16), Fp16::value(b >> 16));
}

}  // namespace nybble::ptx
