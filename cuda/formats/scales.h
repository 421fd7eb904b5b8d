// The scales of one row of a block. Each struct is the stored bytes, and `at` gives one of kGroups groups of columns.
#pragma once

#include "formats/numbers.h"

namespace nybble {

enum class Form {
  kBare,     // code
  kScaled,   // scale * (code - the codes' center)
  kZeroed,   // scale * (code - other)
  kShifted,  // scale * code + other
};

struct Affine {
  float scale, other = 0;
};

struct Unscaled {
  static constexpr Form kForm = Form::kBare;
  static constexpr int kGroups = 1;
  NYBBLE_HOST_DEVICE Affine at(int) const { return {1}; }
};

template <class Number, class Bits, int kCount>
struct Plain {
  static constexpr Form kForm = Form::kScaled;
  static constexpr int kGroups = kCount;
  Bits scales[kCount];
  NYBBLE_HOST_DEVICE Affine at(int group) const { return {Number::value(scales[group])}; }
};

// The top 24 bits of a float, which hold any bf16 or fp16, over the zero point.
template <int kCount>
struct ZeroPoints {
  static constexpr Form kForm = Form::kZeroed;
  static constexpr int kGroups = kCount;
  uint32_t words[kCount];
  NYBBLE_HOST_DEVICE Affine at(int group) const {
    return {bit_cast<float>(words[group] & ~0xffu), static_cast<float>(words[group] & 0xff)};
  }
};

template <int kCount>
struct WideZeroPoints {
  static constexpr Form kForm = Form::kZeroed;
  static constexpr int kGroups = kCount;
  float scales[kCount];
  uint8_t zeros[4];  // a whole word, however few are used
  NYBBLE_HOST_DEVICE Affine at(int group) const { return {scales[group], static_cast<float>(zeros[group])}; }
};

struct Minimums {
  static constexpr Form kForm = Form::kShifted;
  static constexpr int kGroups = 4;
  uint32_t pairs[4];  // fp16: the scale, then the minimum
  NYBBLE_HOST_DEVICE Affine at(int group) const {
    return {Fp16::value(pairs[group] & 0xffff), Fp16::value(pairs[group] >> 16)};
  }
};

// scale * (code - zero), multiplied out, which float32 does exactly.
struct FloatZeroPoints {
  static constexpr Form kForm = Form::kShifted;
  static constexpr int kGroups = 4;
  uint32_t pairs[4];  // fp16: the scale, then the zero point
  NYBBLE_HOST_DEVICE Affine at(int group) const {
    const float scale = Fp16::value(pairs[group] & 0xffff);
    return {scale, -scale * Fp16::value(pairs[group] >> 16)};
  }
};

// The rest are GGUF's nested scales: an fp16 `d` times small integers.
template <int kCount>
struct Nested {
  static constexpr Form kForm = Form::kScaled;
  static constexpr int kGroups = kCount;
  uint16_t d;
  int8_t scales[kCount];
  NYBBLE_HOST_DEVICE Affine at(int group) const { return {Fp16::value(d) * scales[group]}; }
};

template <int kCount>
struct NestedOdd {
  static constexpr Form kForm = Form::kScaled;
  static constexpr int kGroups = kCount;
  uint16_t d;
  uint8_t nibbles[kCount / 2];  // the low one first
  NYBBLE_HOST_DEVICE Affine at(int group) const {
    return {Fp16::value(d) * (2 * (nibbles[group / 2] >> group % 2 * 4 & 15) + 1)};
  }
};

// A group has kBits of scale, and above them kBits of minimum.
template <int kCount, class Both, int kBits = 4 * sizeof(Both)>
struct NestedMinimums {
  static constexpr Form kForm = Form::kShifted;
  static constexpr int kGroups = kCount;
  uint32_t d_and_dmin;
  Both groups[kCount];
  NYBBLE_HOST_DEVICE Affine at(int group) const {
    return {Fp16::value(d_and_dmin & 0xffff) * (groups[group] & ((1 << kBits) - 1)),
            -Fp16::value(d_and_dmin >> 16) * (groups[group] >> kBits)};
  }
};

}  // namespace nybble
