#pragma once

#include "portable.h"

namespace nybble::ptx {

inline uint32_t pack_bf16(float low, float high) {
  auto narrow = [](float x) {
    const uint32_t bits = __float_as_uint(x);
    return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
}

inline float fp16_to_float(uint16_t bits) { return std::bit_cast<_Float16>(bits); }

}  // namespace nybble::ptx
