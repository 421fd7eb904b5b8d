// The fragment layouts of the PTX manual.
#pragma once

#include <array>

#include "formats/numbers.h"

namespace nybble::ptx {

[[gnu::noinline]] inline void mma_quads(float (&d)[8], uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
  const auto registers = emulator::gather(std::array{a0, a1, b0, b1});
  const int lane = emulator::lane();
  auto at = [&](int row, int first, int k) {
    return Fp16::value(registers((lane & 12) + row % 4 + row / 4 * 16)[first + k / 2] >> k % 2 * 16 & 0xffff);
  };
  for (int i = 0; i < 8; ++i)
    for (int k = 0; k < 4; ++k) d[i] += at((lane & 1) + (i & 2) + lane / 16 * 4, 0, k) * at((i & 5) + (lane & 2), 2, k);
}

}  // namespace nybble::ptx
