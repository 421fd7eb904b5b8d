#pragma once

#include "portable.h"

namespace nybble::ptx {

inline float exp2(float x) { return std::exp2(x); }
inline float log2(float x) { return std::log2(x); }
inline float reciprocal(float x) { return 1.0f / x; }
inline float rsqrt(float x) { return 1.0f / std::sqrt(x); }
inline float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }

}  // namespace nybble::ptx
