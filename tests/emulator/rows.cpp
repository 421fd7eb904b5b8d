// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "rows/convert.cu"
#include "rows/elementwise.cu"
#include "rows/gather.cu"
#include "rows/norm.cu"
#include "rows/quantize.cu"
