#pragma once

#include "portable.h"

namespace nybble {

NYBBLE_DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

NYBBLE_DEVICE float silu(float x) { return x * sigmoid(x); }

NYBBLE_DEVICE float softplus(float x) { return x > 20.0f ? x : log1pf(__expf(x)); }

}  // namespace nybble
