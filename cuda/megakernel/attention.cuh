// One token's attention over a split of one cache, for the group of query heads that shares it.
//
// A cache is a list of pages, each a Dense matrix of keys and one of values, and page i belongs to split i % splits.
// So the work is even at every length, and only the block that writes a page ever reads it. Pages come through the
// ring like weights, newest first; the current token's row is patched into that page where it lands.
//
// A round covers up to 128 tokens. First a warp scores 16 tokens against all heads; then a warp owns 16 output
// dimensions for all tokens, so that no sum crosses warps. The merge phase joins the splits.
#pragma once

#include "formats/dense.h"
#include "megakernel/consumer.cuh"
#include "megakernel/rotary.cuh"
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

static_assert(kMaxHeadDim <= kWarps * 16 && kMaxGroup + 2 <= kWarps && kRoundTokens <= kWarps * 16);

constexpr int kQueryStride = kQueryBytes / 2 / kMaxGroup;  // the padding spreads the heads over the banks
constexpr int kKeyWarp = kWarps - 2, kValueWarp = kWarps - 1;

struct Split {
  int cache;       // within the layer
  int pages;       // 0 until the sequence reaches this split
  int newest;      // page
  int page_bytes;  // of the keys; the values follow
  uint8_t* base;

  NYBBLE_DEVICE Split(const Launch& launch, const Attention& p, int item, int position)
      : cache(small_quotient(item, p.splits)) {
    const int first = item - cache * p.splits;
    pages = ((position >> p.page_shift) - first + p.splits) / p.splits;
    newest = first + (pages - 1) * p.splits;
    page_bytes = p.head_dim * 2 << p.page_shift;
    base = launch.caches + (p.first_cache + cache) * launch.cache_bytes;
  }

  NYBBLE_DEVICE uint8_t* page(int index) const { return base + int64_t{index} * 2 * page_bytes; }
};

NYBBLE_DEVICE void feed_attention(RingWriter& ring, const Task& task, const Launch& launch, int position) {
  for (int i = 0; i < task.share.count; ++i) {
    const Split split(launch, task.attention, task.share.first + i, position);
    ring.push(2 * split.pages, task.queue, [&](int half) -> Source {
      const uint8_t* page = split.page(split.newest - (half >> 1) * task.attention.splits);
      return {page + (half & 1) * split.page_bytes, split.page_bytes};
    });
  }
}

// One warp receives a head, normalizes and rotates it, and calls store(dimension, 16 bits).
NYBBLE_DEVICE void receive_head(const Consumer& self, const Task& task, int offset, const float* norm,
                                int rotating_pairs, auto store) {
  const HeadRotation rotation(task.attention, norm, rotating_pairs, self.position(), self.lane);
  Parcel<1> in[2 * HeadRotation::kPairs];
#pragma unroll
  for (int i = 0; i < 2 * HeadRotation::kPairs; ++i)
    in[i] = self.exchange().expect<1>(task.input, offset + rotation.dimension(i), rotation.holds(i));
  self.exchange().await(in);
  rotation.apply([&](int i) { return in[i][0]; }, store);
}

// Brings the queries into shared memory and, if this split has the newest page, the key and value into that page.
NYBBLE_DEVICE void receive_token(const Consumer& self, const Task& task, const Split& split, bool appends) {
  const Attention& p = task.attention;
  const bool is_query = self.warp < p.group, is_value = self.warp == kValueWarp;
  if (!is_query && !(appends && self.warp >= kKeyWarp)) return;

  int offset = (split.cache * p.group + self.warp) * p.query_stride, core_stride = 1;
  auto* near = reinterpret_cast<uint16_t*>(input_memory()) + self.warp * kQueryStride;
  uint16_t* far = nullptr;
  if (!is_query) {
    const Slot slot = self.ring.peek(is_value);
    const int tokens = 1 << p.page_shift, row = self.position() & (tokens - 1);
    auto* page = reinterpret_cast<uint16_t*>(self.ring.data(slot));
    self.ring.wait_until_full(slot);
    // The rows of later tokens get a probability of zero, but 0 x NaN is NaN.
    for (int later = row + 1 + self.lane % 8; is_value && later < tokens; later += 8) {
#pragma unroll 1
      for (int column = self.lane / 8 * 8; column < p.head_dim; column += 32)
        *reinterpret_cast<uint4*>(page + Dense::offset(later, column, p.head_dim)) = {};
    }
    offset =
        (is_value ? p.value_offset : p.key_offset) + small_quotient(split.cache, p.caches_per_kv_head) * p.head_dim;
    core_stride = 8;
    near = page + Dense::offset(row, 0, p.head_dim);
    far = reinterpret_cast<uint16_t*>(split.page(split.newest) + is_value * split.page_bytes) + (near - page);
  }
  const float* norm = is_query ? p.query_norm : is_value ? nullptr : p.key_norm;
  receive_head(self, task, offset, norm, is_value ? 0 : p.rotating_pairs, [&](int dimension, uint16_t bits) {
    const int at = (dimension & ~7) * core_stride + (dimension & 7);
    near[at] = bits;
    if (far) far[at] = bits;
  });
  if (far) ptx::fence_shared_for_copies();
}

// This lane's address for ldmatrix in 16 tokens x 16 dimensions of a page. The next 16 dimensions are 256 bytes on.
NYBBLE_DEVICE const uint8_t* tile_row(const uint8_t* page, int token, int head_dim, int lane) {
  return page + 2 * Dense::offset(token + lane % 16, lane / 16 * 8, head_dim);
}

// scores[head][token] for this warp's 16 tokens of the round, of which `visible` are not in the future.
NYBBLE_DEVICE void score_tile(const Consumer& self, const Attention& p, const uint8_t* keys, int visible) {
  const int g = self.lane / 4, c = self.lane % 4;
  const auto* query = reinterpret_cast<const uint32_t*>(input_memory()) + g * kQueryStride / 2 + c;
  float sums[2][4] = {};
  auto accumulate = [&](float (&sum)[4], int i) {
    uint32_t a[4];
    ptx::load_matrices(a, keys + i * 256);
    ptx::mma<Arch::kNative>(sum, a, query[i * 8], query[i * 8 + 4]);
  };
  const int steps = p.head_dim / 16;
#pragma unroll 2
  for (int i = 0; i + 1 < steps; i += 2) accumulate(sums[0], i), accumulate(sums[1], i + 1);
  if (steps % 2) accumulate(sums[0], steps - 1);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = g + i / 2 * 8;
    const float score = token < visible ? (sums[0][i] + sums[1][i]) * p.scale : -INFINITY;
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

NYBBLE_DEVICE void attend(Consumer& self, const Task& task, int item) {
  const Attention& p = task.attention;
  if constexpr (Arch::kVolta) self.forget_indices();  // its products have many addresses to work out
  const Split split(self.launch, p, item, self.position());
  if (split.pages == 0) return;
  const bool appends = split.newest == self.position() >> p.page_shift, has_output = self.warp * 16 < p.head_dim;
  receive_token(self, task, split, appends);
  self.sync();
  self.record(task, Moment::kFed);

  if constexpr (Arch::kVolta) self.forget_indices();
  RunningSoftmax softmax;
  const int tile_shift = p.page_shift - 4;
  auto first_token = [&](int tile) { return (tile & ((1 << tile_shift) - 1)) * 16; };
  auto tile_of = [&](int tile, int is_value) {
    const Slot slot = self.ring.peek(2 * (tile >> tile_shift) + is_value);
    self.ring.wait_until_full(slot);
    return tile_row(self.ring.data(slot), first_token(tile), p.head_dim, self.lane);
  };
  for (int age = 0; age < split.pages; age += p.round_pages) {
    const int pages = min(p.round_pages, split.pages - age), tiles = pages << tile_shift;
    if (self.warp < tiles) {
      const int page = split.newest - (age + (self.warp >> tile_shift)) * p.splits;
      score_tile(self, p, tile_of(self.warp, 0), self.position() + 1 - (page << p.page_shift) - first_token(self.warp));
    }
    self.sync();
    if (has_output) softmax.add_round(self.lane, tiles, [&](int t) { return tile_of(t, 1) + self.warp * 256; });
    self.sync();
    if (self.thread < 2 * pages) self.ring.release(self.ring.peek(self.thread));
    self.ring.advance(2 * pages);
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
  // The producer copies this page again in the next step. The fence is slow, so it comes after the hand-off.
  if (appends && self.warp >= kKeyWarp) ptx::fence_global_for_copies();
}

NYBBLE_DEVICE void run_attention(Consumer& self, const Task& task) {
  for (int i = 0; i < task.share.count; ++i) attend(self, task, task.share.first + i);
}

}  // namespace nybble::megakernel
