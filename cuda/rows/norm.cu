#include "rows/thread_groups.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

struct NormLaunch : NormParams {
  Strided stored_sum;
};

NYBBLE_DEVICE Vec8 weighted(const auto& p, const Vec8& y, const Vec8& weight) {
  return y.map([&](float y, float w) { return y * (p.offset + w); }, weight);
}

NYBBLE_DEVICE Vec8 gated(const NormParams& p, const Vec8& y, const Vec8& gate) {
  return y.map([&](float y, float g) { return y * sigmoid(g) * (p.sigmoid_gate ? 1.0f : g); }, gate);
}

template <bool kPairs>
__global__ void __launch_bounds__(kMostRowThreads)
    rms_norm_kernel(const __grid_constant__ WithThreadGroups<NormLaunch> p) {
  const ThreadGroup thread_group(p.thread_groups, p.rows, p.columns);
  const Row<kPairs> x(p.x, thread_group.row, p.columns);
  auto row_of = [&](const Strided& matrix) { return Row(matrix, thread_group.row, p.columns); };
  ptx::let_next_kernel_start();
  thread_group.prefetch(x);
  if (p.residual.data) thread_group.prefetch(row_of(p.residual), 32);
  if (p.gate.data) thread_group.prefetch(row_of(p.gate));
  if (p.weight.data && blockIdx.x < 8) thread_group.prefetch(row_of(p.weight), 32);
  if (p.logits.data && thread_group.leads())
    ptx::prefetch_to_l2(static_cast<const uint8_t*>(p.logits.data) +
                        p.logits.offset(thread_group.row) * size_of(p.logits.dtype));
  ptx::wait_for_previous_kernel();

  // With few rows a thread has only its first eight, and so reads nothing twice.
  const int first = thread_group.rank * 8;
  const float logit = p.logits.data ? p.logits(thread_group.row, 0) : 0.0f;
  const Row residual = row_of(p.residual);
  Vec8 kept;
  float squares = 0;
  thread_group.for_each([&](int column, bool live) {
    Vec8 r = x[column];
    if (p.residual.data && live) {
      r = residual[column]
              .plus(r, p.logits.data ? 2 * sigmoid(logit * ptx::reciprocal(p.streams)) : 1.0f)
              .rounded_to(p.sum.dtype);
      r.store(p.sum, thread_group.row, column);
    }
    if (column == first) kept = r;
    squares += r.squares();
  });
  const float scale = rsqrtf(thread_group.sum(squares) * ptx::reciprocal(p.columns) + p.eps);

  const Row weight = row_of(p.weight), gate = row_of(p.gate), summed = row_of(p.stored_sum);
  thread_group.for_each([&](int column, bool live) {
    if (!live) return;
    Vec8 y = (column == first ? kept : p.residual.data ? summed[column] : x[column]) * scale;
    if (p.weight.data) y = weighted(p, y, weight[column]);
    if (p.gate.data) y = gated(p, y, gate[column]);
    y.store(p.y, thread_group.row, column);
  });
}

// With few rows the time is that of a thread's own instructions and trips to memory. So where each has one piece, and
// all are aligned, this makes one trip with a fraction of the code. x and the gate have 16 bits. With kFloats the
// weight and any residual are float32, and otherwise the weight has 16 bits too.
template <bool kFloats>
__global__ void __launch_bounds__(kMostRowThreads)
    short_norm_kernel(const __grid_constant__ WithThreadGroups<NormLaunch> p) {
  const ThreadGroup thread_group(p.thread_groups, p.rows, p.columns);
  auto row_of = [&](const Strided& matrix) { return Row<true>(matrix, thread_group.row, matrix.data ? p.columns : 0); };
  const Row<true> x = row_of(p.x), weight = row_of(p.weight), gate = row_of(p.gate);
  const int column = thread_group.rank * 8;
  auto floats_of = [&](const Strided& matrix) {
    const float* own = static_cast<const float*>(matrix.data) + matrix.offset(thread_group.row) + column;
    return kFloats && matrix.data && column < p.columns ? own : nullptr;
  };
  const float *float_weight = floats_of(p.weight), *residual = floats_of(p.residual);
  if (!kFloats) x.prefetch(column), weight.prefetch(column), gate.prefetch(column);
  if (float_weight && blockIdx.x < 8) ptx::prefetch_to_l2(float_weight);
  ptx::follow_previous_kernel();

  const Words<4> pairs[] = {x.pairs(column), kFloats ? Words<4>{} : weight.pairs(column), gate.pairs(column)};
  const Vec8 floats[] = {float_weight ? Vec8::of(float_weight) : Vec8{}, residual ? Vec8::of(residual) : Vec8{}};
  Vec8 y = Vec8::of(pairs[0], p.x.dtype);
  if (residual) y = floats[1].plus(y);
  if (residual && thread_group.is_real) y.store(p.sum, thread_group.row, column);
  y = y * rsqrtf(thread_group.sum(y.squares()) * ptx::reciprocal(p.columns) + p.eps);
  if (p.weight.data) y = weighted(p, y, kFloats ? floats[0] : Vec8::of(pairs[1], p.weight.dtype));
  if (p.gate.data) y = gated(p, y, Vec8::of(pairs[2], p.gate.dtype));
  if (thread_group.is_real) y.store(p.y, thread_group.row, column);
}

bool has_aligned_floats(const Strided& x) {
  return x.dtype == Dtype::kFloat32 && x.column_stride == 1 &&
         (reinterpret_cast<uintptr_t>(x.data) | 4 * (x.row_stride | x.leap)) % 16 == 0;
}

struct SandwichLaunch : SandwichParams {
  Strided stored;  // the residual
};

// A thread reads the same columns in each of its three passes, so the later ones find them in L1.
__global__ void __launch_bounds__(kMostRowThreads, 1)
    sandwich_norm_kernel(const __grid_constant__ WithThreadGroups<SandwichLaunch> p) {
  const ThreadGroup thread_group(p.thread_groups, p.rows, p.columns);
  auto load = [&](const Strided& x, int column) { return Row(x, thread_group.row, x.data ? p.columns : 0)[column]; };
  auto inverse_rms = [&](float squares) {
    return rsqrtf(thread_group.sum(squares) * ptx::reciprocal(p.columns) + p.eps);
  };
  ptx::follow_previous_kernel();

  float squares = 0;
  thread_group.for_each([&](int column, bool) { squares += load(p.x, column).squares(); });
  const float post_scale = inverse_rms(squares), scale = p.scale.data ? p.scale(0, 0) : 1.0f;
  __syncthreads();  // both sums go through the same shared memory

  squares = 0;
  thread_group.for_each([&](int column, bool live) {
    if (!live) return;
    Vec8 r = load(p.x, column);
    if (p.post_weight.data) r = weighted(p, r * post_scale, load(p.post_weight, column));
    r = (r.plus(load(p.stored, column)) * scale).rounded_to(p.residual.dtype);
    r.store(p.residual, thread_group.row, column);
    squares += r.squares();
  });
  const float pre_scale = inverse_rms(squares);

  thread_group.for_each([&](int column, bool live) {
    if (!live) return;
    const Vec8 r = load(p.stored, column);
    (p.weight.data ? weighted(p, r * pre_scale, load(p.weight, column)) : r).store(p.y, thread_group.row, column);
  });
}

}  // namespace

void sandwich_norm(const SandwichParams& p, Stream stream) {
  launch_thread_groups<sandwich_norm_kernel>("sandwich_norm", SandwichLaunch{p, strided(p.residual)},
                                             {.columns = p.columns, .reduces = true, .pieces = 2}, stream);
}

void rms_norm(const NormParams& params, Stream stream) {
  const NormLaunch p = {params, strided(params.sum)};
  const RowWork work = {.columns = p.columns, .reduces = true, .pieces = p.gate.data || p.residual.data ? 2 : 4};
  auto has_pairs = [&](const Strided& x) { return !x.data || x.has_pairs(p.columns); };
  auto has_floats = [&](const Strided& x) { return !x.data || has_aligned_floats(x); };
  const bool is_short = p.columns <= 8 * kMostRowThreads && !are_many(p.rows, p.columns, stream) && !p.logits.data;
  if (is_short && has_pairs(p.x) && has_pairs(p.gate)) {
    if (has_pairs(p.weight) && !p.residual.data)
      return launch_thread_groups<short_norm_kernel<false>>("rms_norm", p, work, stream);
    if (has_floats(p.weight) && has_floats(p.residual))
      return launch_thread_groups<short_norm_kernel<true>>("rms_norm", p, work, stream);
  }
  if (p.x.has_pairs(p.columns)) return launch_thread_groups<rms_norm_kernel<true>>("rms_norm", p, work, stream);
  launch_thread_groups<rms_norm_kernel<false>>("rms_norm", p, work, stream);
}

}  // namespace nybble::NYBBLE_TIER
