// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "attention/caches.cu"
#include "attention/paged.cu"
#include "hyper/hyper.cu"
#include "recurrent/steps.cu"
