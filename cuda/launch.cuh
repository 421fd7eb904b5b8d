// What every launcher needs.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "tier.h"

namespace nybble {

inline void check(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(error));
}

// Makes a device current, and gives the caller's back afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "finding the current GPU");
    if (previous_ != device_) check(cudaSetDevice(device_), "selecting the GPU");
  }
  ~DeviceScope() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;

 private:
  int device_, previous_;
};

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  bool cooperative = false;
};

template <class Params>
void launch_kernel(const char* name, void (*kernel)(Params), const Params& params, Grid grid, Stream stream) {
  const DeviceScope scope(stream.device);
  if (grid.shared_bytes > 48 * 1024) {
    // The device's limit rather than this launch's need, so that two threads cannot lower it for each other.
    int limit;
    check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, stream.device), name);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), name);
  }
  cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = grid.cooperative;
  const cudaLaunchConfig_t config = {grid.blocks,
                                     dim3(grid.threads),
                                     static_cast<size_t>(grid.shared_bytes),
                                     static_cast<cudaStream_t>(stream.handle),
                                     &cooperative,
                                     1};
  check(cudaLaunchKernelEx(&config, kernel, params), name);
}

namespace NYBBLE_TIER {

void pack(const PackParams&, Stream);
void decode(const megakernel::Launch&, int blocks, Stream);
void read(const void* memory, size_t bytes, Stream);

}  // namespace NYBBLE_TIER
}  // namespace nybble
