// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "attention/attention.cu"
#include "recurrent/conv.cu"
#include "recurrent/delta_rule.cu"
