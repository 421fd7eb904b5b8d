// The records of a prefill. It runs the phases of the decode plan, a kernel or two for each, on many tokens at once.
#pragma once

#include "megakernel/plan.h"

namespace nybble::megakernel {

// What a Port is to one token, with a row for each. Rows are aligned, and padded with zeros to 128 columns.
struct Rows {
  uint16_t* data;
  int64_t stride;  // in values
  // The tier's native type. What may outgrow fp16 is bf16 on all tiers: an MLP's hidden vector, and what joins the
  // residual stream. A router's logits are float32.
  Dtype dtype;
};

struct Route {
  Rows input, side, output;
  Rows between;  // a product's input after its norm, or the delta rule's after the filter
};

struct Prefill {
  // In host memory.
  const Phase* phases;
  const Route* routes;
  int32_t phase_count;

  // As in Launch.
  int32_t position;
  uint8_t* caches;
  uint64_t cache_bytes;
  float* state;
  float* logits;  // [vocabulary], or with `all_logits` [tokens, vocabulary]

  int32_t tokens, all_logits;
  const int32_t* prompt;
  float* residual;  // [tokens, hidden size rounded up to 8]
  uint8_t* spare;   // for the delta rule, for experts, and for a product's staged input
  int64_t spare_bytes;
};

}  // namespace nybble::megakernel
