#pragma once

#include "arch.cuh"

namespace nybble::ptx {

inline uint8_t* dynamic_shared_memory() { return emulator::shared_memory(); }

template <int kId, int kThreads>
void named_sync() {
  emulator::barrier(kId, kThreads);
}

// Like the hardware's, it remembers only the parity of its phase.
struct alignas(8) Mbarrier {
  uint16_t expected, arrived;
  uint32_t phase;

  void init(int arrivals) { *this = {static_cast<uint16_t>(arrivals), 0, 0}; }
  void arrive() {
    if (++arrived == expected) arrived = 0, phase ^= 1;
  }
  void wait(uint32_t parity) {
    if (phase == parity) emulator::sleep_while(phase, parity);
  }
};

}  // namespace nybble::ptx
