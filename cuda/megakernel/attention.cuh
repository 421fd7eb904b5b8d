// One token's attention over a split of one KV head, for a group of the query heads that share it.
//
// The sequence is cut into KV tiles (pages.cuh), and tile i belongs to split i % splits. So the work is even at every
// length, and a block reads only rows that it wrote itself or that an earlier launch wrote. Where a KV head has several
// groups, each writes the same values. Tiles come through the ring like weights, newest first, and the current token's
// row is patched into its tile where that lands.
//
// A round covers up to 128 tokens. First a warp scores 16 tokens against all heads; then a warp owns 16 output
// dimensions for all tokens, so that no sum crosses warps. The merge phase joins the splits.
#pragma once

#include "megakernel/consumer.cuh"
#include "megakernel/pages.cuh"
#include "megakernel/rotary.cuh"
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

static_assert(kMaxHeadDim <= kWarps * 16 && kMaxGroup + 2 <= kWarps && kRoundTokens <= kWarps * 16);

constexpr int kQueryStride = kQueryBytes / 2 / kMaxGroup;  // the padding spreads the heads over the banks
constexpr int kKeyWarp = kWarps - 2, kValueWarp = kWarps - 1;

template <bool kOptions>
struct Split {
  int group;   // of query heads, within the layer
  int tiles;   // 0 until the sequence reaches this split
  int newest;  // tile

  NYBBLE_DEVICE static bool slides(const Attention& p) { return kOptions && p.window; }
  NYBBLE_DEVICE static int oldest_token(const Attention& p, int position) {
    return slides(p) ? greatest(position + 1 - p.window, 0) : 0;
  }

  NYBBLE_DEVICE Split(const Launch& launch, const Attention& p, int item, int position)
      : group(small_quotient(item, p.splits)) {
    const int first = item - group * p.splits;
    tiles = ((position >> launch.pages.tile_shift) - first + p.splits) / p.splits;
    newest = first + (tiles - 1) * p.splits;
    if (slides(p) && tiles) tiles = (newest - (oldest_token(p, position) >> launch.pages.tile_shift)) / p.splits + 1;
  }

  NYBBLE_DEVICE int kv_head(const Attention& p) const { return small_quotient(group, p.groups_per_kv_head); }
  NYBBLE_DEVICE int first_row(const Attention& p, bool is_value) const {
    return (is_value ? p.value_row : p.key_row) + kv_head(p) * kPageTokens;
  }
};

// The page table is read before waiting for a free slot, which hides its latency.
template <bool kOptions>
NYBBLE_DEVICE void feed_attention(RingWriter& ring, const Task& task, const MappedLaunch& launch, int position) {
  const Attention& p = task.attention;
  for (int i = 0; i < task.range.count; ++i) {
    const Split<kOptions> split(launch, p, task.range.first + i, position);
    const int key_row = split.first_row(p, false);
    ring.for_own(2 * split.tiles, [&](int half) {
      const int token = (split.newest - (half >> 1) * p.splits) << launch.pages.tile_shift;
      const int row =
          pool_row(pages_of(launch, split.slides(p)), key_row + (half & 1) * (p.value_row - p.key_row), token);
      ring.make_room(task.queue);
      copy_tile(launch, split.slides(p), row, ring.target(), ring.landed());
    });
  }
}

// One warp receives a head, normalizes and rotates it, and calls store(dimension, 16 bits).
template <bool kOptions>
NYBBLE_DEVICE void receive_head(const Consumer& self, const Task& task, int offset, const float* norm,
                                int rotating_pairs, auto store) {
  const Attention& p = task.attention;
  const Options& options = self.launch.options;
  const double* turns = p.turns + (kOptions && options.is_long ? rotating_pairs : 0);
  HeadRotation rotation(p, norm, turns, rotating_pairs, self.position(), self.lane);
  if constexpr (kOptions) {
    const bool is_tempered = options.temperature && self.warp < p.group;
    rotation.scale(p.rotary_scale,
                   is_tempered ? query_factor(options.temperature, options.temperature_period, self.position()) : 1.0f);
  }
  TaggedLoad<1> in[2 * HeadRotation::kPairs];
#pragma unroll
  for (int i = 0; i < 2 * HeadRotation::kPairs; ++i)
    in[i] = self.exchange().expect<1>(task.input, offset + rotation.dimension(i), rotation.holds(i));
  self.exchange().await(in);
  rotation.apply([&](int i) { return in[i][0]; }, store);
}

// Brings the queries into shared memory and, if this split has the newest tile, the key and value into that tile.
template <bool kOptions>
NYBBLE_DEVICE void receive_token(const Consumer& self, const Task& task, const Split<kOptions>& split, bool appends) {
  const Attention& p = task.attention;
  const Pages& pages = pages_of(self.launch, split.slides(p));
  const bool is_query = self.warp < p.group, is_value = self.warp == kValueWarp;
  if (!is_query && !(appends && self.warp >= kKeyWarp)) return;

  int offset = (split.group * p.group + self.warp) * p.query_stride, swizzle = 0, panel_gap = 0;
  uint8_t* near = input_memory() + self.warp * 2 * kQueryStride;
  uint16_t* far = nullptr;
  if (!is_query) {
    const Slot slot = self.ring.peek(is_value);
    const int tokens = 1 << pages.tile_shift, row = self.position() & (tokens - 1);
    far = pages.pool + int64_t{pool_row(pages, split.first_row(p, is_value), self.position())} * p.head_dim;
    self.ring.wait_until_full(slot);
    // The rows of later tokens get a probability of zero, but 0 x NaN is NaN.
    for (int later = row + 1 + self.lane / 8; is_value && later < tokens; later += 4) {
#pragma unroll 1
      for (int column = self.lane % 8 * 8; column < p.head_dim; column += kPanelColumns)
        *reinterpret_cast<uint4*>(self.ring.data(slot) + tile_offset(pages, later, column)) = {};
    }
    offset = (is_value ? p.value_offset : p.key_offset) + split.kv_head(p) * p.head_dim;
    near = self.ring.data(slot) + row * kPanelRowBytes;
    swizzle = row % 8 * 16, panel_gap = (tokens - 1) * kPanelRowBytes;
  }
  const float* norm = is_query ? p.query_norm : is_value ? nullptr : p.key_norm;
  receive_head<kOptions>(
      self, task, offset, norm, is_value ? 0 : p.rotating_pairs, [&](unsigned dimension, uint16_t bits) {
        *reinterpret_cast<uint16_t*>(near + (2 * dimension ^ swizzle) + dimension / kPanelColumns * panel_gap) = bits;
        if (far) far[dimension] = bits;
      });
  if (far) ptx::fence_shared_for_copies();
}

// This lane's offset for ldmatrix, in 16 tokens x 16 dimensions of a KV tile.
NYBBLE_DEVICE int fragment_offset(const Consumer& self, int token, int column) {
  return tile_offset(self.launch.pages, token + self.lane % 16, column + self.lane / 16 * 8);
}

// scores[head][token] for this warp's 16 tokens of the round, of which it sees those from `oldest` up to `visible`.
template <bool kOptions>
NYBBLE_DEVICE void score_tokens(const Consumer& self, const Attention& p, const uint8_t* keys, int first, int oldest,
                                int visible) {
  const int g = self.lane / 4, c = self.lane % 4, own = fragment_offset(self, first, 0);
  const auto* query = reinterpret_cast<const uint32_t*>(input_memory()) + g * kQueryStride / 2 + c;
  float sums[2][4] = {};
  auto accumulate = [&](float (&sum)[4], unsigned i) {
    uint32_t a[4];
    ptx::load_matrices(a, keys + (own ^ i % 4 * 32) + (i / 4 * kPanelRowBytes << self.launch.pages.tile_shift));
    ptx::mma<Arch::kNative>(sum, a, query[i * 8], query[i * 8 + 4]);
  };
  const int steps = p.head_dim / 16;
#pragma unroll 2
  for (int i = 0; i + 1 < steps; i += 2) accumulate(sums[0], i), accumulate(sums[1], i + 1);
  if (steps % 2) accumulate(sums[0], steps - 1);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = g + i / 2 * 8;
    const float sum = sums[0][i] + sums[1][i], capped = kOptions && p.tanh_scale ? fast_tanh(sum * p.tanh_scale) : sum;
    const float score = token < visible && (!kOptions || token >= oldest) ? capped * p.scale : -INFINITY;
    control().scores[2 * c + i % 2][self.warp * 16 + token] = score;
  }
}

// The running softmax of head lane / 4, for 16 output dimensions.
struct RunningSoftmax {
  float peak = -INFINITY, total = 0, out[2][4] = {};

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

template <bool kOptions>
NYBBLE_DEVICE void attend(Consumer& self, const Task& task, int item) {
  const Attention& p = task.attention;
  if constexpr (Arch::kVolta) self.forget_indices();  // its MMAs have many addresses to work out
  const Split<kOptions> split(self.launch, p, item, self.position());
  if (split.tiles == 0) return;
  const int tile_shift = self.launch.pages.tile_shift;
  const bool appends = split.newest == self.position() >> tile_shift, has_output = self.warp * 16 < p.head_dim;
  receive_token(self, task, split, appends);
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
  for (int age = 0; age < split.tiles; age += p.round_tiles) {
    const int tiles = min(p.round_tiles, split.tiles - age), runs = tiles << run_shift;
    if (self.warp < runs) {
      const int tile = split.newest - (age + (self.warp >> run_shift)) * p.splits, first = first_token(self.warp);
      auto in_run = [&](int position) { return position - (tile << tile_shift) - first; };
      score_tokens<kOptions>(self, p, tile_of(self.warp, 0), first, in_run(split.oldest_token(p, self.position())),
                             in_run(self.position() + 1));
    }
    self.sync();
    auto values = [&](int run) { return tile_of(run, 1) + first_token(run) * kPanelRowBytes + value_offset; };
    if (has_output) softmax.add_round(self.lane, runs, values);
    self.sync();
    if (self.thread < 2 * tiles) self.ring.release(self.ring.peek(self.thread));
    self.ring.advance(2 * tiles);
  }

  if (has_output) {
    const int head = self.lane / 4, at = (item * p.group + head) * (p.head_dim + kPartialExtra);
    const int column = self.warp * 16 + self.lane % 4 * 2;
    const float total = warp_sum(softmax.total, 4);
    if (head < p.group) {
      self.exchange().publish_copy(task.output, 0, at + column, softmax.out[0][0], softmax.out[0][1]);
      self.exchange().publish_copy(task.output, 0, at + column + 8, softmax.out[1][0], softmax.out[1][1]);
      if (column == 0) self.exchange().publish_copy(task.output, 0, at + p.head_dim, softmax.peak, total);
    }
  }
  // The producer copies this tile again in the next step. The fence is slow, so it comes after the hand-off.
  if (appends && self.warp >= kKeyWarp) ptx::fence_global_for_copies();
}

template <bool kOptions>
NYBBLE_DEVICE void run_attention(Consumer& self, const Task& task) {
  for (int i = 0; i < task.range.count; ++i) attend<kOptions>(self, task, task.range.first + i);
}

}  // namespace nybble::megakernel
