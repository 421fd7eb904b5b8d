// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "calibration/algebra.cu"
#include "calibration/gptq.cu"
