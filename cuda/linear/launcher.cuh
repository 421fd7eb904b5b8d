// The launcher for one layout. Each family of layouts has a file that instantiates it, so that they compile side by
// side.
#pragma once

#include <utility>

#include "linear/choice.cuh"
#include "linear/kernel.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

template <class C>
void launch_config(const LinearParams& p, int splits, Stream stream) {
  linear::Launch launch = linear::plan_launch<C>(p, splits);
  const DeviceScope scope(stream.device);
  if constexpr (Arch::kBulkCopy)
    describe_operands(launch, C::kTokens, C::kRows, C::kDepth, C::kPiecesPerBlock, C::L::kBlockBytes);
  const Grid grid = plan_grid(launch, C::kTile, C::kThreads, C::kBytes, stream.device);
  launch_kernel<linear_kernel<C>>("linear", launch, grid, stream);
}

template <class L>
void launch_linear(const LinearParams& p, LinearChoice choice, Stream stream) {
  auto launch = [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    auto attempt = [&]<int kTile>() {
      if (choice.tile != kTile + 1) return;
      if constexpr (linear::has_fp8_kernel(L::kId) && linear::takes_fp8(linear::kTiles[kTile])) {
        if (p.x_is_fp8) return launch_config<linear::Config<L, linear::Fp8Input, kTile>>(p, choice.splits, stream);
      }
      if constexpr (Arch::kFp4 && L::kId == LayoutId::e2m1_e4m3_16) {
        if (p.x_is_fp4) return launch_config<linear::Config<L, linear::Fp4Input, kTile>>(p, choice.splits, stream);
      }
      visit_operands("linear", p.x_dtype,
                     [&]<class T>(T) { launch_config<linear::Config<L, T, kTile>>(p, choice.splits, stream); });
    };
    (attempt.template operator()<kIndex>(), ...);
  };
  launch(std::make_integer_sequence<int, linear::kTileCount>{});
}

#define NYBBLE_INSTANTIATE(name, ...) \
  template void launch_linear<layouts::name>(const LinearParams&, LinearChoice, Stream);

}  // namespace nybble::NYBBLE_TIER
