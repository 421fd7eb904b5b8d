// Drawing from ranked candidates, and keeping a drafter's recent tokens.
#include "activations.cuh"
#include "arch.cuh"
#include "ptx/cluster.cuh"
#include "runtime.cuh"
#include "sampling/noise.h"
#include "warp.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

// A warp for each row, which passes over the candidates 32 at a time.
__global__ void __launch_bounds__(32) draw_kernel(const __grid_constant__ SampleParams p) {
  ptx::follow_previous_kernel();
  const int row = blockIdx.x, lane = threadIdx.x;
  float* values = p.ranked.values + int64_t{row} * p.k;
  const int32_t *ids = p.ranked.ids + int64_t{row} * p.k, *places = p.ranked.places + int64_t{row} * p.k;
  const float temperature = p.options.temperature(row), top_p = p.options.top_p(row), peak = values[0];
  const float floor = temperature > 0 ? p.options.floor(row, peak) : -INFINITY;
  const uint64_t key = p.has_noise ? 0 : p.options.noise_key(row);
  // If the best logit is not finite, the row is either fully masked or broken, and no token can be drawn.
  auto is_drawable = [&](int i) { return i < p.k && values[i] > -INFINITY && !(values[i] < floor) && peak < INFINITY; };
  auto mass = [&](int i) {
    if (!is_drawable(i)) return 0.0f;
    return temperature > 0 ? (values[i] == peak ? 1.0f : expf((values[i] - peak) / temperature)) : i == 0;
  };
  float total = 0, before = 0, kept = 0;
  for (int i = lane; i < p.k; i += 32) total += mass(i);
  total = warp_sum(total);
  int count = 0;
  for (int i = lane; i - lane < p.k; i += 32) {
    const float own = mass(i), through = before + warp_prefix_sum(own, lane),
                lower = __shfl_up_sync(kAllLanes, through, 1);
    const bool is_within = i == 0 || (temperature > 0 && (top_p >= 1 || (lane ? lower : before) < top_p * total));
    const bool stays = is_drawable(i) && is_within;
    count += __popc(__ballot_sync(kAllLanes, stays)), kept += stays ? own : 0.0f;
    before = __shfl_sync(kAllLanes, through, 31);
  }
  kept = warp_sum(kept);

  uint64_t best = 0;
  for (int i = lane; i < p.k; i += 32) {
    const float probability = i < count ? mass(i) / kept : 0.0f;
    if (i < count) {
      float score = 0;
      if (!p.has_noise) {
        score = values[i] - peak + temperature * gumbel(key, ids[i]);
      } else if (const int64_t column = p.noise_index.data ? p.noise_index.raw(row, places[i]) : places[i];
                 column >= 0 && column < p.noise_columns) {
        score = probability / p.noise(row, column);
      }
      best = greatest(best, uint64_t{ordered_bits(score)} << 32 | ~unsigned(i));
    }
    values[i] = probability;
  }
  best = warp_max_key(best);
  if (lane == 0) p.tokens[row] = best ? ids[~uint32_t(best)] : -1;
}

// Moving each id to the end in turn leaves the last `size` distinct ones, in the order of their last appearances.
__global__ void __launch_bounds__(kMaxTail) tail_kernel(const __grid_constant__ TailParams p) {
  struct Shared {
    int counts[2][32], fresh[kMaxTail], tail[kMaxTail];
  }& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared_memory());
  ptx::follow_previous_kernel();
  const int thread = threadIdx.x, lane = thread % 32, warps = blockDim.x / 32,
            total = p.observed.columns + p.candidates.columns;
  int old = thread < p.size ? p.tail[thread] : -1;
  for (int first = 0; first == 0 || first < total; first += blockDim.x) {
    const int at = first + thread, count = least<int>(total - first, blockDim.x);
    const int64_t id = at >= total               ? -1
                       : at < p.observed.columns ? p.observed.raw(0, at)
                                                 : p.candidates.raw(0, at - p.observed.columns);
    const bool counts = id >= p.first_id && id - p.first_id < p.vocabulary && !p.base_mask[id - p.first_id];
    int own[2] = {old, counts ? int(id) : -1}, places[2], length = 0;
    shared.fresh[thread] = own[1], shared.tail[thread] = -1;
    __syncthreads();
    for (int i = 0; i < count; ++i) {
      if (shared.fresh[i] == own[0]) own[0] = -1;
      if (shared.fresh[i] == own[1] && i > thread) own[1] = -1;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned stay = __ballot_sync(kAllLanes, own[half] >= 0);
      places[half] = __popc(stay & ((1u << lane) - 1));
      if (lane == 0) shared.counts[half][thread / 32] = __popc(stay);
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned of_warp = lane < warps ? shared.counts[half][lane] : 0;
      places[half] += length + warp_sum_integer(lane < thread / 32 ? of_warp : 0);
      length += warp_sum_integer(of_warp);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (const int place = places[half] - greatest(length - p.size, 0); own[half] >= 0 && place >= 0)
        shared.tail[place] = own[half];
    __syncthreads();
    old = shared.tail[thread];
  }
  if (thread < p.size) p.tail[thread] = old, p.rows[thread] = old < 0 ? -1 : old - p.first_id;
}

}  // namespace

void sample(const SampleParams& p, Stream stream) {
  launch_kernel<draw_kernel>("sample", p, {.blocks = p.rows, .threads = 32, .overlaps = Arch::kClusters}, stream);
}

void update_tail(const TailParams& p, Stream stream) {
  launch_kernel<tail_kernel>("DraftVocabulary.update", p,
                             {1, round_up(p.size, 32), 256 + 8 * kMaxTail, 1, false, Arch::kClusters}, stream);
}

}  // namespace nybble::NYBBLE_TIER
