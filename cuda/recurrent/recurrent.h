#pragma once

#include "heads.h"
#include "sequences.h"

namespace nybble {

constexpr int kMaxDrafts = 8;

// States, each contiguous, that lie `stride` floats apart.
struct StatePool {
  float* data;
  int64_t stride;
  int size;
  Indices slots;  // of each sequence; if null, sequence i has slot i

  // -1 if it has none.
  NYBBLE_HOST_DEVICE int slot(int sequence) const {
    return slots.data ? slots(0, sequence) : sequence < size ? sequence : -1;
  }
};

// A slot that also gets a sequence's state after its first `tokens` tokens, or -1.
struct Checkpoint {
  int tokens, slot;

  NYBBLE_HOST_DEVICE static Checkpoint of(const Indices& checkpoints, const Span& span) {
    const int64_t token = checkpoints.data && span.count > 0 ? checkpoints.raw(span.sequence, 0) : -1;
    const int slot = token >= 0 && token < span.count ? checkpoints(span.sequence, 1) : -1;
    return {slot < 0 ? 0 : int(token) + 1, slot};
  }
};

constexpr int kMaxConvTaps = 4;

// y[t, c] = sum over j of weight[c, j] * x[t + j - (taps - 1), c], and then SiLU if asked. What comes before the first
// token is the state, [channels, taps - 1] with the oldest input first, which is updated in place.
//
// The channels of x and y are contiguous. Any alignment works, and rows that are aligned to 4 bytes are faster.
struct ConvParams {
  Heads<const uint16_t> x;  // of one head
  Heads<uint16_t> y;
  Dtype dtype;
  Sequences sequences;
  int channels, taps;
  Strided weight;
  bool silu;
  StatePool state;
  // If not null, [channels, draft_count]. The accepted inputs in it join the state, and the new ones are only logged.
  StatePool drafts;
  int draft_count;
  Indices accepted, checkpoints;  // each may be null
};

constexpr int kMaxDeltaKeyDim = 128;
constexpr int kDeltaChunk = 64;                                                   // tokens
constexpr int kDeltaChunkBytes = 20 * 512 + kDeltaChunk * 16;                     // of scratch, for each value head
constexpr int kKdaChunkBytes = 21 * 512 + 3 * kDeltaChunk * kMaxDeltaKeyDim * 2;  // with a decay for each channel

// For each token: S = exp(log_decay) S;  S += beta (v - S k) k^T;  y = scale * S q.
//
// q, k and v have the tier's native type. Their rows are aligned to 16 bytes, and are zeros from their end up to a
// multiple of 8 elements.
struct DeltaRuleParams {
  Heads<const uint16_t> q, k, v;
  Heads<const void> log_decay, beta;  // one number for each value head
  Dtype log_decay_dtype, beta_dtype;
  // If not null, [value_heads] each. The two above are then raw, and the rule uses
  // -exp(a_log) * softplus(log_decay + dt_bias) and sigmoid(beta).
  Strided a_log, dt_bias;
  Heads<uint16_t> y;
  Dtype y_dtype;
  StatePool state;  // each [value_heads, value_dim, key_dim], updated in place
  Sequences sequences;
  Indices checkpoints;
  bool has_checkpoints;
  int key_heads, value_heads, key_dim, value_dim;
  bool tiled_heads;  // value head j uses key head j % key_heads, instead of j / (value_heads / key_heads)
  bool normalize;    // q and k are first divided by sqrt(sum of squares + 1e-6)
  float scale;
  uint8_t* scratch;  // chunk_bytes() for each chunk and value head, aligned to 16 bytes
  // KDA: log_decay has a row for each head, as dt_bias then has, and the bound is as in DeltaStepsParams.
  bool by_channel;
  int64_t channel_stride;
  float lower_bound;

  int chunk_bytes() const { return by_channel ? kKdaChunkBytes : kDeltaChunkBytes; }

  // A checkpoint ends a chunk early.
  NYBBLE_HOST_DEVICE Tiling<kDeltaChunk> chunks() const { return {sequences, 1, 1 + has_checkpoints}; }
};

// The same rule a token at a time, for short sequences whose states lie in a pool. Rows count (token, head).
struct DeltaStepsParams {
  Strided q, k, v;
  Strided log_decay, beta;  // a column stride of 0 gives all channels one decay
  Strided a_log, dt_bias;   // if not null, the two above are raw
  float lower_bound;        // or 0 for softplus
  int tokens, sequences, pool;
  int key_heads, value_heads, key_dim, value_dim;
  bool tiled_heads, normalize;
  float scale;
  Indices offsets, slots, accepted, checkpoints;  // each may be null
  bool snapshots;                                 // `slots` has a column for each token
  float* state;                                   // [pool, value_heads, value_dim, key_dim]
  float* drafts;                                  // [pool, value_heads, draft_count, entry]: k, decay, v, beta; or null
  int64_t state_stride, drafts_stride;            // from slot to slot
  int draft_count;
  Destination y;
};

}  // namespace nybble
