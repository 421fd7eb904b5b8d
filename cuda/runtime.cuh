// Every call into the CUDA runtime. The bodies are in runtime.cu: nvcc parses a file three times, so <string> alone
// would add seconds to each.
#pragma once

#include "arch.cuh"
#include "launch.h"

namespace nybble::NYBBLE_TIER {

int current_device();
int multiprocessors(int device);
int capability(int device);

// Makes a device current, and gives the caller's back afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;

 private:
  int device_, previous_;
};

void zero_memory(void* memory, size_t bytes, Stream stream);
void copy_memory(void* to, const void* from, size_t bytes, Stream stream);
void encode_tensor_map(void* map, const TensorShape& t);

struct Kernel {
  const void* function;
  uint64_t prepared = 0;  // a bit for each device on which it may take all shared memory

  void launch(const char* name, const void* params, Grid grid, Stream stream);
};

// The kernel's own type of parameter, so that an argument of another is converted or refused.
template <class Params>
Params params_of(void (*kernel)(Params));

template <auto kKernel>
void launch_kernel(const char* name, const decltype(params_of(kKernel))& params, Grid grid, Stream stream) {
  static Kernel kernel = {reinterpret_cast<const void*>(kKernel)};
  kernel.launch(name, &params, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
