#include "rows/teams.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

template <bool kPairs>
__global__ void __launch_bounds__(kMostRowThreads) rms_norm_kernel(const __grid_constant__ Teamed<NormParams> p) {
  const Team team(p.teams, p.rows, p.columns);
  const Row<kPairs> x(p.x, team.row, p.columns);
  auto row_of = [&](const Strided& matrix) { return Row(matrix, team.row, p.columns); };
  ptx::let_next_kernel_start();
  team.prefetch(x);
  if (p.residual.data) team.prefetch(row_of(p.residual), 32);
  if (p.gate.data) team.prefetch(row_of(p.gate));
  if (p.weight.data && blockIdx.x < 8) team.prefetch(row_of(p.weight), 32);
  if (p.logits.data && team.leads())
    ptx::prefetch_to_l2(static_cast<const uint8_t*>(p.logits.data) +
                        p.logits.offset(team.row) * size_of(p.logits.dtype));
  ptx::wait_for_previous_kernel();

  // With few rows a thread has only its first eight, and so reads nothing twice.
  const int first = team.rank * 8;
  const float logit = p.logits.data ? p.logits(team.row, 0) : 0.0f;
  const Row residual = row_of(p.residual);
  Eight kept;
  float squares = 0;
  team.for_each([&](int column, bool live) {
    Eight r = x[column];
    if (p.residual.data && live) {
      r = residual[column]
              .plus(r, p.logits.data ? 2 * sigmoid(logit * ptx::reciprocal(p.streams)) : 1.0f)
              .rounded_to(p.sum.dtype);
      r.store(p.sum, team.row, column);
    }
    if (column == first) kept = r;
    squares += r.squares();
  });
  const float scale = rsqrtf(team.sum(squares) * ptx::reciprocal(p.columns) + p.eps);

  const Row weight = row_of(p.weight), gate = row_of(p.gate), summed = row_of(p.stored_sum);
  team.for_each([&](int column, bool live) {
    if (!live) return;
    Eight y = (column == first ? kept : p.residual.data ? summed[column] : x[column]) * scale;
    if (p.weight.data) y = y.map([&](float y, float w) { return y * (p.offset + w); }, weight[column]);
    if (p.gate.data)
      y = y.map([&](float y, float g) { return y * sigmoid(g) * (p.sigmoid_gate ? 1.0f : g); }, gate[column]);
    y.store(p.y, team.row, column);
  });
}

}  // namespace

void rms_norm(const NormParams& params, Stream stream) {
  NormParams p = params;
  p.stored_sum = strided(p.sum);
  const RowWork work = {.columns = p.columns, .reduces = true, .pieces = p.gate.data || p.residual.data ? 2 : 4};
  if (p.x.has_pairs(p.columns)) return launch_teams<rms_norm_kernel<true>>("rms_norm", p, work, stream);
  launch_teams<rms_norm_kernel<false>>("rms_norm", p, work, stream);
}

}  // namespace nybble::NYBBLE_TIER
