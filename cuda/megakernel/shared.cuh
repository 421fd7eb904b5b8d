// The block's shared memory: Control, then the input vector, then the ring.
#pragma once

#include <cstddef>

#include "megakernel/plan.h"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

struct Task : Phase {
  WorkRange range;
};

struct PartialResult {
  float score;  // of the best candidate so far
  int32_t id;
  float logit;
  float peak;          // the largest logit, or infinity if one is not finite
  float above, total;  // probability masses
  int32_t halt;
};

struct Selection {
  int32_t ticket;  // says which routing the ids are from
  uint16_t ids[kMaxSelected];
  float weights[kMaxSelected], shared_weight;
};

// No phase reads the union or the input vector after its last barrier, so phases need no barrier between them. The
// sample is the exception, and the embedding ends in one.
struct Control {
  Task tasks[kThreads / 32];
  ptx::Mbarrier full[kMaxSlots], empty[kMaxSlots];
  int32_t progress;  // twice the steps begun, plus 1 if the latest is the last
  Selection selection;
  int32_t rounds[kWarps][2];       // of the grid reduction, as each warp has counted them
  float peaks[kWarps];             // of each warp's part of a GEMV's input, where that becomes fp16
  float sums[2][kBatchChunks][8];  // batches take turns, so that one is finished while the next is multiplied
  union alignas(16) {
    float squares[kConsumers];
    float scores[kMaxGroup][kRoundTokens + 8];  // the padding spreads the heads over the banks
    PartialResult partials[kWarps];
    struct {
      uint32_t own[kBins], all[kBins];
    } counts;
  };
  float branch_squares[kWarps];
};
static_assert(sizeof(Control) <= kControlBytes && kControlBytes % 128 == 0);

NYBBLE_DEVICE Control& control() { return *reinterpret_cast<Control*>(ptx::dynamic_shared_memory()); }

NYBBLE_DEVICE uint8_t* input_memory() { return ptx::dynamic_shared_memory() + kControlBytes; }

NYBBLE_DEVICE void sync_with_epilogue() { ptx::named_sync<2, kConsumers + kEpilogueThreads>(); }

// Valid once the step's token has been embedded.
NYBBLE_DEVICE bool is_last_step() { return control().progress % 2; }

enum class Moment { kBegun, kFed, kDone };

// A block begins a phase when it is done with the one before, so only the first two record that.
NYBBLE_DEVICE void record_moment(const Launch& launch, const Task& task, Moment moment, int thread) {
  if (!launch.timeline) [[likely]]
    return;
  const int at = (blockIdx.x * launch.phase_count + task.index) * 3 + static_cast<int>(moment);
  if (ptx::opaque(thread) == 0) launch.timeline[at] = ptx::global_time();
}

// Volta has no uniform registers, so it works a warp's number out again rather than keep it.
NYBBLE_DEVICE int recalled_warp(int warp) { return Arch::kVolta ? ptx::opaque(threadIdx.x) / 32 : ptx::opaque(warp); }

// Walks a block's tasks round and round. Each warp has its own copy of the current one in shared memory, and the
// next one in a register, so that no phase starts with a trip to L2.
class TaskReader {
 public:
  NYBBLE_DEVICE TaskReader(const Launch& launch, int warp) : launch_(launch), words_(launch, threadIdx.x), warp_(warp) {
    fetch(0);
  }

  NYBBLE_DEVICE bool has_more() const { return next_; }  // in this step

  NYBBLE_DEVICE const Task& read() {
    Task& task = control().tasks[recalled_warp(warp_)];
    next_ = __shfl_sync(kAllLanes, word_, 31) >> 16;
    __syncwarp();
    reinterpret_cast<uint32_t*>(control().tasks)[ptx::opaque(threadIdx.x)] = word_;
    __syncwarp();
    fetch(next_);
    return task;
  }

 private:
  static_assert(sizeof(Task) == 32 * 4 && offsetof(WorkRange, next) == 6, "a lane carries one word");

  // One lane's word of each task.
  struct LaneWords {
    const uint8_t* first;
    uint32_t stride;

    NYBBLE_DEVICE LaneWords(const Launch& launch, unsigned thread) {
      const unsigned at = thread % 32 * 4;
      const auto* phases = reinterpret_cast<const uint8_t*>(launch.phases);
      const auto* ranges = reinterpret_cast<const uint8_t*>(launch.ranges + blockIdx.x * launch.phase_count);
      first = ptx::opaque((at < sizeof(Phase) ? phases : ranges - sizeof(Phase)) + at);
      stride = ptx::opaque<uint32_t>(at < sizeof(Phase) ? sizeof(Phase) : sizeof(WorkRange));
    }
  };

  // Only Hopper's consumers have the registers to keep the address.
  NYBBLE_DEVICE void fetch(unsigned index) {
    const LaneWords words = Arch::kWgmma ? words_ : LaneWords(launch_, ptx::opaque(threadIdx.x));
    word_ = __ldg(reinterpret_cast<const uint32_t*>(words.first + uint64_t{index} * words.stride));
  }

  const Launch& launch_;
  const LaneWords words_;
  uint32_t word_;
  int warp_, next_ = 0;
};

}  // namespace nybble::megakernel
