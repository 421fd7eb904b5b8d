#pragma once

#include "heads.h"
#include "rows/rows.h"

namespace nybble {

// y[t, h] = w[h] x[t, h]. The rows of x and w are whole, aligned pieces of 16 bytes, and of the dtype of y.
struct HeadLinearParams {
  Heads<const uint16_t> x, w;  // each of one sequence; the tokens of w are a matrix's rows
  int tokens, heads, inputs;
  Destination y;  // its rows count (token, head)
};

}  // namespace nybble
