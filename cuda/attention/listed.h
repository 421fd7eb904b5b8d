// Attention in which each query token has a list of keys of its own: MLA, and sparse attention.
#pragma once

#include "attention/attention.h"

namespace nybble {

constexpr int kMaxMlaDim = 576, kMaxMlaValueDim = 512;

// Rows of 16-bit values in pages, or those of mla_cache_insert in FP8.
struct ListedCache {
  Heads<const uint8_t> keys, values;  // strides count bytes; without values, each key begins with its value
  int page_size;
  Divisor by_page;
  int fp8_columns;    // of a key, which come first
  int64_t scales_at;  // within a page, where each key has 8 bytes
};

// A token's list has two parts, and either may be missing: what it sees of its request's pages, and then its slots.
struct ListedParams {
  Heads<const uint16_t> q, q_rope;  // aligned to 16 bytes; q_rope has the columns from `q_dim` on
  Strided gate;                     // may be null
  ListedCache paged, slotted;
  Sequences requests;
  Indices page_table, lengths, slots;
  int tokens, kv_heads, group, q_dim, dim, value_dim;
  float scale;
  AttentionOptions options;
  Destination y;
  float* partials;  // [tokens, heads, splits, value_dim + kPartialExtra]
  bool is_paged, has_values;

  static constexpr int kPartialExtra = 4;  // the highest score, the total weight, the splits in use, and padding
  static constexpr int kLongSplit = 4096;  // keys
  static constexpr int kMostSplits = 128;

  // With more than 16 heads to a key the MMAs are the limit, and Hopper takes 64 heads in a block.
  bool is_wide() const { return group > 16 && !has_values; }

  // The splits of each token's keys that fill an H100 once.
  int filling_splits() const {
    const int64_t blocks = int64_t{tokens} * kv_heads * ceil_div(group, is_wide() ? 64 : 16);
    return least<int64_t>(greatest<int64_t>((is_wide() ? 132 : 264) / greatest<int64_t>(blocks, 1), 1), kMostSplits);
  }

  // A few more are at hand while decoding, for a long request among short ones.
  int splits() const {
    const int64_t keys = int64_t{is_paged ? least(lengths.limit, options.window) : 0} + slots.columns;
    const int64_t spare = is_paged && tokens <= least(requests.count, 256) ? least<int64_t>(keys / kLongSplit, 4) : 0;
    return greatest<int64_t>(least<int64_t>(greatest<int64_t>(filling_splits(), spare), ceil_div<int64_t>(keys, 64)),
                             1);
  }

  int64_t partial_bytes() const {
    return splits() > 1 ? int64_t{4} * tokens * kv_heads * group * splits() * (value_dim + kPartialExtra) : 0;
  }
};

}  // namespace nybble
