// What a consumer thread carries from phase to phase.
#pragma once

#include "megakernel/exchange.cuh"
#include "megakernel/ring.cuh"

namespace nybble::megakernel {

enum class Moment { kBegun, kFed, kDone };

struct Consumer {
  const Launch& launch;
  RingReader ring;
  Exchange exchange;
  int thread, warp, lane;
  int step = 0, phase = 0;

  NYBBLE_DEVICE Consumer(const Launch& launch, int warp, int lane)
      : launch(launch), ring(launch), exchange(launch), thread(threadIdx.x), warp(warp), lane(lane) {}

  NYBBLE_DEVICE int position() const { return launch.position + step; }

  NYBBLE_DEVICE void sync() const { ptx::named_sync<1, kConsumers>(); }

  NYBBLE_DEVICE void record(Moment moment) const {
    if (launch.timeline && thread == 0)
      launch.timeline[(blockIdx.x * launch.phase_count + phase) * 3 + static_cast<int>(moment)] = ptx::global_time();
  }
};

}  // namespace nybble::megakernel
