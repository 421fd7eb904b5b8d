#pragma once

#include "arch.cuh"
#include "launch.h"

#define CUDART_VERSION 0

namespace nybble::NYBBLE_TIER {

struct DeviceScope {
  explicit DeviceScope(int) {}
};

inline int current_device() { return 0; }
inline int multiprocessors(int) { return 8; }
inline int capability(int) { return NYBBLE_TIER_VERSION; }
inline void zero_memory(void* memory, size_t bytes, Stream) { std::memset(memory, 0, bytes); }
inline void copy_memory(void* to, const void* from, size_t bytes, Stream) { std::memcpy(to, from, bytes); }

inline void encode_tensor_map(void* map, const TensorShape& t) {
  const bool aligned = (reinterpret_cast<uintptr_t>(t.data) | t.strides[0] | t.strides[1] | t.strides[2]) % 16 == 0;
  if (!aligned || t.box[0] % 2 || std::ranges::max(t.box) > 256 || std::ranges::min(t.sizes) < 1) std::abort();
  std::memcpy(map, &t, sizeof t);
}

template <class Params>
Params params_of(void (*kernel)(Params));

template <auto kKernel>
void launch_kernel(const char*, const decltype(params_of(kKernel))& params, Grid grid, Stream) {
  if (grid.shared_bytes > Arch::kSharedBytes && !grid.cooperative) std::abort();
  const int together = grid.cooperative ? grid.blocks : grid.cluster;
  emulator::launch(grid.blocks, together, grid.threads, grid.shared_bytes, [&] { kKernel(params); });
}

}  // namespace nybble::NYBBLE_TIER
