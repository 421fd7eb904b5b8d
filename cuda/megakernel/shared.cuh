// The block's shared memory: Control, then the input vector, then the ring.
#pragma once

#include "megakernel/plan.h"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"

namespace nybble::megakernel {

struct Task : Phase {
  Share share;
};

struct Ballot {
  float score;  // of the best candidate so far
  int32_t id;
  float logit;
  float peak;          // the largest logit, or infinity if one is not finite
  float above, total;  // probability masses
  int32_t halt;
};

struct Picks {
  int32_t ticket;  // says which routing the ids are from
  uint16_t ids[kMaxPicks];
  float weights[kMaxPicks], shared_weight;
};

// No phase reads the union or the input vector after its last barrier, so phases need no barrier between them. The
// sample is the exception, and the embedding ends in one.
struct Control {
  Task tasks[kThreads / 32];
  ptx::Mbarrier full[kMaxSlots], empty[kMaxSlots];
  int32_t progress;  // twice the steps begun, plus 1 if the latest is the last
  Picks picks;
  int32_t rounds[kWarps][2];       // of the election, as each warp has counted them
  float peaks[kWarps];             // of each warp's part of a product's input, where that becomes fp16
  float sums[2][kBatchChunks][8];  // batches take turns, so that one is finished while the next is multiplied
  union alignas(16) {
    float squares[kConsumers];
    float scores[kMaxGroup][kRoundTokens + 8];  // the padding spreads the heads over the banks
    Ballot ballots[kWarps];
    struct {
      uint32_t own[kBins], all[kBins];
    } counts;
  };
};
static_assert(sizeof(Control) <= kControlBytes && kControlBytes % 128 == 0);

NYBBLE_DEVICE Control& control() { return *reinterpret_cast<Control*>(ptx::dynamic_shared_memory()); }

NYBBLE_DEVICE uint8_t* input_memory() { return ptx::dynamic_shared_memory() + kControlBytes; }

NYBBLE_DEVICE void sync_with_finishers() { ptx::named_sync<2, kConsumers + kFinishers>(); }

// Valid once the step's token has been embedded.
NYBBLE_DEVICE bool is_last_step() { return control().progress % 2; }

enum class Moment { kBegun, kFed, kDone };

NYBBLE_DEVICE void record_moment(const Launch& launch, int phase, Moment moment) {
  if (launch.timeline)
    launch.timeline[(blockIdx.x * launch.phase_count + phase) * 3 + static_cast<int>(moment)] = ptx::global_time();
}

// Walks a block's tasks round and round. Each warp has its own copy of the current one in shared memory, and the
// next one in a register, so that no phase starts with a trip to L2.
class TaskReader {
 public:
  NYBBLE_DEVICE explicit TaskReader(const Launch& launch) : launch_(launch) { fetch(0); }

  NYBBLE_DEVICE const Task& current() const { return control().tasks[ptx::opaque(threadIdx.x) / 32]; }

  NYBBLE_DEVICE const Task& read() {
    __syncwarp();
    reinterpret_cast<uint32_t*>(control().tasks)[ptx::opaque(threadIdx.x)] = word_;
    __syncwarp();
    fetch(current().share.next);
    return current();
  }

 private:
  static constexpr int kPhaseWords = sizeof(Phase) / 4;
  static_assert(sizeof(Task) == 32 * 4, "a lane carries one word");

  NYBBLE_DEVICE void fetch(int index) {
    const auto* phase = reinterpret_cast<const uint32_t*>(launch_.phases + index);
    const auto* share = reinterpret_cast<const uint32_t*>(launch_.shares + blockIdx.x * launch_.phase_count + index);
    const int lane = ptx::opaque(threadIdx.x) % 32;
    word_ = __ldg(lane < kPhaseWords ? phase + lane : share + (lane - kPhaseWords));
  }

  const Launch& launch_;
  uint32_t word_;
};

}  // namespace nybble::megakernel
