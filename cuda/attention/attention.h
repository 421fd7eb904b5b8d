#pragma once

#include "heads.h"

namespace nybble {

constexpr int kMaxAttentionDim = 256;

// y = softmax(scale * q k^T) v, times sigmoid(gate) if there is one. Query head h reads head h / group of k and v.
//
// The rows of q, k and v are aligned to 16 bytes, and readable and finite up to a multiple of 8 elements, with zeros in
// q and k past `head_dim`. Those of the gate and y need no more than their elements' alignment.
struct AttentionParams {
  Heads<const uint16_t> q, k, v, gate;
  Heads<uint16_t> y;
  Dtype dtype;
  int sequences, queries, keys;
  int kv_heads, group, head_dim;
  float scale;  // not negative
  bool causal;  // query i then sees the first keys - queries + i + 1 keys, and gives zeros if there are none

  // If not 0, k and v are the decode kernel's pages of 2^page_shift tokens, and their token stride is that of
  // pages.
  int page_shift;
};

}  // namespace nybble
