// What `causal_conv` and `delta_rule` share: sequences whose states lie in a pool.
#pragma once

#include "ops/matrices.h"

namespace nybble {

// Float32 states of the shape `sizes`, whose first axis counts the slots. There may be gaps between the slots.
StatePool read_pool(const Checks& checks, const char* name, const View& view, const char* meaning, const Shape& sizes);

// [sequences, 2], if it is there.
Indices read_checkpoints(const Checks& checks, const View* checkpoints, int sequences, int slots);

// As [heads, key], whichever of its shapes it has.
Strided read_dt_bias(const Checks& checks, const View& bias, int64_t heads, int64_t key_dim);

// How a call's tokens are divided among sequences.
class Division {
 public:
  // A batch axis gives the sequences. Without one, `offsets` do, or else the tokens are shared equally among `slots`,
  // or among `otherwise` sequences.
  Division(const Checks& checks, std::optional<int64_t> batch, int64_t tokens, const View* offsets, const View* slots,
           int64_t otherwise);

  // Makes the first axis of [batch or 1, tokens, ...] count the sequences.
  template <class Element>
  Heads<Element> operator()(Heads<Element> x) const {
    if (!is_batched_) x.sequence_stride = is_ragged ? 0 : sequences.tokens * x.token_stride;
    return x;
  }

  Sequences sequences;
  bool is_ragged;  // while results are being planned, the offsets have no address to tell by

 private:
  bool is_batched_;
};

}  // namespace nybble
