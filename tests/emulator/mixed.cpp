// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "linear/mixed.cu"
