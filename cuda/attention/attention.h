#pragma once

#include "heads.h"
#include "rows/rows.h"
#include "sequences.h"

namespace nybble {

constexpr int kMaxAttentionDim = 256;
constexpr int kPagedKeys = 16;  // the tiled kernel looks up a page once for so many keys

// What only some models have. The kernels have an instantiation of their own for these, so the others pay nothing.
struct AttentionOptions {
  static constexpr int kNoWindow = 1 << 30;

  int window = kNoWindow;  // a query sees at most so many keys, the newest; pages before them all are never read
  float tanh_scale;        // if not 0, a score is scale * tanh(tanh_scale * q . k)
  Strided sinks;           // for each head, a further score whose value is zero; may be null

  bool any() const { return window < kNoWindow || tanh_scale || sinks.data; }
  NYBBLE_HOST_DEVICE int oldest(int visible) const { return greatest(visible - window, 0); }
};

// y = softmax(scale * q k^T) v, times sigmoid(gate) if there is one. Query head h reads head h / group of k and v.
//
// The rows of q, k and v are aligned to 16 bytes, and readable and finite up to a multiple of 8 elements, with zeros in
// q and k past `head_dim`. Those of the gate and y need no more than their elements' alignment.
struct AttentionParams {
  Heads<const uint16_t> q, k, v, gate;
  Heads<uint16_t> y;
  Dtype dtype;
  Sequences sequences;  // of queries
  int keys;
  int kv_heads, group, head_dim;
  float scale;  // not negative
  bool causal;  // query i then sees the first keys - queries + i + 1 keys, and gives zeros if there are none

  // With a page size, which is a multiple of kPagedKeys, the sequences of k and v are pages and `lengths` replaces
  // `keys`. Only then may the queries be ragged, or have options.
  int page_size;
  Divisor by_page;
  Indices page_table, lengths;
  AttentionOptions options;
};

}  // namespace nybble
