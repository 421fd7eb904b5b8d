// Rows of a table of floats, by their numbers.
#include "rows/thread_groups.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

__global__ void __launch_bounds__(kMostRowThreads)
    gather_kernel(const __grid_constant__ WithThreadGroups<GatherParams> p) {
  const ThreadGroup thread_group(p.thread_groups, p.rows, p.y.columns);
  ptx::follow_previous_kernel();
  const int id = p.ids(0, thread_group.row);
  const Row source(p.table, greatest(id, 0), id < 0 ? 0 : p.y.columns);
  thread_group.for_each([&](int column, bool live) {
    if (live) (source[column] * p.scale).store(p.y, thread_group.row, column);
  });
}

}  // namespace

void gather_rows(const GatherParams& p, Stream stream) {
  launch_thread_groups<gather_kernel>("gather_rows", p, {.columns = p.y.columns}, stream);
}

}  // namespace nybble::NYBBLE_TIER
