#pragma once

#include "arch.cuh"
#include "ptx/address.cuh"

namespace nybble::ptx {

template <int kId, int kThreads>
void named_sync() {
  emulator::barrier(kId, kThreads);
}

// Like the hardware's, it remembers only the parity of its phase.
struct alignas(8) Mbarrier {
  uint32_t expected : 8, arrived : 8, pieces : 16;
  uint32_t phase;

  void init(uint32_t arrivals) { *this = {arrivals, 0, 0, 0}; }
  void arrive(int times = 1) { arrived += times, receive(0); }
  void arrive_at_rank(int rank) { emulator::at_rank(this, rank)->arrive(); }
  void receive(int count) {
    pieces -= count / 16;
    if (arrived == expected && pieces == 0) arrived = 0, phase ^= 1;
  }
  void wait(uint32_t parity) {
    if (phase == parity) emulator::sleep_while(phase, parity);
  }
};

}  // namespace nybble::ptx
