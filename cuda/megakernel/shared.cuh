// The block's shared memory: Control, then the input vector, then the ring.
#pragma once

#include <cstddef>

#include "formats/visit.cuh"
#include "megakernel/handover.cuh"
#include "ptx/memory.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

// An instantiation of the kernel. A token's bits are the same in all, so every sum has one order and the compiler fuses
// no multiplication with an addition by itself.
template <int kMostTokens, bool kHasOptions, class LowBitLayout = AnyLayout>
struct Variant {
  using Layout = LowBitLayout;
  static constexpr int kTokens = kMostTokens;
  static constexpr bool kOptions = kHasOptions, kSeveral = kTokens > 1;
};

struct Task : Phase {
  WorkRange range;
};

template <class V>
NYBBLE_DEVICE int tokens_of(const Task& task) {
  return V::kSeveral ? task.tokens : 1;
}

template <class V>
NYBBLE_DEVICE bool has_drafts(const Launch& launch) {
  return V::kSeveral && launch.has_drafts();
}

template <int kTokens>
struct alignas(least(4 * kTokens, 16)) PerToken {
  float of[kTokens];

  NYBBLE_DEVICE PerToken operator+(PerToken other) const {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) other.of[t] += of[t];
    return other;
  }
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
  uint16_t ids[kMaxSelected];
  float weights[kMaxSelected], shared_weight;
};

// With several tokens, the phases from one sample to the next: a pass of the model, or of its MTP head.
struct Stage {
  int32_t ids[kMaxTokens], positions[kMaxTokens];
  int32_t newest;  // the token whose logits give the next draft
  int32_t source;  // the token of the stage before whose residual stream the MTP head reads first
};

// A step with drafts.
struct Round {
  int32_t ids[kMaxTokens];  // a token that is certain, and the drafts after it
  int32_t position;
  int32_t accepted;  // of the drafts of the round before
};

// No phase reads the union or the input vector after its last barrier, so phases need no barrier between them. The
// sample is the exception, and the embedding ends in one.
struct Control {
  Task tasks[kThreads / 32];
  ptx::Mbarrier full[kMaxSlots], empty[kMaxSlots];
  ptx::Mbarrier consumers, epilogue;
  Handover steps, selections, stages;  // of `is_last`, `selection.ids` and `stage.positions`
  int32_t is_last;
  Selection selection;
  Stage stage;
  Round round;
  int32_t rounds[kWarps][2];  // of the grid reduction, as each warp has counted them
  float peaks[kWarps];        // of each warp's part of a GEMV's input, where that becomes fp16
  alignas(
      16) float sums[2][kBatchChunks][8];  // batches take turns, so that one is finished while the next is multiplied
  union alignas(16) {
    float squares[kConsumers];
    float quad_squares[kMaxTokens][32][kWarps / 4];
    float warp_squares[3][kWarps];
    float scores[kMaxGroup][kRoundTokens + 8];  // the padding spreads the heads over the banks
    PartialResult partials[kWarps];
    struct {
      uint32_t own[kBins], all[kBins];
    } counts;
  };
  float branch_squares[2][kWarps];  // tokens take turns
};
static_assert(sizeof(Control) <= kControlBytes && kControlBytes % 128 == 0);

NYBBLE_DEVICE Control& control() { return *reinterpret_cast<Control*>(ptx::dynamic_shared_memory()); }

NYBBLE_DEVICE uint8_t* input_memory() { return ptx::dynamic_shared_memory() + kControlBytes; }

// [chunks, 8]: a batch has as many fewer chunks as a step can have more tokens.
template <int kTokens>
NYBBLE_DEVICE PerToken<kTokens>* batch_sums(int turn) {
  return reinterpret_cast<PerToken<kTokens>*>(control().sums[turn]);
}

template <class V>
NYBBLE_DEVICE int position_of(const Launch& launch, int step, int token) {
  return V::kSeveral ? control().stage.positions[token] : launch.sequences[0].position + step;
}

// The recurrent state from which a token starts, unless it is a draft.
template <class V>
NYBBLE_DEVICE const float* state_before(const Launch& launch, int token) {
  return launch.sequences[has_drafts<V>(launch) ? control().round.accepted : token].state;
}

NYBBLE_DEVICE void sync_with_epilogue() { ptx::named_sync<2, kConsumers + kEpilogueThreads>(); }

// racecheck loses track of a named barrier when some of its threads also meet at another. So these two, which are
// rarer, are mbarriers where a warp can sleep at one.
template <int kId, int kCount>
NYBBLE_DEVICE void sync_among(auto& barrier) {
  if constexpr (Arch::kVersion >= 90) {
    barrier.sync();
  } else {
    ptx::named_sync<kId, kCount>();
  }
}
NYBBLE_DEVICE void sync_consumers() { sync_among<1, kConsumers>(control().consumers); }
NYBBLE_DEVICE void sync_epilogue() { sync_among<3, kEpilogueThreads>(control().epilogue); }

// Valid once the step's token has been embedded.
NYBBLE_DEVICE bool is_last_step() { return control().is_last; }

enum class Moment { kBegun, kFed, kDone };

// A block begins a phase when it is done with the one before, so only the first two record that.
NYBBLE_DEVICE void record_moment(const Launch& launch, const Task& task, Moment moment, int thread) {
  if (!launch.timeline) [[likely]]
    return;
  const int at = (blockIdx.x * launch.phase_count + task.index) * 3 + static_cast<int>(moment);
  if (ptx::opaque(thread) == 0) launch.timeline[at] = ptx::global_time();
}

// Before Hopper a warp's number gets no uniform register, so it is worked out again rather than kept.
NYBBLE_DEVICE int recalled_warp(int warp) {
  return Arch::kVersion < 90 ? ptx::opaque(threadIdx.x) / 32 : ptx::opaque(warp);
}

// Walks a block's tasks round and round. Each warp has its own copy of the current one in shared memory, and the
// next one in a register, so that no phase starts with a trip to L2.
template <class V>
class TaskReader {
 public:
  NYBBLE_DEVICE TaskReader(const Launch& launch, int warp) : launch_(launch), words_(launch, threadIdx.x), warp_(warp) {
    fetch(0);
  }

  // In this step.
  NYBBLE_DEVICE bool has_more() const { return Arch::kVersion < 90 ? current().range.next : next_; }

  NYBBLE_DEVICE const Task& read() {
    const Task& task = current();
    next_ = __shfl_sync(kAllLanes, word_, 31) >> 16;
    __syncwarp();
    reinterpret_cast<uint32_t*>(control().tasks)[ptx::opaque(threadIdx.x)] = word_;
    __syncwarp();
    fetch(next_);
    return task;
  }

 private:
  static_assert(sizeof(Task) == 32 * 4 && offsetof(WorkRange, next) == 6, "a lane carries one word");

  NYBBLE_DEVICE const Task& current() const { return control().tasks[recalled_warp(warp_)]; }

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

  // Only Hopper's consumers have the registers to keep the address, and only for one token.
  NYBBLE_DEVICE void fetch(unsigned index) {
    const LaneWords words = Arch::kWgmma && !V::kSeveral ? words_ : LaneWords(launch_, ptx::opaque(threadIdx.x));
    word_ = __ldg(reinterpret_cast<const uint32_t*>(words.first + uint64_t{index} * words.stride));
  }

  const Launch& launch_;
  const LaneWords words_;
  uint32_t word_;
  int warp_, next_ = 0;
};

}  // namespace nybble::megakernel
