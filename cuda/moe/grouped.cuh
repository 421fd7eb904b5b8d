// y[r] = w[expert of r] * x[source of r], for rows that are sorted by expert.
//
// The host knows nothing of the routing, so one block on each multiprocessor works through jobs that it derives from
// the offsets. Routing is uneven, so each job picks its own width of product. Rows are short, so the producers run
// ahead into the next job, and the two teams are free to drift apart: one's epilogue then hides under the other's
// products.
#pragma once

#include "linear/multiply.cuh"
#include "moe/epilogue.cuh"
#include "moe/fp4.cuh"
#include "ptx/cluster.cuh"

namespace nybble::moe {

template <class C>
class Consumer {
  using Multiplier = std::conditional_t<C::kFp4, Fp4Multiplier<C>, linear::Multiplier<C>>;

 public:
  NYBBLE_DEVICE Consumer(const GroupedLaunch& p, int warp) : p_(p), warp_(warp), lane_(threadIdx.x % 32) {}

  NYBBLE_DEVICE void run() {
    for (;;) {
      stages_.wait_until_full();
      const Job job = stages_.job();
      const int tokens = __shfl_sync(kAllLanes, job.tokens, 0);
      if (!tokens) return;
      const Epilogue<C> epilogue(p_, job, warp_ / 4, threadIdx.x % kTeamThreads);
      Multiplier multiplier = {{ptx::dynamic_shared_memory() + C::kTableAt, lane_}, lane_};
      const auto* factors = reinterpret_cast<const RowFactors*>(stages_.memory() + C::kFactorsAt);
      float scales[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = (first_tile() + i / 2 * kBandTiles + i % 2) * kTileRows + lane_ / 4;
        const RowFactors own = p_.projection.w.factors ? factors[row] : RowFactors{1, 1};
        multiplier.gains[i] = own.gain, scales[i] = own.multiplier * (C::kFp4 ? 1.0f : inverse_of_gain(own.gain));
      }
      if (tokens <= 16) {
        multiply<16>(multiplier);
      } else if (Arch::kWgmma && tokens <= 48) {
        multiply<Arch::kWgmma ? 48 : 16>(multiplier);
      } else {
        multiply<C::kTokens>(multiplier);
      }
      epilogue.write(multiplier.sums, scales);
    }
  }

 private:
  NYBBLE_DEVICE int first_tile() const { return warp_ / 4 * 2 * kBandTiles + warp_ % 4 * 2; }

  template <int kTokens>
  NYBBLE_DEVICE void multiply(Multiplier& multiplier) {
#pragma unroll 1
    for (int left = p_.projection.w.blocks;; stages_.wait_until_full()) {
      if (p_.fence) ptx::fence_shared_for_copies();  // threads copied x, and wgmma reads through the other proxy
      multiplier.template multiply<kTokens>(stages_.memory() + C::kInputBytes + first_tile() * C::kTileStride,
                                            stages_.memory());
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
    if constexpr (Arch::kWgmma) ptx::take_registers<232>();
    Consumer<C>(p, warp).run();
  } else {
    if constexpr (Arch::kWgmma) ptx::give_up_registers<40>();
    Producer<C>(p, warp % 4).run();
  }
}

}  // namespace nybble::NYBBLE_TIER
