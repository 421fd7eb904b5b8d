// The megakernel: one resident block per multiprocessor runs a plan, once for each step.
//
// Decoding reads every weight once per token, so the kernel's one task is to keep memory busy through the hundred or so
// points at which each block needs the results of all the others. Two warps therefore stream the weights of later
// phases into a ring (ring.cuh) while sixteen poll for their inputs (exchange.cuh) and compute, and two finish their
// GEMVs (epilogue.cuh).
//
// Requires a cooperative launch, and a plan made for this grid.
#pragma once

#include "megakernel/attention.cuh"
#include "megakernel/delta.cuh"
#include "megakernel/embed.cuh"
#include "megakernel/epilogue.cuh"
#include "megakernel/gemv.cuh"
#include "megakernel/merge.cuh"
#include "megakernel/stages.cuh"
#include "ptx/wgmma.cuh"

namespace nybble::megakernel {

// Whether a step is the last is known as it begins, so the producer never starts a copy that nobody waits for.
template <class V>
NYBBLE_DEVICE void produce(const MappedLaunch& launch, int warp) {
  const int lane = threadIdx.x % 32;
  TaskReader<V> tasks(launch, warp);
  RingWriter ring(launch, warp % kProducers);
  HandoverReader steps(control().steps), selections(control().selections), stages(control().stages);
  auto turns_out_last = [&] { return steps.await(), is_last_step(); };
  int step = 0;
  do {
    steps.advance();
    for (bool more = true; more;) {
      const Task& task = tasks.read();
      more = task.range.next;
      if (V::kSeveral && begins_stage(task)) stages.advance();
      if (!V::kSeveral && task.kind == Kind::kRouter) selections.advance();
      if (lane >= ptx::kCopyLanes) continue;
      if (task.kind == Kind::kGemv) {
        const Epilogue epilogue = V::kSeveral ? Epilogue::kPublish : task.gemv.epilogue;
        if (epilogue == Epilogue::kSelectedSwiglu && threadIdx.x % (32 * kProducers) == 0)
          prefetch_past_experts(launch, task.range.next);
        if (epilogue >= Epilogue::kSelectedSwiglu) selections.await();
        if (epilogue == Epilogue::kSelectedSum) {
          feed_selected_sum(ring, task);
        } else if (!runs_only_last<V>(task.gemv, launch) || turns_out_last()) {
          feed_gemv(ring, task);
        }
      } else if (task.kind == Kind::kAttention) {
        V::kSeveral ? stages.await() : steps.await();  // so that earlier keys and values are in the cache
        feed_attention<V>(ring, task, launch, step);
      }
    }
    __syncwarp();
    ++step;
  } while (!turns_out_last());
}

// Every plan begins with the sample and the embedding.
template <class V>
NYBBLE_DEVICE void begin_step(Consumer& self, TaskReader<V>& tasks) {
  const Launch& launch = self.launch;
  const Task& sample = tasks.read();
  self.forget_indices(), self.record(sample, Moment::kBegun);
  Choice choice = {};
  if constexpr (V::kSeveral) {
    choice.is_last = choose_tokens(self, sample);
  } else {
    const Draw of = {launch.sequences[0], launch.logits, position_of<V>(launch, self.step, 0)};
    choice = choose(self, sample, of, launch.prompt ? launch.prompt + self.step : nullptr, await_logits(self));
  }
  if (self.warp == 0) {
    control().steps.write(self.lane, [&] {
      if (self.lane == 0) control().is_last = choice.is_last;
    });
  }
  self.record(sample, Moment::kDone);
  if constexpr (!V::kSeveral) run_embed<V>(self, tasks.read(), choice.token);
}

template <class V>
NYBBLE_DEVICE void consume(const Launch& launch, int warp) {
  TaskReader<V> tasks(launch, warp);
  Consumer self(launch, V::kTokens, warp, threadIdx.x % 32);
  do {
    for (begin_step<V>(self, tasks); tasks.has_more();) {
      const Task& task = tasks.read();
      self.forget_indices();
      if (task.kind == Kind::kGemv) [[likely]] {
        if (!is_skipped<V>(task.gemv, launch)) run_gemv<V>(self, task);
      } else {
        if (task.kind == Kind::kDelta) {
          run_delta<V>(self, task);
        } else if (task.kind == Kind::kAttention) {
          run_attention<V>(self, task);
        } else if (task.kind == Kind::kMerge) {
          run_merge<V>(self, task);
        } else if constexpr (!V::kSeveral) {
          run_router(self, task);
        } else if (task.kind == Kind::kEmbed) {
          run_embed<V>(self, task, 0);
        } else if (task.kind == Kind::kDraft) {
          run_draft(self, task);
        } else {
          run_join(self, task);
        }
        self.record(task, Moment::kDone);
      }
    }
    ++self.step;
  } while (!is_last_step());
}

template <class V>
NYBBLE_DEVICE void finish_gemvs(const Launch& launch, int warp) {
  TaskReader<V> tasks(launch, warp);
  EpilogueThread<V> self = {launch, int(threadIdx.x) - kConsumers};
  do {
    do {
      const Task& task = tasks.read();
      self.thread = ptx::opaque(self.thread) & (kEpilogueThreads - 1);
      if (begins_stage(task) || task.kind == Kind::kEmbed) sync_with_epilogue();
      if (!V::kSeveral && task.kind == Kind::kRouter) ++self.routings;
      if (task.kind == Kind::kGemv && !is_skipped<V>(task.gemv, launch))
        finish(self, task), self.record(task, Moment::kDone);
    } while (tasks.has_more());
    ++self.step;
  } while (!is_last_step());
}

}  // namespace nybble::megakernel

namespace nybble::NYBBLE_TIER {

template <class V>
__global__ void __launch_bounds__(megakernel::kThreads, 1)
    decode_kernel(const __grid_constant__ megakernel::MappedLaunch launch) {
  using namespace megakernel;
  if (threadIdx.x < kMaxSlots) {
    control().full[threadIdx.x].init(ptx::kCopyLanes);
    control().empty[threadIdx.x].init(kSlotArrivals);
    if (threadIdx.x < kWarps) control().rounds[threadIdx.x][0] = control().rounds[threadIdx.x][1] = 0;
    if (threadIdx.x == 0) control().steps.init(), control().selections.init(), control().stages.init();
    if (threadIdx.x == 0) control().consumers.init(kConsumers), control().epilogue.init(kEpilogueThreads);
    if (V::kSeveral && threadIdx.x == 0) control().stage = {};
    ptx::fence_shared_for_copies();
  }
  __syncthreads();
  if (const int warp = own_warp(); warp >= kWarps) {
    // A dequantized chunk alone takes 64 registers.
    if constexpr (Arch::kWgmma) ptx::give_up_registers<64>();
    warp < kWarps + kEpilogueThreads / 32 ? finish_gemvs<V>(launch, warp) : produce<V>(launch, warp);
  } else {
    if constexpr (Arch::kWgmma) ptx::take_registers<104>();
    consume<V>(launch, warp);
  }
}

}  // namespace nybble::NYBBLE_TIER
