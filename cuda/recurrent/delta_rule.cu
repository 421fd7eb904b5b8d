#include "recurrent/prepare.cuh"
#include "recurrent/scan.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

static_assert(greatest(sizeof(delta::PrepareMemory), sizeof(delta::ScanMemory)) <= Arch::kSharedBytes);

void delta_rule(const DeltaRuleParams& p, Stream stream) {
  using namespace delta;
  visit_operands("delta_rule", p.y_dtype, [](auto) {});
  const int64_t heads = int64_t{p.sequences.count} * p.value_heads;
  Grid grid = {.blocks = p.chunks().tiles(p.sequences.is_ragged()) * p.value_heads,
               .threads = kWarpThreads,
               .shared_bytes = sizeof(PrepareMemory),
               .overlaps = Arch::kClusters};
  launch_kernel<delta_prepare_kernel>("delta_rule", p, grid, stream);
  grid.blocks = heads * ceil_div(p.value_dim, kScanRows), grid.threads *= 2, grid.shared_bytes = sizeof(ScanMemory);
  if (heads) launch_kernel<delta_scan_kernel>("delta_rule", p, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
