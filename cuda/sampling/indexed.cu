// Logits of chosen rows, from the weight's exact values.
//
// Four lanes dequantize one block of one row. A thread block has either one row, so that all its loads are in flight at
// once, or one tile of 8, whose rows lie together in memory. A plain matrix has kernels of its own.
#include "arch.cuh"
#include "ptx/cluster.cuh"
#include "rows/vec8.cuh"
#include "runtime.cuh"
#include "warp.cuh"
#include "weights/blocks.h"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kMostIndexedThreads = 512, kMostPlainThreads = 1024;
constexpr int kPlainLoads = 2;  // that a thread has in flight

// A lane's part of the product of one block.
template <class L, class T>
NYBBLE_DEVICE float partial_logit(const IndexedParams& p, int token, int row, int block) {
  using Reader = Dequantize<L, Bf16>;
  const BlockRow<L> source(p.w, 0, row, block);
  if constexpr (L::kForm == Form::kBare && L::kBlockBytes == 1024) {
    // Dense rows lie in pieces of 16 bytes, so a lane takes two of those whole.
    const Row<true> x(p.x, token, p.columns);
    Words<4> w[2], pairs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int core = threadIdx.x % 4 + 4 * i;
      w[i] = bit_cast<Words<4>>(__ldcg(reinterpret_cast<const uint4*>(source.block) + core * 8 + source.row));
      pairs[i] = x.pairs(block * L::kColumns + core * 8);
    }
    using W = std::conditional_t<L::kId == LayoutId::bf16, Bf16, Fp16>;
    return Vec8::of<W>(w[0]).dot(Vec8::of<T>(pairs[0])) + Vec8::of<W>(w[1]).dot(Vec8::of<T>(pairs[1]));
  }
  const int lane = source.row * 4 + threadIdx.x % 4, first = block * L::kColumns + lane % 4 * 2;
  const auto registers = L::Codes::load(source.block, lane);
  const auto* x = static_cast<const uint32_t*>(p.x.data) + (token * p.x.row_stride + first) / 2;
  uint32_t pairs[L::kColumns / 8];
#pragma unroll
  for (int j = 0; j < L::kColumns / 8; ++j) pairs[j] = first + j / 8 * 64 < p.columns ? x[4 * j] : 0;
  float sum = 0;
#pragma unroll
  for (int j = 0; j < L::kColumns / 8; ++j) {
    const Affine affine = source.scales().at(j / L::kPairsPerGroup);
    auto weight = [&](int half) { return Reader::scaled(Reader::code(registers, j, half, lane), affine); };
    sum += weight(0) * T::value(pairs[j] & 0xffff) + weight(1) * T::value(pairs[j] >> 16);
  }
  return sum;
}

template <class L>
__global__ void __launch_bounds__(kMostIndexedThreads) indexed_kernel(const __grid_constant__ IndexedParams p) {
  const int tiles = greatest(p.group_rows / kTileRows, 1), across = p.ids.columns * tiles;
  const int token = blockIdx.x / across, index = blockIdx.x % across, lane = threadIdx.x % 32;
  const int sharers = p.group_rows ? 32 : 4;
  auto* sums = reinterpret_cast<float*>(ptx::dynamic_shared_memory());
  ptx::follow_previous_kernel();
  const int64_t id = p.ids.raw(token, index / tiles);
  const int64_t row = p.group_rows ? id * p.group_rows + index % tiles * kTileRows + lane / 4 : id - p.first_id;
  const bool exists = row >= 0 && row < p.rows;
  const float multiplier = exists ? p.w.factors[row].multiplier : 0.0f;
  float sum = 0;
#pragma unroll 1
  for (int block = threadIdx.x / sharers; block < p.w.blocks && exists; block += blockDim.x / sharers)
    sum += p.x.dtype == Dtype::kFloat16 ? partial_logit<L, Fp16>(p, token, row, block)
                                        : partial_logit<L, Bf16>(p, token, row, block);

  sum = warp_sum(sum, p.group_rows ? 4 : 32);
  if (lane % 4 == 0) sums[threadIdx.x / 4] = sum;
  __syncthreads();
  if (threadIdx.x >= (p.group_rows ? 32 : 1) || lane % 4) return;
  for (int i = lane / 4 + 8; i < blockDim.x / 4; i += 8) sum += sums[i];
  const int column = p.group_rows ? index * kTileRows + lane / 4 : index;
  store_float(static_cast<uint8_t*>(p.y.data) + token * p.y.stride, Dtype::kFloat32, column, sum * multiplier);
  if (p.group_rows) p.group_ids[int64_t{token} * p.y.columns + column] = exists ? row + p.first_id : -1;
}

// Each line of a kernel's parameters costs a trip to L2 when it is first read, so these are few.
struct AlignedLaunch {
  const uint4 *matrix, *x;
  float* y;
  int matrix_stride, x_stride, y_stride, pieces;
  int first_id, rows;
  Indices ids;
};

// For a plain matrix of x's type, both aligned. Its time is that of two trips to memory, for the id and for the row.
template <class T>
__global__ void __launch_bounds__(kMostPlainThreads) aligned_kernel(const __grid_constant__ AlignedLaunch p) {
  const int token = blockIdx.x / p.ids.columns, index = blockIdx.x % p.ids.columns;
  const uint4* x = p.x + int64_t{token} * p.x_stride;
  const int64_t at = (token * p.ids.row_stride + index * p.ids.column_stride) * (1 + p.ids.is_wide);
  const int32_t* id = static_cast<const int32_t*>(p.ids.data) + at;
  if (threadIdx.x == 0) ptx::prefetch_to_l2(id), ptx::prefetch_to_l2(x);
  ptx::follow_previous_kernel();
  const int64_t row = (p.ids.is_wide ? *reinterpret_cast<const int64_t*>(id) : *id) - p.first_id;
  const uint4* w = p.matrix + row * p.matrix_stride;
  const int pieces = row >= 0 && row < p.rows ? p.pieces : 0;
  float sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < pieces; first += kPlainLoads * blockDim.x) {
    uint4 xs[kPlainLoads] = {}, ws[kPlainLoads] = {};
#pragma unroll
    for (int i = 0, piece = first; i < kPlainLoads; ++i, piece += blockDim.x)
      if (piece < pieces) ws[i] = __ldcg(w + piece), xs[i] = x[piece];
#pragma unroll
    for (int i = 0; i < kPlainLoads; ++i)
      sum += Vec8::of<T>(bit_cast<Words<4>>(ws[i])).dot(Vec8::of<T>(bit_cast<Words<4>>(xs[i])));
  }
  if (sum = block_sum(sum); threadIdx.x == 0) p.y[int64_t{token} * p.y_stride + index] = sum;
}

__global__ void __launch_bounds__(kMostPlainThreads) plain_kernel(const __grid_constant__ IndexedParams p) {
  const int token = blockIdx.x / p.ids.columns, index = blockIdx.x % p.ids.columns;
  ptx::follow_previous_kernel();
  const int64_t row = p.ids.raw(token, index) - p.first_id;
  float sum = 0;
  if (row >= 0 && row < p.rows) {
    const Row x(p.x, token, p.columns), w(p.matrix, row, p.columns);
#pragma unroll 1
    for (int column = threadIdx.x * 8; column < p.columns; column += blockDim.x * 8) sum += w[column].dot(x[column]);
  }
  if (sum = block_sum(sum); threadIdx.x == 0)
    store_float(static_cast<uint8_t*>(p.y.data) + token * p.y.stride, Dtype::kFloat32, index, sum);
}

void of_plain_matrix(const IndexedParams& p, int64_t blocks, Stream stream) {
  const int threads = least(round_up(ceil_div(p.columns, 8 * kPlainLoads), 32), kMostPlainThreads);
  const Grid grid = {.blocks = blocks, .threads = threads, .shared_bytes = 128, .overlaps = Arch::kClusters};
  const bool is_aligned = p.x.is_aligned(p.columns) && p.matrix.is_aligned(p.columns);
  if (!is_aligned || p.x.dtype != p.matrix.dtype || int(p.y.stride) != p.y.stride)
    return launch_kernel<plain_kernel>("indexed_logits", p, grid, stream);
  const AlignedLaunch launch = {.matrix = static_cast<const uint4*>(p.matrix.data),
                                .x = static_cast<const uint4*>(p.x.data),
                                .y = static_cast<float*>(p.y.data),
                                .matrix_stride = int(p.matrix.row_stride / 8),
                                .x_stride = int(p.x.row_stride / 8),
                                .y_stride = int(p.y.stride / 4),
                                .pieces = p.columns / 8,
                                .first_id = p.first_id,
                                .rows = p.rows,
                                .ids = p.ids};
  visit_half(p.x.dtype, [&]<class T>(T) { launch_kernel<aligned_kernel<T>>("indexed_logits", launch, grid, stream); });
}

}  // namespace

void indexed_logits(const IndexedParams& p, Stream stream) {
  const int64_t blocks = int64_t{p.tokens} * p.ids.columns * greatest(p.group_rows / kTileRows, 1);
  if (!p.w.blocks) return of_plain_matrix(p, blocks, stream);
  const int lanes = !p.group_rows                                 ? 4
                    : blocks > 2 * multiprocessors(stream.device) ? 16
                                                                  : 32;  // for a block of columns
  const int threads = least<int64_t>(round_up<int64_t>(p.w.blocks * lanes, 32), kMostIndexedThreads);
  const Grid grid = {.blocks = blocks, .threads = threads, .shared_bytes = threads, .overlaps = Arch::kClusters};
  visit_layout(p.w.layout, [&]<class L>(L) { launch_kernel<indexed_kernel<L>>("indexed_logits", p, grid, stream); });
}

}  // namespace nybble::NYBBLE_TIER
