// The parts of `sample` that look at a whole row of logits. A block has one row, which stays in L2 between passes.
#include "activations.cuh"
#include "arch.cuh"
#include "ptx/cluster.cuh"
#include "runtime.cuh"
#include "sampling/noise.h"
#include "warp.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kVocabularyThreads = 1024, kRadixBits = 8, kRadixBins = 1 << kRadixBits;

struct VocabularyMemory {
  float parts[32];  // for block_sum
  uint64_t keys[32];
  uint32_t bins[kRadixBins];
};

NYBBLE_DEVICE VocabularyMemory& memory() { return *reinterpret_cast<VocabularyMemory*>(ptx::dynamic_shared_memory()); }

// Calls visit(id, logit) for this thread's part of the block's row. A pass is bound by the latency of L2, so what the
// engine brings, packed floats, has a path with nothing between its loads.
NYBBLE_DEVICE void for_each_logit(const Strided& logits, int count, auto visit) {
  constexpr int kLoads = 16;
  int first = threadIdx.x;
  if (logits.dtype == Dtype::kFloat32 && logits.column_stride == 1) {
    const float* row = static_cast<const float*>(logits.data) + logits.offset(blockIdx.x);
#pragma unroll 1
    for (; first + (kLoads - 1) * kVocabularyThreads < count; first += kLoads * kVocabularyThreads) {
      float values[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) values[i] = row[first + i * kVocabularyThreads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) visit(first + i * kVocabularyThreads, values[i]);
    }
  }
#pragma unroll 1
  for (; first < count; first += 4 * blockDim.x) {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = logits(blockIdx.x, least<int>(first + i * blockDim.x, count - 1));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (const int id = first + i * blockDim.x; id < count) visit(id, values[i]);
  }
}

// The largest score wins, and of equal ones the lowest id.
struct Best {
  uint64_t key = 0;

  NYBBLE_DEVICE void offer(float score, int id) {
    key = greatest(key, uint64_t{ordered_bits(score)} << 32 | ~unsigned(id));
  }
  NYBBLE_DEVICE float score() const { return from_ordered_bits(key >> 32); }
  NYBBLE_DEVICE int id() const { return ~uint32_t(key); }

  NYBBLE_DEVICE Best of_block() const {
    const uint64_t own = warp_max_key(key);
    __syncthreads();
    if (threadIdx.x % 32 == 0) memory().keys[threadIdx.x / 32] = own;
    __syncthreads();
    return {warp_max_key(threadIdx.x % 32 < blockDim.x / 32 ? memory().keys[threadIdx.x % 32] : 0)};
  }
};

// NaN counts as +infinity.
NYBBLE_DEVICE Best likeliest(const Strided& logits, int count) {
  Best best;
  for_each_logit(logits, count, [&](int id, float logit) { best.offer(logit == logit ? logit : INFINITY, id); });
  return best.of_block();
}

// The k-th largest logit, by a radix select. Integer atomics give the same counts in any order.
NYBBLE_DEVICE float kth_largest(const Strided& logits, int count, uint32_t k) {
  constexpr int kOwnBins = kRadixBins / 32;
  const int lane = threadIdx.x % 32;
  uint32_t prefix = 0;
#pragma unroll 1
  for (int shift = 32 - kRadixBits; shift >= 0; shift -= kRadixBits) {
    __syncthreads();
    for (int bin = threadIdx.x; bin < kRadixBins; bin += blockDim.x) memory().bins[bin] = 0;
    __syncthreads();
    for_each_logit(logits, count, [&](int, float logit) {
      if (const uint32_t bin = (ordered_bits(logit) ^ prefix) >> shift; bin < kRadixBins)
        atomicAdd(&memory().bins[bin], 1u);
    });
    __syncthreads();

    // Each warp finds the bin for itself. Lane 0 has the highest bins.
    const uint32_t* bins = memory().bins + (31 - lane) * kOwnBins;
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) own += bins[i];
    uint32_t above = warp_prefix_sum(own, lane) - own;
    const int owner = __popc(__ballot_sync(kAllLanes, above < k)) - 1;
    int bin = kOwnBins - 1;
    for (; bin > 0 && above + bins[bin] < k; --bin) above += bins[bin];
    prefix |= __shfl_sync(kAllLanes, uint32_t((31 - lane) * kOwnBins + bin), owner) << shift;
    k -= __shfl_sync(kAllLanes, above, owner);
  }
  return from_ordered_bits(prefix);
}

// The same draw as the megakernel's. The token has the largest logit + temperature * Gumbel noise. Top-p rejects: if
// too much mass lies above the winner, the race is run again among the logits above it, which needs no sort.
//
// Left to choose, ptxas would spill to fit a second block.
__global__ void __launch_bounds__(kVocabularyThreads, 1) race_kernel(const __grid_constant__ RaceParams p) {
  ptx::follow_previous_kernel();
  const int row = blockIdx.x;
  const Best first = likeliest(p.logits, p.count);
  const float peak = first.score(), temperature = p.options.temperature(row), top_p = p.options.top_p(row);
  const bool is_drawable = first.key && fabsf(peak) < INFINITY;
  int token = is_drawable ? first.id() : -1;
  if (is_drawable && temperature > 0) {
    const int64_t k = p.top_k.data ? p.top_k.raw(0, row) : 0;
    float floor = fmaxf(p.options.floor(row, peak), -kLargestFloat);
    if (k > 0 && k < p.count) floor = fmaxf(floor, kth_largest(p.logits, p.count, k));
    const uint64_t key = p.options.noise_key(row);
    const float least_score = peak + temperature * gumbel(key, token);
    for (float beaten = -INFINITY;;) {
      Best best;
      for_each_logit(p.logits, p.count, [&](int id, float logit) {
        if (logit >= floor && logit > beaten && !(logit + temperature * kLargestGumbel < least_score))
          best.offer(logit + temperature * gumbel(key, id), id);
      });
      token = best.of_block().id(), beaten = p.logits(row, token);
      if (top_p >= 1 || beaten == peak) break;
      float above = 0, total = 0;
      for_each_logit(p.logits, p.count, [&](int, float logit) {
        const float mass = logit >= floor ? __expf((logit - peak) / temperature) : 0.0f;
        total += mass, above += logit > beaten ? mass : 0.0f;
      });
      above = block_sum(above), __syncthreads();
      if (above < top_p * block_sum(total)) break;
    }
  }
  if (threadIdx.x == 0) p.tokens[row] = token;
}

constexpr int kAdjustedIds = 4 * kVocabularyThreads;

// A block has only some ids of a row. It counts their occurrences, with a flag for those in the prompt.
__global__ void __launch_bounds__(kVocabularyThreads) adjust_kernel(const __grid_constant__ AdjustParams p) {
  constexpr uint32_t kInPrompt = 1u << 31;
  ptx::follow_previous_kernel();
  const int parts = ceil_div(p.count, kAdjustedIds), row = blockIdx.x / parts;
  const int first = blockIdx.x % parts * kAdjustedIds, own = least(p.count - first, kAdjustedIds);
  auto* counts = reinterpret_cast<uint32_t*>(ptx::dynamic_shared_memory());
  if (p.history.data) {
    for (int i = threadIdx.x; i < own; i += blockDim.x) counts[i] = 0;
    __syncthreads();
    const int prompt = p.prompt_lengths.data ? p.prompt_lengths.clamped(row) : 0;
    for (int at = threadIdx.x; at < p.history.columns; at += blockDim.x)
      if (const int i = p.history(row, at) - first; i >= 0 && i < own)
        at < prompt ? atomicOr(counts + i, kInPrompt) : atomicAdd(counts + i, 1u);
    __syncthreads();
  }
  const float repetition = p.repetition_penalty(row), presence = p.presence_penalty(row);
  const float frequency = p.frequency_penalty(row);
  for (int i = threadIdx.x; i < own; i += blockDim.x) {
    const int id = first + i;
    float logit = p.logits(row, id);
    if (p.bias.data) logit += p.bias(row, id);
    const uint32_t count = p.history.data ? counts[i] : 0, in_reply = count & ~kInPrompt;
    if (count) logit = logit > 0 ? logit / repetition : logit * repetition;
    if (in_reply) logit -= frequency * in_reply + presence;
    if (p.mask.data && !(p.mask.raw(row, id / 32) >> id % 32 & 1)) logit = -INFINITY;
    p.adjusted[int64_t{row} * p.count + id] = logit;
  }
}

__global__ void __launch_bounds__(kVocabularyThreads, 1) logprobs_kernel(const __grid_constant__ LogprobsParams p) {
  ptx::follow_previous_kernel();
  const int64_t row = blockIdx.x;
  const float peak = likeliest(p.logits, p.count).score();
  float total = 0;
  for_each_logit(p.logits, p.count, [&](int, float logit) { total += __expf(logit - peak); });
  const float log_total = logf(block_sum(total));
  for (int i = threadIdx.x; i <= p.k; i += blockDim.x) {
    const int id = i ? p.ranked_ids[row * p.k + i - 1] : p.tokens[row];
    p.ids[row * (p.k + 1) + i] = id;
    p.logprobs[row * (p.k + 1) + i] = id < 0 ? -INFINITY : p.logits(row, id) - peak - log_total;
  }
}

// A row that is long enough for the packed path of `for_each_logit` gets all threads.
Grid grid_for(int rows, int count) {
  const int threads = least(round_up(greatest(ceil_div(count, 4), 1), 32), kVocabularyThreads);
  return {.blocks = rows, .threads = threads, .shared_bytes = sizeof(VocabularyMemory), .overlaps = Arch::kClusters};
}

}  // namespace

void adjust_logits(const AdjustParams& p, Stream stream) {
  Grid grid = grid_for(p.rows, p.count);
  grid.blocks *= ceil_div(p.count, kAdjustedIds), grid.shared_bytes = kAdjustedIds * sizeof(uint32_t);
  if (p.count) launch_kernel<adjust_kernel>("sample", p, grid, stream);
}

void race(const RaceParams& p, Stream stream) {
  launch_kernel<race_kernel>("sample", p, grid_for(p.rows, p.count), stream);
}

void logprobs(const LogprobsParams& p, Stream stream) {
  launch_kernel<logprobs_kernel>("sample", p, grid_for(p.rows, p.count), stream);
}

}  // namespace nybble::NYBBLE_TIER
