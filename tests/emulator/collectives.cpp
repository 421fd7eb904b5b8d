// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "collectives/gather.cu"
#include "collectives/reduce.cu"
