// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "sampling/draw.cu"
#include "sampling/indexed.cu"
#include "sampling/top_k.cu"
#include "sampling/vocabulary.cu"
