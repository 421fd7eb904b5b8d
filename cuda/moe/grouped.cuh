// y[r] = w[expert of r] * x[source of r], for rows that are sorted by expert.
//
// The host knows nothing of the routing, so one block on each multiprocessor works through jobs that it derives from
// the offsets. Routing is uneven, so each job picks its own width of GEMM. Rows are short, so the producers run
// ahead into the next job, and the two thread groups are free to drift apart: one's epilogue then hides under the
// other's GEMMs. A warp has only 16 rows, since with few tokens it takes sixteen warps to dequantize as fast as memory
// delivers.
#pragma once

#include "linear/multiply.cuh"
#include "moe/epilogue.cuh"
#include "ptx/cluster.cuh"

namespace nybble::moe {

template <class C>
class Consumer {
  using Multiplier = linear::MultiplierFor<C>;
  static constexpr bool kIsFast = kIsLight<typename C::L, typename C::T>, kHasAllWidths = Arch::kWgmma && kIsFast;

 public:
  NYBBLE_DEVICE Consumer(const GroupedLaunch& p, int warp) : p_(p), warp_(warp), lane_(threadIdx.x % 32) {}

  NYBBLE_DEVICE void run() {
    for (;;) {
      stages_.wait_until_full();
      auto uniform = [](int x) { return __shfl_sync(kAllLanes, x, 0); };
      // Only the lane that releases the stage reads the job.
      const Job own = lane_ ? Job{} : stages_.job(),
                job = {uniform(own.expert), uniform(own.row_tile), uniform(own.first), uniform(own.tokens)};
      if (!job.tokens) return;
      Multiplier multiplier = {{ptx::dynamic_shared_memory() + C::kTableAt, lane_}, lane_};
      const auto* factors = reinterpret_cast<const RowFactors*>(stages_.memory() + C::kFactorsAt);
      float scales[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const RowFactors f = factors[row(i)];
        multiplier.gains[i] = f.exact_gain(), scales[i] = f.multiplier * (C::kFp4 ? 1.0f : inverse_of_gain(f.gain));
      }
      const Epilogue<C> epilogue(p_, job, warp_);
      if (kHasAllWidths && job.tokens <= 8) {
        multiply<kHasAllWidths ? 8 : 16>(multiplier);
      } else if (job.tokens <= 16) {
        multiply<16>(multiplier);
      } else if (kHasAllWidths && job.tokens <= 32) {
        multiply<kHasAllWidths ? 32 : 16>(multiplier);
      } else if (Arch::kWgmma && job.tokens <= 48) {
        multiply<Arch::kWgmma ? 48 : 16>(multiplier);
      } else {
        multiply<C::kTokens>(multiplier);
      }
      multiplier.finish();
      epilogue.write(multiplier.sums[0], scales);
    }
  }

 private:
  NYBBLE_DEVICE bool is_adjacent() const { return p_.projection.pairing == Pairing::kAdjacent; }

  // The stage's row behind a lane's upper or lower one. With a fused SwiGLU those are a gate row and its up row.
  NYBBLE_DEVICE unsigned row(int lower) const {
    const unsigned own = threadIdx.x % kThreadGroupSize / 4, first = threadIdx.x / kThreadGroupSize * kThreadGroupRows;
    return first + (is_adjacent() ? 2 * own + lower : own + lower * kThreadGroupRows / 2);
  }

  template <int kTokens>
  NYBBLE_DEVICE void multiply(Multiplier& multiplier) {
    // A heavy layout leaves no registers to dequantize ahead. Three other warpgroups keep the tensor cores busy.
    constexpr int kPending = kIsFast;
    // The loop is bound by its instructions, and the compiler would work these out again in every turn.
    const int upper = ptx::opaque(C::kInputBytes + row(0) / kTileRows * C::L::kBlockBytes);
    const int as_lane = ptx::opaque(row(0) % kTileRows * 4 + lane_ % 4);
#pragma unroll 1
    for (int left = p_.projection.w.blocks;; stages_.wait_until_full()) {
      ptx::fence_shared_for_copies();  // threads copied x, and wgmma reads through the other proxy
      multiplier.template multiply<kTokens, kPending>(stages_.memory(), [&](int lower) -> linear::TileRow {
        return {stages_.memory() + upper + (lower && !is_adjacent() ? C::kBandBytes : 0),
                as_lane + (lower && is_adjacent() ? 4 : 0)};
      });
      stages_.release();
      if (!--left) return;
    }
  }

  const GroupedLaunch& p_;
  int warp_, lane_;
  Stages<C> stages_;
};

}  // namespace nybble::moe

namespace nybble::NYBBLE_TIER {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) grouped_kernel(const __grid_constant__ moe::GroupedLaunch p) {
  using namespace moe;
  const int warp = own_warp();
  if (warp < C::kConsumers / 32)
    typename C::Table(ptx::dynamic_shared_memory() + C::kTableAt, threadIdx.x % 32).template fill<C::kConsumers>();
  if (threadIdx.x == C::kConsumers) {
    if constexpr (Arch::kBulkCopy) ptx::prefetch_map(p.maps[0]), ptx::prefetch_map(p.maps[1]);
    Stages<C>::init();
  }
  __syncthreads();
  ptx::follow_previous_kernel();
  if (warp < C::kConsumers / 32) {
    if constexpr (Arch::kWgmma) ptx::take_registers<112>();
    Consumer<C>(p, warp).run();
  } else {
    if constexpr (Arch::kWgmma) ptx::give_up_registers<32>();
    Producer<C>(p, warp % 4).run();
  }
}

}  // namespace nybble::NYBBLE_TIER
