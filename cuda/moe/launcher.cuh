// The launcher for one layout. Each family of layouts has a file that instantiates it, so that they compile side by
// side.
#pragma once

#include "moe/choice.cuh"
#include "moe/grouped.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

template <class C>
void launch_grouped(const ExpertGemm& p, Stream stream) {
  moe::GroupedLaunch launch = {p};
  const DeviceScope scope(stream.device);
  Grid grid = plan_grouped(launch, C::kThreadGroups, C::kTokens, C::L::kBlockBytes, stream.device);
  grid.threads = C::kThreads, grid.shared_bytes = C::kBytes;
  launch_kernel<grouped_kernel<C>>("moe", launch, grid, stream);
}

template <class L>
void launch_experts(const ExpertGemm& p, Stream stream) {
  if constexpr (Arch::kFp4 && L::kId == LayoutId::e2m1_e4m3_16) {
    if (p.x.is_fp4) return launch_grouped<moe::Config<L, linear::Fp4Input>>(p, stream);
  }
  visit_operands("moe", p.x.dtype, [&]<class T>(T) {
    if (p.assignment.offsets) return launch_grouped<moe::Config<L, T>>(p, stream);
    moe::DirectLaunch launch = {p};
    const Grid grid = plan_direct(launch, stream.device);
    launch_kernel<direct_kernel<L, T>>("moe", launch, grid, stream);
  });
}

#define NYBBLE_INSTANTIATE_EXPERTS(name, ...) template void launch_experts<layouts::name>(const ExpertGemm&, Stream);

}  // namespace nybble::NYBBLE_TIER
