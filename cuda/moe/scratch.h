// Where a layer's intermediates lie in its scratch. The host sizes it before it knows the tier or any address.
#pragma once

#include "moe/moe.h"

namespace nybble {

constexpr int64_t kMostMoeScratch = 900'000'000;

// Staged rows are padded with zeros to a whole block of any layout.
constexpr int staged_width(int columns) { return round_up(columns, 128); }

struct ProjectionScratch : Arena {
  int64_t staged, ordered, unfused;

  ProjectionScratch(const Projection& p, int64_t staged_values, int64_t x_rows, int64_t rows)
      : staged(take(2 * staged_values)),
        ordered(take(2 * x_rows * greatest(p.w.ordered_columns, p.up.ordered_columns))),
        unfused(take(p.is_unfused() ? 8 * rows * round_up(p.outputs(), 8) : 0)) {}

  explicit ProjectionScratch(const GroupedLinearParams& p)
      : ProjectionScratch(p.projection, p.x.is_aligned(p.x_columns) ? 0 : int64_t{p.x_rows} * staged_width(p.x_columns),
                          p.x_rows, p.assignment.rows) {}
};

struct MoeScratch : ProjectionScratch {
  int64_t offsets, sources, x_scales, h, rounded_h, h_scales, ordered_h, y, y_scales;

  static bool stages_x(const MoeParams& p) { return p.rounding != Rounding::kNone || !p.x.is_aligned(p.down.rows); }

  // With a scale for each expert, a token is rounded once for each of its routes.
  static int repeats(const MoeParams& p) {
    return p.x_scales.stride && p.packed.format == Rounding::kNone ? p.ids.columns : 1;
  }

  // Passes are of one size, since a short one would be inefficient.
  static int chunk(const MoeParams& p) {
    if (p.chunk || !p.tokens) return least(p.chunk, p.tokens);
    const int64_t most = greatest<int64_t>(kMostMoeScratch * 256 / MoeScratch(p, 256).bytes, 1);
    return ceil_div<int64_t>(p.tokens, ceil_div<int64_t>(p.tokens, most));
  }

  MoeScratch(const MoeParams& p, int64_t tokens)
      : ProjectionScratch(p.gate_up, stages_x(p) ? tokens * repeats(p) * staged_width(p.down.rows) : 0,
                          tokens * repeats(p), tokens * p.ids.columns) {
    const int64_t routes = tokens * p.ids.columns, h_bytes = 2 * routes * staged_width(p.gate_up.outputs());
    const bool rounds = p.rounding != Rounding::kNone;
    offsets = take(4 * (p.down.experts + 1)), sources = take(4 * routes);
    x_scales = take(rounds ? 4 * routes : 0), h_scales = take(rounds ? 4 * routes : 0);
    h = take(h_bytes), rounded_h = take(rounds ? h_bytes : 0), ordered_h = take(2 * routes * p.down.ordered_columns);
    y = take(routes * staged_width(p.down.rows) * (p.fp8_experts ? 1 : 2));
    y_scales = take(p.fp8_experts ? routes * staged_width(p.down.rows) / 32 : 0);
  }
};

}  // namespace nybble
