// What differs between tiers. Each is compiled from the same sources with NYBBLE_TIER naming its namespace.
#pragma once

#include "portable.h"

namespace nybble {

struct Arch {
  static constexpr int kVersion = NYBBLE_TIER_VERSION;
  static constexpr bool kVolta = kVersion == 70;      // its tensor cores want other fragments than all later ones
  static constexpr bool kBf16 = kVersion >= 80;       // in the tensor cores; other kernels convert it anyway
  static constexpr bool kAsyncCopy = kVersion >= 80;  // and mbarriers
  static constexpr bool kBulkCopy = kVersion == 90;
  static constexpr bool kWgmma = kVersion == 90;
  static constexpr bool kClusters = kVersion == 90;  // and launches that overlap
  static constexpr bool kFp4 = kVersion == 120;      // block-scaled FP4 MMAs

  // For one block, on the least of the tier's GPUs.
  static constexpr int kSharedBytes = (kVersion == 90 ? 227 : kVersion >= 80 ? 99 : kVolta ? 96 : 64) << 10;

  // What the tensor cores get where no caller has chosen: the engine's weights and caches, for one.
  static constexpr Dtype kNative = kBf16 ? Dtype::kBfloat16 : Dtype::kFloat16;
};

}  // namespace nybble
