#include "recurrent/kda_prepare.cuh"
#include "recurrent/kda_scan.cuh"
#include "recurrent/scan.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

static_assert(greatest(sizeof(delta::PrepareMemory), sizeof(delta::ScanMemory)) <= Arch::kSharedBytes);

void delta_rule(const DeltaRuleParams& p, Stream stream) {
  visit_operands("delta_rule", p.y_dtype, [](auto) {});
  const int64_t heads = int64_t{p.sequences.count} * p.value_heads;
  const int64_t chunks = p.chunks().tiles(p.sequences.is_ragged()) * p.value_heads;
  auto grid = [](int64_t blocks, int groups, int shared_bytes) {
    return Grid{blocks, groups * delta::kWarpThreads, shared_bytes, 1, false, Arch::kClusters};
  };
  if (p.by_channel) {
    const Grid scan = grid(heads * ceil_div(p.value_dim, kda::kScanRows), 1, sizeof(kda::ScanMemory));
    launch_kernel<kda_prepare_kernel>("delta_rule", p, grid(chunks, 1, sizeof(kda::PrepareMemory)), stream);
    if (heads) launch_kernel<kda_scan_kernel>("delta_rule", p, scan, stream);
  } else {
    const Grid scan = grid(heads * ceil_div(p.value_dim, delta::kScanRows), 2, sizeof(delta::ScanMemory));
    launch_kernel<delta_prepare_kernel>("delta_rule", p, grid(chunks, 1, sizeof(delta::PrepareMemory)), stream);
    if (heads) launch_kernel<delta_scan_kernel>("delta_rule", p, scan, stream);
  }
}

}  // namespace nybble::NYBBLE_TIER
