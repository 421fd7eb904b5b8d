// Pooling each group of a sequence's tokens into one row of a paged cache.
#pragma once

#include "recurrent/recurrent.h"

namespace nybble {

constexpr int kMaxCompressedDim = 1024;

// Row g = rotate(rms(sum over the tokens t of group g of softmax(gates[t] + bias[t % ratio]) * x[t])), for each column.
//
// With `overlap` the rows of x, gates and bias have two halves. A token adds its second half to its own group, and its
// first half to the next.
struct CompressParams {
  Strided x, gates, bias, norm_weight, frequencies;  // all but x may be null
  Sequences sequences;
  Indices pages, lengths, checkpoints;  // the checkpoints may be null
  int dim, ratio, overlap, rotated, page_size;
  bool adjacent_pairs;  // of the last dimensions turn, instead of the halves of the first
  float eps, rotary_scale;
  StatePool state;  // each [1 + overlap, 3, dim]: the running softmax of the unfinished group, and of the next
  bool snapshots;   // the state's slots have a column for each token
  void* cache;      // [pages, rows, dim]
  Dtype cache_dtype;
  int rows;
  int64_t page_stride, row_stride;
  int32_t* written;  // for each token, the slot of the row that it completed, or -1
};

}  // namespace nybble
