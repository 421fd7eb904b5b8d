// One head's norm and rotation, by one warp. A lane holds both members of each of its pairs, so rotating takes no
// shuffle.
#pragma once

#include "attention/angles.cuh"
#include "formats/native.cuh"
#include "megakernel/plan.h"
#include "ptx/approximate.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

class HeadRotation {
 public:
  static constexpr int kPairs = kMaxHeadDim / 2 / 32;

  // None of this depends on the head's values, so it can run while they are on their way. `norm` may be null.
  NYBBLE_DEVICE HeadRotation(const Attention& p, const float* norm, const double* turns, int rotating_pairs,
                             int position, int lane)
      : p_(p), normed_(norm), rotating_pairs_(rotating_pairs), lane_(lane) {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) weight_[i] = norm && holds(i) ? __ldg(norm + dimension(i)) : 1.0f;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int pair = i * 32 + lane;
      rotation_at(pair < rotating_pairs ? __ldg(turns + pair) : 0.0, position, sine_[i], cosine_[i]);
    }
  }

  // Of the dimensions that turn, and of all.
  NYBBLE_DEVICE void scale(float turning, float all) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float factor = i * 32 + lane_ < rotating_pairs_ ? turning * all : all;
      sine_[i] *= factor, cosine_[i] *= factor;
    }
  }

  NYBBLE_DEVICE int dimension(int i) const {
    const int pair = i / 2 * 32 + lane_;
    return pair < rotating_pairs_ ? pair + i % 2 * rotating_pairs_ : 2 * pair + i % 2;
  }
  NYBBLE_DEVICE bool holds(int i) const { return dimension(i) < p_.head_dim; }

  // value(i) is that of dimension(i), or zero if the head has none. Calls store(dimension, 16 bits).
  NYBBLE_DEVICE void apply(auto value, auto store) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) squares = fmaf(value(i), value(i), squares);
    const float scale = normed_ ? ptx::rsqrt(fmaf(warp_sum(squares), ptx::reciprocal(p_.head_dim), p_.eps)) : 1.0f;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float x = value(2 * i) * weight_[2 * i] * scale, y = value(2 * i + 1) * weight_[2 * i + 1] * scale;
      const uint32_t bits = Native::pack(fmaf(x, cosine_[i], -y * sine_[i]), fmaf(y, cosine_[i], x * sine_[i]));
      if (holds(2 * i)) store(dimension(2 * i), bits & 0xffff), store(dimension(2 * i + 1), bits >> 16);
    }
  }

 private:
  const Attention& p_;
  bool normed_;
  int rotating_pairs_, lane_;
  float weight_[2 * kPairs], sine_[kPairs], cosine_[kPairs];
};

}  // namespace nybble::megakernel
