// The levels that each format can hold, and the scales that are worth trying. reference/grids.py has the same.
#pragma once

#include "calibration/calibration.h"

namespace nybble::calibration {

constexpr float kLeastScale = 0x1p-126f;

// Adding zero turns -0 into 0.
NYBBLE_DEVICE float nearest_level(Format format, float x) {
  if (format == Format::kInt4) return fminf(fmaxf(rintf(x), -8), 7);
  if (format == Format::kInt8) return fminf(fmaxf(rintf(x), -128), 127);
  if (format == Format::kNvfp4 || format == Format::kMxfp4) return E2M1::value(E2M1::nearest(x)) + 0.0f;
  return E4M3::value(E4M3::nearest(x)) + 0.0f;
}

NYBBLE_DEVICE int candidate_count(Format format) {
  return format == Format::kInt4 ? 11 : format == Format::kNvfp4 ? 9 : format == Format::kFp8 ? 8 : 2;
}

// A scale that can be stored exactly, for a group whose value of the largest magnitude is `extreme`.
NYBBLE_DEVICE float candidate_scale(Format format, float extreme, int i) {
  switch (format) {
    case Format::kNvfp4: {  // the code that puts the extreme at 6, the two below it, and the six above
      const int code = E4M3::nearest(fabsf(extreme) / 6) + (i == 0 ? 0 : i < 3 ? i - 3 : i - 2);
      return E4M3::value(least<int>(greatest(code, 1), E4M3::kLargestCode));
    }
    case Format::kMxfp4:
    case Format::kMxfp8: {  // the least power of two that clips nothing, and half of it
      const float ratio = fmaxf(fabsf(extreme) / (format == Format::kMxfp4 ? 6 : 448), 2 * kLeastScale);
      return bit_cast<float>(((bit_cast<uint32_t>(ratio) + 0x7fffff >> 23) - i) << 23);
    }
    case Format::kFp8:  // none of these clips
      return fmaxf(fabsf(extreme) / (448 * exp2f(-0.125f * i)), kLeastScale);
    default: {  // the extreme goes below zero, where there is one more level: to -128 or -127, or from -7 to -10
      const float four_bits = i == 0 ? 8 : i < 5 ? 6.75f + 0.25f * i : i < 9 ? 7 + 0.25f * i : 5 + 0.5f * i;
      const float scale = Bf16::value(Bf16::nearest(extreme / -(format == Format::kInt4 ? four_bits : 128 - i)));
      return fabsf(scale) < kLeastScale ? kLeastScale : scale;
    }
  }
}

}  // namespace nybble::calibration
