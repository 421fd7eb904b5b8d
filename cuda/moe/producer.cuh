// Four warps find the block's jobs, gather their tokens, and fetch their weights.
#pragma once

#include "moe/stages.cuh"

namespace nybble::moe {

// Numbers the jobs by expert, by row tile and then by tokens, so that blocks which run together share a weight in L2.
// A warp looks at 32 experts at a time, and only ever moves on.
template <int kTokens>
class Jobs {
 public:
  NYBBLE_DEVICE Jobs(const GroupedLaunch& p, int lane) : p_(p), lane_(lane) {}

  // After the last comes one with no tokens.
  NYBBLE_DEVICE Job find(unsigned index) {
    unsigned later;
    while (!(later = __ballot_sync(kAllLanes, end_ > index))) {
      if ((base_ += 32) >= p_.projection.w.experts) return {};
      const unsigned before = __shfl_sync(kAllLanes, end_, 31);
      first_ = offset(base_ + lane_), count_ = greatest(offset(base_ + lane_ + 1) - first_, 0);
      end_ = before + warp_prefix_sum(ceil_div(count_, kTokens) * p_.row_tiles, lane_);
    }
    const int owner = __ffs(later) - 1, count = __shfl_sync(kAllLanes, count_, owner), tiles = ceil_div(count, kTokens);
    const unsigned local = index - __shfl_sync(kAllLanes, end_, owner) + tiles * p_.row_tiles;
    // An expert's last job is short, and in a fixed place it would go to the same blocks again and again.
    const int row_tile = local / tiles, done = (local + row_tile + base_ + owner) % tiles * kTokens;
    return {base_ + owner, row_tile, __shfl_sync(kAllLanes, first_, owner) + done, least(count - done, kTokens)};
  }

 private:
  NYBBLE_DEVICE int offset(int expert) const {
    return least(greatest(p_.assignment.offsets[least(expert, p_.projection.w.experts)], 0), p_.assignment.rows);
  }

  const GroupedLaunch& p_;
  int lane_, base_ = -32, first_ = 0, count_ = 0;
  unsigned end_ = 0;
};

// The row of x that a route reads, or -1.
NYBBLE_DEVICE int source_of(const ExpertGemm& p, int route) {
  const int row = route / p.assignment.divisor;
  return route >= 0 && row < p.x.rows ? row : -1;
}

NYBBLE_DEVICE int route_of(const ExpertGemm& p, int sorted_row) {
  return p.assignment.sources ? p.assignment.sources[sorted_row] : sorted_row;
}

template <class C>
class Producer {
  using L = typename C::L;
  static constexpr int kStep = kProducerThreads / 8;  // 8 threads copy a token, and a lane looks up one of its warp's

 public:
  NYBBLE_DEVICE Producer(const GroupedLaunch& p, int warp)
      : p_(p), warp_(warp), thread_(threadIdx.x % kProducerThreads) {}

  NYBBLE_DEVICE void run() {
    Jobs<C::kTokens> jobs(p_, thread_ % 32);
    for (unsigned index = blockIdx.x;; index += gridDim.x) {
      const Job job = jobs.find(index);
      const int own_token = thread_ % 32 / 4 * kStep + warp_ * 4 + thread_ % 4;
      int source = own_token < job.tokens ? route_of(p_, job.first + own_token) : -1;
#pragma unroll 1
      for (int block = 0; block < p_.projection.w.blocks; ++block, stages_.advance()) {
        stages_.wait_until_empty();
        if (block == 0 && thread_ == 0) stages_.job() = job;
        request_weight(job, block);
        if (block == 0 && job.tokens) request_factors(job), source = source_of(p_, source);
        request_input(job.tokens, source, block);
        ptx::arrive_after_pieces(stages_.full());
        if (!job.tokens) return ptx::wait_for_all_pieces();
      }
    }
  }

 private:
  NYBBLE_DEVICE const Stack& stack() const {
    return p_.projection.pairing == Pairing::kTwins && warp_ % 2 ? p_.projection.up : p_.projection.w;
  }

  // A warp has one band of one thread group.
  NYBBLE_DEVICE void request_weight(const Job& job, int block) const {
    const int lane = thread_ % 32, first = C::first_tile(p_.projection, job, warp_ / 2, warp_ % 2);
    uint8_t* to = stages_.memory() + C::kInputBytes + warp_ * C::kBandBytes;
    const bool wanted = job.tokens && warp_ < 2 * C::kThreadGroups;
    if (Arch::kBulkCopy && wanted) {
      if constexpr (Arch::kBulkCopy) {
        if (lane) return;
        ptx::expect_bytes(stages_.full(), C::kBandBytes);
        ptx::copy_box(to, p_.maps[warp_ % 2], {block, first, job.expert}, stages_.full());
      }
      return;
    }
    if (lane == 0) stages_.full().arrive();
    if (!wanted) return;
    const Stack& w = stack();
    const uint8_t* from = w.data + (w.place(job.expert, first) * w.blocks + block) * L::kBlockBytes;
#pragma unroll 2
    for (int at = lane * 16; at < C::kBandBytes; at += 32 * 16) {
      const int tile = at / L::kBlockBytes;
      ptx::copy_piece(to + at, from + (tile * (w.tile_step * w.blocks - 1) * L::kBlockBytes + at),
                      first + tile < w.tiles());
    }
  }

  NYBBLE_DEVICE void request_factors(const Job& job) const {
    const Stack& w = stack();
    if (warp_ >= 2 * C::kThreadGroups) return;
    const int tile = C::first_tile(p_.projection, job, warp_ / 2, warp_ % 2) + thread_ % 32 / 4;
    ptx::copy_piece(stages_.memory() + C::kFactorsAt + thread_ * 16,
                    w.factors + w.place(job.expert, tile) * kTileRows + thread_ % 4 * 2, tile < w.tiles());
  }

  // Places past the job's tokens keep what they held, since a token's sums depend on no other's.
  NYBBLE_DEVICE void request_input(int tokens, int own_source, int block) const {
    const int own = thread_ % 8 * 16, at = block * C::kRowBytes + own, token = thread_ / 8;
    uint8_t* to = stages_.memory() + (C::kFp4 ? token * C::kRowBytes + own : token * 128 + (own ^ token % 8 * 16));
#pragma unroll 2
    for (int i = 0; i * kStep + warp_ * 4 < tokens; ++i, to += kStep * least(C::kRowBytes, 128)) {
      const int source = __shfl_sync(kAllLanes, own_source, 4 * i + token % 4);
      const uint8_t* from = p_.x.data + at + uint64_t{unsigned(source)} * unsigned(p_.x.stride);
#pragma unroll
      for (int piece = 0; piece < ceil_div(C::kRowBytes, 128) && (!C::kFp4 || own < C::kRowBytes); ++piece)
        ptx::copy_piece(to + piece * C::kPieceBytes, from + piece * 128,
                        source >= 0 && (C::kFp4 || at + piece * 128 < 2 * p_.x.columns));
    }
  }

  const GroupedLaunch& p_;
  int warp_, thread_;
  Stages<C> stages_;
};

}  // namespace nybble::moe
