// Attention over a split of one KV head, for up to eight queries that share it: a group of heads, of one token or of
// several drafts.
//
// The sequence is cut into KV tiles (pages.cuh), and tile i belongs to split i % splits. So the work is even at every
// length, and a block reads only rows that it wrote itself or that an earlier launch wrote. Where a KV head has several
// passes, each writes the same values. Tiles come through the ring like weights, newest first, and the step's own rows
// are patched into their tiles where those land.
//
// A round covers up to 128 tokens. First a warp scores 16 tokens against all queries; then a warp owns 16 output
// dimensions for all tokens, so that no sum crosses warps. The merge phase joins the splits. Rounds end at fixed tiles
// and a masked token adds exactly zero, so the drafts after a token change none of its bits.
#pragma once

#include "megakernel/consumer.cuh"
#include "megakernel/pages.cuh"
#include "megakernel/rotary.cuh"
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

static_assert(kMaxHeadDim <= kWarps * 16 && kRoundTokens <= kWarps * 16);
static_assert(kMaxTokens <= 16, "a token and its drafts lie in two tiles at most");

constexpr int kQueryStride = kQueryBytes / 2 / kMaxGroup;  // the padding spreads the heads over the banks

// The warps after those for the queries append keys and values, in pairs.
template <class V>
constexpr int kAppenders = least(2 * V::kTokens, kWarps - kMaxGroup);

template <class V>
struct Split {
  int pool, group;         // of query heads, within the layer
  int number;              // among the splits of that group
  int token;               // the first of the step whose queries it has, and the index of its sequence
  int appended, position;  // the step has so many tokens of the sequence, from this position on
  int tiles;               // 0 until the sequence reaches this split
  int newest;              // tile
  int first_round;         // its tiles

  NYBBLE_DEVICE static int oldest_token(const Attention& p, int position) {
    return V::kOptions && p.window ? greatest(position + 1 - p.window, 0) : 0;
  }

  // A block's passes take splits that lie far apart, since a short sequence reaches only the first few.
  NYBBLE_DEVICE Split(const Launch& launch, const Task& task, int item, int step)
      : pool(V::kOptions || V::kSeveral ? task.pool : 0) {
    const Attention& p = task.attention;
    const int pair = V::kSeveral ? small_quotient(item, p.passes) : item,
              pass = V::kSeveral ? item - pair * p.passes : 0;
    group = small_quotient(pair, p.splits), number = pair - group * p.splits, token = pass * p.pass_tokens;
    if constexpr (V::kSeveral) {
      number += small_quotient(pass * p.splits, p.passes);
      if (number >= p.splits) number -= p.splits;
    }
    appended = has_drafts<V>(launch) ? task.tokens : 1;
    position = position_of<V>(launch, step, has_drafts<V>(launch) ? 0 : token);

    const int tile_shift = launch.pages[0].tile_shift;
    tiles = (((position + appended - 1) >> tile_shift) - number + p.splits) / p.splits;
    newest = number + (tiles - 1) * p.splits;
    first_round = tiles - small_quotient(tiles - 1, p.round_tiles) * p.round_tiles;
    if (V::kOptions && p.window && tiles) tiles = (newest - (oldest_token(p, position) >> tile_shift)) / p.splits + 1;
  }

  NYBBLE_DEVICE int kv_head(const Attention& p) const { return small_quotient(group, p.groups_per_kv_head); }
  NYBBLE_DEVICE int first_row(const Attention& p, bool is_value) const {
    return (is_value ? p.value_row : p.key_row) + kv_head(p) * kPageTokens;
  }
};

// One of the eight of a pass.
template <class V>
struct Query {
  int token, head;  // of the step, and of the group
  bool exists;

  NYBBLE_DEVICE Query(const Task& task, const Split<V>& split, int index) {
    const Attention& p = task.attention;
    const int later = V::kSeveral ? small_quotient(index, p.group) : 0;
    head = index - later * p.group;
    exists = V::kSeveral ? later < p.pass_tokens && split.token + later < task.tokens : index < p.group;
    token = split.token + (exists ? later : 0);
  }
};

// The page table is read before waiting for a free slot, which hides its latency.
template <class V>
NYBBLE_DEVICE void feed_attention(RingWriter& ring, const Task& task, const MappedLaunch& launch, int step) {
  const Attention& p = task.attention;
  for (int i = 0; i < task.range.count; ++i) {
    const Split<V> split(launch, task, task.range.first + i, step);
    const int key_row = split.first_row(p, false);
    ring.for_own(2 * split.tiles, [&](int half) {
      const int position = (split.newest - (half >> 1) * p.splits) << launch.pages[0].tile_shift;
      const int row =
          pool_row(launch, split.pool, split.token, key_row + (half & 1) * (p.value_row - p.key_row), position);
      ring.make_room(task.queue);
      copy_tile(launch, split.pool, row, ring.target(), ring.landed());
    });
  }
}

// One warp receives a head of a token, normalizes and rotates it, and calls store(dimension, 16 bits).
template <class V>
NYBBLE_DEVICE void receive_head(const Consumer& self, const Task& task, int token, int offset, const float* norm,
                                int rotating_pairs, auto store) {
  const Attention& p = task.attention;
  const Options& options = self.launch.options;
  const int position = position_of<V>(self.launch, self.step, token);
  const double* turns = p.turns + (V::kOptions && self.launch.sequences[token].is_long ? rotating_pairs : 0);
  HeadRotation rotation(p, norm, turns, rotating_pairs, position, self.lane);
  if constexpr (V::kOptions) {
    const bool is_tempered = options.temperature && self.warp < kMaxGroup;
    rotation.scale(p.rotary_scale,
                   is_tempered ? query_factor(options.temperature, options.temperature_period, position) : 1.0f);
  }
  TaggedLoad<1> in[2 * HeadRotation::kPairs];
#pragma unroll
  for (int i = 0; i < 2 * HeadRotation::kPairs; ++i)
    in[i] = self.exchange(token).expect<1>(task.input, offset + rotation.dimension(i), rotation.holds(i));
  self.exchange().await(in);
  rotation.apply([&](int i) { return in[i][0]; }, store);
}

// Brings one query into shared memory; or the key or value of the sequence's new token `later` into its tile, if this
// split has that. Returns whether it wrote to the cache.
template <class V>
NYBBLE_DEVICE bool receive_row(const Consumer& self, const Task& task, const Split<V>& split, int later) {
  const Attention& p = task.attention;
  const Pages& pages = self.launch.pages[split.pool];
  const Query<V> query(task, split, self.warp);
  const bool is_query = self.warp < kMaxGroup, is_value = !is_query && self.warp % 2;
  const int position = split.position + later, age = (position >> pages.tile_shift) != split.newest;
  const bool has_tile = (position >> pages.tile_shift) == split.newest - (V::kSeveral ? age * p.splits : 0);
  if (!in_any_lane(is_query ? query.exists : later < split.appended && has_tile)) return false;

  int token = query.token, offset = (split.group * p.group + query.head) * p.query_stride, swizzle = 0, panel_gap = 0;
  uint8_t* near = input_memory() + self.warp * 2 * kQueryStride;
  uint16_t* far = nullptr;
  if (!is_query) {
    const Slot slot = self.ring.peek((V::kSeveral ? 2 * age : 0) + is_value);
    const int tokens = 1 << pages.tile_shift, row = position & (tokens - 1);
    const int in_pool = pool_row(self.launch, split.pool, split.token, split.first_row(p, is_value), position);
    far = pages.pool + int64_t{in_pool} * p.head_dim;
    self.ring.wait_until_full(slot);
    // The rows after the last token get a probability of zero, but 0 x NaN is NaN.
    for (int unused = row + 1 + self.lane / 8; is_value && later + 1 == split.appended && unused < tokens;
         unused += 4) {
#pragma unroll 1
      for (int column = self.lane % 8 * 8; column < p.head_dim; column += kPanelColumns)
        *reinterpret_cast<uint4*>(self.ring.data(slot) + tile_offset(pages, unused, column)) = {};
    }
    token = has_drafts<V>(self.launch) ? later : split.token;
    offset = (is_value ? p.value_offset : p.key_offset) + split.kv_head(p) * p.head_dim;
    near = self.ring.data(slot) + row * kPanelRowBytes;
    swizzle = row % 8 * 16, panel_gap = (tokens - 1) * kPanelRowBytes;
  }
  const float* norm = is_query ? p.query_norm : is_value ? nullptr : p.key_norm;
  receive_head<V>(
      self, task, token, offset, norm, is_value ? 0 : p.rotating_pairs, [&](unsigned dimension, uint16_t bits) {
        if (far) far[dimension] = bits;
        // A draft's NaN must not reach the tokens before it. If it is accepted, its own logits have one anyway.
        if (V::kSeveral && is_value && later && (bits & 0x7f80) == 0x7f80) bits = 0;
        *reinterpret_cast<uint16_t*>(near + (2 * dimension ^ swizzle) + dimension / kPanelColumns * panel_gap) = bits;
      });
  if (far) ptx::fence_shared_for_copies();
  return !is_query;
}

// Returns whether this warp wrote to the cache.
template <class V>
NYBBLE_DEVICE bool receive_tokens(const Consumer& self, const Task& task, const Split<V>& split) {
  constexpr int kPairs = kAppenders<V> / 2;
  const bool is_query = self.warp < kMaxGroup;
  if (!is_query && self.warp < kWarps - kAppenders<V>) return false;
  bool wrote = false;
#pragma unroll 1
  for (int first = 0; first < (is_query ? 1 : V::kTokens); first += kPairs)
    wrote |= receive_row(self, task, split, first + (kWarps - 1 - self.warp) / 2 % kPairs);
  return wrote;
}

// This lane's offset for ldmatrix, in 16 tokens x 16 dimensions of a KV tile.
NYBBLE_DEVICE int fragment_offset(const Consumer& self, int token, int column) {
  return tile_offset(self.launch.pages[0], token + self.lane % 16, column + self.lane / 16 * 8);
}

// scores[query][token] for this warp's 16 tokens of the round. They are those from `first` on in their tile, and from
// `start` on in the sequence.
template <class V>
NYBBLE_DEVICE void score_tokens(const Consumer& self, const Task& task, const Split<V>& split, const uint8_t* keys,
                                int first, int start) {
  const Attention& p = task.attention;
  const int g = self.lane / 4, c = self.lane % 4, own = fragment_offset(self, first, 0);
  const auto* query = reinterpret_cast<const uint32_t*>(input_memory()) + g * kQueryStride / 2 + c;
  float sums[2][4] = {};
  auto accumulate = [&](float (&sum)[4], unsigned i) {
    uint32_t a[4];
    ptx::load_matrices(a, keys + (own ^ i % 4 * 32) + (i / 4 * kPanelRowBytes << self.launch.pages[0].tile_shift));
    ptx::mma<Arch::kNative>(sum, a, query[i * 8], query[i * 8 + 4]);
  };
  const int steps = p.head_dim / 16;
#pragma unroll 2
  for (int i = 0; i + 1 < steps; i += 2) accumulate(sums[0], i), accumulate(sums[1], i + 1);
  if (steps % 2) accumulate(sums[0], steps - 1);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = g + i / 2 * 8, index = 2 * c + i % 2;
    const int position = position_of<V>(self.launch, self.step, Query<V>(task, split, index).token);
    const bool sees = start + token <= position && (!V::kOptions || start + token >= split.oldest_token(p, position));
    const float sum = sums[0][i] + sums[1][i];
    const float capped = V::kOptions && p.tanh_scale ? fast_tanh(sum * p.tanh_scale) : sum;
    control().scores[index][self.warp * 16 + token] = sees ? capped * p.scale : -INFINITY;
  }
}

// The running softmax of query lane / 4, for 16 output dimensions.
struct RunningSoftmax {
  // The peak starts finite, since a round may have no token that the query sees.
  float peak = -0x1p127f, total = 0, out[2][4] = {};

  // `values(t)` is tile t's address for ldmatrix.
  template <class Values>
  NYBBLE_DEVICE void add_round(int lane, int tiles, Values values) {
    const auto* scores = reinterpret_cast<const float2*>(control().scores[lane / 4]) + lane % 4;
    float highest = peak;
#pragma unroll 2
    for (int t = 0; t < tiles; ++t) {
      const float2 low = scores[t * 8], high = scores[t * 8 + 4];
      highest = fmaxf(highest, fmaxf(fmaxf(low.x, low.y), fmaxf(high.x, high.y)));
    }
    highest = exchangeable(warp_max(highest, 4));  // the merge must see exactly the value that was subtracted
    const float shrink = ptx::exp2(peak - highest);
    peak = highest, total *= shrink;
    for (auto& half : out) half[0] *= shrink, half[1] *= shrink;
#pragma unroll 2
    for (int t = 0; t < tiles; ++t) {
      const float2 low = scores[t * 8], high = scores[t * 8 + 4];
      const float p[4] = {ptx::exp2(low.x - peak), ptx::exp2(low.y - peak), ptx::exp2(high.x - peak),
                          ptx::exp2(high.y - peak)};
      total += (p[0] + p[1]) + (p[2] + p[3]);
      const uint32_t a[4] = {Native::pack(p[0], p[1]), 0, Native::pack(p[2], p[3]), 0};
      uint32_t b[4];
      ptx::load_matrices_transposed(b, values(t));
      ptx::mma<Arch::kNative>(out[0], a, b[0], b[1]);
      ptx::mma<Arch::kNative>(out[1], a, b[2], b[3]);
    }
  }
};

// Returns whether this warp wrote to the cache.
template <class V>
NYBBLE_DEVICE bool attend(Consumer& self, const Task& task, int item) {
  const Attention& p = task.attention;
  if constexpr (Arch::kVolta || V::kSeveral) self.forget_indices();  // they have many addresses to work out
  const Split<V> split(self.launch, task, item, self.step);
  if (split.tiles == 0) return false;
  const int tile_shift = self.launch.pages[0].tile_shift;
  const bool wrote = receive_tokens(self, task, split), has_output = self.warp * 16 < p.head_dim;
  self.sync();
  self.record(task, Moment::kFed);

  // A round's tokens are numbered in runs of 16, one MMA high.
  if constexpr (Arch::kVolta) self.forget_indices();
  RunningSoftmax softmax;
  const int run_shift = tile_shift - 4, value_offset = fragment_offset(self, 0, self.warp * 16);
  auto first_token = [&](int run) { return (run & ((1 << run_shift) - 1)) * 16; };
  auto tile_of = [&](int run, int is_value) {
    const Slot slot = self.ring.peek(2 * (run >> run_shift) + is_value);
    self.ring.wait_until_full(slot);
    return self.ring.data(slot);
  };
  for (int age = 0, most = split.first_round; age < split.tiles; age += most, most = p.round_tiles) {
    const int tiles = min(most, split.tiles - age), runs = tiles << run_shift;
    if (self.warp < runs) {
      const int tile = split.newest - (age + (self.warp >> run_shift)) * p.splits, first = first_token(self.warp);
      score_tokens(self, task, split, tile_of(self.warp, 0), first, (tile << tile_shift) + first);
    }
    self.sync();
    auto values = [&](int run) { return tile_of(run, 1) + first_token(run) * kPanelRowBytes + value_offset; };
    if (has_output) softmax.add_round(self.lane, runs, values);
    self.sync();
    self.ring.release_together(2 * tiles, self.thread);
    self.ring.advance(2 * tiles);
  }

  if (has_output) {
    const Query<V> query(task, split, self.lane / 4);
    const int at = ((split.group * p.splits + split.number) * p.group + query.head) * (p.head_dim + kPartialExtra);
    const int column = self.warp * 16 + self.lane % 4 * 2;
    const float total = warp_sum(softmax.total, 4);
    if (const Exchange exchange = self.exchange(query.token); query.exists) {
      exchange.publish_copy(task.output, 0, at + column, softmax.out[0][0], softmax.out[0][1]);
      exchange.publish_copy(task.output, 0, at + column + 8, softmax.out[1][0], softmax.out[1][1]);
      if (column == 0) exchange.publish_copy(task.output, 0, at + p.head_dim, softmax.peak, total);
    }
  }
  return wrote;
}

template <class V>
NYBBLE_DEVICE void run_attention(Consumer& self, const Task& task) {
  bool wrote = false;
  for (int i = 0; i < task.range.count; ++i) wrote |= attend<V>(self, task, task.range.first + i);
  // The producer copies that tile again in the next step. The fence is slow, so it comes after the last hand-off.
  if (wrote) ptx::fence_global_for_copies();
}

}  // namespace nybble::megakernel
