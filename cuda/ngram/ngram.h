// The kernels of an n-gram layer: the gate of its embeddings, and its dilated convolution.
#pragma once

#include "recurrent/recurrent.h"

namespace nybble {

// Rows of the residual, the key, the weights and both results count (token, stream).
struct NgramGateParams {
  Strided residual, key, value, key_weight, query_weight, output_weight;
  Strided y, logits;  // of the block before, or null
  int tokens, streams, columns;
  float eps;
  Destination normed, new_residual;
};

constexpr int kMaxConvReach = 32;  // (taps - 1) * dilation

// The taps lie `dilation` tokens apart, and the state holds all inputs that they reach. There are no drafts.
struct DilatedConvParams : ConvParams {
  int dilation;
};

}  // namespace nybble
