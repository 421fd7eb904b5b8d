// Reductions over the lanes of a warp. A butterfly leaves the same bits in every lane.
#pragma once

#include <ptx/address.cuh>  // by the search path, on which the emulator puts its own first
#include <ptx/approximate.cuh>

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

// Sums several values at once, each to the bits of warp_sum. The i-th of N runs of lanes gets the sum of x[i].
template <int N>
NYBBLE_DEVICE float warp_sums(const float (&x)[N], int lane, int distance = 16) {
  if constexpr (N == 1) {
    return warp_sum(x[0], 2 * distance);
  } else {
    float folded[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float low = x[i], high = x[i + N / 2];
      folded[i] = (lane & distance ? high : low) + __shfl_xor_sync(kAllLanes, lane & distance ? low : high, distance);
    }
    return warp_sums(folded, lane, distance / 2);
  }
}

NYBBLE_DEVICE float warp_max(float x, int lanes = 32) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2)
    if (distance < lanes) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

// A NaN wins, and so reaches the result.
NYBBLE_DEVICE float larger_magnitude(float peak, float x) { return ptx::max_or_nan(peak, fabsf(x)); }

NYBBLE_DEVICE float warp_peak(float peak, int lanes = 32) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2)
    if (distance < lanes) peak = larger_magnitude(peak, __shfl_xor_sync(kAllLanes, peak, distance));
  return peak;
}

// Integers in the order of the floats, with NaN lowest and both zeros alike. None is 0.
NYBBLE_DEVICE uint32_t ordered_bits(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0f);
  return x != x ? 1 : bits ^ (bits >> 31 ? ~0u : 1u << 31);
}

NYBBLE_DEVICE float from_ordered_bits(uint32_t order) {
  return __uint_as_float(order >> 31 ? order << 1 >> 1 : ~order);
}

NYBBLE_DEVICE uint32_t warp_max_integer(uint32_t x) {
#if NYBBLE_TIER_VERSION >= 80
  return __reduce_max_sync(kAllLanes, x);
#else
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x = max(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
#endif
}

NYBBLE_DEVICE uint32_t warp_sum_integer(uint32_t x) {
#if NYBBLE_TIER_VERSION >= 80
  return __reduce_add_sync(kAllLanes, x);
#else
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
#endif
}

NYBBLE_DEVICE uint64_t warp_max_key(uint64_t key) {
  const uint32_t high = warp_max_integer(key >> 32);
  return uint64_t{high} << 32 | warp_max_integer(key >> 32 == high ? uint32_t(key) : 0u);
}

// Up to and including this lane.
template <class T>
NYBBLE_DEVICE T warp_prefix_sum(T x, int lane) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, x, distance);
    x += lane >= distance ? lower : 0;
  }
  return x;
}

// Extends a warp's reduction, to the block. It takes the first 128 bytes of shared memory.
NYBBLE_DEVICE float across_block(float x, auto reduce, float neutral = 0) {
  auto* parts = reinterpret_cast<float*>(ptx::dynamic_shared_memory());
  const unsigned lane = threadIdx.x % 32;
  x = reduce(x);
  if (lane == 0) parts[threadIdx.x / 32] = x;
  __syncthreads();
  return reduce(lane < blockDim.x / 32 ? parts[lane] : neutral);
}

NYBBLE_DEVICE float block_sum(float x) {
  return across_block(x, [](float part) { return warp_sum(part); });
}

}  // namespace nybble
