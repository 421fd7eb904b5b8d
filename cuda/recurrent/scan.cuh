// Carries the state through the chunks of chunk.cuh.
//
// The rows of the state never meet, so a block takes only 16 of them, and 16 heads fill a GPU. Its time is the latency
// of three dependent matmuls to a chunk, so four warps split each one, and four more do nothing but fetch.
#pragma once

#include "ptx/cluster.cuh"
#include "recurrent/chunk.cuh"
#include "warp.cuh"

namespace nybble::delta {

constexpr int kScanRows = 16, kScanStages = Arch::kVersion == 90 ? 4 : Arch::kAsyncCopy ? 2 : 1;
constexpr int kValueBytes = kDeltaChunk * kScanRows * 2;

using Values = SharedMatrix<kScanRows>;

struct Stage {
  uint8_t keys[kKeyBytes], queries[kKeyBytes];
  uint8_t values[kValueBytes];  // V, and then R
  Prepared prepared;
};

struct ScanMemory {
  Stage stages[kScanStages];
  uint8_t state[kScanRows * kMaxDeltaKeyDim * 2];
  uint8_t writes[kValueBytes], decayed_writes[kValueBytes];  // D
};

// The fetching warps and the scanning warps reach this barrier from different places.
NYBBLE_DEVICE void meet() { ptx::named_sync<2, 2 * kWarpThreads>(); }

NYBBLE_DEVICE void fetch_chunks(const Head& head, int first_row, ScanMemory& memory, int thread) {
  const DeltaRuleParams& p = head.p;
  const int chunks = head.chunks();
#pragma unroll 1
  for (int chunk = 0; chunk < chunks + kScanStages - 1; ++chunk) {
    if constexpr (kScanStages > 1) {
      if (chunk >= kScanStages - 1) ptx::wait_for_pieces<kScanStages - 2>(), meet();
    }
    if (chunk < chunks) {
      Stage& stage = memory.stages[chunk % kScanStages];
      const Chunk own = head.chunk(chunk);
      head.request_keys(stage.keys, own, thread);
      Values{stage.values}.request<kDeltaChunk, kWarpThreads>(
          thread, own.count, p.value_dim - first_row, [&](int row, int column) {
            return p.v(head.span.sequence, own.first + row, head.value_head) + first_row + column;
          });
      const auto* from = reinterpret_cast<const uint8_t*>(head.prepared(chunk)) + thread * 16;
#pragma unroll
      for (int at = 0; at < kDeltaChunkBytes; at += kWarpThreads * 16)
        if (at + thread * 16 < kDeltaChunkBytes)
          ptx::copy_piece(reinterpret_cast<uint8_t*>(&stage.prepared) + thread * 16 + at, from + at, true);
    }
    ptx::commit_pieces();
    if constexpr (kScanStages == 1) ptx::wait_for_pieces<0>(), meet(), meet();  // full, and then free
  }
}

// A warp owns 16 tokens of each chunk, and 32 keys of the state.
class Scanner {
 public:
  NYBBLE_DEVICE Scanner(const Head& head, int first_row, ScanMemory& memory, int warp, int lane)
      : head_(head), memory_(memory), first_row_(first_row), warp_(warp), lane_(lane) {}

  NYBBLE_DEVICE void run() {
    each_of_state(head_.slot, [](float& own, const float* stored) { own = *stored; });
    auto store = [](float own, float* stored) { *stored = own; };
    const int chunks = head_.chunks();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      Stage& stage = memory_.stages[chunk % kScanStages];
#pragma unroll
      for (int i = 0; i < 2; ++i) Keys{memory_.state, lane_}.store(state_[i], 0, 32 * warp_ + 16 * i);
      meet();
      TokenFactors factors[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) factors[i] = stage.prepared.factors[16 * warp_ + row_in_tile(lane_, i)];
      Sums y = {};
      recall(stage, factors, y);
      sync();
      solve(stage, factors);
      sync();
      update(stage, factors[0].kept);
      multiply_triangle(y, stage.prepared.reads, memory_.writes);
      // The stage is free now. With several, the next `meet` says so, and this barrier is for racecheck, which does not
      // take that one as ordering `update`'s ldmatrix before the refill. It costs no time.
      kScanStages == 1 ? meet() : sync();
      write(head_.chunk(chunk), y);
      if (chunk + 1 == head_.chunks_to_checkpoint()) each_of_state(head_.checkpoint.slot, store);
    }
    each_of_state(head_.slot, store);
  }

 private:
  NYBBLE_DEVICE static void sync() { ptx::named_sync<1, kWarpThreads>(); }

  NYBBLE_DEVICE void each_of_state(int slot, auto visit) {
    const DeltaRuleParams& p = head_.p;
    float* state = p.state.data + slot * p.state.stride + int64_t{head_.value_head} * p.value_dim * p.key_dim;
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const int row = first_row_ + row_in_tile(lane_, n / 2);
      const int key = 32 * warp_ + column_in_tile(lane_, n / 2) + n % 2;
      if (row < p.value_dim && key < p.key_dim) visit(state_[n / 8][n / 4 % 2][n % 4], state + row * p.key_dim + key);
    }
  }

  // R, and the old state's part of Y.
  NYBBLE_DEVICE void recall(Stage& stage, const TokenFactors (&factors)[2], Sums& y) const {
    const Values values = {stage.values, lane_};
    Sums wrong = {};
    Operand v;
    values.load_a(v, 16 * warp_, 0);
#pragma unroll
    for (int column = 0; column < kMaxDeltaKeyDim; column += 16) {
      Operand k, q, state;
      Keys{memory_.state, lane_}.load_b(state, 0, column);
      Keys{stage.keys, lane_}.load_a(k, 16 * warp_, column), Keys{stage.queries, lane_}.load_a(q, 16 * warp_, column);
      multiply_tile<Native>(wrong, k, state), multiply_tile<Native>(y, q, state);
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const float value = Native::value(v[n / 2] >> n % 2 * 16 & 0xffff);
      wrong[n / 4][n % 4] = value - wrong[n / 4][n % 4] * factors[n / 2 % 2].key;
      y[n / 4][n % 4] *= factors[n / 2 % 2].query;
    }
    __syncwarp();  // a lane overwrites values that others have read
    values.store(wrong, 16 * warp_, 0);
  }

  NYBBLE_DEVICE void multiply_triangle(Sums& sums, Triangle& triangle, uint8_t* matrix) const {
    Words<4> a[kTiles];
    Operand b[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      if (i <= warp_) a[i] = triangle(warp_, i, lane_), Values{matrix, lane_}.load_b_transposed(b[i], 16 * i, 0);
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      if (i <= warp_) multiply_tile<Native>(sums, a[i].at, b[i]);
  }

  NYBBLE_DEVICE void solve(Stage& stage, const TokenFactors (&factors)[2]) const {
    Sums writes = {};
    multiply_triangle(writes, stage.prepared.writes, stage.values);
    Values{memory_.writes, lane_}.store(writes, 16 * warp_, 0);
#pragma unroll
    for (int n = 0; n < 8; ++n) writes[n / 4][n % 4] *= factors[n / 2 % 2].written;
    Values{memory_.decayed_writes, lane_}.store(writes, 16 * warp_, 0);
  }

  NYBBLE_DEVICE void update(Stage& stage, float kept) {
#pragma unroll
    for (int n = 0; n < 16; ++n) state_[n / 8][n / 4 % 2][n % 4] *= kept;
#pragma unroll
    for (int token = 0; token < kDeltaChunk; token += 16) {
      Operand writes, k;
      Values{memory_.decayed_writes, lane_}.load_a_transposed(writes, token, 0);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Keys{stage.keys, lane_}.load_b_transposed(k, token, 32 * warp_ + 16 * i);
        multiply_tile<Native>(state_[i], writes, k);
      }
    }
  }

  NYBBLE_DEVICE void write(Chunk chunk, const Sums& y) const {
    const DeltaRuleParams& p = head_.p;
    Operand pairs;
    p.y_dtype == Dtype::kFloat16 ? round_tile<Fp16>(pairs, y) : round_tile<Bf16>(pairs, y);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = 16 * warp_ + row_in_tile(lane_, i), row = first_row_ + column_in_tile(lane_, i);
      store_pair(p.y(head_.span.sequence, chunk.first + token, head_.value_head) + row,
                 token < chunk.count ? p.value_dim - row : 0, pairs[i]);
    }
  }

  const Head& head_;
  ScanMemory& memory_;
  int first_row_, warp_, lane_;
  Sums state_[2] = {};
};

}  // namespace nybble::delta

namespace nybble::NYBBLE_TIER {

__global__ void __launch_bounds__(2 * delta::kWarpThreads)
    delta_scan_kernel(const __grid_constant__ DeltaRuleParams p) {
  using namespace delta;
  auto& memory = *reinterpret_cast<ScanMemory*>(ptx::dynamic_shared_memory());
  const int warp = own_warp(), slices = ceil_div(p.value_dim, kScanRows);
  const int first_row = blockIdx.x % slices * kScanRows;
  ptx::follow_previous_kernel();
  const Head head(p, p.sequences.span(blockIdx.x / slices / p.value_heads), blockIdx.x / slices % p.value_heads);
  if (head.slot < 0 || head.span.count <= 0) return;
  if (warp >= kTiles) return fetch_chunks(head, first_row, memory, threadIdx.x - kWarpThreads);
  Scanner(head, first_row, memory, warp, threadIdx.x % 32).run();
}

}  // namespace nybble::NYBBLE_TIER
