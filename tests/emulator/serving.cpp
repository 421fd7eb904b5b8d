// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include "attention/caches.cu"
#include "attention/paged.cu"
#include "hyper/hyper.cu"
#include "moe/routing.cu"
#include "recurrent/steps.cu"
#include "rows/convert.cu"
#include "rows/norm.cu"
#include "rows/quantize.cu"
#include "sampling/draw.cu"
#include "sampling/indexed.cu"
#include "sampling/top_k.cu"
