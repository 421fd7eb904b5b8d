// Rankings go by value, downwards, and then by id. A missing place is (-infinity, -1).
#pragma once

#include "formats/layouts.h"
#include "rows/rows.h"
#include "sampling/noise.h"

namespace nybble {

constexpr int kMaxRanked = 512, kRankedChunk = 8192, kLeastRankedChunk = 4096;
constexpr int kMaxTail = 1024;

// Some columns of each row.
struct Candidates {
  Strided values;
  int count;
  Indices ids;     // if null, an id is the column
  Indices map;     // if not null, the id is looked up here, and the old one is the place
  Indices places;  // what a winner carries along; if null, first_place plus its column
  int first_place;
};

// Each [rows, k]. The places may be null.
struct Ranking {
  float* values;
  int32_t *ids, *places;
};

struct TopKParams {
  Candidates candidates, more;
  int rows, k;
  bool nan_first;  // NaN counts as +infinity, so that whoever reads the ranking finds it in the first place
  Ranking best;
  uint8_t* scratch;

  // Chunks are ranked on their own, and then their winners. The scratch is enough for every tier's size of chunk.
  int chunks(int size) const { return greatest(ceil_div(candidates.count + more.count, size), 1); }
  int64_t scratch_bytes() const {
    int64_t bytes = 0;
    for (int64_t parts = chunks(kLeastRankedChunk); parts > 1; parts = ceil_div<int64_t>(parts * k, kLeastRankedChunk))
      bytes += 12 * parts * rows * k;
    return bytes;
  }
};

// y[t, c] = x[t] . w[ids[t, c] - first_id], or 0. With `group_rows`, an id names so many rows, from id * group_rows.
struct IndexedParams {
  Strided x;  // in the order of the stored columns, in rows that are aligned as `linear` wants them
  WeightView w;
  int tokens, columns, rows;
  Indices ids;
  int first_id, group_rows;
  Destination y;
  int32_t* group_ids;  // with groups, each output's row plus first_id, or -1
  Strided matrix;      // in place of a w that has no blocks; x then needs no alignment
};

// A number for each row, or one for all.
struct PerRow {
  Strided values;
  float fixed;

  NYBBLE_HOST_DEVICE float operator()(int row) const { return values.data ? values(0, row) : fixed; }
};

// What both kinds of draw take.
struct DrawOptions {
  PerRow temperature, top_p, min_p;
  Indices positions, seeds;  // without seeds, all rows have `seed`
  uint64_t seed;

  NYBBLE_HOST_DEVICE uint64_t noise_key(int row) const {
    return splitmix(seeds.data ? seeds.raw(0, row) : seed, positions.raw(0, row));
  }

  // The least logit that min-p keeps.
  NYBBLE_HOST_DEVICE float floor(int row, float peak) const {
    const float share = min_p(row);
    return share > 0 ? peak + temperature(row) * logf(fminf(share, 1)) : -INFINITY;
  }
};

// A draw from ranked candidates.
struct SampleParams {
  Ranking ranked;  // its values become probabilities
  int rows, k;
  DrawOptions options;
  bool has_noise;  // or the seed and the positions make it
  Strided noise;
  Indices noise_index;
  int noise_columns;
  int32_t* tokens;
};

// A draw from all `count` logits of each row.
struct RaceParams {
  Strided logits;
  int rows, count;
  Indices top_k;  // may be null
  DrawOptions options;
  int32_t* tokens;
};

// adjusted = logits + bias, then penalized, then masked.
struct AdjustParams {
  Strided logits, bias;
  int rows, count;
  Indices history, prompt_lengths, mask;  // each may be null, as may the bias
  PerRow repetition_penalty, presence_penalty, frequency_penalty;
  float* adjusted;
};

// The log-softmax of each row's token, and then of its k likeliest ids.
struct LogprobsParams {
  Strided logits;
  int rows, count, k;
  const int32_t *tokens, *ranked_ids;
  int32_t* ids;     // [rows, 1 + k]
  float* logprobs;  // likewise
};

struct TailParams {
  const uint8_t* base_mask;
  Indices observed, candidates;
  int first_id, vocabulary, size;
  int32_t *tail, *rows;
};

}  // namespace nybble
