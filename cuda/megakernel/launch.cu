#include "megakernel/kernel.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

void map_pool(ptx::TensorMap& map, const megakernel::Pages& pages) {
  if (!Arch::kBulkCopy || !pages.pool_rows) return;
  const int panels = ceil_div(pages.head_dim, megakernel::kPanelColumns);
  encode_tensor_map(&map, {.data = pages.pool,
                           .sizes = {least(pages.head_dim / 4, 16), pages.pool_rows, panels, 1},
                           .strides = {2 * pages.head_dim, 128, 128},
                           .box = {16, 1 << pages.tile_shift, panels, 1},
                           .swizzled = true});
}

}  // namespace

// A cooperative launch starts only when all blocks can be resident, and fails if they never can.
void decode(const megakernel::Launch& launch, int blocks, Stream stream) {
  const Grid grid = {
      .blocks = blocks, .threads = megakernel::kThreads, .shared_bytes = shared_bytes(launch), .cooperative = true};
  megakernel::MappedLaunch mapped = {launch};
  map_pool(mapped.page_map, launch.pages), map_pool(mapped.window_map, launch.options.window_pages);
  if (launch.options.any) return launch_kernel<decode_kernel<true>>("decode", mapped, grid, stream);
  launch_kernel<decode_kernel<false>>("decode", mapped, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
