// The shape of the grouped GEMM's work, and where it puts things in shared memory.
#pragma once

#include "linear/tiles.cuh"
#include "moe/moe.h"
#include "ptx/copy.cuh"
#include "ptx/tensor_copy.cuh"

namespace nybble::moe {

// A thread group multiplies two bands of 64 rows: gate rows and their up rows, or 128 in a row. A warp has a tile of
// each.
constexpr int kBandTiles = 8, kThreadGroupRows = 2 * kBandTiles * kTileRows;
constexpr int kThreadGroupWarps = kBandTiles, kThreadGroupSize = 32 * kThreadGroupWarps, kProducerThreads = 128;
constexpr int kMostTokens = 96;  // of a job: sixteen warps have no registers for more
constexpr int kRoundTokens = 32;

// A thread group's results on their way out.
struct Outputs {
  Words<4> pieces[kRoundTokens][2][8];
  int rows[kMostTokens];  // of y, for each token of the job
  float scales[kMostTokens];
};

struct GroupedLaunch : ExpertGemm {
  int row_tiles;           // jobs for each tile of an expert's tokens
  ptx::TensorMap maps[2];  // of each band
};

// Some sorted rows of one expert, by some of its weight's rows.
struct alignas(16) Job {
  int expert, row_tile, first, tokens;
};

template <class LayoutTrait, class InputType>
struct Config {
  using L = LayoutTrait;
  static constexpr bool kFp4 = std::is_same_v<InputType, linear::Fp4Input>, kFp8 = false;
  using T = std::conditional_t<kFp4, Bf16, InputType>;
  using Table = SharedTable<typename L::Codes::Table, T>;

  static constexpr int kTokens = Arch::kWgmma ? kMostTokens : Arch::kSharedBytes < (96 << 10) ? 32 : 64, kBands = 1;
  static constexpr int kPieceBytes = kTokens * 128, kBandBytes = kBandTiles * L::kBlockBytes;
  static constexpr int kRowBytes = kFp4 ? sizeof(Fp4Block) : 2 * L::kColumns, kInputBytes = kTokens * kRowBytes;
  static constexpr int kOutputBytes = sizeof(Outputs), kControlBytes = 256;

  // A stage is x as in linear/tiles.cuh, the weight as [thread groups][bands][tiles][block], and in a job's first its
  // factors.
  static constexpr int stage_bytes(int thread_groups) {
    return round_up<int>(kInputBytes + thread_groups * (2 * kBandBytes + kThreadGroupRows * sizeof(RowFactors)), 1024);
  }
  static constexpr int stages(int thread_groups) {
    return (Arch::kSharedBytes - thread_groups * kOutputBytes - Table::kBytes - kControlBytes) /
           stage_bytes(thread_groups);
  }
  // Two thread groups have the registers to dequantize only where the producers can give them theirs.
  static constexpr int kThreadGroups = Arch::kWgmma || kFp4 ? 2 : 1, kStages = least(stages(kThreadGroups), 6);
  static constexpr int kConsumers = kThreadGroups * kThreadGroupSize, kThreads = kConsumers + kProducerThreads;
  static constexpr int kStageBytes = stage_bytes(kThreadGroups),
                       kFactorsAt = kInputBytes + kThreadGroups * 2 * kBandBytes;
  static constexpr int kOutputsAt = kStages * kStageBytes, kTableAt = kOutputsAt + kThreadGroups * kOutputBytes;
  static constexpr int kControlAt = kTableAt + Table::kBytes, kBytes = kControlAt + kControlBytes;
  static_assert(kStages >= (Arch::kAsyncCopy ? 2 : 1));

  NYBBLE_DEVICE static int first_tile(const Projection& p, const Job& job, int thread_group, int band) {
    const int index = job.row_tile * kThreadGroups + thread_group;
    return (p.pairing == Pairing::kTwins ? index : 2 * index + band) * kBandTiles;
  }
};

template <class C>
class Stages {
 public:
  // Each producer arrives when its copies have landed, and one of each warp for TMA's copies and for the job.
  NYBBLE_DEVICE static void init() {
    for (int slot = 0; slot < C::kStages; ++slot) {
      control().full[slot].init(kProducerThreads + kProducerThreads / 32);
      control().empty[slot].init(C::kConsumers / 32);
    }
    ptx::fence_shared_for_copies();
  }

  NYBBLE_DEVICE uint8_t* memory() const { return ptx::dynamic_shared_memory() + slot_ * C::kStageBytes; }
  NYBBLE_DEVICE Job& job() const { return control().jobs[slot_]; }
  NYBBLE_DEVICE ptx::Mbarrier& full() const { return control().full[slot_]; }

  NYBBLE_DEVICE void wait_until_full() const { full().wait(parity_); }
  NYBBLE_DEVICE void wait_until_empty() const { control().empty[slot_].wait(parity_ ^ 1); }
  NYBBLE_DEVICE void advance() {
    if (++slot_ == C::kStages) slot_ = 0, parity_ ^= 1;
  }
  NYBBLE_DEVICE void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) control().empty[slot_].arrive();
    advance();
  }

 private:
  struct Control {
    Job jobs[C::kStages];
    ptx::Mbarrier full[C::kStages], empty[C::kStages];
  };
  static_assert(sizeof(Control) <= C::kControlBytes);

  NYBBLE_DEVICE static Control& control() {
    return *reinterpret_cast<Control*>(ptx::dynamic_shared_memory() + C::kControlAt);
  }

  int slot_ = 0, parity_ = 0;
};

}  // namespace nybble::moe
