// What launchers describe their work with, and the launchers that each tier defines.
#pragma once

#include "tier.h"

namespace nybble {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool cooperative = false;
  bool overlaps = false;  // it may start before the previous kernel ends: see ptx/cluster.cuh
};

// Four dimensions of 8-byte elements, the fastest first, for Hopper's TMA.
struct TensorShape {
  const void* data;
  int64_t sizes[4];
  int64_t strides[3];  // in bytes
  int32_t box[4];
  bool swizzled;  // rows of 128 bytes, as wgmma reads them
};

namespace NYBBLE_TIER {

int linear_tiles();
bool prefers_fp8(LayoutId, int64_t tokens);
void decode(const megakernel::Launch&, int blocks, Stream);
void quantize(const QuantizeParams&, size_t bytes, Stream);
void read(const void* memory, size_t bytes, Stream);

#define NYBBLE_DECLARE(name, Params) void name(const Params&, Stream);
NYBBLE_LAUNCHERS(NYBBLE_DECLARE)
#undef NYBBLE_DECLARE

}  // namespace NYBBLE_TIER
}  // namespace nybble
