// The grids of the two kernels for experts.
#include "moe/choice.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

using namespace moe;

// Warps split a row until there are enough of them to fill the GPU, and none has many loads to wait for in turn.
Grid plan_direct(DirectLaunch& p, int device) {
  const Stack& w = p.projection.w;
  const int64_t bands = p.projection.pairing == Pairing::kTwins ? w.tiles() : ceil_div(w.tiles(), 2);
  p.terms = p.weights.data ? p.assignment.ids.columns : 1;
  const int64_t wanted =
      greatest<int64_t>(48 * multiprocessors(device) / (bands * p.assignment.rows), ceil_div(w.blocks, 4));
  p.span = ceil_div<int64_t>(w.blocks, greatest<int64_t>(least<int64_t>(wanted, kDirectWarps / p.terms), 1));
  p.parts = ceil_div(w.blocks, p.span);
  p.rows = p.assignment.rows / p.terms, p.by_rows = Divisor(p.rows), p.by_parts = Divisor(p.parts);
  return {.blocks = bands * p.rows,
          .threads = 32 * least(p.terms * p.parts, kDirectWarps),
          .shared_bytes = p.terms * (p.parts * 64 + 4),
          .overlaps = Arch::kClusters};
}

Grid plan_grouped(GroupedLaunch& p, int thread_groups, int tokens, int block_bytes, int device) {
  const Projection& projection = p.projection;
  const bool has_twins = projection.pairing == Pairing::kTwins;
  p.row_tiles = ceil_div(projection.w.tiles(), thread_groups * kBandTiles * (has_twins ? 1 : 2));
  for (int band = 0; band < 2 && Arch::kBulkCopy; ++band) {
    const Stack& w = has_twins && band ? projection.up : projection.w;
    const int64_t tile_bytes = int64_t{w.blocks} * block_bytes;
    encode_tensor_map(&p.maps[band], {.data = w.data,
                                      .sizes = {block_bytes / 8, w.blocks, w.tiles(), w.experts},
                                      .strides = {block_bytes, w.tile_step * tile_bytes, w.expert_step * tile_bytes},
                                      .box = {block_bytes / 8, 1, kBandTiles, 1}});
  }
  const int64_t rows = p.assignment.rows, most_jobs = least(rows, rows / tokens + projection.w.experts) * p.row_tiles;
  return {.blocks = least<int64_t>(most_jobs, multiprocessors(device)), .overlaps = Arch::kClusters};
}

}  // namespace nybble::NYBBLE_TIER
