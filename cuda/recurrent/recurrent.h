#pragma once

#include "heads.h"
#include "rows/rows.h"

namespace nybble {

constexpr int kMaxConvTaps = 4;

// y[t, c] = sum over j of weight[c, j] * x[t + j - (taps - 1), c], and then SiLU if asked. What comes before the first
// token is the history, [sequences, channels, taps - 1], oldest first, which is updated in place.
//
// The channels of x and y are contiguous. Any alignment works, and rows that are aligned to 4 bytes are faster.
struct ConvParams {
  Heads<const uint16_t> x;  // of one head
  Heads<uint16_t> y;
  Dtype dtype;
  int sequences, tokens, channels, taps;
  const void* weight;
  Dtype weight_dtype;
  int64_t weight_strides[2];
  float* history;
  int history_stride;  // between channels; sequences follow each other
  bool silu;
};

constexpr int kMaxDeltaKeyDim = 128;
constexpr int kDeltaChunk = 64;                                // tokens
constexpr int kDeltaChunkBytes = 20 * 512 + kDeltaChunk * 16;  // of scratch, for each value head

// For each token: S = exp(log_decay) S;  S += beta (v - S k) k^T;  y = scale * S q.
//
// q, k and v have the tier's native type. Their rows are aligned to 16 bytes, and are zeros from their end up to a
// multiple of 8 elements.
struct DeltaRuleParams {
  Heads<const uint16_t> q, k, v;
  Heads<const void> log_decay, beta;  // one number for each value head
  Dtype log_decay_dtype, beta_dtype;
  // [value_heads, 2], or null. With it the two above are the a and b of Gated DeltaNet, from which they are made as
  // decay[0] * softplus(a + decay[1]) and sigmoid(b).
  const float* decay;
  Heads<uint16_t> y;
  Dtype y_dtype;
  float* state;  // [sequences, value_heads, value_dim, key_dim], updated in place
  int sequences, tokens;
  int key_heads, value_heads, key_dim, value_dim;
  bool tiled;      // value head j uses key head j % key_heads, instead of j / (value_heads / key_heads)
  bool normalize;  // q and k are first divided by sqrt(sum of squares + 1e-6)
  float scale;
  uint8_t* scratch;  // aligned to 16 bytes

  NYBBLE_HOST_DEVICE int chunks() const { return ceil_div(tokens, kDeltaChunk); }
  int64_t scratch_bytes() const { return int64_t{sequences} * value_heads * chunks() * kDeltaChunkBytes; }
};

constexpr int kMaxDrafts = 8;

// The same rule a token at a time, for short sequences whose states lie in a pool. Rows count (token, head).
struct DeltaStepsParams {
  Strided q, k, v;
  Strided log_decay, beta;  // a column stride of 0 gives all channels one decay
  Strided a_log, dt_bias;   // if not null, the two above are raw
  float lower_bound;        // or 0 for softplus
  int tokens, sequences, pool;
  int key_heads, value_heads, key_dim, value_dim;
  bool normalize;
  float scale;
  Indices offsets, slots, accepted, checkpoints;  // each may be null
  bool snapshots;                                 // `slots` has a column for each token
  float* state;                                   // [pool, value_heads, value_dim, key_dim]
  float* drafts;                                  // [pool, value_heads, draft_count, entry]: k, decay, v, beta; or null
  int draft_count;
  Destination y;
};

}  // namespace nybble
