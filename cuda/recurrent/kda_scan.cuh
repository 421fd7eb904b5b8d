// Carries 32 rows of a state through the chunks of kda.cuh. A warp owns 16 tokens of each chunk, and 32 keys.
//
// No two warps need the same prepared operand, so these pass through no shared memory. L2 is asked for them two chunks
// ahead, and each is loaded a matmul before its own.
#pragma once

#include "recurrent/kda.cuh"

namespace nybble::kda {

constexpr int kScanRows = 32, kChunksAhead = 2;
constexpr bool kLoadsAhead = !Arch::kVolta;  // whose MMAs leave no registers for that

struct ScanMemory {
  uint8_t state[kScanRows * kMaxDeltaKeyDim * 2];
  uint8_t wrong[2][kDeltaChunk * 16 * 2], writes[2][kDeltaChunk * 16 * 2];  // R and D, for each 16 rows
};

class Scanner {
 public:
  NYBBLE_DEVICE Scanner(const Head& head, int first_row, ScanMemory& memory, int warp, int lane)
      : p_(head.p), head_(head), memory_(memory), first_row_(first_row), warp_(warp), lane_(lane) {}

  NYBBLE_DEVICE void run() {
    const int chunks = head_.chunks();
    if constexpr (kLoadsAhead) load_keys(*head_.prepared<Prepared>(0));
    each_of_state(head_.slot, [](float& own, const float* stored) { own = *stored; });
#pragma unroll 1
    for (int index = 0; index < chunks; ++index) {
      if (index + kChunksAhead < chunks) prefetch(index + kChunksAhead);
      advance(head_.chunk(index), *head_.prepared<Prepared>(index),
              *head_.prepared<Prepared>(least(index + 1, chunks - 1)));
      if (index + 1 == head_.chunks_to_checkpoint()) store_state(head_.checkpoint.slot);
    }
    store_state(head_.slot);
  }

 private:
  using Values = SharedMatrix<16>;
  using TriangleRow = Words<4>[kTiles];

  NYBBLE_DEVICE void each_of_state(int slot, auto visit) {
    const int first_row = first_row_ + channel_at(lane_ / 4), first_key = 32 * warp_ + lane_ % 4 * 8;
    float* state = p_.state.data + slot * p_.state.stride + first_key +
                   (int64_t{head_.value_head} * p_.value_dim + first_row) * p_.key_dim;
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int row = channel_at(n / 16 * 16 + n / 2 % 2 * 8), key = channel_at(n / 4 % 4 * 8 + n % 2);
      if (row < p_.value_dim - first_row && key < p_.key_dim - first_key)
        visit(state_[n / 16][n / 8 % 2][n / 4 % 2][n % 4], state + row * p_.key_dim + key);
    }
  }

  NYBBLE_DEVICE void store_state(int slot) {
    each_of_state(slot, [](float own, float* stored) { *stored = own; });
  }

  // The blocks of a head share the work.
  NYBBLE_DEVICE void prefetch(int index) const {
    constexpr int kLine = 128, kBlockBytes = kWarpThreads * kLine;
    const auto* bytes = reinterpret_cast<const uint8_t*>(head_.prepared<Prepared>(index));
#pragma unroll 1
    for (int at = first_row_ / kScanRows * kBlockBytes + threadIdx.x * kLine; at < kKdaChunkBytes;
         at += ceil_div(p_.value_dim, kScanRows) * kBlockBytes)
      ptx::prefetch_to_l2(bytes + at);
    if (const Chunk chunk = head_.chunk(index); int(threadIdx.x) < chunk.count)
      ptx::prefetch_to_l2(p_.v(head_.span.sequence, chunk.first + threadIdx.x, head_.value_head) + first_row_);
  }

  NYBBLE_DEVICE void load_keys(const Prepared& prepared) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      keys_[step] = prepared.keys[warp_][step][lane_], queries_[step] = prepared.queries[warp_][step][lane_];
  }

  NYBBLE_DEVICE void load_row(TriangleRow& row, Triangle& triangle) const {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) row[i] = i <= warp_ ? triangle(warp_, i, lane_) : Words<4>{};
  }

  NYBBLE_DEVICE void multiply_row(Sums& sums, const TriangleRow& row, uint8_t* matrix) const {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      Operand b;
      if (i <= warp_) Values{matrix, lane_}.load_b_transposed(b, 16 * i, 0), multiply_tile<Native>(sums, row[i].at, b);
    }
  }

  NYBBLE_DEVICE void advance(Chunk chunk, Prepared& prepared, const Prepared& next) {
    TriangleRow triangle;
    Words<4> v[2], written[2][kTiles];
    float4 kept[2];
    Sums y[2] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row)
      v[row] =
          load_channels<4>(p_.v, head_.span.sequence, chunk, token(row), head_.value_head, own_values(), p_.value_dim);
    load_row(triangle, prepared.writes);
    recall(prepared, v, y);

#pragma unroll
    for (int i = 0; i < 2; ++i) {
      kept[i] = prepared.kept[2 * warp_ + i][lane_ % 4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) written[i][tile] = prepared.written[2 * warp_ + i][tile][lane_];
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Sums writes = {};
      multiply_row(writes, triangle, memory_.wrong[half]);
      Values{memory_.writes[half], lane_}.store(writes, 16 * warp_, 0);
    }

    load_row(triangle, prepared.reads);
    if constexpr (kLoadsAhead) load_keys(next);
    __syncthreads();
    update(written, kept);
#pragma unroll
    for (int half = 0; half < 2; ++half) multiply_row(y[half], triangle, memory_.writes[half]);
    write(chunk, y);
  }

  // R, and the old state's part of Y.
  NYBBLE_DEVICE void recall(const Prepared& prepared, const Words<4> (&v)[2], Sums (&y)[2]) const {
    const delta::Keys state = {memory_.state, lane_};
#pragma unroll
    for (int i = 0; i < 4; ++i) state.store(state_[i / 2][i % 2], 16 * (i / 2), 32 * warp_ + 16 * (i % 2));
    __syncthreads();
    Sums wrong[2] = {};
#pragma unroll(kLoadsAhead ? kSteps : 1)
    for (int step = 0; step < kSteps; ++step) {
      const Words<4> k = kLoadsAhead ? keys_[step] : prepared.keys[warp_][step][lane_];
      const Words<4> q = kLoadsAhead ? queries_[step] : prepared.queries[warp_][step][lane_];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Operand b;
        state.load_b(b, 16 * half, 16 * step);
        multiply_tile<Native>(wrong[half], k.at, b), multiply_tile<Native>(y[half], q.at, b);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Tile values = tile_of({Vec8::of<Native>(v[0]), Vec8::of<Native>(v[1])}, half);
#pragma unroll
      for (int n = 0; n < 8; ++n) wrong[half][n / 4][n % 4] = values.at[n] - wrong[half][n / 4][n % 4];
      Values{memory_.wrong[half], lane_}.store(wrong[half], 16 * warp_, 0);
    }
  }

  NYBBLE_DEVICE void update(const Words<4> (&written)[2][kTiles], const float4 (&kept)[2]) {
#pragma unroll
    for (int n = 0; n < 32; ++n) state_[n / 16][n / 8 % 2][n / 4 % 2][n % 4] *= tile_of(kept[n / 8 % 2]).at[n % 8];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      Operand writes;
      Values{memory_.writes[i % 2], lane_}.load_a_transposed(writes, 16 * (i / 2), 0);
#pragma unroll
      for (int j = 0; j < 2; ++j) multiply_tile<Native>(state_[i % 2][j], writes, written[j][i / 2].at);
    }
  }

  NYBBLE_DEVICE void write(Chunk chunk, const Sums (&y)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Vec8 values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values.at[i] = y[i / 4][i / 2 % 2][2 * row + i % 2] * p_.scale;
      if (token(row) < chunk.count)
        store_pairs(p_.y(head_.span.sequence, chunk.first + token(row), head_.value_head) + own_values(),
                    p_.value_dim - own_values(), values.pairs(p_.y_dtype));
    }
  }

  NYBBLE_DEVICE int token(int row) const { return 16 * warp_ + row_in_tile(lane_, row); }
  NYBBLE_DEVICE int own_values() const { return first_row_ + lane_ % 4 * 8; }

  const DeltaRuleParams& p_;
  const Head& head_;
  ScanMemory& memory_;
  int first_row_, warp_, lane_;
  Sums state_[2][2] = {};  // by rows, and then by keys
  Words<4> keys_[kSteps], queries_[kSteps];
};

}  // namespace nybble::kda

namespace nybble::NYBBLE_TIER {

__global__ void __launch_bounds__(kda::kWarpThreads, 1) kda_scan_kernel(const __grid_constant__ DeltaRuleParams p) {
  using namespace kda;
  const int slices = ceil_div(p.value_dim, kScanRows), index = blockIdx.x / slices;
  ptx::follow_previous_kernel();
  const Head head(p, p.sequences.span(index / p.value_heads), index % p.value_heads);
  if (head.slot < 0 || head.span.count <= 0) return;
  auto& memory = *reinterpret_cast<ScanMemory*>(ptx::dynamic_shared_memory());
  Scanner(head, blockIdx.x % slices * kScanRows, memory, own_warp(), threadIdx.x % 32).run();
}

}  // namespace nybble::NYBBLE_TIER
