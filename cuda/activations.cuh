#pragma once

#include <ptx/approximate.cuh>  // by the search path, on which the emulator puts its own first

namespace nybble {

constexpr float kLog2E = 1.44269504f;

NYBBLE_DEVICE float fast_exp(float x) { return ptx::exp2(x * kLog2E); }

NYBBLE_DEVICE float sigmoid(float x) { return ptx::reciprocal(1.0f + fast_exp(-x)); }

NYBBLE_DEVICE float silu(float x) { return x * sigmoid(x); }

// Comparing, unlike fminf, keeps a NaN.
NYBBLE_DEVICE float clip(float x, float limit) { return fabsf(x) > limit ? copysignf(limit, x) : x; }

// The gate has no lower bound.
NYBBLE_DEVICE float swiglu(float gate, float up, float limit) {
  return silu(gate > limit ? limit : gate) * clip(up, limit);
}

// In its usual approximation by tanh, since (1 + tanh(z)) / 2 is sigmoid(2 z).
NYBBLE_DEVICE float gelu_logit(float x) { return x * (1.5957691f + 0.07135482f * x * x); }
NYBBLE_DEVICE float gelu(float x) { return x * sigmoid(gelu_logit(x)); }

// To 3e-7. The instruction of that name has only 11 bits, which a soft cap would multiply by 50.
NYBBLE_DEVICE float fast_tanh(float x) { return 2 * sigmoid(2 * x) - 1; }

// Where 1 + e would lose the digits of e, a short series takes over.
NYBBLE_DEVICE float softplus(float x) {
  const float e = fast_exp(-fabsf(x)), series = e * (1.0f - e * (0.5f - e * (1.0f / 3)));
  return fmaxf(x, 0.0f) + (e < 0x1p-5f ? series : ptx::log2(1.0f + e) * (1 / kLog2E));
}

}  // namespace nybble
