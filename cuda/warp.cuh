// Reductions over the lanes of a warp. A butterfly leaves the same bits in every lane.
#pragma once

#include "portable.h"

namespace nybble {

constexpr unsigned kAllLanes = ~0u;

// Sums each aligned run of `lanes` lanes, a power of two.
NYBBLE_DEVICE float warp_sum(float x, int lanes = 32) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2)
    if (distance < lanes) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

NYBBLE_DEVICE float warp_max(float x, int lanes = 32) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2)
    if (distance < lanes) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

}  // namespace nybble
