// A whole tier, compiled for the CPU. The larger families have files of their own, so that they compile side by side.
// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "tier.cu"
#include "linear/stage.cu"
#include "prefill/prefill.cu"
#include "probe/read.cu"
#include "weights/jobs.cu"
#include "weights/pack.cu"

extern "C" [[gnu::visibility("default")]] const nybble::Tier* emulated_tier() {
  static const nybble::Tier tier = nybble::NYBBLE_TIER::tier();
  return &tier;
}
