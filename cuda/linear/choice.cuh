// What the launchers of all layouts share.
#pragma once

#include "launch.h"
#include "linear/work.cuh"

namespace nybble::linear {

// Layouts whose values, relative to one scale for each block, are E4M3 numbers.
constexpr bool has_fp8_kernel(LayoutId id) {
  return id == LayoutId::e4m3_fp32_128 || id == LayoutId::int4_128 || id == LayoutId::e2m1_e8m0_32;
}

// With fewer tokens memory is the limit, and the FP8 tensor cores gain nothing.
constexpr bool takes_fp8(const Tile& tile) { return Arch::kWgmma && tile.tokens == 128 && tile.consumers() == 256; }

}  // namespace nybble::linear

namespace nybble::NYBBLE_TIER {

// Fills in the launch's tensor maps, with boxes of one stage.
void describe_operands(linear::Launch& launch, int tokens, int rows, int depth, int pieces_per_block, int block_bytes);

Grid plan_grid(const linear::Launch& launch, const linear::Tile& tile, int threads, int shared_bytes, int device);

template <class L>
void launch_linear(const LinearParams& p, LinearChoice choice, Stream stream);

}  // namespace nybble::NYBBLE_TIER
