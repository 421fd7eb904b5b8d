#include "rows/teams.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

__global__ void __launch_bounds__(kMostRowThreads) rms_norm_kernel(const __grid_constant__ Teamed<NormParams> p) {
  const Team team(p.teams, p.rows);
  const Row x(p.x, team.row, p.columns), weight(p.weight, team.row, p.columns);
  ptx::let_next_kernel_start();
  if (p.weight.data && blockIdx.x < 8) weight.prefetch(team.rank, team.size);
  ptx::wait_for_previous_kernel();
  x.prefetch(team.rank, team.size);
  if (p.gate.data) Row(p.gate, team.row, p.columns).prefetch(team.rank, team.size);

  float squares = 0;
  if (p.residual.data) {
    const Row residual(p.residual, team.row, p.columns);
    residual.prefetch(team.rank, team.size);
    const float factor = p.logits.data ? 2 * sigmoid(p.logits(team.row, 0) / p.streams) : 1.0f;
    team.for_each(p.columns, [&](int column, bool live) {
      if (!live) return;
      const Eight sum = residual[column].plus(x[column], factor).rounded_to(p.sum.dtype);
      sum.store(p.sum, team.row, column), squares += sum.squares();
    });
  } else {
    team.for_each(p.columns, [&](int column, bool) { squares += x[column].squares(); });
  }
  const float scale = rsqrtf(team.sum(squares) / p.columns + p.eps);

  // A thread reads again only what it wrote itself.
  const Row summed(p.residual.data ? p.stored_sum : p.x, team.row, p.columns), gate(p.gate, team.row, p.columns);
  team.for_each(p.columns, [&](int column, bool live) {
    if (!live) return;
    Eight y = summed[column] * scale;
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
  launch_teams<rms_norm_kernel>("rms_norm", p, p.columns, 4, stream);
}

}  // namespace nybble::NYBBLE_TIER
