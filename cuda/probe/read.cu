// Reads memory and does nothing else: the limit that benchmarks compare with.
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

struct ReadParams {
  const uint4* memory;
  size_t count;
};

__device__ uint32_t sink;

__global__ void read_kernel(const ReadParams p) {
  uint32_t digest = 0;
#pragma unroll 8
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < p.count; i += gridDim.x * blockDim.x) {
    const uint4 words = __ldcs(p.memory + i);
    digest += (words.x ^ words.y) + (words.z ^ words.w);
  }
  if (digest == 0x9e3779b9) sink = digest;  // keeps the loads alive
}

}  // namespace

void read(const void* memory, size_t bytes, Stream stream) {
  const ReadParams p = {static_cast<const uint4*>(memory), bytes / sizeof(uint4)};
  launch_kernel<read_kernel>("read", p, {multiprocessors(stream.device) * 16, 512}, stream);
}

}  // namespace nybble::NYBBLE_TIER
