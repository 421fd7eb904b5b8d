// A thread reads the same columns in each of its three passes, so the later ones find them in L1. The variance has a
// pass of its own, since a large mean would cancel its digits.
#include "rows/layer_norm.h"
#include "rows/thread_groups.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

__global__ void __launch_bounds__(kMostRowThreads, 1)
    layer_norm_kernel(const __grid_constant__ WithThreadGroups<LayerNormParams> p) {
  const ThreadGroup thread_group(p.thread_groups, p.rows, p.columns);
  const Row x(p.x, thread_group.row, p.columns);
  auto mean_of = [&](auto f) {
    float sum = 0;
    thread_group.for_each([&](int column, bool) {
      const Vec8 values = x[column].map(f);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += column + i < p.columns ? values.at[i] : 0.0f;
    });
    return thread_group.sum(sum) / p.columns;
  };
  ptx::follow_previous_kernel();

  const float mean = mean_of([](float value) { return value; });
  __syncthreads();  // both sums go through the same shared memory
  const float scale = rsqrtf(mean_of([&](float value) { return (value - mean) * (value - mean); }) + p.eps);
  thread_group.for_each([&](int column, bool live) {
    if (!live) return;
    Vec8 y = x[column].map([&](float value) { return (value - mean) * scale; });
    if (p.weight.data) y = y * Row(p.weight, 0, p.columns)[column];
    if (p.bias.data) y = y.plus(Row(p.bias, 0, p.columns)[column]);
    y.store(p.y, thread_group.row, column);
  });
}

}  // namespace

void layer_norm(const LayerNormParams& p, Stream stream) {
  launch_thread_groups<layer_norm_kernel>("layer_norm", p, {.columns = p.columns, .reduces = true}, stream);
}

}  // namespace nybble::NYBBLE_TIER
