#include "megakernel/kernel.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

// A cooperative launch starts only when all blocks can be resident, and fails if they never can.
void decode(const megakernel::Launch& launch, int blocks, Stream stream) {
  const Grid grid = {
      .blocks = blocks, .threads = megakernel::kThreads, .shared_bytes = shared_bytes(launch), .cooperative = true};
  megakernel::MappedLaunch mapped = {launch};
  if (const megakernel::Pages& pages = launch.pages; Arch::kBulkCopy && pages.pool) {
    const int panels = ceil_div(pages.head_dim, megakernel::kPanelColumns);
    encode_tensor_map(&mapped.page_map, {.data = pages.pool,
                                         .sizes = {least(pages.head_dim / 4, 16), pages.pool_rows, panels, 1},
                                         .strides = {2 * pages.head_dim, 128, 128},
                                         .box = {16, 1 << pages.tile_shift, panels, 1},
                                         .swizzled = true});
  }
  launch_kernel<decode_kernel>("decode", mapped, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
