// The whole interface between the host code and a tier's static library.
#pragma once

#include "megakernel/plan.h"
#include "weights/pack.h"

namespace nybble {

struct Stream {
  int device;
  void* handle;
};

// Launchers enqueue work without waiting for it, and throw std::runtime_error if CUDA refuses.
struct Tier {
  const char* name;
  int oldest, newest;  // compute capabilities that can run it, as 10 * major + minor

  void (*pack)(const PackParams&, Stream);
  void (*decode)(const megakernel::Launch&, int blocks, Stream);
  void (*read)(const void* memory, size_t bytes, Stream);
};

}  // namespace nybble
