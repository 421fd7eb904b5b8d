#pragma once

#include "moe/moe.h"

namespace nybble {

struct RoutingParams : RouteParams {
  bool sqrt_softplus;     // scores, instead of the softmax or the sigmoid
  Indices table, hashed;  // if not null, the experts of token t are table[hashed[t]], whatever their scores
};

}  // namespace nybble
