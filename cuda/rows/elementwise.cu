// Activations that no GEMM applies by itself.
#include "rows/thread_groups.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

NYBBLE_DEVICE float activate(Glu activation, float gate, float up, float limit) {
  gate = gate > limit ? limit : gate, up = clip(up, limit);
  if (activation == Glu::kGeglu) return gelu(gate) * up;
  return activation == Glu::kSwiglu ? silu(gate) * up : gate * sigmoid(1.702f * gate) * (up + 1);
}

// From `first` alone if that has both, in runs of so many columns.
NYBBLE_DEVICE void load_both(const Strided& first, const Strided& second, int run, int row, int columns, int column,
                             Vec8& gate, Vec8& up) {
  gate = Row(first, row, run ? 2 * columns : columns)[run ? 2 * column : column];
  up = run ? Row(first, row, 2 * columns)[2 * column + 8] : Row(second, row, columns)[column];
  if (run == 1) deinterleave(gate, up);
}

// Whether they are the even and the odd columns of one matrix, as gpt-oss's biases are.
bool are_interleaved(const Strided& even, const Strided& odd) {
  return even.column_stride == 2 && odd.column_stride == 2 && even.dtype == odd.dtype &&
         even.row_stride == odd.row_stride && odd.data == static_cast<const uint8_t*>(even.data) + size_of(even.dtype);
}

__global__ void __launch_bounds__(kMostRowThreads) glu_kernel(const __grid_constant__ WithThreadGroups<GluParams> p) {
  const ThreadGroup thread_group(p.thread_groups, p.rows, p.y.columns);
  ptx::follow_previous_kernel();
  const int row = thread_group.row, expert = p.gate_bias.data ? p.experts[row] : -1;
  thread_group.for_each([&](int column, bool live) {
    if (!live) return;
    Vec8 gate, up, gate_bias, up_bias;
    load_both(p.gate, p.up, p.run, row, p.columns, column, gate, up);
    if (expert >= 0) {
      load_both(p.gate_bias, p.up_bias, !p.up_bias.data, expert, p.columns, column, gate_bias, up_bias);
      gate = gate.plus(gate_bias), up = up.plus(up_bias);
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

void glu(const GluParams& params, Stream stream) {
  GluParams p = params;
  // Apart, their values would be loaded one after another.
  if (are_interleaved(p.gate_bias, p.up_bias)) p.gate_bias.column_stride = 1, p.up_bias = {};
  launch_thread_groups<glu_kernel>("glu", p, {.columns = p.y.columns, .pieces = 2}, stream);
}

void soft_cap(const SoftCapParams& p, Stream stream) {
  launch_thread_groups<soft_cap_kernel>("soft_cap", p, {.columns = p.y.columns}, stream);
}

}  // namespace nybble::NYBBLE_TIER
