// Attention over a paged cache, and the kernels that fill one. Rows of q, k, v and gates count (token, head).
#pragma once

#include "attention/attention.h"

namespace nybble {

constexpr int kMaxPagedDim = 2 * kMaxAttentionDim, kMaxLatentDim = 1024;

// Its sequences are the pages.
using Cache = Heads<uint16_t>;

struct RotaryParams {
  Strided sources[3];  // q, k and v
  Strided weights[2];  // of q and k; each may be null
  Strided table;       // [cos | sin] for each position, or one row of frequencies
  bool has_frequencies;
  Indices positions, slots;  // tokens past the last slot are not stored
  int tokens, heads, kv_heads, dim, rotated, page_size;
  float eps, offset;
  Cache caches[2];  // of k and v
  Destination y;
  float rotary_scale;  // of the dimensions that turn
  float temperature;   // multiplies a query by 1 + temperature * ln(1 + floor(position / temperature_period))
  int temperature_period;
};

struct LatentParams {
  Strided q, kv;
  Strided table;   // as in RotaryParams
  Strided weight;  // of the norm of a latent's first `normed` values; it may be null
  Indices positions, slots;
  int tokens, heads, padded_heads, query_dim, dim, rotated, normed, page_size;
  bool has_frequencies, norms_queries;
  bool is_fp8;  // or else the cache has rows of the dtype of `y`
  float eps, kv_eps, rotary_scale;
  uint8_t* cache;
  int64_t page_stride, row_stride;  // in bytes
  Destination y;

  NYBBLE_HOST_DEVICE int data_bytes() const { return dim + rotated; }
  NYBBLE_HOST_DEVICE int scale_bytes() const { return round_up((dim - rotated) / 64, 8); }
};

struct PagedParams {
  Strided q, gate;  // the gate may be null
  Cache keys, values;
  Indices pages, lengths, offsets;  // the offsets may be null
  int tokens, requests, kv_heads, group, dim, page_size;
  float scale;
  Destination y;
  float* partials;  // [tokens, heads, splits, dim + kPartialExtra]
  AttentionOptions options;

  static constexpr int kRows = 16;
  static constexpr int kResidentWarps = 660;  // of an H100
  static constexpr int kPartialExtra = 4;     // the highest score, the total weight, and padding

  // Of 16 (token, head) pairs. Ragged requests each get room for one that is not full.
  int64_t tiles(bool are_ragged) const {
    if (!requests) return 0;
    return are_ragged ? int64_t{tokens} * group / kRows + requests
                      : int64_t{requests} * ceil_div(tokens / requests * group, kRows);
  }

  int most_keys() const { return least(lengths.limit, options.window); }

  // Whether the tiled kernel of flash.cuh is faster. It reads the keys once for 128 rows where this one reads them for
  // every 16, but it does not split them over blocks, so a long context needs enough rows to fill a GPU.
  bool has_long_queries() const {
    const int64_t rows = int64_t{tokens} * group;
    return requests && rows >= int64_t{64} * requests && (rows * kv_heads >= 24 * 128 || most_keys() <= 2048);
  }

  // Enough warps to fill a large GPU once, and more where a long request might lie among short ones.
  int splits() const {
    const int64_t busy = greatest<int64_t>(greatest<int64_t>(requests, int64_t{tokens} * group / kRows) * kv_heads, 1);
    const int64_t wanted = greatest<int64_t>(kResidentWarps / busy, most_keys() / 8192);
    const int64_t affordable = (256 << 20) / greatest<int64_t>(partial_bytes(1), 1);
    return greatest<int64_t>(least(least<int64_t>(wanted, ceil_div(most_keys(), 64)), affordable), 1);
  }

  int64_t partial_bytes(int splits) const {
    return int64_t{4} * tokens * kv_heads * group * splits * (dim + kPartialExtra);
  }
};

}  // namespace nybble
