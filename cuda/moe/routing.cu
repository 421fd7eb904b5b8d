// Choosing experts, sorting routes by them, and adding up their results.
#include "ptx/cluster.cuh"
#include "rows/rounding.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kRouteWarps = 4, kSortThreads = 1024, kSumThreads = 128;

// A bit for each group whose experts are eligible. Lane g scores group g.
NYBBLE_DEVICE uint32_t best_groups(const RouteParams& p, int lane, auto score) {
  if (p.groups == 1) return 1;
  const int size = p.experts / p.groups;
  float first = -INFINITY, second = -INFINITY;
#pragma unroll 1
  for (int e = lane * size; e < (lane + 1) * size && lane < p.groups; ++e) {
    const float own = fmaxf(score(e), -INFINITY);  // NaN ranks lowest
    second = fmaxf(second, fminf(first, own)), first = fmaxf(first, own);
  }
  const uint32_t own = ordered_bits(first + second);
  int better = 0;
#pragma unroll 1
  for (int group = 0; group < p.groups; ++group) {
    const uint32_t other = __shfl_sync(kAllLanes, own, group);
    better += other > own || (other == own && group < lane);
  }
  return __ballot_sync(kAllLanes, lane < p.groups && better < p.top_groups);
}

// A warp for each token. Lane j ends up with choice j. Groups, scales, a table and square roots need kGeneral.
template <bool kGeneral>
__global__ void __launch_bounds__(kRouteWarps * 32, 1) route_kernel(const __grid_constant__ RouteParams p) {
  ptx::follow_previous_kernel();
  const int token = blockIdx.x * kRouteWarps + own_warp(), lane = threadIdx.x % 32;
  if (token >= p.tokens) return;
  float peak = -INFINITY, total = 0;
  const bool is_root = kGeneral && p.sqrt_softplus, is_softmax = !p.sigmoid && !is_root;
  for (int e = lane; e < p.experts && is_softmax; e += 32) peak = fmaxf(peak, p.logits(token, e));
  peak = warp_max(peak);
  auto raw = [&](int e) {
    const float logit = p.logits(token, e);
    return is_root ? sqrtf(softplus(logit)) : p.sigmoid ? sigmoid(logit) : fast_exp(logit - peak);
  };
  for (int e = lane; e < p.experts && is_softmax; e += 32) total += raw(e);
  const float inverse = is_softmax ? 1 / warp_sum(total) : 1.0f;
  auto score = [&](int e) { return raw(e) * inverse + (p.bias.data ? p.bias(0, e) : 0.0f); };
  const uint32_t eligible = kGeneral ? best_groups(p, lane, score) : 1;
  auto rank = [&](int e) -> uint64_t {
    if (kGeneral && !(eligible >> e / (p.experts / p.groups) & 1)) return 0;
    const float key = p.bias.data ? raw(e) * inverse + p.bias(0, e) : p.logits(token, e);
    return uint64_t{ordered_bits(key)} << 32 | ~unsigned(e);
  };

  // A lane keeps the ranks of its first few experts, which usually are all.
  constexpr int kKept = 16;
  uint64_t kept[kKept], last = ~0ull;
#pragma unroll
  for (int i = 0; i < kKept; ++i) kept[i] = i * 32 + lane < p.experts ? rank(i * 32 + lane) : 0;
  int chosen = 0;
  const bool is_hashed = kGeneral && p.table.data;
  if (is_hashed && lane < p.top_k) chosen = p.hashed(0, token) < 0 ? -1 : p.table(p.hashed(0, token), lane);
  for (int j = 0; j < p.top_k && !is_hashed; ++j) {
    uint64_t best = 0;
    auto consider = [&](uint64_t other) { best = other < last && other > best ? other : best; };
#pragma unroll
    for (const uint64_t other : kept) consider(other);
    for (int e = kKept * 32 + lane; e < p.experts; e += 32) consider(rank(e));
    last = warp_max_key(best);
    if (lane == j) chosen = ~uint32_t(last);
  }
  const bool is_known = !kGeneral || chosen >= 0;
  const float weight = lane < p.top_k && is_known ? raw(chosen) * inverse : 0.0f, sum = warp_sum(weight);
  if (lane >= p.top_k) return;
  p.ids[int64_t{token} * p.top_k + lane] = chosen;
  const float scale = kGeneral && p.scales.data && is_known ? p.scales(0, chosen) : 1.0f;
  p.weights[int64_t{token} * p.top_k + lane] = (!p.renormalize ? weight : sum == 0 ? 0.0f : weight / sum) * scale;
}

// A block for each expert, and a last one for the routes that have none. Each reads all ids twice, from L2. That is
// little beside the GEMMs, and makes a stable sort of one launch with no scratch.
template <class Id, bool kContiguous>
__global__ void __launch_bounds__(kSortThreads) sort_kernel(const __grid_constant__ SortParams p) {
  ptx::follow_previous_kernel();
  const unsigned expert = blockIdx.x, warps = blockDim.x / 32, warp = own_warp(), lane = threadIdx.x % 32;
  const bool is_last = expert == p.ids.limit;
  const int span = round_up<int>(ceil_div<int>(p.routes, warps), 32), end = least<int>((warp + 1) * span, p.routes);
  constexpr int kBatch = 8;  // loads in flight, with no branch between them
  auto load = [&](unsigned (&ids)[kBatch], int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned route = first + 32 * i + lane, at = least<unsigned>(route, end - 1);
      const int64_t offset =
          kContiguous ? at : at / p.ids.columns * p.ids.row_stride + at % p.ids.columns * p.ids.column_stride;
      const auto id = least<Id>(static_cast<const Id*>(p.ids.data)[offset], p.ids.limit);
      ids[i] = route < end ? id : ~0u;
    }
  };

  unsigned lower = 0, equal = 0, ids[kBatch];
  for (int first = warp * span; first < end; first += 32 * kBatch) {
    load(ids, first);
#pragma unroll
    for (const unsigned id : ids) lower += id < expert, equal += id == expert;
  }
  auto* counts = reinterpret_cast<unsigned (*)[2]>(ptx::dynamic_shared_memory());
  lower = warp_sum_integer(lower), equal = warp_sum_integer(equal);
  if (lane == 0) counts[warp][0] = lower, counts[warp][1] = equal;
  __syncthreads();
  const unsigned offset = warp_sum_integer(lane < warps ? counts[lane][0] : 0);
  unsigned row = offset + warp_sum_integer(lane < warp ? counts[lane][1] : 0);
  if (threadIdx.x == 0) p.offsets[expert] = offset;

  for (int first = warp * span; first < end && equal; first += 32 * kBatch) {
    if (span > 32 * kBatch) load(ids, first);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned mask = __ballot_sync(kAllLanes, ids[i] == expert), route = first + 32 * i + lane;
      if (ids[i] == expert) {
        const int own_row = row + __popc(mask & ((1u << lane) - 1));
        p.sources[own_row] = is_last ? -1 : int(route / p.divisor);
        if (p.positions) p.positions[route] = is_last ? -1 : own_row;
      }
      row += __popc(mask);
    }
  }
}

// With kRegular, y is in aligned rows of 16 bits or E4M3 that are padded to 8 columns. The loads of a batch then have
// no branch between them, and are in flight together.
template <bool kRegular, bool kFp8 = false>
__global__ void __launch_bounds__(kSumThreads) combine_kernel(const __grid_constant__ CombineParams p) {
  constexpr int kBatch = kRegular ? 8 : 1;
  using Piece = Words<kFp8 ? 2 : 4>;
  ptx::follow_previous_kernel();
  const int parts = ceil_div(p.out.columns, kSumThreads * 8), top_k = p.positions.columns, lane = threadIdx.x % 32;
  const int token = blockIdx.x / parts, column = (blockIdx.x % parts * kSumThreads + threadIdx.x) * 8;
  Vec8 sum = {};
  for (int first = 0; first < top_k; first += kBatch) {
    const int j = first + lane % kBatch;
    int own_row = j < top_k ? p.positions(token, j) : -1;
    const float own_weight = j < top_k ? p.weights(token, j) : 0.0f;
    if (p.by_route && own_row >= 0) own_row = token * top_k + j;
    Piece pieces[kBatch] = {};
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = __shfl_sync(kAllLanes, own_row, i);
      const float weight = __shfl_sync(kAllLanes, own_weight, i);
      const bool counts = row >= 0 && column < p.out.columns;
      weights[i] = counts ? weight : 0.0f;
      if (kRegular && counts) pieces[i] = static_cast<const Piece*>(p.y.data)[(row * p.y.row_stride + column) / 8];
      if (kFp8 && counts) weights[i] *= p.y_scales[(row * p.y.row_stride + column) / 128];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      Vec8 y = {};
      if constexpr (kFp8) {
        y = e4m3_values(pieces[i]);
      } else if constexpr (kRegular) {
        y = Vec8::of(pieces[i], p.y.dtype);
      } else if (own_row >= 0) {
        y = Row(p.y, own_row, p.out.columns)[column];
      }
      sum = sum.plus(y, weights[i]);
    }
  }
  sum.store(p.out, token, column);
}

struct AddendLaunch : AddendParams {
  Strided sums;  // y as it was
};

__global__ void __launch_bounds__(kSumThreads) addend_kernel(const __grid_constant__ AddendLaunch p) {
  ptx::follow_previous_kernel();
  const int columns = p.y.columns, parts = ceil_div(columns, kSumThreads * 8);
  const int token = blockIdx.x / parts, column = (blockIdx.x % parts * kSumThreads + threadIdx.x) * 8;
  Vec8 sum = Row(p.sums, token, columns)[column];
  if (p.addend.data) sum = sum.plus(Row(p.addend, token, columns)[column]);
#pragma unroll 1
  for (int j = 0; j < p.ids.columns && p.biases.data; ++j)
    if (const int expert = p.ids(token, j); expert >= 0)
      sum = sum.plus(Row(p.biases, expert, columns)[column], p.weights(token, j));
  sum.store(p.y, token, column);
}

// A block for each token.
__global__ void __launch_bounds__(kSumThreads) sigmoid_gate_kernel(const __grid_constant__ GateParams p) {
  ptx::follow_previous_kernel();
  const int token = blockIdx.x;
  const Row x(p.x, token, p.x_columns), w(p.w, 0, p.x_columns), values(p.y, token, p.out.columns);
  float logit = 0;
  for (int column = threadIdx.x * 8; column < p.x_columns; column += kSumThreads * 8) logit += x[column].dot(w[column]);
  const float gate = sigmoid(p.has_w ? block_sum(logit) : p.x(token, 0));
  for (int column = threadIdx.x * 8; column < p.out.columns; column += kSumThreads * 8) {
    Vec8 y = values[column] * gate;
    if (p.addend.data) y = y.plus(Row(p.addend, token, p.out.columns)[column]);
    y.store(p.out, token, column);
  }
}

}  // namespace

void route(const RouteParams& p, Stream stream) {
  const Grid grid = {
      .blocks = ceil_div(p.tokens, kRouteWarps), .threads = kRouteWarps * 32, .overlaps = Arch::kClusters};
  if (p.groups > 1 || p.scales.data || p.table.data || p.sqrt_softplus)
    return launch_kernel<route_kernel<true>>("route", p, grid, stream);
  launch_kernel<route_kernel<false>>("route", p, grid, stream);
}

void moe_sort(const SortParams& p, Stream stream) {
  const int threads = least(round_up(greatest(ceil_div(p.routes, 8), 1), 32), kSortThreads);
  const Grid grid = {.blocks = p.ids.limit + 1, .threads = threads, .shared_bytes = 256, .overlaps = Arch::kClusters};
  auto launch = [&]<class Id>(Id) {
    if (p.ids.column_stride == 1 && p.ids.row_stride == p.ids.columns)
      return launch_kernel<sort_kernel<Id, true>>("moe_sort", p, grid, stream);
    launch_kernel<sort_kernel<Id, false>>("moe_sort", p, grid, stream);
  };
  p.ids.is_wide ? launch(uint64_t{}) : launch(uint32_t{});
}

void moe_combine(const CombineParams& p, Stream stream) {
  const int64_t blocks = int64_t{p.tokens} * ceil_div(p.out.columns, kSumThreads * 8);
  const Grid grid = {.blocks = blocks, .threads = kSumThreads, .overlaps = Arch::kClusters};
  if (p.y_scales) return launch_kernel<combine_kernel<true, true>>("moe_combine", p, grid, stream);
  if (p.y.dtype != Dtype::kFloat32 && p.y.is_aligned(p.by_route ? 0 : p.out.columns))
    return launch_kernel<combine_kernel<true>>("moe_combine", p, grid, stream);
  launch_kernel<combine_kernel<false>>("moe_combine", p, grid, stream);
}

void add_to_experts(const AddendParams& p, Stream stream) {
  const int64_t blocks = int64_t{p.tokens} * ceil_div(p.y.columns, kSumThreads * 8);
  const Grid grid = {.blocks = blocks, .threads = kSumThreads, .overlaps = Arch::kClusters};
  launch_kernel<addend_kernel>("moe", AddendLaunch{p, strided(p.y)}, grid, stream);
}

void sigmoid_gate(const GateParams& p, Stream stream) {
  const Grid grid = {.blocks = p.tokens, .threads = kSumThreads, .shared_bytes = 128, .overlaps = Arch::kClusters};
  launch_kernel<sigmoid_gate_kernel>("sigmoid_gate", p, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
