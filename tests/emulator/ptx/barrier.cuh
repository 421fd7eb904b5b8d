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
  uint16_t expected, arrived;
  union {
    uint32_t word;  // that waiting threads watch
    struct {
      uint16_t phase, pieces;
    };
  };

  void init(int arrivals) { expected = arrivals, arrived = 0, word = 0; }
  void arrive(int times = 1) { arrived += times, receive(0); }
  void arrive_at_rank(int rank) { emulator::at_rank(this, rank)->arrive(); }
  void receive(int count) {
    pieces -= count / 16;
    if (arrived == expected && pieces == 0) arrived = 0, phase ^= 1;
  }
  void sync() {
    const uint32_t parity = phase;
    arrive(), wait(parity);
  }
  void wait(uint32_t parity) {
    while (phase == parity) emulator::sleep_while(word, word);
  }
};

}  // namespace nybble::ptx
