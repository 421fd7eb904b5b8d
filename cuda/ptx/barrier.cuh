// Named barriers and mbarriers.
#pragma once

#include "arch.cuh"
#include "ptx/address.cuh"

namespace nybble::ptx {

// __syncthreads for `kThreads` of the block's threads.
template <int kId, int kThreads>
NYBBLE_DEVICE void named_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

struct alignas(8) HardwareBarrier {
  uint64_t state;

  NYBBLE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  NYBBLE_DEVICE void arrive() {
    asm volatile("{ .reg .b64 old; mbarrier.arrive.shared.b64 old, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }

  NYBBLE_DEVICE void arrive(int times) {
    if constexpr (Arch::kVersion >= 90) {
      asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(times) : "memory");
    } else {
      for (; times; --times) arrive();
    }
  }

  // Arrives and waits, for whole warps. The vote lets ptxas see that they stay together.
  NYBBLE_DEVICE void sync() {
    asm volatile(
        "{ .reg .b64 phase; .reg .pred done; mbarrier.arrive.shared.b64 phase, [%0]; "
        "again: mbarrier.try_wait.shared.b64 done, [%0], phase; vote.sync.all.pred done, done, -1; @!done bra.uni "
        "again; }"
        :
        : "r"(shared_address(this))
        : "memory");
  }

  // At the same barrier in the cluster's block `rank`.
  NYBBLE_DEVICE void arrive_at_rank(int rank) {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }"
        :
        : "r"(shared_address(this)), "r"(rank)
        : "memory");
  }

  // Waits for the end of the phase with this parity. The barrier must be in that phase or the next.
  NYBBLE_DEVICE void wait(int parity) {
    if constexpr (Arch::kVersion >= 90) {
      asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                   :
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
    } else {
      asm volatile("{ .reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                   :
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
    }
  }
};

// The same by atomics. The last arrival carries the count over into the phase.
struct alignas(8) CountingBarrier {
  uint32_t count, expected;

  NYBBLE_DEVICE void init(int arrivals) { count = 0, expected = arrivals; }

  NYBBLE_DEVICE void arrive(int times = 1) {
    if ((add(times) + times) % kPhase == expected) add(kPhase - expected);
  }

  NYBBLE_DEVICE void wait(int parity) {
    uint32_t now;
    do {
      asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(now) : "r"(shared_address(this)) : "memory");
    } while (now / kPhase % 2 == parity);
  }

  void arrive_at_rank(int rank);  // there are no clusters

 private:
  static constexpr uint32_t kPhase = 1 << 16;

  NYBBLE_DEVICE uint32_t add(uint32_t value) {
    asm volatile("atom.acq_rel.cta.shared.add.u32 %0, [%1], %0;" : "+r"(value) : "r"(shared_address(this)) : "memory");
    return value;
  }
};

using Mbarrier = std::conditional_t<Arch::kAsyncCopy, HardwareBarrier, CountingBarrier>;

}  // namespace nybble::ptx
