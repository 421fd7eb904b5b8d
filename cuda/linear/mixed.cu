// Projections of mixed types in one launch, as a GGUF file's q, k and v are. A block has one tile of one weight, and
// its warps take turns along the columns, straight from global memory.
#include "linear/mixed.h"

#include "formats/dequantizer.cuh"
#include "formats/native.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kMixedWarps = 8;

// The tokens are the MMA's first 8 rows, so a lane gets two outputs of token lane / 4.
template <class L, class T>
NYBBLE_DEVICE void multiply_blocks(float (&sums)[4], const MixedParams& p, const WeightView& w, int tile, float gain) {
  const int lane = threadIdx.x % 32, warp = own_warp();
  const uint8_t* blocks = w.data + tile * w.blocks * L::kBlockBytes;
  for (int at = threadIdx.x * 128; at < w.blocks * L::kBlockBytes; at += kMixedWarps * 32 * 128)
    ptx::prefetch_to_l2(blocks + at);
  const auto* x = reinterpret_cast<const uint32_t*>(p.x + least(lane / 4, p.tokens - 1) * p.x_stride) + lane % 4;
  const GlobalTable<typename L::Codes::Table, T> table = {lane};
#pragma unroll 1
  for (int block = warp; block < w.blocks; block += kMixedWarps) {
    Dequantizer<L, T> dequantizer;
    dequantizer.load(blocks + block * L::kBlockBytes, lane, gain);
#pragma unroll
    for (int j = 0; j < L::kColumns / 8; j += 2) {
      const int column = block * L::kColumns + 8 * j;
      const bool exists = j < 8 || column < p.columns;
      const uint32_t a[4] = {exists ? x[column / 2] : 0, 0, exists ? x[column / 2 + 4] : 0, 0};
      ptx::mma<T::kType>(sums, a, dequantizer.operand(j, table), dequantizer.operand(j + 1, table));
    }
  }
}

// Left to choose on Volta, ptxas would spill to fit one more block.
template <class T>
__global__ void __launch_bounds__(32 * kMixedWarps, Arch::kVolta) mixed_kernel(const __grid_constant__ MixedParams p) {
  ptx::follow_previous_kernel();
  int tile = blockIdx.x, index = 0, rows_before = 0;
  for (; tile >= p.weights[index].tiles(); ++index)
    tile -= p.weights[index].tiles(), rows_before += p.weights[index].rows;
  const WeightView& w = p.weights[index];
  const RowFactors* factors = w.factors + tile * kTileRows;
  const float gain = factors[threadIdx.x % 32 / 4].exact_gain();

  float sums[4] = {};
  switch (w.layout) {
    default:
#define NYBBLE_CASE(name, ...)                                 \
  case LayoutId::name:                                         \
    multiply_blocks<layouts::name, T>(sums, p, w, tile, gain); \
    break;
      NYBBLE_LAYOUTS(NYBBLE_CASE)
#undef NYBBLE_CASE
  }

  auto* parts = reinterpret_cast<float*>(ptx::dynamic_shared_memory());
  reinterpret_cast<float2*>(parts)[threadIdx.x] = {sums[0], sums[1]};
  __syncthreads();
  const int token = threadIdx.x / kTileRows, within = threadIdx.x % kTileRows, row = tile * kTileRows + within;
  if (token >= p.tokens || row >= w.rows) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kMixedWarps; ++warp) sum += parts[64 * warp + threadIdx.x];
  sum = sum * inverse_of_gain(factors[within].exact_gain()) * factors[within].multiplier;
  if (p.bias.data) sum += p.bias(0, rows_before + row);
  store_float(static_cast<uint8_t*>(p.y.data) + token * p.y.stride, p.y.dtype, rows_before + row, sum);
}

}  // namespace

void mixed_linear(const MixedParams& p, Stream stream) {
  Grid grid = {.threads = 32 * kMixedWarps, .shared_bytes = 32 * kMixedWarps * 8, .overlaps = Arch::kClusters};
  for (int i = 0; i < p.count; ++i) grid.blocks += p.weights[i].tiles();
  visit_operands("linear", p.x_dtype, [&]<class T>(T) { launch_kernel<mixed_kernel<T>>("linear", p, grid, stream); });
}

}  // namespace nybble::NYBBLE_TIER
