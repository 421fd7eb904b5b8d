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

// Knowing the layout, or with several tokens that there are no options, gains about 2%. Each kernel adds to the wheel,
// so only Hopper has those.
template <int kTokens>
void visit_variant(const Launch& launch, auto visitor) {
  using Nvfp4 = layouts::e2m1_e4m3_16;
  if constexpr (kTokens > 1 && !Arch::kBf16) {
    throw std::runtime_error("decode: this tier runs one token in a step");
  } else {
    if constexpr (kTokens == 1 && Arch::kWgmma) {
      if (!launch.options.any && launch.only_layout == Nvfp4::kId) return visitor(Variant<1, false, Nvfp4>{});
    }
    if constexpr (kTokens == 1 || Arch::kWgmma) {
      if (!launch.options.any) return visitor(Variant<kTokens, false>{});
    }
    visitor(Variant<kTokens, true>{});
  }
}

}  // namespace

// A cooperative launch starts only when all blocks can be resident, and fails if they never can.
void decode(const Launch& launch, int blocks, Stream stream) {
  const Grid grid = {.blocks = blocks, .threads = kThreads, .shared_bytes = shared_bytes(launch), .cooperative = true};
  MappedLaunch mapped = {launch};
  for (int pool = 0; pool < kPools; ++pool) map_pool(mapped.maps[pool], launch.pages[pool]);
  auto run = [&]<class V>(V) { launch_kernel<decode_kernel<V>>("decode", mapped, grid, stream); };
  if (launch.tokens == 1) return visit_variant<1>(launch, run);
  launch.tokens <= kMmaTokens ? visit_variant<kMmaTokens>(launch, run) : visit_variant<kMaxTokens>(launch, run);
}

}  // namespace nybble::NYBBLE_TIER
