// Hyper-connections, where the residual is several streams. Its rows count (token, stream).
#pragma once

#include "rows/rows.h"

namespace nybble {

constexpr int kMaxStreams = 8;

// z = silu(first `rank` columns / streams), and the logits are the columns after those.
struct LowRankParams {
  Strided products;
  int tokens, rank, streams, logit_count;
  Destination z;
  float* logits;
};

// x = the mean over the streams of sigmoid(gates) * normed
struct MixParams {
  Strided gates, normed;
  int tokens, streams;
  Destination x;
};

struct MhcParams {
  Strided residual, weight, base, scale, norm_weight;  // the rows of the weight count (mix, stream)
  Strided y, post, comb;  // of the block before, or null; the rows of comb count (token, stream)
  int tokens, streams, columns, iterations;
  float eps, rms_eps, norm_eps, post_scale;
  Destination x, new_residual;
  float *new_post, *new_comb;
  float* partials;          // [tokens, mixes + 1, chunks]: the last is the sum of squares
  Strided stored_residual;  // the launcher fills it in

  static constexpr int kChunk = 64;  // columns
  NYBBLE_HOST_DEVICE int mixes() const { return streams * (streams + 2); }
  NYBBLE_HOST_DEVICE int chunks() const { return ceil_div(columns, kChunk); }
};

}  // namespace nybble
