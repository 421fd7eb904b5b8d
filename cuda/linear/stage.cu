#include "linear/stage.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

void stage_input(const StageParams& p, Stream stream) {
  const Grid grid = {.blocks = p.tokens,
                     .threads = kStageThreads,
                     .shared_bytes = kStageThreads / 32 * 4,
                     .overlaps = Arch::kClusters};
  if (p.dtype == Dtype::kFloat16) return launch_kernel<stage_kernel<Fp16>>("linear", p, grid, stream);
  launch_kernel<stage_kernel<Bf16>>("linear", p, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
