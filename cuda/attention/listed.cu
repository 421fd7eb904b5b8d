// A block has some query heads of one token, and one split of that token's list of keys. It gathers the keys, a tile at
// a time, into two stages of shared memory. A second kernel joins the splits of the tokens that needed several.
//
// The sums of 512 values would not fit a warp's registers, so the warps divide the columns. In the narrow form, four
// warps each score a quarter of the keys' columns for 16 heads, and add up their parts in shared memory. In the wide
// form, two warpgroups each score 64 heads in full.
#include "attention/listed.h"

#include "attention/softmax.cuh"
#include "ptx/convert.cuh"
#include "ptx/copy.cuh"
#include "rows/vec8.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

struct ListedLaunch : ListedParams {
  int split_count, filling_count, head_tiles;

  NYBBLE_DEVICE float* partial(int64_t row, int split) const {
    return partials + (row * split_count + split) * (value_dim + kPartialExtra);
  }

  // Eight outputs. As in paged_attention, they are rounded before the gate.
  NYBBLE_DEVICE void store(int row, int column, Vec8 sums) const {
    if (gate.data)
      sums = sums.rounded_to(y.dtype) * Row(gate, row, value_dim)[column].map([](float g) { return sigmoid(g); });
    sums.store(y, row, column);
  }
};

template <class Number, bool kIsWide, bool kMayBeFp8>
struct ListedConfig {
  using T = Number;
  static constexpr bool kWide = kIsWide, kFp8 = kMayBeFp8;
  static constexpr int kWarps = kWide ? 8 : 4, kHeads = kWide ? 64 : 16,
                       kKeys = kWide              ? 64
                               : Arch::kAsyncCopy ? 32
                                                  : 16;
  static constexpr int kBands = 1, kDim = kMaxMlaValueDim / (kWide ? 2 : 4);  // of a warp's sums
  static constexpr int kQueryBytes = kHeads * kMaxMlaDim * 2, kKeyBytes = kKeys * kMaxMlaDim * 2;
  static constexpr int kScoreBytes = kWide ? 0 : kWarps * kHeads * kKeys * 4;
  static constexpr int kBytes = kQueryBytes + 2 * kKeyBytes + kScoreBytes + 2 * kWarps;
};

// Eight E4M3 codes times a power of two. Under the type's own exponent, a code is off by a constant factor.
template <class T>
NYBBLE_DEVICE Words<4> dequantized_latents(Words<2> codes, float scale) {
  constexpr int kShift = T::kExponentBits - E4M3::kExponentBits;
  constexpr uint32_t kRebias = ((2 * T::kBias - E4M3::kBias) << T::kMantissaBits) * 0x10001;
  const uint32_t scales = T::pack(scale, scale);
  Words<4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t high = ptx::permute_bytes(codes.at[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
    pairs.at[i] = T::mul(T::mul((high & 0x80008000) | (high & 0x7f007f00) >> kShift, kRebias), scales);
  }
  return pairs;
}

// Of a key in global memory, or null.
struct Source {
  const uint8_t *key, *second;  // its value, or in FP8 its scales
};

// A lane's eighth of each 64 columns of a latent in FP8.
struct Fp8Row {
  int panels;  // of codes
  Words<2> codes[8], exponents;
  Words<4> turned;  // the 16-bit values after them
};

template <class C>
class ListedSplit {
  using T = typename C::T;
  using Scores = typename flash::Softmax<C>::Scores;
  using Queries = SharedMatrix<kMaxMlaDim, C::kHeads>;
  using Keys = SharedMatrix<kMaxMlaDim, C::kKeys>;
  using Found =
      std::conditional_t<C::kWide, uint64_t, uint32_t>;  // a byte for each warp, with a bit for each key that exists
  static constexpr int kPanels = kMaxMlaDim / 64;
  static constexpr int kWarpKeys = C::kKeys / C::kWarps, kLaneKeys = kWarpKeys / 4;  // eight lanes copy a key

 public:
  // Heads that share keys run together, and the last tokens, which see the most, start first.
  NYBBLE_DEVICE explicit ListedSplit(const ListedLaunch& p) : p_(p), lane_(threadIdx.x % 32), warp_(own_warp()) {
    const int of_token = blockIdx.x % (p.head_tiles * p.kv_heads), rest = blockIdx.x / (p.head_tiles * p.kv_heads);
    const int within_group = of_token % p.head_tiles * C::kHeads;
    token_ = p.tokens - 1 - rest % p.tokens, split_ = rest / p.tokens, kv_head_ = of_token / p.head_tiles;
    first_head_ = kv_head_ * p.group + within_group, heads_ = least(p.group - within_group, C::kHeads);
  }

  NYBBLE_DEVICE void run() {
    const int count = count_keys();
    const int wanted =
        greatest(ceil_div(count, p_.split_count), least(ceil_div(count, p_.filling_count), p_.kLongSplit));
    const int each = greatest(round_up(wanted, C::kKeys), 64), used = greatest(ceil_div(count, each), 1);
    if (split_ >= used) return;
    if (p_.options.sinks.data && split_ == 0) {
      auto sink = [&](int row) { return p_.options.sinks(0, first_head_ + least(own_row() + row, heads_ - 1)); };
      softmax_.start_from(sink, p_.scale);
    }
    end_ = least(split_ * each + each, count);
    if (count) attend(split_ * each);
    write(used);
  }

 private:
  NYBBLE_DEVICE Queries queries() const { return {ptx::dynamic_shared_memory(), lane_}; }
  NYBBLE_DEVICE Keys staged(int stage, int first_column = 0) const {
    return {queries().data + C::kQueryBytes + stage * C::kKeyBytes + first_column * C::kKeys * 2, lane_};
  }
  NYBBLE_DEVICE float4* score_parts() const { return reinterpret_cast<float4*>(staged(2).data); }
  NYBBLE_DEVICE Found& found(int stage) const {
    return reinterpret_cast<Found*>(staged(2).data + C::kScoreBytes)[stage];
  }

  // Calls visit(panel) for those of 64 columns that a row of this width has. They come in fours, padded with zeros,
  // since a branch for each would keep their loads from overlapping.
  NYBBLE_DEVICE static void for_panels(int columns, auto visit) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel % 4 == 0 && 64 * panel >= columns) break;
      visit(panel);
    }
  }

  NYBBLE_DEVICE int own_row() const { return C::kWide ? warp_ % 4 * 16 : 0; }
  NYBBLE_DEVICE int own_column(int tile) const {
    return C::kWide ? warp_ / 4 * C::kDim + 16 * tile : 64 * tile + (warp_ & 3) * 16;
  }

  // The paged part is padded to whole tiles, and the slots end with the last one in range.
  NYBBLE_DEVICE int count_keys() {
    if (p_.is_paged) {
      const int each = p_.requests.tokens;
      const Span span = p_.requests.is_ragged() ? Tiling<1>{p_.requests, 1, 0}.locate(token_)
                                                : p_.requests.span(token_ / each, token_ % each);
      const int later = __shfl_sync(kAllLanes, span.count - 1 - span.tile, 0);
      if (later < 0) return 0;
      request_ = span.sequence;
      const int visible = greatest(p_.lengths.clamped(request_) - later, 0);
      oldest_ = p_.options.oldest(visible), paged_ = __shfl_sync(kAllLanes, visible - oldest_, 0);
    }
    if (!p_.slots.columns) return paged_;
    float slots = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < p_.slots.columns; i += 32 * C::kWarps)
      slots = p_.slots(token_, i) < 0 ? slots : i + 1;
    slots = across_block(slots, [](float x) { return warp_max(x); });
    __syncthreads();
    return round_up(paged_, C::kKeys) + int(slots);
  }

  NYBBLE_DEVICE const ListedCache& cache_of(int first) const { return first < paged_ ? p_.paged : p_.slotted; }

  // Lane i loads the page or the slot of its warp's key i, a tile before that is copied. An int32 is checked only then,
  // so that nothing waits for it.
  NYBBLE_DEVICE void look_up(int first) {
    const int key = first + warp_ * kWarpKeys + lane_ % kWarpKeys;
    const bool is_paged = first < paged_;
    const Indices& list = is_paged ? p_.page_table : p_.slots;
    const int row = is_paged ? request_ : token_;
    const int column = is_paged ? int((oldest_ + key) / p_.paged.by_page) : key - round_up(paged_, C::kKeys);
    index_ = -1;
    if (key >= (is_paged ? least(paged_, end_) : end_)) return;
    if (list.is_wide) {
      index_ = list(row, column);
    } else {
      index_ = static_cast<const int32_t*>(list.data)[row * list.row_stride + column * list.column_stride];
    }
  }

  NYBBLE_DEVICE Source looked_up(int first) const {
    const ListedCache& cache = cache_of(first);
    const bool is_paged = first < paged_;
    if (unsigned(index_) >= (is_paged ? p_.page_table.limit : p_.slots.limit)) return {};
    const int place = is_paged ? oldest_ + first + warp_ * kWarpKeys + lane_ % kWarpKeys : index_;
    const int before = place / cache.by_page, page = is_paged ? index_ : before, row = place - before * cache.page_size;
    return {cache.keys(page, row, kv_head_),
            C::kFp8 ? cache.keys(page, 0, 0) + cache.scales_at + 8 * row : cache.values(page, row, kv_head_)};
  }

  NYBBLE_DEVICE uint16_t* place_of(int stage, int i) const {
    return staged(stage).at(warp_ * kWarpKeys + 4 * i + lane_ / 8, lane_ % 8 * 8);
  }

  // A row that does not exist arrives as zeros.
  NYBBLE_DEVICE void copy_row(uint16_t* to, const uint8_t* from, int columns, bool exists) const {
    const int own = exists ? columns - lane_ % 8 * 8 : 0;
    from += lane_ % 8 * 16;
    for_panels(columns,
               [&](int panel) { ptx::copy_piece(to + panel * 64 * C::kKeys, from + 128 * panel, 64 * panel < own); });
  }

  NYBBLE_DEVICE Fp8Row load_fp8(const ListedCache& cache, const uint8_t* row, const uint8_t* scales) const {
    Fp8Row own = {.panels = cache.fp8_columns / 64};
    if (!row) return own;
    const auto* codes = reinterpret_cast<const Words<2>*>(row);
#pragma unroll
    for (int panel = 0; panel < 8; ++panel)
      if (panel < own.panels) own.codes[panel] = codes[8 * panel + lane_ % 8];
    own.exponents = *reinterpret_cast<const Words<2>*>(scales);
    const Words<2>* turned = codes + 8 * own.panels + lane_ % 8 * 2;  // a page is aligned to only 8 bytes
    if (cache.fp8_columns + lane_ % 8 * 8 < p_.dim)
      own.turned = {turned[0].at[0], turned[0].at[1], turned[1].at[0], turned[1].at[1]};
    return own;
  }

  NYBBLE_DEVICE void store_fp8(uint16_t* to, const Fp8Row& own) const {
    for_panels(p_.dim, [&](int panel) {
      const float scale = E8M0::value(own.exponents.at[panel / 4 % 2] >> panel % 4 * 8 & 0xff);
      *reinterpret_cast<Words<4>*>(to + panel * 64 * C::kKeys) =
          panel == own.panels ? own.turned
          : panel < 8         ? dequantized_latents<T>(own.codes[panel % 8], scale)
                              : Words<4>{};
    });
  }

  // FP8 passes through registers. The narrow form has enough of them to keep it there until `land`.
  NYBBLE_DEVICE void request(int first, int stage) {
    const ListedCache& cache = cache_of(first);
    const Source own = looked_up(first);
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      auto shared = [&](const uint8_t* address) {
        return reinterpret_cast<const uint8_t*>(__shfl_sync(kAllLanes, uintptr_t(address), 4 * i + lane_ / 8));
      };
      const uint8_t* key = shared(own.key);
      if (!C::kFp8 || !cache.fp8_columns) {
        copy_row(place_of(stage, i), key, p_.dim, key);
      } else if constexpr (C::kWide) {
        store_fp8(place_of(stage, i), load_fp8(cache, key, shared(own.second)));
      } else {
        in_flight_[i] = load_fp8(cache, key, shared(own.second));
      }
      if (!C::kFp8 && p_.has_values)
        copy_row(place_of(stage, i) + kMaxAttentionDim * C::kKeys, shared(own.second), p_.value_dim, key);
    }
    const uint32_t bits = __ballot_sync(kAllLanes, own.key != nullptr);
    if (lane_ == 0) reinterpret_cast<uint8_t*>(&found(stage))[warp_] = bits;
    ptx::commit_pieces();
    look_up(first + C::kKeys);
  }

  NYBBLE_DEVICE void land(int first, int stage) const {
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i)
      if (C::kFp8 && !C::kWide && cache_of(first).fp8_columns) store_fp8(place_of(stage, i), in_flight_[i]);
  }

  NYBBLE_DEVICE void request_queries() const {
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < C::kHeads; row += 4 * C::kWarps) {
      const uint16_t *q = p_.q(0, token_, first_head_ + row), *rope = p_.q_rope(0, token_, first_head_ + row);
      for_panels(p_.dim, [&](int panel) {
        const int column = 64 * panel + lane_ % 8 * 8;
        const uint16_t* from = column < p_.q_dim ? q + column : rope + (column - p_.q_dim);
        ptx::copy_piece(queries().at(row, column), from, row < heads_ && column < p_.dim);
      });
    }
  }

  NYBBLE_DEVICE void score_wide(Scores& scores, const Keys& keys) const {
    auto& sums = reinterpret_cast<float (&)[C::kKeys / 8][4]>(scores);
    ptx::pin(sums);
#pragma unroll 1
    for (int panel = 0; panel < p_.dim; panel += 64) {
      const uint64_t a = queries().along_rows(0, panel), b = keys.along_rows(0, panel);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) ptx::wgmma_shared<T::kType>(sums, a + 2 * step, b + 2 * step, true);
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>(), ptx::pin(sums);
  }

  NYBBLE_DEVICE void score_narrow(Scores& scores, const Keys& keys) const {
    for_panels(p_.dim, [&](int panel) {
      Operand q, k;
      queries().load_a(q, 0, own_column(panel));
#pragma unroll
      for (int tile = 0; tile < C::kKeys / 16; ++tile)
        keys.load_b(k, 16 * tile, own_column(panel)), multiply_tile<T>(scores[0][tile], q, k);
    });
    constexpr int kQuads = C::kKeys / 8;
    auto part = [&](int warp, int quad) -> float4& { return score_parts()[(warp * kQuads + quad) * 32 + lane_]; };
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float* own = scores[0][quad / 2][quad % 2];
      part(warp_, quad) = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float4 sum = part(0, quad);
#pragma unroll
      for (int warp = 1; warp < C::kWarps; ++warp) {
        const float4 other = part(warp, quad);
        sum = {sum.x + other.x, sum.y + other.y, sum.z + other.z, sum.w + other.w};
      }
      float (&whole)[4] = scores[0][quad / 2][quad % 2];
      whole[0] = sum.x, whole[1] = sum.y, whole[2] = sum.z, whole[3] = sum.w;
    }
  }

  NYBBLE_DEVICE void gather_narrow(const Scores& weights, const Keys& values) {
    Operand w[C::kKeys / 16], v;
#pragma unroll
    for (int tile = 0; tile < C::kKeys / 16; ++tile) round_tile<T>(w[tile], weights[0][tile]);
#pragma unroll
    for (int panel = 0; panel < C::kDim / 16; ++panel) {
      if (panel % 4 == 0 && 64 * panel >= p_.value_dim) break;
#pragma unroll
      for (int tile = 0; tile < C::kKeys / 16; ++tile)
        values.load_b_transposed(v, 16 * tile, own_column(panel)), multiply_tile<T>(softmax_.out[0][panel], w[tile], v);
    }
  }

  NYBBLE_DEVICE void add_tile(int stage) {
    Scores scores = {};
    if constexpr (C::kWide) {
      score_wide(scores, staged(stage));
    } else {
      score_narrow(scores, staged(stage));
    }
    const Found bits = found(stage) >> (lane_ % 4 * 2 / kWarpKeys * 8 + lane_ % 4 * 2 % kWarpKeys);
    softmax_.mask(scores,
                  [&](int) { return [&](int key) { return bits >> (key / 8 * 64 / kWarpKeys + key % 8) & 1; }; });
    softmax_.weigh(scores, p_.scale);
    if constexpr (C::kWide) {
      softmax_.gather_together(scores, staged(stage, own_column(0)));
    } else {
      gather_narrow(scores, staged(stage, p_.has_values ? kMaxAttentionDim : 0));
    }
  }

  // The first turn only requests.
  NYBBLE_DEVICE void attend(int begin) {
    look_up(begin), request_queries();
#pragma unroll 1
    for (int next = begin, stage = 0; next < end_ + C::kKeys; next += C::kKeys, stage ^= 1) {
      if (next > begin) {
        ptx::wait_for_pieces<0>();
        if constexpr (C::kWide) ptx::fence_shared_for_copies();  // wgmma reads through the other proxy
        __syncthreads();
      }
      if (next < end_) request(next, stage);
      if (next > begin) add_tile(stage ^ 1);
      if (next < end_) land(next, stage);
    }
  }

  // A token's only split has its results. They pass through the queries' place, so that each lane stores 16 bytes.
  NYBBLE_DEVICE void write(int used) const {
    const int first_row = token_ * p_.kv_heads * p_.group + first_head_;
    if (C::kWide) __syncthreads();  // the other warpgroup may still be scoring
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int head = own_row() + 8 * lower + lane_ / 4;
      const float total = warp_sum(softmax_.totals[0][lower], 4), factor = total == 0 ? 0.0f : 1 / total;
      if (head >= heads_) continue;
      float* partial = p_.partial(first_row + head, split_);
      if (p_.split_count > 1 && own_column(0) + lane_ % 4 == 0)
        *reinterpret_cast<float4*>(partial + p_.value_dim) = {softmax_.peaks[0][lower], total, float(used), 0};
      auto for_pairs = [&](auto visit) {
#pragma unroll
        for (int j = 0; j < C::kDim / 8; ++j)
          visit(own_column(j / 2) + j % 2 * 8, softmax_.out[0][j / 2][j % 2] + 2 * lower);
      };
      if (used > 1) {
        for_pairs([&](int column, const float* sums) {
          if (column < p_.value_dim) reinterpret_cast<float2*>(partial + column)[lane_ % 4] = {sums[0], sums[1]};
        });
      } else {
        for_pairs([&](int column, const float* sums) {
          reinterpret_cast<uint32_t*>(queries().at(head, column))[lane_ % 4] =
              T::pack(sums[0] * factor, sums[1] * factor);
        });
      }
    }
    if (used > 1) return;
    __syncthreads();
#pragma unroll 1
    for (int head = warp_; head < heads_; head += C::kWarps) {
#pragma unroll 1
      for (int column = 8 * lane_; column < p_.value_dim; column += 256)
        p_.store(first_row + head, column, Vec8::of<T>(queries().at(head, column)));
    }
  }

  const ListedLaunch& p_;
  int lane_, warp_, token_, split_, kv_head_, first_head_, heads_;
  int request_ = 0, oldest_ = 0, paged_ = 0;  // the token sees so many keys of its request, from the oldest on
  int end_;                                   // of this split, in the list
  int index_;                                 // from `look_up`
  Fp8Row in_flight_[kLaneKeys];
  flash::Softmax<C> softmax_;
};

template <class C>
__global__ void __launch_bounds__(32 * C::kWarps, C::kWide ? 1 : 2)
    listed_kernel(const __grid_constant__ ListedLaunch p) {
  ptx::follow_previous_kernel();
  ListedSplit<C>(p).run();
}

constexpr int kListJoiners = ListedParams::kMostSplits;
static_assert(8 * kListJoiners >= kMaxMlaValueDim);

// A block has one row. Each thread weighs one split, and then sums eight columns of all.
__global__ void __launch_bounds__(kListJoiners) listed_join_kernel(const __grid_constant__ ListedLaunch p) {
  ptx::follow_previous_kernel();
  const int row = blockIdx.x, column = 8 * threadIdx.x, used = p.partial(row, 0)[p.value_dim + 2];
  if (used == 1) return;
  float2 own = {-INFINITY, 0};
  if (threadIdx.x < used) own = *reinterpret_cast<const float2*>(p.partial(row, threadIdx.x) + p.value_dim);
  const float peak = across_block(own.x, [](float x) { return warp_max(x); }, -INFINITY);
  auto* weights = reinterpret_cast<float2*>(ptx::dynamic_shared_memory() + 128);
  const float weight = own.y == 0 ? 0.0f : fast_exp((own.x - peak) * p.scale);
  weights[threadIdx.x] = {weight, weight * own.y};
  __syncthreads();
  if (column >= p.value_dim) return;
  Vec8 sum = {};
  float total = 0;
#pragma unroll 8
  for (int split = 0; split < used; ++split)
    sum = sum.plus(Vec8::of(p.partial(row, split) + column), weights[split].x), total += weights[split].y;
  p.store(row, column, sum * (total == 0 ? 0.0f : 1 / total));
}

template <class C>
void launch_listed(const ListedParams& params, Stream stream) {
  const ListedLaunch p = {params, params.splits(), params.filling_splits(), ceil_div(params.group, C::kHeads)};
  const int64_t heads = int64_t{p.tokens} * p.kv_heads;
  const Grid splits = {.blocks = heads * p.head_tiles * p.split_count,
                       .threads = 32 * C::kWarps,
                       .shared_bytes = C::kBytes,
                       .overlaps = Arch::kClusters};
  launch_kernel<listed_kernel<C>>("listed_attention", p, splits, stream);
  const Grid rows = {.blocks = heads * p.group,
                     .threads = kListJoiners,
                     .shared_bytes = 128 + 8 * kListJoiners,
                     .overlaps = Arch::kClusters};
  if (p.split_count > 1) launch_kernel<listed_join_kernel>("listed_attention", p, rows, stream);
}

}  // namespace

void listed_attention(const ListedParams& p, Stream stream) {
  visit_operands(p.is_paged ? "mla_attention" : "sparse_attention", p.y.dtype, [&]<class T>(T) {
    if constexpr (Arch::kWgmma) {
      if (p.is_wide()) return launch_listed<ListedConfig<T, true, true>>(p, stream);
    }
    if (p.paged.fp8_columns || p.slotted.fp8_columns) return launch_listed<ListedConfig<T, false, true>>(p, stream);
    launch_listed<ListedConfig<T, false, false>>(p, stream);
  });
}

}  // namespace nybble::NYBBLE_TIER
