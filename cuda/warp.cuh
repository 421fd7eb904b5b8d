// Reductions over the lanes of a warp. A butterfly leaves the same bits in every lane.
#pragma once

#include "portable.h"

namespace nybble {

constexpr unsigned kAllLanes = ~0u;

// Through a shuffle, so that the compiler knows that branches on it keep a warp together.
NYBBLE_DEVICE int own_warp() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// Sums each aligned run of `lanes` lanes, a power of two.
NYBBLE_DEVICE float warp_sum(float x, int lanes = 32) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2)
    if (distance < lanes) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

// The same for a number of lanes that only the run knows, with no branch.
NYBBLE_DEVICE float warp_sum_of(float x, int lanes) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) {
    const float other = __shfl_xor_sync(kAllLanes, x, distance);
    x += distance < lanes ? other : 0.0f;
  }
  return x;
}

// Sums four values at once: lanes 8i to 8i + 7 get the sum of x[i].
NYBBLE_DEVICE float warp_sums(const float (&x)[4], int lane) {
  auto fold = [lane](float low, float high, int distance) {
    return (lane & distance ? high : low) + __shfl_xor_sync(kAllLanes, lane & distance ? low : high, distance);
  };
  return warp_sum(fold(fold(x[0], x[2], 16), fold(x[1], x[3], 16), 8), 8);
}

NYBBLE_DEVICE float warp_max(float x, int lanes = 32) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2)
    if (distance < lanes) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

}  // namespace nybble
