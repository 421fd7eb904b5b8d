// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "heads/head_linear.cu"
