// Passes one value after another, through shared memory, from the first compute warp to the producers.
//
// It is a ring of one slot. The writer never waits in practice, since the producers run ahead of it.
#pragma once

#include "megakernel/plan.h"
#include "ptx/barrier.cuh"

namespace nybble::megakernel {

struct Handover {
  ptx::Mbarrier full, empty;
  int32_t written;

  NYBBLE_DEVICE void init() { full.init(32), empty.init(32 * kProducers), written = 0; }

  // For a whole warp. store() writes the value.
  NYBBLE_DEVICE void write(int lane, auto store) {
    const int turn = written;
    empty.wait(turn & 1);
    store();
    full.arrive();
    __syncwarp();
    if (lane == 0) written = turn + 1;
    __syncwarp();
  }

  // Waits until `count` values have been written. The one before must have been already. The epilogue warps may call
  // this too, without arriving anywhere: between two values they always meet the compute warps in a GEMV.
  NYBBLE_DEVICE void await(int count) { full.wait(~count & 1); }
};

class HandoverReader {
 public:
  NYBBLE_DEVICE explicit HandoverReader(Handover& handover) : handover_(handover) {}

  // Every lane of every producer calls this when it needs no more of the values so far.
  NYBBLE_DEVICE void advance() { await(), handover_.empty.arrive(), ++count_; }

  NYBBLE_DEVICE void await() const { handover_.await(count_); }

 private:
  Handover& handover_;
  int count_ = 0;
};

}  // namespace nybble::megakernel
