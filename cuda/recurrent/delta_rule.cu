#include "recurrent/prepare.cuh"
#include "recurrent/scan.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

static_assert(Arch::kVersion >= 90 || sizeof(delta::ScanMemory) <= 99 << 10);

void delta_rule(const DeltaRuleParams& p, Stream stream) {
  using namespace delta;
  const int64_t heads = int64_t{p.sequences} * p.value_heads;
  if (!heads || !p.tokens || !p.value_dim) return;
  Grid grid = {.blocks = heads * p.chunks(),
               .threads = kWarpThreads,
               .shared_bytes = sizeof(PrepareMemory),
               .overlaps = Arch::kClusters};
  launch_kernel<delta_prepare_kernel>("delta_rule", p, grid, stream);
  grid.blocks = heads * ceil_div(p.value_dim, kScanRows), grid.threads *= 2, grid.shared_bytes = sizeof(ScanMemory);
  launch_kernel<delta_scan_kernel>("delta_rule", p, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
