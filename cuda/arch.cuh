// What differs between tiers. Each is compiled from the same sources with NYBBLE_TIER naming its namespace.
#pragma once

#include "portable.h"

namespace nybble {

struct Arch {
  static constexpr int kVersion = NYBBLE_TIER_VERSION;
  static constexpr bool kBulkCopy = kVersion == 90;
  static constexpr bool kWgmma = kVersion == 90;
  static constexpr bool kClusters = kVersion == 90;  // and launches that overlap
  static constexpr bool kFp4 = kVersion == 120;      // block-scaled FP4 products
};

}  // namespace nybble
