// The shapes of a block's work, and where they put things in shared memory.
#pragma once

#include <bit>
#include <type_traits>

#include "arch.cuh"
#include "formats/dequantizer.cuh"
#include "formats/native.cuh"
#include "rows/rows.h"

namespace nybble::linear {

struct Tile {
  int tokens;
  int row_warps;            // warps side by side along the weight's rows
  int bands;                // of 16 rows, for each warp
  int depth;                // sets of such warps, which take turns along the columns
  int resident;             // blocks that should fit on a multiprocessor
  bool persistent = false;  // a block does one job after another, and fetches the next during its epilogue

  NYBBLE_HOST_DEVICE constexpr int rows() const { return row_warps * bands * 16; }
  NYBBLE_HOST_DEVICE constexpr int consumers() const { return row_warps * depth * 32; }

  // With very many tokens L2 is a limit too, so two neighbors along the rows form a cluster and read x once.
  NYBBLE_HOST_DEVICE constexpr int sharers() const { return persistent ? 2 : 1; }
};

// With few tokens a block has few rows, so that every multiprocessor gets some, and leaves room for the next kernel's
// block to start. With many it has many rows, since x is then most of what it reads from L2.
#if NYBBLE_TIER_VERSION == 90
constexpr Tile kTiles[] = {{8, 4, 1, 4, 2},  {16, 4, 1, 3, 2},  {32, 4, 1, 2, 2},       {64, 4, 1, 2, 1},
                           {96, 4, 1, 2, 1}, {128, 8, 1, 1, 1}, {128, 8, 2, 1, 1, true}};
#elif NYBBLE_TIER_VERSION == 120
constexpr Tile kTiles[] = {{8, 4, 1, 2, 1}, {32, 4, 1, 2, 1}, {64, 8, 1, 1, 1}};
#elif NYBBLE_TIER_VERSION == 70
constexpr Tile kTiles[] = {{16, 4, 1, 2, 1}, {32, 4, 2, 1, 1}, {64, 4, 2, 1, 1}};
#else
constexpr Tile kTiles[] = {{8, 4, 1, 2, 1}, {32, 4, 1, 2, 1}, {64, 4, 2, 1, 1}};
#endif
constexpr int kTileCount = sizeof kTiles / sizeof(Tile);

// The persistent tile is better turned on its side, which halves the dequantizing, if three stages of that fit. Any
// other shrinks until two do.
template <class L>
constexpr Tile tile_for(int index, bool fp8_input) {
  auto fits = [](Tile tile, int stages) {
    const int stage = tile.depth * (tile.tokens * L::kColumns * 2 + tile.rows() / kTileRows * L::kBlockBytes);
    const int sums = tile.persistent ? 0 : tile.depth * tile.tokens * (tile.rows() + 4) * 4;
    const int others = SharedTable<typename L::Codes::Table, Bf16>::kBytes + (tile.persistent ? 7 << 10 : 128);
    return greatest(stages * round_up(stage, 1024), sums) + others <= Arch::kSharedBytes;
  };
  constexpr Tile kTurned = {256, 8, 1, 1, 1, true};
  Tile tile = kTiles[index];
  if (tile.persistent && fp8_input && L::kBlockBytes < 1024) return kTiles[index - 1];  // no registers to dequantize in
  if (tile.persistent) return fits(kTurned, 3) && !fp8_input ? kTurned : tile;
  while (!fits(tile, 2)) (tile.depth > 1 ? tile.depth : tile.bands > 1 ? tile.bands : tile.tokens) /= 2;
  return tile;
}

// These stand where a 16-bit type would, for an x of E4M3 bytes and for one of Fp4Blocks.
struct Fp8Input {};
struct Fp4Input {};

template <class LayoutTrait, class InputType, int kIndex>
struct Config {
  using L = LayoutTrait;
  static constexpr bool kFp8 = std::is_same_v<InputType, Fp8Input>, kFp4 = std::is_same_v<InputType, Fp4Input>;
  using T = std::conditional_t<kFp8 || kFp4, Fp16, InputType>;
  // With the fewest tokens, conflicts among the banks of a codebook are the limit, and there is room for more copies.
  using Table = std::conditional_t<Arch::kWgmma && kIndex == 0, SharedTable<typename L::Codes::Table, T, 64 << 10>,
                                   SharedTable<typename L::Codes::Table, T>>;

  static constexpr Tile kTile = tile_for<L>(kIndex, kFp8);
  static constexpr int kTokens = kTile.tokens, kRows = kTile.rows(), kRowWarps = kTile.row_warps, kBands = kTile.bands;
  static constexpr int kDepth = kTile.depth, kConsumers = kTile.consumers(), kResident = kTile.resident;
  static constexpr bool kPersistent = kTile.persistent;
  static constexpr bool kGatesAlone = kPersistent && kBands == 1 && kIsLight<L, T>;  // a warp can finish a SwiGLU
  static constexpr int kSharers = kTile.sharers();

  // Persistent tiles need the producer's registers, and only a whole warpgroup can give them up.
  static constexpr int kThreads = kConsumers + (kPersistent ? 128 : Arch::kBulkCopy ? 32 : 0);

  // A stage is x as [pieces][tokens][128 bytes, swizzled] or [kDepth][tokens][Fp4Block], then the weight as
  // [tiles][kDepth][block].
  static constexpr int kPiecesPerBlock = L::kColumns * (kFp8 ? 1 : 2) / 128, kPieceBytes = kTokens * 128;
  static constexpr int kTurnBytes = kFp4 ? kTokens * sizeof(Fp4Block) : kPiecesPerBlock * kPieceBytes;
  static constexpr int kInputBytes = kDepth * kTurnBytes;
  static constexpr int kWeightBytes = kRows / kTileRows * kDepth * L::kBlockBytes;
  static constexpr int kStageBytes = round_up(kInputBytes + kWeightBytes, 1024);

  // In the end the stages make way for the sums, [kDepth][tokens][rows]. The padding spreads tokens over the banks. A
  // persistent block can spare only its last stage, so its sums pass through there in rounds.
  static constexpr int kSumStride = kRows + 4;
  static constexpr int kRoundTokens = kPersistent ? std::bit_floor<unsigned>(kStageBytes / 4 / kSumStride) : kTokens;
  static constexpr int kSumBytes = kDepth * kRoundTokens * kSumStride * 4;

  // After the stages come the codebook, 512 bytes for each persistent warp to transpose in, and the barriers.
  static constexpr int kTransposeBytes = kPersistent ? kConsumers * 16 : 0;
  static constexpr int kOtherBytes = Table::kBytes + kTransposeBytes + 128;
  static constexpr int kBudget = (Arch::kSharedBytes + 1024) / kResident - 1024;
  static constexpr int kStages = least(greatest((kBudget - kOtherBytes) / kStageBytes, 2), Arch::kAsyncCopy ? 6 : 2);
  static constexpr int kTableAt = greatest(kStages * kStageBytes, kSumBytes), kTransposeAt = kTableAt + Table::kBytes;
  static constexpr int kBarriersAt = kTransposeAt + kTransposeBytes, kBytes = kTableAt + kOtherBytes;
  static_assert(kBytes <= Arch::kSharedBytes);
};

}  // namespace nybble::linear
