#include "runtime.cuh"
#include "weights/pack.cuh"

namespace nybble::NYBBLE_TIER {

void pack(const PackParams& p, Stream stream) {
  constexpr int kThreads = 256;
  const int64_t blocks = least<int64_t>(greatest<int64_t>(p.rows * p.columns / (8 * kThreads), 1), 4096);
  if (!Arch::kBf16 && p.rows)
    launch_kernel<scale_rows_kernel>("pack", p, {ceil_div<int64_t>(32 * p.rows, kThreads), kThreads}, stream);
  launch_kernel<pack_kernel>("pack", p, {blocks, kThreads}, stream);
}

}  // namespace nybble::NYBBLE_TIER
