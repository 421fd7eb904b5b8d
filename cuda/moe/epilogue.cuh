// From a team's sums to y. They run along the tokens and y along the rows, so they pass through shared memory, 16
// tokens at a time. Then eight threads have a token, and each has 8 outputs of each band.
#pragma once

#include "moe/producer.cuh"
#include "rows/rounding.cuh"

namespace nybble::moe {

template <class C>
class Epilogue {
 public:
  // A warp writes four tokens in each round. Its lanes look up their routes while the product runs.
  NYBBLE_DEVICE Epilogue(const GroupedLaunch& p, const Job& job, int team, int thread)
      : p_(p), job_(job), team_(team), thread_(thread) {
    const int token = thread % 32 / 4 * kRoundTokens + thread / 32 * 4 + thread % 4;
    own_route_ = token < job.tokens ? route_of(p, job.first + token) : -1;
  }

  NYBBLE_DEVICE void write(const float (&sums)[2][C::kTokens / 8][4], const float (&scales)[4]) const {
    float* buffer = reinterpret_cast<float*>(ptx::dynamic_shared_memory() + C::kSumsAt + team_ * C::kSumBytes);
    const int lane = thread_ % 32, source = p_.x.scales ? source_of(p_, own_route_) : -1;
    const float own_scale = source >= 0 ? p_.x.scales[source] : 1.0f;
    float* places[4];
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      const int row = tile / 2 * 64 + thread_ / 32 * 16 + tile % 2 * 8 + lane / 4;
      const int column = p_.projection.pairing == Pairing::kAdjacent ? row % 2 * 64 + row / 2 : row;
      places[tile] = buffer + lane % 4 * 2 * kSumStride + swizzled(column);
    }
#pragma unroll 1
    for (int round = 0; round * kRoundTokens < job_.tokens; ++round) {
      sync();
#pragma unroll
      for (int known = 0; known < C::kTokens / kRoundTokens; ++known) {  // registers cannot be indexed at run time
        if (known != round) continue;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int tile = i / 4, group = i / 2 % 2;
          places[tile][(group * 8 + i % 2) * kSumStride] =
              sums[tile / 2][2 * known + group][tile % 2 * 2 + i % 2] * scales[tile];
        }
      }
      sync();
      const int token = round * kRoundTokens + thread_ / 8, holder = round * 4 + lane / 8;
      const int route = __shfl_sync(kAllLanes, own_route_, holder);
      const float scale = __shfl_sync(kAllLanes, own_scale, holder);
      auto band = [&](int i) {
        auto four = [&](int j) {
          return *reinterpret_cast<const float4*>(buffer + thread_ / 8 * kSumStride +
                                                  swizzled(i * 64 + lane % 8 * 8 + j));
        };
        const float4 a = four(0), b = four(4);
        return Eight{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w} * scale;
      };
      write_token(band(0), band(1), token >= job_.tokens ? -1 : p_.assignment.scatters ? route : job_.first + token);
    }
  }

 private:
  // Threads that read 32 bytes apart would meet in the banks.
  NYBBLE_DEVICE static int swizzled(int column) { return column ^ (column >> 3 & 4); }

  NYBBLE_DEVICE void sync() const { team_ ? ptx::named_sync<2, kTeamThreads>() : ptx::named_sync<1, kTeamThreads>(); }

  NYBBLE_DEVICE void write_token(Eight low, const Eight& high, int64_t row) const {
    const Destination& y = p_.y;
    const bool is_fused = p_.projection.is_fused();
    const int index = job_.row_tile * C::kTeams + team_, column = index * (is_fused ? 64 : 128) + thread_ % 8 * 8;
    auto rounded = [&](const Eight& x) { return Eight::of(x.pairs(y.dtype), y.dtype); };
    if (p_.y_scales) return write_fp8(rounded(low), rounded(high), row, column);
    if (is_fused) low = swiglu(low, high, p_.projection.limit);
    if (y.rounding == Rounding::kNvfp4) {
      const float scale = y.scales(job_.expert);
      const Nvfp4Eight part = Nvfp4Eight::of(rounded(low) * (1 / scale));
      if (row < 0 || column >= y.columns) return;
      if (column == 0) y.row_scales[row] = scale;
      if (Arch::kFp4 && y.packs) return part.pack(y, row, column);
      low = part.values();
    }
#pragma unroll 1
    for (int half = 0; half <= !is_fused && row >= 0; ++half, low = high) low.store(y, row, column + 64 * half);
  }

  NYBBLE_DEVICE void write_fp8(const Eight& low, const Eight& high, int64_t row, int column) const {
    const float scale = scale_for(warp_peak(larger_magnitude(low.peak(), high.peak()), 8), kLargestE4M3);
    if (row < 0 || column >= p_.y.columns) return;
    const int64_t at = row * p_.y.stride + column;
    auto* to = static_cast<Words<2>*>(p_.y.data) + at / 8;
    to[0] = e4m3_codes(low * (1 / scale)), to[8] = e4m3_codes(high * (1 / scale));
    if (column % 128 == 0) p_.y_scales[at / 128] = scale;
  }

  const GroupedLaunch& p_;
  Job job_;
  int team_, thread_, own_route_;
};

}  // namespace nybble::moe
