// The decode kernel: one resident block per multiprocessor runs a plan, once for each token.
//
// Decoding reads every weight once per token, so the kernel's one task is to keep memory busy through the hundred or so
// points at which each block needs the results of all the others. One warp therefore streams the weights of later
// phases into a ring (ring.cuh) while sixteen poll for their inputs (exchange.cuh) and compute, and three finish
// their products (finish.cuh).
//
// Requires a cooperative launch, and a plan made for this grid.
#pragma once

#include "megakernel/attention.cuh"
#include "megakernel/delta.cuh"
#include "megakernel/embed.cuh"
#include "megakernel/finish.cuh"
#include "megakernel/merge.cuh"
#include "megakernel/product.cuh"
#include "megakernel/sample.cuh"
#include "ptx/wgmma.cuh"

namespace nybble::megakernel {

// Waits until the consumers have begun `step`, and returns whether another follows.
NYBBLE_DEVICE bool await_step(int step) {
  int32_t progress;
  while ((progress = ptx::load_acquire_shared(&control().progress)) < 2 * (step + 1)) __nanosleep(64);
  return progress != 2 * (step + 1) + 1;
}

// Whether a step is the last is known as it begins, so the producer never starts a copy that nobody waits for.
NYBBLE_DEVICE void produce(const Launch& launch, int lane) {
  TaskReader tasks(launch, kThreads / 32 - 1, lane);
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

// Every plan begins with the sample and the embedding.
constexpr int kFirstLayerPhase = 2;

NYBBLE_DEVICE void begin_step(Consumer& self, TaskReader& tasks, Election& election) {
  self.exchange.begin_step(self.step);
  self.phase = 0, self.forget_indices(), self.record(Moment::kBegun);
  const Choice choice = run_sample(self, tasks.read(0), election);
  if (self.thread == 0) ptx::store_release_shared(&control().progress, 2 * (self.step + 1) + choice.is_last);
  self.record(Moment::kDone), self.phase = 1, self.record(Moment::kBegun);
  run_embed(self, tasks.read(1), choice.token);
  self.record(Moment::kDone);
  sync_with_finishers();  // for the residual stream
}

NYBBLE_DEVICE void consume(const Launch& launch, int warp, int lane) {
  TaskReader tasks(launch, warp, lane);
  Consumer self(launch, warp, lane);
  Election election;
  do {
    begin_step(self, tasks, election);
    for (self.phase = kFirstLayerPhase; self.phase < launch.phase_count; ++self.phase) {
      const Task& task = tasks.read(self.phase);
      self.forget_indices(), self.record(Moment::kBegun);
      if (task.kind == Kind::kProduct) {
        if (!runs_only_last(task.product, launch) || is_last_step()) run_product(self, task);
        continue;
      }
      if (task.kind == Kind::kDelta) run_delta(self, task);
      if (task.kind == Kind::kAttention) run_attention(self, task);
      if (task.kind == Kind::kMerge) run_merge(self, task);
      self.record(Moment::kDone);
    }
    ++self.step;
  } while (!is_last_step());
}

NYBBLE_DEVICE void finish_products(const Launch& launch, int warp, int lane) {
  TaskReader tasks(launch, warp, lane);
  Finisher self = {launch, Exchange(launch), int(threadIdx.x) - kConsumers};
  do {
    self.exchange.begin_step(self.step);
    for (self.phase = 0; self.phase < launch.phase_count; ++self.phase) {
      const Task& task = tasks.read(self.phase);
      self.thread = ptx::opaque(self.thread);
      if (self.phase < kFirstLayerPhase) sync_with_finishers();
      if (task.kind != Kind::kProduct || (runs_only_last(task.product, launch) && !is_last_step())) continue;
      finish(self, task);
      self.record(Moment::kDone);
    }
    ++self.step;
  } while (!is_last_step());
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
    // A decoded chunk alone takes 64 registers.
    if constexpr (Arch::kWgmma) ptx::give_up_registers<32>();
    warp == kThreads / 32 - 1 ? produce(launch, lane) : finish_products(launch, warp, lane);
  } else {
    if constexpr (Arch::kWgmma) ptx::take_registers<112>();
    consume(launch, warp, lane);
  }
}

}  // namespace nybble::NYBBLE_TIER
