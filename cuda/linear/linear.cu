// Chooses a kernel for a GEMM, and describes its operands to TMA.
#include "linear/choice.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

using namespace linear;

constexpr int kMostNarrowTokens = 64;  // with more, a tile of few rows reads x too often unless the weight is small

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

int64_t tiles_of(const LinearParams& p, const Tile& tile) {
  const int64_t rows = p.up_offset ? 2 * p.outputs : p.outputs;
  return round_up<int64_t>(ceil_div<int64_t>(rows, tile.rows()), tile.sharers()) * ceil_div(p.tokens, tile.tokens);
}

// The time of the busiest multiprocessor, in columns of a tile of 128 x 128. A block's start and end cost as much as
// some more columns. The persistent tile is twice as large, and a little more efficient. The others take a quarter of
// the time, since two or more sets of warps share their columns, or with 96 tokens a third.
int64_t cost(const LinearParams& p, const Tile& tile, int splits, int multiprocessors) {
  const int64_t columns = p.x_pieces * (p.x_is_fp8 ? 128 : 64), jobs = tiles_of(p, tile) * splits;
  if (tile.persistent)
    return ceil_div<int64_t>(jobs, multiprocessors) *
           (columns * 15 / 8 + (p.up_offset && (p.bias || p.token_scales) ? 768 : 384));
  // A cluster lies within one GPC, and those have up to 18 multiprocessors, so large clusters leave some without work.
  const int usable = splits > 2 ? greatest(multiprocessors * 3 / 4, 1) : multiprocessors;
  const bool is_small = tile.rows() < 128;
  const int64_t ends = 640 + (splits > 1 ? (is_small ? 192 : 384) + 128 * (splits - 2) : 0);
  const int speed = !is_small ? 1 : tile.tokens > kMostNarrowTokens ? 3 : 4;
  return ceil_div<int64_t>(jobs, usable) * (columns / speed / splits + ends);
}

int choose_splits(const LinearParams& p, const Tile& tile, int multiprocessors) {
  int best = 1;
  for (int splits = 2; splits <= most_splits(p, tile); splits *= 2)
    if (cost(p, tile, splits, multiprocessors) < cost(p, tile, best, multiprocessors)) best = splits;
  return best;
}

int64_t best_cost(const LinearParams& p, int number, int multiprocessors) {
  const Tile tile = tile_of(p, number);
  return cost(p, tile, choose_splits(p, tile, multiprocessors), multiprocessors);
}

// The narrowest tile that holds all tokens, unless the persistent one, which is last, is faster.
int choose_tile(const LinearParams& p, int multiprocessors) {
  const int widest = kTileCount - kTiles[kTileCount - 1].persistent;
  for (int number = 1; number < widest; ++number)
    if (can_take(p, number) && p.tokens <= least(kTiles[number - 1].tokens, kMostNarrowTokens)) return number;
  return best_cost(p, kTileCount, multiprocessors) < best_cost(p, widest, multiprocessors) ? kTileCount : widest;
}

// A weight of few rows gives a wide tile too few blocks. One of the two before it is then better than many splits.
int narrowed(const LinearParams& p, int number, int multiprocessors) {
  if (!Arch::kWgmma || number < kTileCount - 1) return number;
  for (const int narrow : {kTileCount - 3, kTileCount - 2}) {
    const bool is_one_wave = can_take(p, narrow) && tiles_of(p, tile_of(p, narrow)) <= multiprocessors;
    if (is_one_wave && best_cost(p, narrow, multiprocessors) < best_cost(p, number, multiprocessors)) return narrow;
  }
  return number;
}

LinearParams some_tokens(LinearParams p, int first, int count) {
  p.x = static_cast<const uint8_t*>(p.x) + first * p.x_stride, p.tokens = count;
  p.y = static_cast<uint8_t*>(p.y) + first * p.y_stride * (p.y_dtype == Dtype::kFloat32 ? 4 : 2);
  if (p.token_scales) p.token_scales += first;
  if (p.gate) p.gate += int64_t{first} * p.outputs;
  return p;
}

// A few tokens past the last whole tile can cost a whole wave of blocks, where reading the weight again is cheaper.
// Returns how many should have a launch of their own.
int stragglers(const LinearParams& p, int multiprocessors) {
  constexpr int kWhole = 128, kMost = 32, kLaunch = 1040, kBytesPerColumn = 200;  // the last two in units of `cost`
  const int rest = p.tokens % kWhole;
  if (!Arch::kWgmma || p.x_is_fp8 || p.tokens < kWhole || rest == 0 || rest > kMost) return 0;
  auto time = [&](const LinearParams& q) { return best_cost(q, choose_tile(q, multiprocessors), multiprocessors); };
  // Smaller blocks take no less time, since dequantizing them is the limit.
  const int64_t block_bytes = visit_layout(p.w.layout, []<class L>(L) { return greatest(L::kBlockBytes, 1024); });
  const int64_t bytes = (p.up_offset ? 2 : 1) * ceil_div(p.outputs, kTileRows) * p.w.blocks * block_bytes;
  const int64_t again = kLaunch + bytes / (kBytesPerColumn * multiprocessors);
  return time(some_tokens(p, 0, p.tokens - rest)) + again < time(p) ? rest : 0;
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
  // A kernel that starts early finds some multiprocessors taken, and would put two of its blocks on others while those
  // then idle. That costs up to half as much time again, so where one each is enough, a block takes the room of two.
  // Larger clusters keep their room, since not all multiprocessors can be grouped into them.
  if (tile.resident > 1 && jobs <= count && p.splits <= 2)
    grid.shared_bytes = greatest(shared_bytes, Arch::kSharedBytes / 2 + 1024);
  return grid;
}

bool prefers_fp8(LayoutId layout, int64_t tokens) { return Arch::kWgmma && has_fp8_kernel(layout) && tokens > 64; }

int linear_tiles() { return kTileCount; }

void run_linear(const LinearParams& p, Stream stream) {
  LinearChoice choice = p.choice;
  const int count = multiprocessors(stream.device);
  if (!can_take(p, choice.tile)) {
    if (const int rest = stragglers(p, count)) {
      run_linear(some_tokens(p, 0, p.tokens - rest), stream);
      return run_linear(some_tokens(p, p.tokens - rest, rest), stream);
    }
    choice = {narrowed(p, choose_tile(p, count), count), 0};
  }
  const Tile tile = tile_of(p, choice.tile);
  choice.splits = choice.splits < 1 ? choose_splits(p, tile, count) : least(choice.splits, most_splits(p, tile));
  visit_layout(p.w.layout, [&]<class L>(L) { launch_linear<L>(p, choice, stream); });
}

}  // namespace nybble::NYBBLE_TIER
