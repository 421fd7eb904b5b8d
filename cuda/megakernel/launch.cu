#include "megakernel/kernel.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

// A cooperative launch starts only when all blocks can be resident, and fails if they never can.
void decode(const megakernel::Launch& launch, int blocks, Stream stream) {
  const Grid grid = {
      .blocks = blocks, .threads = megakernel::kThreads, .shared_bytes = shared_bytes(launch), .cooperative = true};
  launch_kernel<decode_kernel>("decode", launch, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
