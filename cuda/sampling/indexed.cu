// Logits of chosen rows, from the weight's exact values.
//
// Four lanes decode one block of one row. A thread block has either one row, so that all its loads are in flight at
// once, or one tile of 8, whose rows lie together in memory.
#include "arch.cuh"
#include "ptx/cluster.cuh"
#include "runtime.cuh"
#include "warp.cuh"
#include "weights/blocks.h"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kMostIndexedThreads = 512;

// A lane's part of the product of one block.
template <class L>
NYBBLE_DEVICE float partial_logit(const IndexedParams& p, int token, int row, int block) {
  using Reader = Dequantize<L, Bf16>;
  const BlockRow<L> source(p.w, 0, row, block);
  const int lane = source.row * 4 + threadIdx.x % 4, first = block * L::kColumns + lane % 4 * 2;
  const auto registers = L::Codes::load(source.block, lane);
  const auto* x = static_cast<const uint32_t*>(p.x.data) + (token * p.x.row_stride + first) / 2;
  float sum = 0;
#pragma unroll
  for (int j = 0; j < L::kColumns / 8; ++j) {
    const uint32_t pair = first + 8 * j < p.columns ? x[4 * j] : 0;
    const Affine affine = source.scales().at(j / L::kPairsPerGroup);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t bits = pair >> 16 * half & 0xffff;
      sum += Reader::scaled(Reader::code(registers, j, half, lane), affine) *
             (p.x.dtype == Dtype::kFloat16 ? Fp16::value(bits) : Bf16::value(bits));
    }
  }
  return sum;
}

template <class L>
__global__ void __launch_bounds__(kMostIndexedThreads) indexed_kernel(const __grid_constant__ IndexedParams p) {
  const int tiles = greatest(p.group_rows / kTileRows, 1), across = p.ids.columns * tiles;
  const int token = blockIdx.x / across, index = blockIdx.x % across, lane = threadIdx.x % 32;
  ptx::follow_previous_kernel();
  const int64_t id = p.ids.raw(token, index / tiles);
  const int64_t row = p.group_rows ? id * p.group_rows + index % tiles * kTileRows + lane / 4 : id - p.first_id;
  const bool exists = row >= 0 && row < p.rows;
  const int sharers = p.group_rows ? 32 : 4;
  const float multiplier = exists ? p.w.factors[row].multiplier : 0.0f;
  float sum = 0;
#pragma unroll 1
  for (int block = threadIdx.x / sharers; block < p.w.blocks && exists; block += blockDim.x / sharers)
    sum += partial_logit<L>(p, token, row, block);

  auto* sums = reinterpret_cast<float*>(ptx::dynamic_shared_memory());
  sum = warp_sum(sum, p.group_rows ? 4 : 32);
  if (lane % 4 == 0) sums[threadIdx.x / 4] = sum;
  __syncthreads();
  if (threadIdx.x >= (p.group_rows ? 32 : 1) || lane % 4) return;
  for (int i = lane / 4 + 8; i < blockDim.x / 4; i += 8) sum += sums[i];
  const int column = p.group_rows ? index * kTileRows + lane / 4 : index;
  store_float(static_cast<uint8_t*>(p.y.data) + token * p.y.stride, Dtype::kFloat32, column, sum * multiplier);
  if (p.group_rows) p.group_ids[int64_t{token} * p.y.columns + column] = exists ? row + p.first_id : -1;
}

}  // namespace

void indexed_logits(const IndexedParams& p, Stream stream) {
  const int threads = least<int64_t>(round_up<int64_t>(p.w.blocks * (p.group_rows ? 16 : 4), 32), kMostIndexedThreads);
  const int64_t blocks = int64_t{p.tokens} * p.ids.columns * greatest(p.group_rows / kTileRows, 1);
  const Grid grid = {.blocks = blocks, .threads = threads, .shared_bytes = threads, .overlaps = Arch::kClusters};
  visit_layout(p.w.layout, [&]<class L>(L) { launch_kernel<indexed_kernel<L>>("indexed_logits", p, grid, stream); });
}

}  // namespace nybble::NYBBLE_TIER
