// A GEMM for each head, with unquantized weights: MLA's projections into and out of the latent space.
//
// While decoding, the weights are a few microseconds of reading. So tiles are small enough that all blocks run at once,
// and each asks L2 for its weights before the previous kernel has ended. A sum has one order whatever the tile.
#include "formats/tiles.cuh"
#include "rows/vec8.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

// A warp has 32 of the outputs, and half of the tokens.
template <int kTokenCount, int kOutputCount, int kInputCount>
struct HeadTile {
  static constexpr int kTokens = kTokenCount, kOutputs = kOutputCount, kInputs = kInputCount;
  static constexpr int kThreads = 2 * kOutputs, kStageBytes = (kTokens + kOutputs) * kInputs * 2;
  static constexpr int kStages = least(Arch::kSharedBytes, 96 << 10) / kStageBytes;
};

constexpr int kPrefetchedInputs = 512;

// The output whose weights lie in this row of shared memory. It gives each lane eight neighbors to store.
NYBBLE_DEVICE int output_in_row(int row) { return (row & ~30) | (row & 6) << 2 | (row & 24) >> 2; }

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1) head_linear_kernel(const __grid_constant__ HeadLinearParams p) {
  using Matrix = SharedMatrix<Tile::kInputs>;
  constexpr int kRowTiles = Tile::kTokens / 32;
  const int across = ceil_div(p.y.columns, Tile::kOutputs), down = ceil_div(p.tokens, Tile::kTokens);
  const int first_output = blockIdx.x % across * Tile::kOutputs,
            first_token = blockIdx.x / across % down * Tile::kTokens;
  const int head = blockIdx.x / across / down, steps = ceil_div(p.inputs, Tile::kInputs);
  const int warp = own_warp(), lane = threadIdx.x % 32, own_token = warp % 2 * 16 * kRowTiles,
            own_output = warp / 2 * 32;
  auto weights = [&](int output) { return p.w(0, least(first_output + output, p.y.columns - 1), head); };
  auto stage = [&](int step, bool of_weights) {
    const int at = step % Tile::kStages * Tile::kStageBytes + of_weights * Tile::kTokens * Tile::kInputs * 2;
    return Matrix{ptx::dynamic_shared_memory() + at, lane};
  };
  auto request = [&](int step) {
    if (const int first = step * Tile::kInputs; step < steps) {
      stage(step, true)
          .template request<Tile::kOutputs, Tile::kThreads>(
              threadIdx.x, Tile::kOutputs, p.inputs - first,
              [&](int row, int column) { return weights(output_in_row(row)) + first + column; });
      stage(step, false)
          .template request<Tile::kTokens, Tile::kThreads>(
              threadIdx.x, p.tokens - first_token, p.inputs - first,
              [&](int row, int column) { return p.x(0, first_token + row, head) + first + column; });
    }
    ptx::commit_pieces();
  };

  ptx::let_next_kernel_start();
#pragma unroll 1
  for (int column = threadIdx.x % 2 * 64; down == 1 && column < least(p.inputs, kPrefetchedInputs); column += 128)
    ptx::prefetch_to_l2(weights(threadIdx.x / 2) + column);
  ptx::wait_for_previous_kernel();

  Sums sums[kRowTiles][2] = {};
#pragma unroll 1
  for (int step = 1 - Tile::kStages; step < steps; ++step) {
    if (step >= 0) ptx::wait_for_pieces<Tile::kStages - 2>(), __syncthreads();
    request(step + Tile::kStages - 1);
    if (step < 0 || first_token + own_token >= p.tokens) continue;
#pragma unroll
    for (int column = 0; column < Tile::kInputs; column += 16) {
      Operand x, w[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) stage(step, true).load_b(w[j], own_output + 16 * j, column);
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        stage(step, false).load_a(x, own_token + 16 * i, column);
        multiply_tile<T>(sums[i][0], x, w[0]), multiply_tile<T>(sums[i][1], x, w[1]);
      }
    }
  }

  const int output = first_output + own_output + lane % 4 * 8;
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    Vec8 y;
#pragma unroll
    for (int j = 0; j < 8; ++j) y.at[j] = sums[i / 2][j / 4][j / 2 % 2][i % 2 * 2 + j % 2];
    const int token = first_token + own_token + 8 * i + lane / 4;
    auto* row = static_cast<uint8_t*>(p.y.data) + (int64_t{token} * p.heads + head) * p.y.stride;
    if (token < p.tokens) store_pairs(reinterpret_cast<uint16_t*>(row) + output, p.y.columns - output, y.pairs<T>());
  }
}

template <class Tile>
void launch_heads(const HeadLinearParams& p, Stream stream) {
  const Grid grid = {
      .blocks = int64_t{p.heads} * ceil_div(p.y.columns, Tile::kOutputs) * ceil_div(p.tokens, Tile::kTokens),
      .threads = Tile::kThreads,
      .shared_bytes = least(ceil_div(p.inputs, Tile::kInputs), Tile::kStages) * Tile::kStageBytes,
      .overlaps = Arch::kClusters};
  visit_operands("head_linear", p.y.dtype,
                 [&]<class T>(T) { launch_kernel<head_linear_kernel<T, Tile>>("head_linear", p, grid, stream); });
}

}  // namespace

void head_linear(const HeadLinearParams& p, Stream stream) {
  if (p.tokens <= 32) return launch_heads<HeadTile<32, 64, 128>>(p, stream);
  if (p.tokens <= 192) return launch_heads<HeadTile<64, 64, 128>>(p, stream);
  launch_heads<HeadTile<128, 128, 64>>(p, stream);
}

}  // namespace nybble::NYBBLE_TIER
