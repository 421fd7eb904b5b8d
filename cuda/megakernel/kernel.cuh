// The decode kernel: one resident block per multiprocessor runs a plan, once for each token.
//
// Decoding reads every weight once per token, so the kernel's one task is to keep memory busy through the hundred or so
// points at which each block needs the results of all the others. One warp therefore streams the weights of later
// phases into a ring (ring.cuh) while the other sixteen poll for their inputs (exchange.cuh) and compute.
//
// Requires a cooperative launch, and a plan made for this grid.
#pragma once

#include "megakernel/attention.cuh"
#include "megakernel/delta.cuh"
#include "megakernel/embed.cuh"
#include "megakernel/merge.cuh"
#include "megakernel/product.cuh"
#include "megakernel/sample.cuh"
#include "ptx/wgmma.cuh"

namespace nybble::megakernel {

// On Hopper the producer comes with a whole warpgroup, since only that can give its registers to the consumers.
constexpr int kThreads = kConsumers + (Arch::kWgmma ? 128 : 32);

// Waits until the consumers have begun `step`, and returns whether another follows.
NYBBLE_DEVICE bool await_step(int step) {
  int32_t progress;
  while ((progress = ptx::load_acquire_shared(&control().progress)) < 2 * (step + 1)) __nanosleep(64);
  return progress != 2 * (step + 1) + 1;
}

// Whether a step is the last is known as it begins, so the producer never starts a copy that nobody waits for.
NYBBLE_DEVICE void produce(const Launch& launch, int lane) {
  TaskReader tasks(launch, kWarps, lane);
  RingWriter ring(launch, lane);
  int step = 0;
  do {
    for (int phase = 0; phase < launch.phase_count; ++phase) {
      const Task& task = tasks.read(phase);
      if (lane >= ptx::kCopyLanes) continue;
      if (task.kind == Kind::kProduct) {
        if (!runs_only_last(task.product, launch) || !await_step(step)) feed_product(ring, task);
      } else if (task.kind == Kind::kAttention) {
        await_step(step);  // so that the previous step's keys and values are in the cache
        feed_attention(ring, task, launch, launch.position + step);
      }
    }
    __syncwarp();
  } while (await_step(step++));
}

NYBBLE_DEVICE void consume(const Launch& launch, int warp, int lane) {
  TaskReader tasks(launch, warp, lane);
  Consumer self(launch, warp, lane);
  Election election;
  for (Choice choice = {}; !choice.is_last; ++self.step) {
    self.exchange.begin_step(self.step);
    for (self.phase = 0; self.phase < launch.phase_count; ++self.phase) {
      const Task& task = tasks.read(self.phase);
      self.record(Moment::kBegun);
      switch (task.kind) {
        case Kind::kSample:
          choice = run_sample(self, task, election);
          if (self.thread == 0) ptx::store_release_shared(&control().progress, 2 * (self.step + 1) + choice.is_last);
          break;
        case Kind::kEmbed:
          run_embed(self, task, choice.token);
          break;
        case Kind::kProduct:
          if (!runs_only_last(task.product, launch) || choice.is_last) run_product(self, task);
          break;
        case Kind::kAttention:
          run_attention(self, task);
          break;
        case Kind::kMerge:
          run_merge(self, task);
          break;
        case Kind::kDelta:
          run_delta(self, task);
          break;
      }
      self.record(Moment::kDone);
    }
  }
}

}  // namespace nybble::megakernel

namespace nybble::NYBBLE_TIER {

__global__ void __launch_bounds__(megakernel::kThreads, 1)
    decode_kernel(const __grid_constant__ megakernel::Launch launch) {
  using namespace megakernel;
  // Through a shuffle, so that the compiler knows that branches on it keep a warp together.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (threadIdx.x < kMaxSlots) {
    control().full[threadIdx.x].init(ptx::kCopyLanes);
    control().empty[threadIdx.x].init(kMaxSlotChunks);
    if (threadIdx.x == 0) control().progress = 0;
    ptx::fence_shared_for_copies();
  }
  __syncthreads();
  if (warp >= kWarps) {
    if constexpr (Arch::kWgmma) ptx::give_up_registers<32>();
    if (warp == kWarps) produce(launch, lane);
  } else {
    if constexpr (Arch::kWgmma) ptx::take_registers<112>();
    consume(launch, warp, lane);
  }
}

}  // namespace nybble::NYBBLE_TIER
