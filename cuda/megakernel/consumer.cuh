// What a consumer thread carries from phase to phase.
#pragma once

#include "megakernel/exchange.cuh"
#include "megakernel/ring.cuh"
#include "ptx/approximate.cuh"

namespace nybble::megakernel {

// a / b for a below 2^20, in a quarter of the instructions.
NYBBLE_DEVICE int small_quotient(int a, int b) { return (a + 0.5f) * ptx::reciprocal(b); }

struct Consumer {
  const Launch& launch;
  RingReader ring;
  const int most_tokens;  // a constant, once all is inlined
  int thread, warp, lane;
  int step = 0;

  NYBBLE_DEVICE Consumer(const Launch& launch, int most_tokens, int warp, int lane)
      : launch(launch), ring(launch), most_tokens(most_tokens), thread(threadIdx.x), warp(warp), lane(lane) {}

  // The compiler would work out every phase's addresses once, before the loop over phases, and then spill them. With
  // shared memory taking nearly all of L1, reloading one is a trip to L2.
  NYBBLE_DEVICE void forget_indices() {
    thread = (most_tokens > 1 ? ptx::own_thread() : ptx::opaque(threadIdx.x)) & (kConsumers - 1);
    lane = thread & 31, warp = recalled_warp(warp) & (kWarps - 1);
  }

  NYBBLE_DEVICE Exchange exchange(int token = 0) const {
    return {launch, unsigned(ptx::opaque(step)), most_tokens, token};
  }

  NYBBLE_DEVICE void sync() const { sync_consumers(); }

  NYBBLE_DEVICE void record(const Task& task, Moment moment) const { record_moment(launch, task, moment, thread); }
};

}  // namespace nybble::megakernel
