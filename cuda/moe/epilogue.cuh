// From a thread group's sums to y. They run along the tokens and y along the rows, so they are transposed in shared
// memory, 32 tokens at a time. Then eight threads have a token, and each has 8 outputs of each half.
#pragma once

#include "moe/producer.cuh"
#include "ptx/mma.cuh"
#include "rows/rounding.cuh"

namespace nybble::moe {

template <class C>
class Epilogue {
  using Round = Vec8[2];  // a thread's part: of its upper and lower row, two tokens in each eight

 public:
  // The routes are on their way while the GEMM runs.
  NYBBLE_DEVICE Epilogue(const GroupedLaunch& p, const Job& job, int warp) : p_(p), job_(job), warp_(warp) {
    route_ = thread() < job.tokens ? route_of(p, job.first + thread()) : -1;
  }

  NYBBLE_DEVICE void write(const float (&sums)[C::kTokens / 8][4], const float (&scales)[2]) const {
    if (thread() < C::kTokens)
      shared().rows[thread()] = p_.assignment.scatters || thread() >= job_.tokens ? route_ : job_.first + thread();
    if (p_.x.scales || p_.y.dtype == Dtype::kFloat32) {
      const int source = p_.x.scales ? source_of(p_, route_) : -1;
      if (thread() < C::kTokens) shared().scales[thread()] = source >= 0 ? p_.x.scales[source] : 1.0f;
      sync();
    }
#pragma unroll 1
    for (int first = 0; first < job_.tokens; first += kRoundTokens) {
      Round y;
#pragma unroll
      for (int known = 0; known < C::kTokens; known += kRoundTokens) {  // registers cannot be indexed at run time
        if (known != first) continue;
#pragma unroll
        for (int i = 0; i < kRoundTokens / 2; ++i)
          y[i / 2 % 2].at[i / 4 * 2 + i % 2] = sums[known / 8 + i / 4][i % 4] * scales[i / 2 % 2];
      }
      activate(y, first);
      if (p_.y.dtype == Dtype::kFloat32) {
        write_floats(y, first);
      } else {
        transpose(y), sync();
        if (first + warp_ % kThreadGroupWarps * 4 < job_.tokens)
          write_token(thread() / 8, shared().rows[first + thread() / 8]);
      }
      sync();
    }
  }

 private:
  NYBBLE_DEVICE static int thread() { return threadIdx.x % kThreadGroupSize; }
  NYBBLE_DEVICE static int own_token(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  NYBBLE_DEVICE int thread_group() const { return warp_ / kThreadGroupWarps; }
  NYBBLE_DEVICE int first_column() const {
    return (job_.row_tile * C::kThreadGroups + thread_group()) * (p_.projection.is_fused() ? 64 : 128);
  }
  NYBBLE_DEVICE void sync() const {
    thread_group() ? ptx::named_sync<2, kThreadGroupSize>() : ptx::named_sync<1, kThreadGroupSize>();
  }

  NYBBLE_DEVICE Outputs& shared() const {
    return reinterpret_cast<Outputs*>(ptx::dynamic_shared_memory() + C::kOutputsAt)[thread_group()];
  }
  NYBBLE_DEVICE Words<4>& piece(int token, int half, int index) const {
    return shared().pieces[token][half][index ^ token % 8];
  }

  NYBBLE_DEVICE void activate(Round& y, int first) const {
    if (p_.x.scales) {
#pragma unroll
      for (int i = 0; i < kRoundTokens / 2; ++i) y[i % 2].at[i / 2] *= shared().scales[first + own_token(i / 2)];
    }
    if (p_.projection.is_fused()) y[0] = swiglu(y[0], y[1], p_.projection.limit);
  }

  NYBBLE_DEVICE void write_floats(const Round& y, int first) const {
    const int column = first_column() + thread() / 4;
#pragma unroll
    for (int i = 0; i < kRoundTokens / 4; ++i) {
      const int row = shared().rows[first + own_token(i)];
      float* to = reinterpret_cast<float*>(static_cast<uint8_t*>(p_.y.data) + row * p_.y.stride) + column;
      if (row >= 0 && column < p_.y.columns) to[0] = y[0].at[i];
      if (row >= 0 && column + 64 < p_.y.columns && !p_.projection.is_fused()) to[64] = y[1].at[i];
    }
  }

  NYBBLE_DEVICE void transpose(const Round& y) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half && p_.projection.is_fused()) return;
      const Words<4> pairs = y[half].pairs(p_.y.dtype);
      if constexpr (Arch::kVersion >= 90) {
        ptx::store_matrices_transposed(&piece(thread() % 32, half, thread() / 32), pairs.at);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          reinterpret_cast<uint16_t*>(&piece(own_token(i), half, thread() / 32))[thread() / 4 % 8] =
              pairs.at[i / 2] >> i % 2 * 16;
      }
    }
  }

  NYBBLE_DEVICE void write_token(int token, int64_t row) const {
    const Destination& y = p_.y;
    const int column = first_column() + thread() % 8 * 8;
    Words<4> low = piece(token, 0, thread() % 8);
    const Words<4> high = piece(token, 1, thread() % 8);
    if (p_.y_scales) return write_fp8(Vec8::of(low, y.dtype), Vec8::of(high, y.dtype), row, column);
    if (y.rounding == Rounding::kNvfp4) {
      const float scale = y.scales(job_.expert);
      const Nvfp4Eight part = Nvfp4Eight::of(Vec8::of(low, y.dtype), 1 / scale);
      if (row < 0 || column >= y.columns) return;
      if (column == 0) y.row_scales[row] = scale;
      if (Arch::kFp4 && y.packs) return part.pack(y, row, column);
      low = part.values().pairs(y.dtype);
    }
    if (row < 0) return;
    uint16_t* to = reinterpret_cast<uint16_t*>(static_cast<uint8_t*>(y.data) + row * y.stride) + column;
    store_pairs(to, y.columns - column, low);
    if (!p_.projection.is_fused()) store_pairs(to + 64, y.columns - column - 64, high);
  }

  NYBBLE_DEVICE void write_fp8(const Vec8& low, const Vec8& high, int64_t row, int column) const {
    const float scale = scale_for(warp_peak(larger_magnitude(low.peak(), high.peak()), 8), kLargestE4M3);
    if (row < 0 || column >= p_.y.columns) return;
    const int64_t at = row * p_.y.stride + column;
    auto* to = static_cast<Words<2>*>(p_.y.data) + at / 8;
    to[0] = e4m3_codes(low * (1 / scale)), to[8] = e4m3_codes(high * (1 / scale));
    if (column % 128 == 0) p_.y_scales[at / 128] = scale;
  }

  const GroupedLaunch& p_;
  Job job_;
  int warp_, route_;
};

}  // namespace nybble::moe
