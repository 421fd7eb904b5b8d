// Brings x and the weight into shared memory, some stages ahead of their use. Whatever lies outside them arrives as
// zeros, so the GEMM has no edge cases.
#pragma once

#include "linear/work.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"

namespace nybble::linear {

// A place in the ring of stages that TMA fills.
template <class C>
class StageRing {
 public:
  NYBBLE_DEVICE static void init() {
    for (int slot = 0; slot < C::kStages; ++slot) {
      barrier(slot).init(1);
      barrier(C::kStages + slot).init(C::kSharers * C::kConsumers / 32);
    }
    ptx::fence_shared_for_copies();
  }

 protected:
  NYBBLE_DEVICE uint8_t* memory() const { return ptx::dynamic_shared_memory() + slot_ * C::kStageBytes; }
  NYBBLE_DEVICE ptx::Mbarrier& full() const { return barrier(slot_); }
  NYBBLE_DEVICE ptx::Mbarrier& empty() const { return barrier(C::kStages + slot_); }
  NYBBLE_DEVICE void advance() {
    if (++slot_ == C::kStages) slot_ = 0, parity_ ^= 1;
  }

  int slot_ = 0, parity_ = 0;

 private:
  NYBBLE_DEVICE static ptx::Mbarrier& barrier(int index) {
    return reinterpret_cast<ptx::Mbarrier*>(ptx::dynamic_shared_memory() + C::kBarriersAt)[index];
  }
};

// One thread, in a warp of its own, gives TMA two boxes a stage.
template <class C>
struct Producer : StageRing<C> {
  // Runs beside the previous kernel, which may still write anything. A prefetch to L2 is safe all the same.
  NYBBLE_DEVICE static void prefetch(const Launch& p) {
    const Work<C> work(p, blockIdx.x);
    for (int stage = 0; stage < least(C::kStages, work.stages); ++stage)
      ptx::prefetch_box(p.w_map, {(work.first_stage + stage) * C::kDepth, work.first_tile});
    ptx::prefetch_map(p.x_map);
  }

  NYBBLE_DEVICE void run(const Launch& p) {
    ptx::wait_for_previous_kernel();
    for (unsigned job = blockIdx.x; job < p.jobs(); job += gridDim.x) {
      const Work<C> work(p, job);
#pragma unroll 1
      for (int stage = 0; stage < work.stages; ++stage) request(p, work, (work.first_stage + stage) * C::kDepth);
    }
    // Once the last request is out, the next kernel's prefetches keep memory busy across the gap between the two.
    ptx::let_next_kernel_start();
    // The other block still arrives at this one's barriers, which end with it.
    for (int i = 0; C::kSharers > 1 && i < C::kStages; ++i) this->empty().wait(this->parity_ ^ 1), this->advance();
  }

 private:
  NYBBLE_DEVICE void request(const Launch& p, const Work<C>& work, int block) {
    uint8_t* weight = this->memory() + C::kInputBytes;
    this->empty().wait(this->parity_ ^ 1);
    ptx::expect_bytes(this->full(), C::kInputBytes + C::kWeightBytes);
    if (p.token_tiles == 1) {
      ptx::copy_box(weight, p.w_map, block, work.first_tile, this->full(), ptx::evict_first());
    } else {
      ptx::copy_box(weight, p.w_map, {block, work.first_tile}, this->full());
    }
    if constexpr (C::kSharers == 1) {
      ptx::copy_box(this->memory(), p.x_map, {work.first_token, block * C::kPiecesPerBlock}, this->full());
    } else if (block % 2 == blockIdx.x % 2) {  // the two take turns
      ptx::copy_box_to_pair(this->memory(), p.x_map, work.first_token, block * C::kPiecesPerBlock, this->full());
    }
    this->advance();
  }
};

template <class C>
struct BulkPipeline : StageRing<C> {
  NYBBLE_DEVICE void start(const Launch&, const Work<C>&) const {}

  NYBBLE_DEVICE uint8_t* acquire(const Launch&, const Work<C>&, int) const {
    this->full().wait(this->parity_);
    return this->memory();
  }

  NYBBLE_DEVICE void release() {
    __syncwarp();
    if constexpr (C::kSharers == 1) {
      if (threadIdx.x % 32 == 0) this->empty().arrive();
    } else {
      if (threadIdx.x % 32 < C::kSharers) this->empty().arrive_at_rank(threadIdx.x % 32);
    }
    this->advance();
  }
};

// Every thread copies 16 bytes at a time, into the same places.
template <class C>
class ThreadPipeline {
  static constexpr int kUnroll = Arch::kAsyncCopy ? 2 : 4;  // through registers, these are the loads in flight

 public:
  NYBBLE_DEVICE void start(const Launch& p, const Work<C>& work) const {
#pragma unroll 1
    for (int stage = 0; stage < C::kStages - 1; ++stage) request(p, work, stage);
  }

  NYBBLE_DEVICE uint8_t* acquire(const Launch& p, const Work<C>& work, int stage) const {
    ptx::wait_for_pieces<C::kStages - 2>();
    __syncthreads();
    request(p, work, stage + C::kStages - 1);
    return memory(stage);
  }

  NYBBLE_DEVICE void release() const {}

 private:
  NYBBLE_DEVICE static uint8_t* memory(unsigned stage) {
    return ptx::dynamic_shared_memory() + stage % C::kStages * C::kStageBytes;
  }

  NYBBLE_DEVICE void request(const Launch& p, const Work<C>& work, int stage) const {
    if (stage < work.stages) {
      const int block = (work.first_stage + stage) * C::kDepth;
      C::kFp4 ? request_blocks(p, work, memory(stage), block)
              : request_input(p, work, memory(stage), block * C::kPiecesPerBlock);
      request_weight(p, work, memory(stage) + C::kInputBytes, block);
    }
    ptx::commit_pieces();
  }

  NYBBLE_DEVICE void request_input(const Launch& p, const Work<C>& work, uint8_t* to, int first_piece) const {
#pragma unroll kUnroll
    for (unsigned i = threadIdx.x; i < C::kInputBytes / 16; i += C::kThreads) {
      const int token = work.first_token + i / 8 % C::kTokens, piece = first_piece + i / 8 / C::kTokens;
      const bool valid = token < p.tokens && piece < p.x_pieces;
      const int64_t at = valid ? token * p.x_stride + piece * 128 + (i ^ i / 8) % 8 * 16 : 0;
      ptx::copy_piece(to + i * 16, static_cast<const uint8_t*>(p.x) + at, valid);
    }
  }

  NYBBLE_DEVICE void request_blocks(const Launch& p, const Work<C>& work, uint8_t* to, int first_block) const {
    constexpr int kEach = sizeof(Fp4Block) / 16;
#pragma unroll kUnroll
    for (unsigned i = threadIdx.x; i < C::kInputBytes / 16; i += C::kThreads) {
      const int token = work.first_token + i / kEach % C::kTokens, block = first_block + i / kEach / C::kTokens;
      const bool valid = token < p.tokens && block < p.x_pieces;
      const int64_t at = valid ? token * p.x_stride + (block * kEach + i % kEach) * 16 : 0;
      ptx::copy_piece(to + i * 16, static_cast<const uint8_t*>(p.x) + at, valid);
    }
  }

  NYBBLE_DEVICE void request_weight(const Launch& p, const Work<C>& work, uint8_t* to, int block) const {
    constexpr int kRun = C::kDepth * C::L::kBlockBytes, kPerTile = C::kThreads * kTileRows / C::kRows;
    const int local = threadIdx.x / kPerTile, tile = work.tile(p, local);
    const int valid_bytes = tile < 0 ? 0 : least<int>(p.w.blocks - block, C::kDepth) * C::L::kBlockBytes;
    const uint8_t* from = p.w.data + (greatest(tile, 0) * p.w.blocks + block) * C::L::kBlockBytes;
#pragma unroll kUnroll
    for (int at = threadIdx.x % kPerTile * 16; at < kRun; at += kPerTile * 16)
      ptx::copy_piece(to + local * kRun + at, at < valid_bytes ? from + at : from, at < valid_bytes);
  }
};

template <class C>
using Pipeline = std::conditional_t<Arch::kBulkCopy, BulkPipeline<C>, ThreadPipeline<C>>;

}  // namespace nybble::linear
