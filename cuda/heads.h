#pragma once

#include "portable.h"

namespace nybble {

// An array of [sequences, tokens, heads, ...] whose last dimension is contiguous. Strides count elements.
template <class Element>
struct Heads {
  Element* data;
  int64_t sequence_stride, token_stride, head_stride;

  NYBBLE_HOST_DEVICE int64_t offset(int sequence, int token, int head) const {
    return sequence * sequence_stride + token * token_stride + head * head_stride;
  }
  NYBBLE_HOST_DEVICE Element* operator()(int sequence, int token, int head) const {
    return data + offset(sequence, token, head);
  }
};

}  // namespace nybble
