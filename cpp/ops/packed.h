// Rounded activations among an op's arguments.
#pragma once

#include "ops/matrices.h"

namespace nybble {

enum class Packing { kNone, kRows, kTiles };

// The rows of `codes`, which have this many values each.
Packed read_packed(const Checks& checks, Rounding format, Packing packing, const View& codes, const View& scales,
                   int64_t columns);

// One float32, or `count` of them.
GivenScales read_scales(const Checks& checks, const char* name, const View& scales, int64_t count, const char* meaning);

}  // namespace nybble
