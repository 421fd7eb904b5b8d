// Chooses a kernel for a product, and describes its operands to the copy engine.
#include "linear/choice.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

using namespace linear;

Tile tile_of(const LinearParams& p, int number) {
  return visit_layout(p.w.layout, [&]<class L>(L) { return tile_for<L>(number - 1, p.x_is_fp8); });
}

bool can_take(const LinearParams& p, int number) {
  return number >= 1 && number <= kTileCount && (!p.x_is_fp8 || takes_fp8(kTiles[number - 1]));
}

int most_splits(const LinearParams& p, const Tile& tile) {
  if (!Arch::kClusters || tile.persistent || p.peak_rows) return 1;
  return least<int64_t>(kMaxLinearSplits, ceil_div<int64_t>(p.w.blocks, tile.depth));
}

// The time of the busiest multiprocessor, in columns of a tile that is not persistent. A block's start and end cost as
// much as some more columns. The persistent tile is twice as large, and a little more efficient.
int64_t cost(const LinearParams& p, const Tile& tile, int splits, int multiprocessors) {
  const int64_t rows = p.up_offset ? 2 * p.outputs : p.outputs, columns = p.x_pieces * (p.x_is_fp8 ? 128 : 64);
  const int64_t row_tiles = round_up<int64_t>(ceil_div<int64_t>(rows, tile.rows()), tile.sharers());
  const int64_t jobs = row_tiles * ceil_div(p.tokens, tile.tokens) * splits;
  const int64_t ends =
      tile.persistent ? (p.up_offset && (p.bias || p.token_scales) ? 768 : 384) : (splits > 1 ? 1024 : 640);
  const int64_t each = (tile.persistent ? columns * 15 / 8 : columns / splits) + ends;
  return ceil_div<int64_t>(jobs, multiprocessors) * each;
}

int choose_splits(const LinearParams& p, const Tile& tile, int multiprocessors) {
  int best = 1;
  for (int splits = 2; splits <= most_splits(p, tile); splits *= 2)
    if (cost(p, tile, splits, multiprocessors) < cost(p, tile, best, multiprocessors)) best = splits;
  return best;
}

// The narrowest tile that holds all tokens, unless the persistent one, which is last, is faster.
int choose_tile(const LinearParams& p, int multiprocessors) {
  const int widest = kTileCount - kTiles[kTileCount - 1].persistent;
  for (int number = 1; number < widest; ++number)
    if (can_take(p, number) && p.tokens <= kTiles[number - 1].tokens) return number;
  auto time = [&](int number) {
    const Tile tile = tile_of(p, number);
    return cost(p, tile, choose_splits(p, tile, multiprocessors), multiprocessors);
  };
  return time(kTileCount) < time(widest) ? kTileCount : widest;
}

}  // namespace

void describe_operands(Launch& p, int tokens, int rows, int depth, int pieces_per_block, int block_bytes) {
  encode_tensor_map(&p.x_map, {.data = p.x,
                               .sizes = {16, p.tokens, p.x_pieces, 1},
                               .strides = {p.x_stride, 128, 128},
                               .box = {16, tokens, depth * pieces_per_block, 1},
                               .swizzled = true});
  // The last dimension is gate and up.
  const int halves = p.up_offset ? 2 : 1;
  const int64_t tiles = p.up_offset ? p.up_offset / kTileRows : p.w.tiles(), tile_bytes = p.w.blocks * block_bytes;
  encode_tensor_map(
      &p.w_map, {.data = p.w.data,
                 .sizes = {block_bytes / 8, p.w.blocks, tiles, halves},
                 .strides = {block_bytes, tile_bytes << p.interleaved, p.interleaved ? tile_bytes : tiles * tile_bytes},
                 .box = {block_bytes / 8, depth, rows / kTileRows / halves, halves}});
}

Grid plan_grid(const Launch& p, const Tile& tile, int threads, int shared_bytes, int device) {
  const int64_t jobs = p.jobs(), count = multiprocessors(device);
  Grid grid = {.blocks = jobs,
               .threads = threads,
               .shared_bytes = shared_bytes,
               .cluster = p.splits * tile.sharers(),
               .overlaps = Arch::kClusters};
  if (tile.persistent) grid.blocks = least(jobs, count / tile.sharers() * tile.sharers());
  // The next kernel starts early, and would put two blocks on a multiprocessor that this one leaves idle, which costs
  // it a fifth of its time. So the few spare ones repeat a job, from L2. Clusters are spread more evenly, too.
  if (tile.resident > 1 && p.splits == 1 && jobs < count && 10 * jobs >= 9 * count && count % 2 == 0)
    grid.blocks = count, grid.cluster = 2;
  return grid;
}

bool prefers_fp8(LayoutId layout, int64_t tokens) { return Arch::kWgmma && has_fp8_kernel(layout) && tokens > 64; }

int linear_tiles() { return kTileCount; }

void run_linear(const LinearParams& p, Stream stream) {
  LinearChoice choice = p.choice;
  const int count = multiprocessors(stream.device);
  if (!can_take(p, choice.tile)) choice = {choose_tile(p, count), 0};
  const Tile tile = tile_of(p, choice.tile);
  choice.splits = choice.splits < 1 ? choose_splits(p, tile, count) : least(choice.splits, most_splits(p, tile));
  visit_layout(p.w.layout, [&]<class L>(L) { launch_linear<L>(p, choice, stream); });
}

}  // namespace nybble::NYBBLE_TIER
