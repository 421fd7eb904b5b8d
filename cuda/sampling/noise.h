// Noise that is a hash of the seed, the position and the token, so that a draw needs no running generator.
#pragma once

#include <cmath>

#include "portable.h"

namespace nybble {

// The next output of splitmix64, `steps` after `state`.
NYBBLE_HOST_DEVICE uint64_t splitmix(uint64_t state, uint64_t steps) {
  uint64_t z = state + 0x9e3779b97f4a7c15ull * (steps + 1);
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

constexpr float kLargestGumbel = 23;  // above 33 ln 2

// Winning draws come from the small values of u, where a float is dense.
NYBBLE_HOST_DEVICE float gumbel(uint64_t key, int id) {
  const float u = (static_cast<uint32_t>(splitmix(key, id) >> 32) + 0.5f) * 0x1p-32f;
  return -logf(-log1pf(-u));
}

}  // namespace nybble
