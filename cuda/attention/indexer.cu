// For each query, the k groups of keys with the highest sum over heads of weight * relu(q . key).
//
// One kernel writes the scores. A warp has one query, whose heads are the columns of its MMAs, and reads the keys from
// global memory straight into their fragments. Neighboring warps have neighboring queries, and so share the keys in L1.
// A second kernel gives each query a block, which finds the k-th score a byte at a time and lists the groups that reach
// it. Neither scores a query that sees no more than k groups.
#include "formats/tiles.cuh"
#include "rows/vec8.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

struct Round : SelectKeysParams {
  int first_token, count, splits;
  Divisor by_page, by_rows;

  NYBBLE_DEVICE int start_of(int request) const {
    return offsets.data ? offsets.clamped(request) : request * (tokens / requests);
  }
};

// One token of a round, and what it sees. All lanes of a warp make it together.
struct Query {
  const Round& p;
  int token, request = 0, length = 0, groups = 0;
  uint32_t* scores;

  NYBBLE_DEVICE Query(const Round& p, int row)
      : p(p), token(p.first_token + row), scores(p.scores + int64_t{row} * p.most_groups()) {
    for (int first = 1, lane = threadIdx.x % 32; first < p.requests; first += 32)
      request += __popc(__ballot_sync(kAllLanes, first + lane < p.requests && p.start_of(first + lane) <= token));
    if (!p.requests || token < p.start_of(request) || token >= p.start_of(request + 1)) return;
    length = greatest(p.lengths.clamped(request) - (p.start_of(request + 1) - 1 - token), 0);
    groups = length / p.ratio;
  }

  NYBBLE_DEVICE int page_at(int position) const { return p.pages(request, position / p.by_page); }
  NYBBLE_DEVICE int page_of(int group) const { return page_at((group + 1) * p.ratio - 1); }
  NYBBLE_DEVICE int row_of(int group) const { return group - group / p.by_rows * p.page_rows; }

  NYBBLE_DEVICE int token_slot(int position) const {
    const int page = page_at(position);
    return page < 0 ? -1 : page * p.page_size + int(position - position / p.by_page * p.page_size);
  }
  NYBBLE_DEVICE int group_slot(int group) const {
    const int page = page_of(group);
    return page < 0 ? -1 : page * p.page_rows + row_of(group);
  }
};

template <class Number, int kDim>
struct ScoreConfig {
  using T = Number;
  static constexpr int kKeyTiles = Arch::kVolta || kDim > 128 ? 1 : 2, kStepKeys = 16 * kKeyTiles, kPieces = kDim / 32;
};

constexpr int kMostScorers = 8, kLeastSplitKeys = 64, kResidentWarps = 2048;

// Eight heads of a query. A lane reads only what it wrote, so this is room for registers that a loop can index.
//
// A dot product may take its dimensions in any order. So of every 32, lane c of a quad has 8c to 8c + 7 in both
// operands, and loads them as one piece.
template <class C>
struct HeadTile {
  Words<4> pieces[C::kPieces][32];
  float2 weights[32];
};

template <class C>
NYBBLE_DEVICE void stage_query(HeadTile<C>* tiles, const Query& query, int lane) {
  const Round& p = query.p;
  auto weight = [&](int head) { return head >= p.heads ? 0.0f : p.weights.data ? p.weights(query.token, head) : 1.0f; };
#pragma unroll 1
  for (int first = 0; first < p.heads; first += 8) {
    const Row q(p.q, query.token * p.heads + least(first + lane / 4, p.heads - 1), p.dim);
#pragma unroll
    for (int i = 0; i < C::kPieces; ++i)
      tiles[first / 8].pieces[i][lane] = q[32 * i + lane % 4 * 8].template pairs<typename C::T>();
    tiles[first / 8].weights[lane] = {weight(first + lane % 4 * 2), weight(first + lane % 4 * 2 + 1)};
  }
}

template <class C>
NYBBLE_DEVICE void score_step(const HeadTile<C>* tiles, const Query& query, int first, int lane) {
  const Round& p = query.p;
  Words<4> keys[2 * C::kKeyTiles][C::kPieces];
  int pages[2 * C::kKeyTiles];
  auto group = [&](int j) { return first + 8 * j + lane / 4; };
#pragma unroll
  for (int j = 0; j < 2 * C::kKeyTiles; ++j) pages[j] = group(j) < query.groups ? query.page_of(group(j)) : -1;
#pragma unroll
  for (int j = 0; j < 2 * C::kKeyTiles; ++j) {
    const uint16_t* key = p.keys(greatest(pages[j], 0), query.row_of(group(j)), 0);
#pragma unroll
    for (int i = 0, column = lane % 4 * 8; i < C::kPieces; ++i, column += 32)
      keys[j][i] = pages[j] >= 0 && column < p.dim ? *reinterpret_cast<const Words<4>*>(key + column) : Words<4>{};
  }

  float scores[2 * C::kKeyTiles] = {};
#pragma unroll 1
  for (const HeadTile<C>* tile = tiles; tile < tiles + ceil_div(p.heads, 8); ++tile) {
    float sums[C::kKeyTiles][4] = {};
#pragma unroll
    for (int i = 0; i < C::kPieces; ++i) {
      if (32 * i >= p.dim) break;
      const Words<4> q = tile->pieces[i][lane];
#pragma unroll
      for (int step = 0; step < 2 * C::kKeyTiles; ++step) {
        const int t = step % C::kKeyTiles, at = step / C::kKeyTiles * 2;
        const Words<4>&upper = keys[2 * t][i], &lower = keys[2 * t + 1][i];
        const Operand a = {upper.at[at], lower.at[at], upper.at[at + 1], lower.at[at + 1]};
        ptx::mma<C::T::kType>(sums[t], a, q.at[at], q.at[at + 1]);
      }
    }
    const float2 weights = tile->weights[lane];
#pragma unroll
    for (int j = 0; j < 2 * C::kKeyTiles; ++j) {
      const float* pair = sums[j / 2] + j % 2 * 2;
      scores[j] = fmaf(fmaxf(pair[1], 0.0f), weights.y, fmaf(fmaxf(pair[0], 0.0f), weights.x, scores[j]));
    }
  }
#pragma unroll
  for (int j = 0; j < 2 * C::kKeyTiles; ++j) {
    const float score = warp_sum(scores[j], 4);
    if (lane % 4 == 0 && group(j) < query.groups) query.scores[group(j)] = pages[j] < 0 ? 0 : ordered_bits(score);
  }
}

template <class C>
__global__ void __launch_bounds__(32 * kMostScorers, 1) score_kernel(const __grid_constant__ Round p) {
  ptx::follow_previous_kernel();
  const int lane = threadIdx.x % 32, warp = own_warp(), job = blockIdx.x * (blockDim.x / 32) + warp;
  const int split = job / p.count;
  const Query query(p, job % p.count);
  if (split >= p.splits || query.groups <= p.k || split * C::kStepKeys >= query.groups) return;
  HeadTile<C>* tiles = reinterpret_cast<HeadTile<C>*>(ptx::dynamic_shared_memory()) + warp * ceil_div(p.heads, 8);
  stage_query(tiles, query, lane);
#pragma unroll 1
  for (int first = split * C::kStepKeys; first < query.groups; first += p.splits * C::kStepKeys)
    score_step(tiles, query, first, lane);
}

constexpr int kMostSelectors = 1024, kBins = 256;

struct Counts {
  uint32_t bins[4][kBins];  // for each byte of a score
  uint32_t above[32], equal[32];
};

// The k-th highest score, and how many of the groups that have just that score are kept.
struct Threshold {
  uint32_t score, ties;
};

NYBBLE_DEVICE Threshold find_threshold(Counts& counts, const Query& query, int lane) {
  for (int i = threadIdx.x; i < 4 * kBins; i += blockDim.x) counts.bins[i / kBins][i % kBins] = 0;
  __syncthreads();
  Threshold found = {0, uint32_t(query.p.k)};
#pragma unroll 1
  for (int byte = 3; byte >= 0; --byte) {
    uint32_t* bins = counts.bins[byte];
#pragma unroll 4
    for (int group = threadIdx.x; group < query.groups; group += blockDim.x)
      if (const uint32_t high = query.scores[group] >> 8 * byte; high >> 8 == found.score)
        atomicAdd(bins + (kBins - 1 - high % kBins), 1u);
    __syncthreads();

    // Every warp works out the same. A lane has eight bins, of which the first has the highest scores.
    const uint32_t* own = bins + 8 * lane;
    uint32_t sum = 0, higher_bins = 0, higher_groups = 0;
    for (int i = 0; i < 8; ++i) sum += own[i];
    sum = warp_prefix_sum(sum, lane) - sum;
    for (int i = 0; i < 8; ++i)
      if ((sum += own[i]) < found.ties) ++higher_bins, higher_groups += own[i];
    found = {found.score << 8 | (kBins - 1 - warp_sum_integer(higher_bins)),
             found.ties - warp_sum_integer(higher_groups)};
  }
  return found;
}

// Calls keep(place, group) for the best k. Each warp has a run of groups, and first counts those that it keeps.
NYBBLE_DEVICE void list_best(const Query& query, auto keep) {
  Counts& counts = *reinterpret_cast<Counts*>(ptx::dynamic_shared_memory());
  const int lane = threadIdx.x % 32, warp = own_warp();
  const auto [threshold, ties] = find_threshold(counts, query, lane);
  const int each = 32 * ceil_div<int>(query.groups, blockDim.x), begin = warp * each;
  const int end = least(begin + each, query.groups);
  uint32_t above = 0, equal = 0;
#pragma unroll 4
  for (int group = begin + lane; group < end; group += 32)
    above += query.scores[group] > threshold, equal += query.scores[group] == threshold;
  counts.above[warp] = warp_sum_integer(above), counts.equal[warp] = warp_sum_integer(equal);
  __syncthreads();
  above = warp_sum_integer(lane < warp ? counts.above[lane] : 0);
  equal = warp_sum_integer(lane < warp ? counts.equal[lane] : 0);
  for (int group = begin + lane; group - lane < end; group += 32) {
    const uint32_t score = group < end ? query.scores[group] : 0, lower_lanes = (1u << lane) - 1;
    const bool is_above = score > threshold, is_equal = group < end && score == threshold;
    const uint32_t aboves = __ballot_sync(kAllLanes, is_above), equals = __ballot_sync(kAllLanes, is_equal);
    const uint32_t earlier_ties = equal + __popc(equals & lower_lanes);
    if (is_above || (is_equal && earlier_ties < ties))
      keep(above + __popc(aboves & lower_lanes) + least(earlier_ties, ties), group);
    above += __popc(aboves), equal += __popc(equals);
  }
}

__global__ void __launch_bounds__(kMostSelectors, 1) select_kernel(const __grid_constant__ Round p) {
  ptx::follow_previous_kernel();
  const Query query(p, blockIdx.x);
  int32_t* slots = p.slots + int64_t{query.token} * p.columns;
  const int width = p.selected == SlotsOf::kGroups ? 1 : p.ratio, kept = least(query.groups, p.k) * width;
  auto slot = [&](int i) { return p.selected == SlotsOf::kGroups ? query.group_slot(i) : query.token_slot(i); };
  if (query.groups > p.k) {
    list_best(query, [&](int place, int group) {
      for (int i = 0; i < width; ++i) slots[place * width + i] = slot(group * width + i);
    });
  } else {
    for (int i = threadIdx.x; i < kept; i += blockDim.x) slots[i] = slot(i);
  }
  const int tail = query.groups * p.ratio, end = p.selected == SlotsOf::kTokensAndTail ? query.length : 0;
  for (int i = threadIdx.x; kept + i < p.columns; i += blockDim.x)
    slots[kept + i] = tail + i < end ? slot(tail + i) : -1;
}

template <class C>
void score(Round p, Stream stream) {
  const int bytes = ceil_div(p.heads, 8) * sizeof(HeadTile<C>), warps = least(Arch::kSharedBytes / bytes, kMostScorers);
  p.splits = least(ceil_div(kResidentWarps, p.count), ceil_div(p.most_groups(), kLeastSplitKeys));
  const Grid grid = {.blocks = ceil_div(p.count * p.splits, warps),
                     .threads = 32 * warps,
                     .shared_bytes = warps * bytes,
                     .overlaps = Arch::kClusters};
  launch_kernel<score_kernel<C>>("select_keys", p, grid, stream);
}

}  // namespace

void select_keys(const SelectKeysParams& params, Stream stream) {
  Round p = {params, 0, 0, 0, Divisor(params.page_size), Divisor(params.page_rows)};
  for (; p.first_token < p.tokens; p.first_token += p.count) {
    p.count = least(p.round_tokens(), p.tokens - p.first_token);
    if (p.has_choice())
      visit_operands("select_keys", p.q.dtype, [&]<class T>(T) {
        p.dim <= 128 ? score<ScoreConfig<T, 128>>(p, stream) : score<ScoreConfig<T, kMaxIndexerDim>>(p, stream);
      });
    const int threads = least(round_up(p.most_groups() / 4 + 1, 32), p.count > 256 ? 256 : kMostSelectors);
    const Grid grid = {
        .blocks = p.count, .threads = threads, .shared_bytes = sizeof(Counts), .overlaps = Arch::kClusters};
    launch_kernel<select_kernel>("select_keys", p, grid, stream);
  }
}

}  // namespace nybble::NYBBLE_TIER
