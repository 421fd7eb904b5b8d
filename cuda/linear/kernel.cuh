// y = x * dequantize(w)^T, for any layout and any number of tokens.
//
// With few tokens reading the weight is the limit, and with many the tensor cores are; one kernel serves both, through
// the shapes in tiles.cuh. The weight stays packed until it is in registers. Where tiles are too few to fill the GPU,
// the blocks of a cluster split the columns and meet in each other's shared memory, so there is no scratch to share and
// the bits repeat.
#pragma once

#include "linear/epilogue.cuh"
#include "linear/multiply.cuh"
#include "linear/pipeline.cuh"

namespace nybble::NYBBLE_TIER {

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident) linear_kernel(const __grid_constant__ linear::Launch p) {
  using namespace linear;
  uint8_t* shared = ptx::dynamic_shared_memory();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int turn = warp / C::kRowWarps, first_tile = warp % C::kRowWarps * 2 * C::kBands;
  const Work<C> work(p);
  Pipeline<C> pipeline(p, work);
  Multiplier<C> multiplier = {{shared + C::kTableAt, lane}, lane};

  const RowFactors* factors[2 * C::kBands];
#pragma unroll
  for (int i = 0; i < 2 * C::kBands; ++i) {
    factors[i] = p.w.factors + greatest(work.tile(p, first_tile + i), 0) * kTileRows + lane / 4;
    ptx::prefetch_to_l2(factors[i]);
  }
  multiplier.table.template fill<C::kThreads>();
  __syncthreads();

  ptx::wait_for_previous_kernel();
  pipeline.start();
  float scales[2 * C::kBands];
#pragma unroll
  for (int i = 0; i < 2 * C::kBands; ++i) {
    const RowFactors row = *factors[i];
    multiplier.gains[i] = row.gain;
    // The gain is a power of two, so mirroring its exponent inverts it.
    scales[i] = C::kFp8 ? row.multiplier : row.multiplier * E8M0::value(254 - (bit_cast<uint32_t>(row.gain) >> 23));
  }

  const int x_at = turn * C::kPiecesPerBlock * C::kPieceBytes;
  const int blocks_at = C::kInputBytes + (first_tile * C::kDepth + turn) * C::L::kBlockBytes;
#pragma unroll 1
  for (int stage = 0; stage < work.stages; ++stage) {
    const uint8_t* memory = pipeline.acquire(stage);
    multiplier.multiply(memory + blocks_at, memory + x_at, [&] { pipeline.while_busy(stage); });
    pipeline.release();
  }

  __syncthreads();
  float* sums = reinterpret_cast<float*>(shared);
  float* own = sums + (turn * C::kTokens + lane % 4 * 2) * C::kSumStride + first_tile * kTileRows + lane / 4;
#pragma unroll
  for (int i = 0; i < C::kBands * C::kTokens / 2; ++i) {
    const int band = i / (C::kTokens / 2), group = i / 4 % (C::kTokens / 8), tile = 2 * band + i / 2 % 2;
    own[(group * 8 + i % 2) * C::kSumStride + tile * kTileRows] = multiplier.sums[band][group][i % 4] * scales[tile];
  }
  p.splits > 1 ? ptx::cluster_sync() : __syncthreads();
  write_tile(p, work, sums);
  if (p.splits > 1) ptx::cluster_sync();  // the others may still be reading this block's sums
}

}  // namespace nybble::NYBBLE_TIER
