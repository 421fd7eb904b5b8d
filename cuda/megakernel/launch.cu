#include <stdexcept>

#include "megakernel/kernel.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

using namespace megakernel;

void map_pool(ptx::TensorMap& map, const Pages& pages) {
  if (!Arch::kBulkCopy || !pages.pool_rows) return;
  const int panels = ceil_div(pages.head_dim, kPanelColumns);
  encode_tensor_map(&map, {.data = pages.pool,
                           .sizes = {least(pages.head_dim / 4, 16), pages.pool_rows, panels, 1},
                           .strides = {2 * pages.head_dim, 128, 128},
                           .box = {16, 1 << pages.tile_shift, panels, 1},
                           .swizzled = true});
}

}  // namespace

// A cooperative launch starts only when all blocks can be resident, and fails if they never can.
void decode(const Launch& launch, int blocks, Stream stream) {
  const Grid grid = {.blocks = blocks, .threads = kThreads, .shared_bytes = shared_bytes(launch), .cooperative = true};
  MappedLaunch mapped = {launch};
  for (int pool = 0; pool < kPools; ++pool) map_pool(mapped.maps[pool], launch.pages[pool]);
  auto run = [&]<class V>(V) {
    if constexpr (V::kSeveral && !Arch::kBf16) {
      throw std::runtime_error("decode: this tier runs one token in a step");
    } else {
      launch_kernel<decode_kernel<V>>("decode", mapped, grid, stream);
    }
  };
  if (launch.tokens == 1) return launch.options.any ? run(Variant<1, true>{}) : run(Variant<1, false>{});
  launch.tokens <= kMmaTokens ? run(Variant<kMmaTokens, true>{}) : run(Variant<kMaxTokens, true>{});
}

}  // namespace nybble::NYBBLE_TIER
