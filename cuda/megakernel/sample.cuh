// Chooses a token from the last logits, exactly and without sorting. A block looks only at the logits that it
// computed itself.
//
// The draw is the largest of logit + temperature * Gumbel noise, which takes one vote. Top-k first finds its threshold
// five bits at a time. Top-p rejects: if too much mass lies above the winner, the best token above it wins instead, so
// at top_p = 0.95 one more vote nearly always ends it.
#pragma once

#include "megakernel/grid_reduction.cuh"
#include "sampling/noise.h"

namespace nybble::megakernel {

struct Draw {
  const Sequence& sequence;
  const float* logits;
  int position;
};

struct Choice {
  int token;
  bool is_last;
};

// Calls visit(id, logit after the repetition penalty) for this thread's part of the block's work range. A warp's lanes
// all take every turn of the loops, or ptxas would doubt that they stay together once `visit` has an atomic.
template <class Visit>
NYBBLE_DEVICE void for_each_logit(const Consumer& self, const Task& task, const Draw& of, Visit visit) {
  const float penalty = of.sequence.sampling.repetition_penalty;
  const int end = min((task.range.first + task.range.count) * 8, self.launch.vocabulary);
  for (int first = task.range.first * 8 + self.thread * 4; in_any_lane(first < end); first += kConsumers * 4) {
    float4 logits = first < end ? *reinterpret_cast<const float4*>(of.logits + first) : float4{};
    uint32_t seen = penalty == 1.0f || first >= end ? 0 : *reinterpret_cast<const uint32_t*>(of.sequence.seen + first);
#pragma unroll 1
    for (int i = 0, id = first; i < 4; ++i, ++id, seen >>= 8, logits = {logits.y, logits.z, logits.w, 0.0f})
      if (id < end) visit(id, seen & 1 ? (logits.x > 0 ? logits.x / penalty : logits.x * penalty) : logits.x);
  }
}

// A rank that the top k logits and their ties reach, and no others.
NYBBLE_DEVICE uint32_t top_k_floor(const Consumer& self, const Task& task, const Draw& of) {
  const uint32_t k = of.sequence.sampling.top_k;
  uint32_t floor = 0;
  for (int shift = 27;; shift = max(shift - 5, 0)) {
    uint32_t reaching = GridReduction::tally(self, task.sample, [&](auto count) {
      for_each_logit(self, task, of, [&](int, float logit) {
        if (ordered_bits(logit) >= floor) count(min((ordered_bits(logit) - floor) >> shift, kBins - 1u));
      });
    });
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t higher = __shfl_down_sync(kAllLanes, reaching, distance);
      if (self.lane + distance < 32) reaching += higher;
    }
    const int bin = max(__popc(__ballot_sync(kAllLanes, reaching >= k)) - 1, 0);
    floor += static_cast<uint32_t>(bin) << shift;
    if (__shfl_sync(kAllLanes, reaching, bin) == k || shift == 0) return floor;
  }
}

// Returns the winner's partial result. Unless `sampled`, it only carries `halt` to all blocks.
NYBBLE_DEVICE PartialResult draw(const Consumer& self, const Task& task, const Draw& of, bool sampled, int32_t halt) {
  const Sampling& s = of.sequence.sampling;
  const bool greedy = s.temperature == 0.0f;
  const uint64_t key = splitmix(s.seed, of.position);
  const uint32_t floor = sampled && !greedy && s.top_k ? top_k_floor(self, task, of) : 0;

  PartialResult winner = blank_result();
  for (bool first = true;; first = false) {
    PartialResult partial = blank_result();
    if (sampled) {
      for_each_logit(self, task, of, [&](int id, float logit) {
        partial.peak = fmaxf(partial.peak, fabsf(logit) < INFINITY ? logit : INFINITY);
        if (ordered_bits(logit) < floor) return;
        if (!first) {
          const float mass = __expf((logit - winner.peak) / s.temperature);
          partial.total += mass;
          if (logit <= winner.logit) return;
          partial.above += mass;
        }
        offer(partial, greedy ? logit : fmaf(s.temperature, gumbel(key, id), logit), id, logit);
      });
    }
    partial.halt = halt;
    partial = GridReduction::reduce(self, task.sample, partial);
    if (!first && in_any_lane(partial.id == kNoToken || !(partial.above >= s.top_p * partial.total))) return winner;
    winner = partial;
    if (!sampled || greedy || s.top_p == 1.0f || in_any_lane(winner.peak == INFINITY || winner.halt == kFailed))
      return winner;
  }
}

NYBBLE_DEVICE bool reports(const Consumer& self) { return blockIdx.x == 0 && self.thread == 0; }

// Waits for the head's logits, and returns this thread's reason to end the launch, if it knows one.
NYBBLE_DEVICE int32_t await_logits(const Consumer& self) {
  int32_t halt = self.thread == 32 && self.exchange().given_up() ? kFailed : 0;
  static_assert(kCancelled == 1, "the host's word is used as it is, so nothing waits for it before the reduce");
  if (reports(self)) halt = ptx::load_from_host(&self.launch.host_flags->cancel);
  sync_with_epilogue();
  return halt;
}

// Draws a sequence's next token unless it is `given`, and tells the host, also whether it equals the `draft`.
NYBBLE_DEVICE Choice choose(Consumer& self, const Task& task, const Draw& of, const int32_t* given, int32_t halt,
                            int draft = kNoToken) {
  const Sequence& sequence = of.sequence;
  const PartialResult winner = draw(self, task, of, !given, halt);
  self.forget_indices(), self.record(task, Moment::kFed);
  const bool finite = winner.peak != INFINITY, valid = finite && winner.halt != kFailed;
  // Without a valid token the step runs all the same, since its weights are already on their way. A prompt may have
  // none either: it can be the result of `sample`, which the host has not seen yet.
  const uint32_t id = given ? *given : winner.id;
  const int token = min(id, self.launch.vocabulary - 1u), index = of.position - sequence.position;
  bool is_last = index + 1 == self.launch.steps || winner.halt || !finite;
  if (!given) {
#pragma unroll 1
    for (int i = 0; i < sequence.stop_count; ++i) is_last |= token == __ldg(sequence.stop_tokens + i);
    if (self.thread == 0 && static_cast<uint32_t>(token / 8 - task.range.first) < task.range.count)
      sequence.seen[token] = 1;
  }
  if (reports(self)) {
    if (!finite) ptx::store_to_host(sequence.status, static_cast<int32_t>(Status::kNonFinite));
    if (valid) ptx::store_to_host(sequence.appended + index, token == draft ? token | kWasDrafted : token);
  }
  return {token, is_last};
}

}  // namespace nybble::megakernel
