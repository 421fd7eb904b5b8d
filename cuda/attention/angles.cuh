// Rotary angles, computed from their frequencies.
#pragma once

#include "portable.h"

namespace nybble {

constexpr double kTurnsPerRadian = 0.15915494309189535;

// Whole turns are dropped in fp64: at position 100,000 an fp32 angle is off by up to 0.004.
NYBBLE_DEVICE void rotation_at(double turns_per_position, int position, float& sine, float& cosine) {
  const double turns = turns_per_position * position;
  __sincosf(static_cast<float>(turns - rint(turns)) * 6.2831853f, &sine, &cosine);
}

}  // namespace nybble
