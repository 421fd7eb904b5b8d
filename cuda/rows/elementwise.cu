// Activations that no GEMM applies by itself.
#include "rows/thread_groups.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

NYBBLE_DEVICE float activate(Glu activation, float gate, float up, float limit) {
  gate = gate > limit ? limit : gate, up = clip(up, limit);
  if (activation == Glu::kGeglu) return gelu(gate) * up;
  return activation == Glu::kSwiglu ? silu(gate) * up : gate * sigmoid(1.702f * gate) * (up + 1);
}

__global__ void __launch_bounds__(kMostRowThreads) glu_kernel(const __grid_constant__ WithThreadGroups<GluParams> p) {
  const ThreadGroup thread_group(p.thread_groups, p.rows, p.y.columns);
  ptx::follow_previous_kernel();
  const int row = thread_group.row, expert = p.gate_bias.data ? p.experts[row] : -1;
  thread_group.for_each([&](int column, bool live) {
    if (!live) return;
    Vec8 gate = Row(p.gate, row, p.run ? 2 * p.columns : p.columns)[p.run ? 2 * column : column];
    Vec8 up = p.run ? Row(p.gate, row, 2 * p.columns)[2 * column + 8] : Row(p.up, row, p.columns)[column];
    if (p.run == 1) deinterleave(gate, up);
    if (expert >= 0) {
      gate = gate.plus(Row(p.gate_bias, expert, p.columns)[column]);
      up = up.plus(Row(p.up_bias, expert, p.columns)[column]);
    }
    gate.map([&](float g, float u) { return activate(p.activation, g, u, p.limit); }, up).store(p.y, row, column);
  });
}

__global__ void __launch_bounds__(kMostRowThreads)
    soft_cap_kernel(const __grid_constant__ WithThreadGroups<SoftCapParams> p) {
  const ThreadGroup thread_group(p.thread_groups, p.rows, p.y.columns);
  ptx::follow_previous_kernel();
  const Row x(p.x, thread_group.row, p.y.columns);
  const float inverse = ptx::reciprocal(p.cap);
  thread_group.for_each([&](int column, bool live) {
    if (live)
      x[column].map([&](float x) { return p.cap * fast_tanh(x * inverse); }).store(p.y, thread_group.row, column);
  });
}

}  // namespace

void glu(const GluParams& p, Stream stream) {
  launch_thread_groups<glu_kernel>("glu", p, {.columns = p.y.columns, .pieces = 2}, stream);
}

void soft_cap(const SoftCapParams& p, Stream stream) {
  launch_thread_groups<soft_cap_kernel>("soft_cap", p, {.columns = p.y.columns}, stream);
}

}  // namespace nybble::NYBBLE_TIER
