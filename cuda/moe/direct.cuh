// Experts for a few tokens, with no sort: a block multiplies 16 rows of the expert that a route names.
//
// There is too little work for a pipeline to pay, so the weights go straight from L2 to registers, and thousands of
// warps hide the latency. Blocks of the same rows run together, and an expert that several tokens chose is read once.
#pragma once

#include "activations.cuh"
#include "formats/dequantizer.cuh"
#include "moe/moe.h"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"

namespace nybble::moe {

constexpr int kDirectWarps = 16;
constexpr int kDirectAhead = 6;  // blocks that a warp has on their way to L2

// On a multiprocessor. Two have 64 registers a thread, which is enough for the lightest layouts on some tiers.
template <class L, class T>
constexpr int kDirectBlocks = kIsLight<L, T> && L::kScaleBytes < 16 && Arch::kBf16 && !Arch::kFp4 ? 2 : 1;

struct DirectLaunch : ExpertGemm {
  int rows, terms;  // of y, and the routes that each adds up
  int parts, span;  // warps that share a route's columns, and the blocks of columns that each has
  Divisor by_rows, by_parts;
};

// A warp's 16 rows: a tile of gate rows and their up rows, or two tiles in a row. It walks along some of their blocks.
template <class L>
struct Band {
  const uint8_t* data[2];
  RowFactors factors[2];
  const uint8_t* ahead;  // a lane's line of the block that is kDirectAhead further on
  int left;

  NYBBLE_DEVICE Band(const Projection& p, int expert, int band, int first, int end, int lane) : left(end - first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool is_twin = p.pairing == Pairing::kTwins, is_up = is_twin && i;
      const int tile = is_twin ? band : 2 * band + i;
      const int64_t place = p.w.place(greatest(expert, 0), least(tile, p.w.tiles() - 1));
      data[i] = (is_up ? p.up.data : p.w.data) + (place * p.w.blocks + first) * L::kBlockBytes;
      // Without this branch ptxas needs more than 64 registers.
      factors[i] = expert < 0 ? RowFactors{1, 1} : (is_up ? p.up.factors : p.w.factors)[place * kTileRows + lane / 4];
    }
    ahead = (lane < 16 ? data[0] : data[1]) + (kDirectAhead * L::kBlockBytes + lane % 16 * 128);
  }

  // E4M3 scales are in range without one.
  NYBBLE_DEVICE float gain(int i) const { return L::kId == LayoutId::e2m1_e4m3_16 ? 1.0f : factors[i].exact_gain(); }

  // kBlocks from the one that is `first` further on, as far as there are any.
  template <int kBlocks>
  NYBBLE_DEVICE void prefetch(int first, int lane) const {
#pragma unroll
    for (int at = 0; at < kBlocks * L::kBlockBytes; at += 16 * 128) {
      if (left > first && at + lane % 16 * 128 < (kBlocks > 1 ? least(left - first, kBlocks) : 1) * L::kBlockBytes)
        ptx::prefetch_to_l2(ahead + ((first - kDirectAhead) * L::kBlockBytes + at));
    }
  }

  // The compiler would work out each address anew from the block's number, in as many instructions as dequantizing.
  NYBBLE_DEVICE void advance() {
    data[0] = ptx::opaque(data[0]) + L::kBlockBytes, data[1] = ptx::opaque(data[1]) + L::kBlockBytes;
    ahead = ptx::opaque(ahead) + L::kBlockBytes, --left;
  }
};

// The sums of the upper and lower tile's row lane / 4, over the band's blocks. x is at the first of those, and
// has so many columns from there on.
//
// One token would fill only one column of B. So column n holds the token's values for step n % 4, which one load
// gives to four MMAs, and each of those keeps its own column.
template <class L, class T>
NYBBLE_DEVICE void multiply_band(float (&y)[2], Band<L>& band, const uint32_t* x, int columns, int lane) {
  const GlobalTable<typename L::Codes::Table, T> table = {lane};
  float sums[4][4] = {};
  const int column = lane / 4 % 4 * 16 + lane % 4 * 2;
  x += column / 2, columns -= column;
#pragma unroll 1
  for (; band.left > 0; band.advance(), x = ptx::opaque(x) + L::kColumns / 2, columns -= L::kColumns) {
    band.template prefetch<1>(kDirectAhead, lane);
    uint32_t b[L::kColumns / 32];
#pragma unroll
    for (int i = 0; i < L::kColumns / 32; ++i) {
      const int further = i / 2 * 64 + i % 2 * 8;
      b[i] = further < columns ? x[further / 2] : 0;
    }
    Dequantizer<L, T> dequantizers[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) dequantizers[i].load(band.data[i], lane, band.factors[i].exact_gain());
#pragma unroll
    for (int step = 0; step < L::kColumns / 16; ++step) {
      uint32_t a[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) a[j] = dequantizers[j % 2].operand(2 * step + j / 2, table);
      ptx::mma<T::kType>(sums[step % 4], a, b[step / 4 * 2], b[step / 4 * 2 + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float own = lane % 2 ? sums[2][2 * i] + sums[3][2 * i + 1] : sums[0][2 * i] + sums[1][2 * i + 1];
    y[i] = warp_sum(own, 2) * (band.factors[i].multiplier * inverse_of_gain(band.factors[i].gain));
  }
}

// The same for FP4, whose codes are operands as they are. Column n of B holds the token's values for step n, and in
// each MMA is zero but for that step's neighbor. So the steps' sums stay apart, and a lane scales only two of them, in
// place of sixteen pairs of weights.
template <class L, class T>
NYBBLE_DEVICE void multiply_fp4_band(float (&y)[2], Band<L>& band, const uint32_t* x, int columns, int lane) {
  // In bf16 the codes are 2^126 too small, and their products would underflow.
  constexpr int kLift = T::kType == Dtype::kBfloat16 ? 64 : 0, kShortfall = E2M1Codes::kShortfall<T> - kLift;
  const int column = lane / 4 * 16 + lane % 4 * 2;
  x += column / 2, columns -= column;
#pragma unroll 1
  for (; band.left > 0; band.advance(), x = ptx::opaque(x) + L::kColumns / 2, columns -= L::kColumns) {
    band.template prefetch<1>(kDirectAhead, lane);
    uint32_t b[2];
    E2M1Codes::Registers codes[2];
    float scales[2][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint8_t* data = band.data[i];
      b[i] = 8 * i < columns ? x[4 * i] : 0;
      if constexpr (kLift != 0) b[i] = T::mul(b[i], ((T::kBias + kLift) << T::kMantissaBits) * 0x10001);
      codes[i] = E2M1Codes::load(data, lane);
#pragma unroll
      for (int j = 0; j < 2; ++j)
        scales[i][j] = L::scales(data, lane / 4).at((lane % 4 * 2 + j) * L::kGroups / 8).scale * band.gain(i);
    }
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      uint32_t a[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) a[j] = E2M1Codes::pair<T>(codes[j % 2], 2 * step + j / 2, 0);
      const bool is_own = lane / 8 == step / 2;
      ptx::mma<T::kType>(sums[step % 2], a, is_own ? b[0] : 0, is_own ? b[1] : 0);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) y[i / 2] = fmaf(sums[i % 2][i], scales[i / 2][i % 2], y[i / 2]);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i)
    y[i] = warp_sum(y[i], 4) * power_of_two(kShortfall) * (band.factors[i].multiplier * inverse_of_gain(band.gain(i)));
}

template <class T>
NYBBLE_DEVICE void write_direct(const DirectLaunch& p, int row, int band, const float (*sums)[16],
                                const float* weights) {
  const int lane = threadIdx.x, own = lane % 16;
  const bool is_adjacent = p.projection.pairing == Pairing::kAdjacent;
  float y = 0;
#pragma unroll 1
  for (int term = 0; term < p.terms; ++term) {
    float sum = 0;
#pragma unroll 1
    for (int part = 0; part < p.parts; ++part) sum += sums[term * p.parts + part][own];
    y = p.weights.data ? fmaf(weights[term], T::value(T::pack(sum, 0) & 0xffff), y) : sum;
  }
  int column = band * 16 + own;
  bool writes = lane < 16;
  if (p.projection.is_fused()) {
    const int partner = is_adjacent ? 1 : 8;
    y = swiglu(y, __shfl_xor_sync(kAllLanes, y, partner), p.projection.limit);
    column = band * 8 + (is_adjacent ? own / 2 : own), writes &= !(own & partner);
  }
  if (writes && column < p.y.columns)
    store_float(static_cast<uint8_t*>(p.y.data) + row * p.y.stride, p.y.dtype, column, y);
}

}  // namespace nybble::moe

namespace nybble::NYBBLE_TIER {

// The second GEMM starts only once the first has seen its own inputs complete. So it may read the ids, and ask for
// its weights, before it waits for the first.
template <class L, class T>
__global__ void __launch_bounds__(moe::kDirectWarps * 32, moe::kDirectBlocks<L, T>)
    direct_kernel(const __grid_constant__ moe::DirectLaunch p) {
  using namespace moe;
  const unsigned band = blockIdx.x / p.by_rows, row = blockIdx.x - band * p.rows;
  const int lane = threadIdx.x % 32, items = p.terms * p.parts;
  auto* sums = reinterpret_cast<float (*)[16]>(ptx::dynamic_shared_memory());
  float* weights = sums[items];
  if (!p.weights.data) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

#pragma unroll 1
  for (unsigned item = own_warp(); item < items; item += blockDim.x / 32) {
    const unsigned term = item / p.by_parts, route = row * p.terms + term, source = route / p.assignment.divisor;
    const int first = (item - term * p.parts) * p.span, end = least(first + p.span, p.projection.w.blocks);
    const int expert = p.assignment.ids[route];
    Band<L> own(p.projection, expert, band, first, end, lane);
    if (expert >= 0) own.template prefetch<kDirectAhead>(0, lane);
    const float weight = p.weights.data && expert >= 0 ? p.weights(row, term) : 0.0f;
    ptx::wait_for_previous_kernel();

    float y[2] = {};
    if (expert >= 0) {
      const auto* x = reinterpret_cast<const uint32_t*>(p.x.data + source * p.x.stride) + first * L::kColumns / 2;
      const int columns = p.x.columns - first * L::kColumns;
      const float scale = p.x.scales ? p.x.scales[source] : 1.0f;
      if constexpr (std::is_same_v<typename L::Codes, E2M1Codes>) {
        multiply_fp4_band<L, T>(y, own, x, columns, lane);
      } else {
        multiply_band<L, T>(y, own, x, columns, lane);
      }
      y[0] *= scale, y[1] *= scale;
      if (p.projection.pairing != Pairing::kTwins && 2 * band + 1 == p.projection.w.tiles()) y[1] = 0;
    }
    if (lane % 4 == 0) sums[item][lane / 4] = y[0], sums[item][lane / 4 + 8] = y[1];
    if (lane == 0 && first == 0) weights[term] = weight;
  }
  __syncthreads();
  if (threadIdx.x < 32) write_direct<T>(p, row, band, sums, weights);
}

}  // namespace nybble::NYBBLE_TIER
