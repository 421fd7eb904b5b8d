// Chooses a kernel for a product, and describes its operands to the copy engine.
#include "linear/choice.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

using namespace linear;

int choose_tile(const LinearParams& p) {
  for (int i = 0; i < kTileCount; ++i) {
    const bool is_widest = i + 1 == kTileCount || kTiles[i].tokens >= 128;
    if (p.x_is_fp8 ? takes_fp8(kTiles[i]) : p.tokens <= kTiles[i].tokens || is_widest) return i + 1;
  }
  return 0;
}

// The time is that of the busiest multiprocessor, in columns, and a block's start and end cost as much as some more.
int choose_splits(const LinearParams& p, const Tile& tile, int multiprocessors) {
  const int64_t rows = p.up_offset ? 2 * p.outputs : p.outputs, columns = p.x_pieces * (p.x_is_fp8 ? 128 : 64);
  const int64_t tiles = ceil_div<int64_t>(rows, tile.rows()) * ceil_div(p.tokens, tile.tokens);
  auto time = [&](int splits) {
    return ceil_div<int64_t>(tiles * splits, multiprocessors) * (columns / splits + (splits > 1 ? 768 : 384));
  };
  int best = 1;
  for (int splits = 2; splits <= kMaxLinearSplits; splits *= 2)
    if (time(splits) < time(best)) best = splits;
  return best;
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
  encode_tensor_map(&p.w_map, {.data = p.w.data,
                               .sizes = {block_bytes / 8, p.w.blocks, tiles, halves},
                               .strides = {block_bytes, tile_bytes, tiles * tile_bytes},
                               .box = {block_bytes / 8, depth, rows / kTileRows / halves, halves}});
}

bool prefers_fp8(LayoutId layout, int64_t tokens) {
  return Arch::kVersion >= 90 && has_fp8_kernel(layout) && tokens > 64;
}

int linear_tiles() { return kTileCount; }

void run_linear(const LinearParams& p, Stream stream) {
  LinearChoice choice = p.choice;
  choice.splits &= 15;
  if (choice.tile < 1 || choice.tile > kTileCount || (p.x_is_fp8 && !takes_fp8(kTiles[choice.tile - 1])))
    choice = {choose_tile(p), 0};
  const Tile& tile = kTiles[choice.tile - 1];
  if (choice.splits < 1) choice.splits = choose_splits(p, tile, multiprocessors(stream.device));
  const int most = Arch::kClusters ? least<int64_t>(kMaxLinearSplits, ceil_div<int64_t>(p.w.blocks, tile.depth)) : 1;
  choice.splits = least(choice.splits, most);
  visit_layout(p.w.layout, [&]<class L>(L) { launch_linear<L>(p, choice, stream); });
}

}  // namespace nybble::NYBBLE_TIER
