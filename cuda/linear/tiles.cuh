// The shapes of a block's work, and where they put things in shared memory.
#pragma once

#include <type_traits>

#include "arch.cuh"
#include "formats/decoder.cuh"

namespace nybble::linear {

struct Tile {
  int tokens;
  int row_warps;  // warps side by side along the weight's rows
  int bands;      // of 16 rows, for each warp
  int depth;      // sets of such warps, which take turns along the columns
  bool wgmma;
  int resident;  // blocks that should fit on a multiprocessor

  NYBBLE_HOST_DEVICE constexpr int rows() const { return row_warps * bands * 16; }
  NYBBLE_HOST_DEVICE constexpr int threads() const { return row_warps * depth * 32; }
};

// With few tokens a block has few rows, so that every multiprocessor gets some, and leaves room for the next kernel's
// block to start. With many it has many rows, since x is then most of what it reads from L2.
#if NYBBLE_TIER_VERSION >= 90
constexpr Tile kTiles[] = {{8, 4, 1, 4, true, 2},  {16, 4, 1, 4, true, 2},  {32, 8, 1, 2, true, 1},
                           {64, 8, 2, 1, true, 1}, {128, 8, 2, 1, true, 1},
#ifdef NYBBLE_EXTRA_TILES
                           NYBBLE_EXTRA_TILES
#endif
};
constexpr int kSharedBytes = 227 << 10;
#else
constexpr Tile kTiles[] = {{8, 4, 1, 2, false, 1}, {32, 4, 1, 2, false, 1}, {64, 4, 2, 1, false, 1}};
constexpr int kSharedBytes = 99 << 10;
#endif
constexpr int kTileCount = sizeof kTiles / sizeof(Tile);

// Stands where a 16-bit type would, for an x of E4M3 bytes.
struct Fp8Input {};

template <class LayoutTrait, class InputType, int kIndex>
struct Config {
  using L = LayoutTrait;
  static constexpr bool kFp8 = std::is_same_v<InputType, Fp8Input>;
  using T = std::conditional_t<kFp8, Fp16, InputType>;
  using Table = SharedTable<typename L::Codes::Table, T>;

  static constexpr int kTokens = kTiles[kIndex].tokens, kRows = kTiles[kIndex].rows();
  static constexpr int kRowWarps = kTiles[kIndex].row_warps, kBands = kTiles[kIndex].bands;
  static constexpr int kDepth = kTiles[kIndex].depth, kThreads = kTiles[kIndex].threads();
  static constexpr int kResident = kTiles[kIndex].resident;
  static constexpr bool kWgmma = kTiles[kIndex].wgmma;

  // A stage is x as [pieces][tokens][128 bytes, swizzled], then the weight as [tiles][kDepth][block].
  static constexpr int kPiecesPerBlock = L::kColumns * (kFp8 ? 1 : 2) / 128, kPieceBytes = kTokens * 128;
  static constexpr int kInputBytes = kDepth * kPiecesPerBlock * kPieceBytes;
  static constexpr int kWeightBytes = kRows / kTileRows * kDepth * L::kBlockBytes;
  static constexpr int kStageBytes = round_up(kInputBytes + kWeightBytes, 1024);

  // In the end the stages make way for the sums, [kDepth][tokens][rows]. The padding spreads tokens over the banks.
  static constexpr int kSumStride = kRows + 4, kSumBytes = kDepth * kTokens * kSumStride * 4;

  static constexpr int kBarrierBytes = 128, kBudget = (kSharedBytes + 1024) / kResident - 1024;
  static constexpr int kStages = least(greatest((kBudget - Table::kBytes - kBarrierBytes) / kStageBytes, 2), 6);
  static constexpr int kTableAt = greatest(kStages * kStageBytes, kSumBytes), kBarriersAt = kTableAt + Table::kBytes;
  static constexpr int kBytes = kBarriersAt + kBarrierBytes;
  static_assert(kBytes <= kSharedBytes);
};

}  // namespace nybble::linear
