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

namespace nybble::linear {

template <class C>
class Consumer {
  static constexpr int kTiles = 2 * C::kBands;
  // A warp dequantizes its next batch while one runs, unless its tile leaves few registers and its codes take many.
  static constexpr bool kIsCramped = C::kPersistent || C::kConsumers * C::kResident > 768;
  static constexpr bool kIsWide =
      C::L::kGroups > 1 && C::L::kBlockBytes > 800 && !kIsLight<typename C::L, typename C::T>;
  static constexpr int kPending = !(kIsCramped && (kIsWide || (C::kPersistent && C::L::Codes::kWidth == 4)));

 public:
  NYBBLE_DEVICE Consumer(const Launch& p, int warp, int lane)
      : p_(p), lane_(lane), turn_(warp / C::kRowWarps), first_tile_(first_tile_of(warp)) {}

  NYBBLE_DEVICE void run() {
    Work<C> work(p_, blockIdx.x);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) ptx::prefetch_to_l2(factors_of(work, i));
    ptx::wait_for_previous_kernel();
    pipeline_.start(p_, work);
    load_factors(work);

    for (unsigned job = blockIdx.x;; job += gridDim.x) {
      MultiplierFor<C> multiplier = {{ptx::dynamic_shared_memory() + C::kTableAt, lane_}, lane_};
      float scales[kTiles];
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        multiplier.gains[i] = factors_[i].exact_gain();
        scales[i] = factors_[i].multiplier * (C::kFp4 ? 1.0f : inverse_of_gain(factors_[i].gain));
      }
      uint8_t* last_stage = multiply(work, multiplier);
      // Or the epilogue's addresses would be worked out before the first job, and spilled.
      if constexpr (C::kPersistent) lane_ = ptx::opaque(lane_), first_tile_ = ptx::opaque(first_tile_);
      if constexpr (C::kFp8) {  // which has no gains, and no registers to keep the scales in
        load_factors(work);
#pragma unroll
        for (int i = 0; i < kTiles; ++i) scales[i] = factors_[i].multiplier;
      }
      if constexpr (!C::kPersistent) return write(work, multiplier, scales, ptx::dynamic_shared_memory());

      const Work<C> done = work;
      const bool is_last = job + gridDim.x >= p_.jobs();
      if (!is_last) work = {p_, job + gridDim.x}, load_factors(work);
      if (p_.is_plain) {
        pipeline_.release();
        if constexpr (C::kGatesAlone) {
          if (gates_alone()) write_gated(p_, done, first_tile_, multiplier.sums[0], scales);
        }
        if constexpr (C::kPersistent) {
          if (!gates_alone()) write_plain(p_, done, first_tile_, multiplier.sums, scales);
        }
      } else {
        write(done, multiplier, scales, last_stage);
        ptx::fence_shared_for_copies();
        pipeline_.release();
      }
      if (is_last) return;
    }
  }

 private:
  NYBBLE_DEVICE static void sync() { ptx::named_sync<1, C::kConsumers>(); }

  // A warp that writes a SwiGLU by itself has a tile of gate rows and their up rows. Any other's follow each other.
  NYBBLE_DEVICE bool gates_alone() const { return C::kGatesAlone && p_.is_plain && p_.up_offset; }
  NYBBLE_DEVICE int first_tile_of(int warp) const { return warp % C::kRowWarps * kTiles >> gates_alone(); }
  NYBBLE_DEVICE int tile_step(int i) const { return gates_alone() ? i * C::kRowWarps : i; }

  NYBBLE_DEVICE const RowFactors* factors_of(const Work<C>& work, int i) const {
    return p_.w.factors + greatest(work.tile(p_, first_tile_ + tile_step(i)), 0) * kTileRows + lane_ / 4;
  }

  NYBBLE_DEVICE void load_factors(const Work<C>& work) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) factors_[i] = *factors_of(work, i);
  }

  // Returns the last stage, which it has not released.
  NYBBLE_DEVICE uint8_t* multiply(const Work<C>& work, MultiplierFor<C>& multiplier) {
    const int x_at = turn_ * C::kTurnBytes;
    const int blocks_at = C::kInputBytes + (first_tile_ * C::kDepth + turn_) * C::L::kBlockBytes;
#pragma unroll 1
    for (int stage = 0;; pipeline_.release()) {
      uint8_t* memory = pipeline_.acquire(p_, work, stage);
      multiplier.template multiply<C::kTokens, kPending>(memory + x_at, [&](int i) {
        return TileRow{memory + blocks_at + tile_step(i) * C::kDepth * C::L::kBlockBytes, lane_};
      });
      if (++stage == work.stages) return multiplier.finish(), memory;
    }
  }

  NYBBLE_DEVICE void write(const Work<C>& work, const MultiplierFor<C>& multiplier, const float (&scales)[kTiles],
                           uint8_t* buffer) const {
    constexpr int kRounds = C::kTokens / C::kRoundTokens, kGroups = C::kRoundTokens / 8;
    const bool is_split = !C::kPersistent && p_.splits > 1;
    float* sums = reinterpret_cast<float*>(buffer);
    float* own = sums + (turn_ * C::kRoundTokens + lane_ % 4 * 2) * C::kSumStride + first_tile_ * kTileRows + lane_ / 4;
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      sync();
#pragma unroll
      for (int known = 0; known < kRounds; ++known) {  // registers cannot be indexed at run time
        if (known != round) continue;
#pragma unroll
        for (int i = 0; i < C::kBands * kGroups * 4; ++i) {
          const int band = i / 4 / kGroups, group = i / 4 % kGroups, tile = 2 * band + i / 2 % 2;
          own[(group * 8 + i % 2) * C::kSumStride + tile * kTileRows] =
              multiplier.sums[band][known * kGroups + group][i % 4] * scales[tile];
        }
      }
      is_split ? ptx::cluster_sync() : sync();
      const int first_token = work.first_token + round * C::kRoundTokens;
      p_.peak_rows ? write_peaks(p_, work, first_token, sums) : write_tokens(p_, work, first_token, sums);
    }
    if (is_split) ptx::cluster_sync();  // the others may still be reading this block's sums
  }

  const Launch& p_;
  int lane_, turn_, first_tile_;
  Pipeline<C> pipeline_;
  RowFactors factors_[kTiles];
};

}  // namespace nybble::linear

namespace nybble::NYBBLE_TIER {

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident) linear_kernel(const __grid_constant__ linear::Launch p) {
  using namespace linear;
  const int warp = own_warp(), lane = threadIdx.x % 32;
  const bool consumes = !Arch::kBulkCopy || warp < C::kConsumers / 32, produces = threadIdx.x == C::kConsumers;
  if (consumes) typename C::Table(ptx::dynamic_shared_memory() + C::kTableAt, lane).template fill<C::kConsumers>();
  if constexpr (Arch::kBulkCopy) {
    if (produces) Producer<C>::prefetch(p), StageRing<C>::init();
  }
  C::kSharers > 1 ? ptx::cluster_sync() : __syncthreads();

  if (consumes) {
    if constexpr (C::kPersistent) ptx::take_registers<240>();
    Consumer<C>(p, warp, lane).run();
  } else if constexpr (Arch::kBulkCopy) {
    if constexpr (C::kPersistent) ptx::give_up_registers<24>();
    if (produces) Producer<C>().run(p);
  }
}

}  // namespace nybble::NYBBLE_TIER
