// The table of a tier compiled for the CPU. Each family of kernels has a file beside this one.
// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include <stdexcept>

#include "probe/read.cu"
#include "tier.cu"

// Stands for every launcher of a family that was not compiled.
extern "C" [[gnu::visibility("default")]] void left_out() {
  throw std::runtime_error("left out of the emulator: see _FAMILIES in tests/emulator/__init__.py");
}

// The table holds this one's result, so it is called whether or not its family is there.
[[gnu::weak]] int nybble::NYBBLE_TIER::linear_tiles() { return 0; }

extern "C" [[gnu::visibility("default")]] const nybble::Tier* emulated_tier() {
  static const nybble::Tier tier = nybble::NYBBLE_TIER::tier();
  return &tier;
}
