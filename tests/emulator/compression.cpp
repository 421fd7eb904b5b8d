// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "attention/compress.cu"
#include "rows/layer_norm.cu"
