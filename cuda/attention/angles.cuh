// Rotary angles, computed from their frequencies.
#pragma once

#include "activations.cuh"

namespace nybble {

constexpr double kTurnsPerRadian = 0.15915494309189535;

// Whole turns are dropped in fp64: at position 100,000 an fp32 angle is off by up to 0.004.
NYBBLE_DEVICE void rotation_at(double turns_per_position, int position, float& sine, float& cosine) {
  const double turns = turns_per_position * position;
  __sincosf(static_cast<float>(turns - rint(turns)) * 6.2831853f, &sine, &cosine);
}

// Sharpens the softmax as the context grows past multiples of the one that a model was trained on.
NYBBLE_DEVICE float query_factor(float temperature, unsigned period, unsigned position) {
  return 1 + temperature * ptx::log2(float(1 + position / period)) * (1 / kLog2E);
}

}  // namespace nybble
