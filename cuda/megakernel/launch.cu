#include "launch.cuh"
#include "megakernel/kernel.cuh"

namespace nybble::NYBBLE_TIER {

// A cooperative launch starts only when all blocks can be resident, and fails if they never can.
void decode(const megakernel::Launch& launch, int blocks, Stream stream) {
  const Grid grid = {dim3(blocks), megakernel::kThreads, shared_bytes(launch), /*cooperative=*/true};
  launch_kernel("decode", decode_kernel, launch, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
