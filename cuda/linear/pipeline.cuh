// Brings x and the weight into shared memory, some stages ahead of their use. Whatever lies outside them arrives as
// zeros, so the product has no edge cases.
#pragma once

#include "linear/work.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"

namespace nybble::linear {

// Thread 0 gives the copy engine two boxes a stage. A warp of its own for that would cost every thread a quarter of its
// registers, since they are dealt out to four warps at a time.
template <class C>
class BulkPipeline {
 public:
  // Runs beside the previous kernel, which may still write anything. A prefetch to L2 is safe all the same.
  NYBBLE_DEVICE BulkPipeline(const Launch& p, const Work<C>& work) : p_(p), work_(work) {
    if (threadIdx.x != 0) return;
    for (int stage = 0; stage < least(C::kStages + p.lookahead, work.stages); ++stage) prefetch(stage);
    ptx::prefetch_map(p.x_map);
    for (int slot = 0; slot < C::kStages; ++slot) full(slot).init(1), empty(slot).init(C::kThreads / 32);
    ptx::fence_shared_for_copies();
  }

  NYBBLE_DEVICE void start() const {
    if (threadIdx.x != 0) return;
    for (int stage = 0; stage < least(C::kStages, work_.stages); ++stage) request(stage, stage);
  }

  NYBBLE_DEVICE const uint8_t* acquire(int stage) const {
    if constexpr (!kRefillsLate) refill(stage);
    full(slot_).wait(parity_);
    return memory(slot_);
  }

  // Called once the tensor cores have something to do.
  NYBBLE_DEVICE void while_busy(int stage) const {
    if constexpr (kRefillsLate) refill(stage);
  }

  NYBBLE_DEVICE void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) empty(slot_).arrive();
    if (++slot_ == C::kStages) slot_ = 0, parity_ ^= 1;
  }

 private:
  static constexpr bool kRefillsLate = C::kTokens >= 64;  // where the tensor cores are the limit, and not memory

  NYBBLE_DEVICE static uint8_t* memory(int slot) { return ptx::dynamic_shared_memory() + slot * C::kStageBytes; }
  NYBBLE_DEVICE static ptx::Mbarrier& full(int slot) {
    return reinterpret_cast<ptx::Mbarrier*>(ptx::dynamic_shared_memory() + C::kBarriersAt)[slot];
  }
  NYBBLE_DEVICE static ptx::Mbarrier& empty(int slot) { return full(C::kStages + slot); }

  NYBBLE_DEVICE void prefetch(int stage) const {
    ptx::prefetch_box(p_.w_map, (work_.first_stage + stage) * C::kDepth, work_.first_tile);
  }

  NYBBLE_DEVICE void request(int stage, int slot) const {
    const int block = (work_.first_stage + stage) * C::kDepth;
    uint8_t* weight = memory(slot) + C::kInputBytes;
    ptx::expect_bytes(full(slot), C::kInputBytes + C::kWeightBytes);
    if (p_.token_tiles == 1) {
      ptx::copy_box(weight, p_.w_map, block, work_.first_tile, full(slot), ptx::evict_first());
    } else {
      ptx::copy_box(weight, p_.w_map, block, work_.first_tile, full(slot));
    }
    ptx::copy_box(memory(slot), p_.x_map, work_.first_token, block * C::kPiecesPerBlock, full(slot));
  }

  // Refills the slot of the stage before this one.
  NYBBLE_DEVICE void refill(int stage) const {
    const int next = stage - 1 + C::kStages;
    if (threadIdx.x == 0 && stage > 0 && next < work_.stages) {
      if (p_.lookahead && next + p_.lookahead < work_.stages) prefetch(next + p_.lookahead);
      const int slot = slot_ ? slot_ - 1 : C::kStages - 1;
      empty(slot).wait(slot_ ? parity_ : parity_ ^ 1);
      request(next, slot);
    }
    // Once the last request is out, the next kernel's prefetches keep memory busy across the gap between the two.
    if (next + 1 >= work_.stages) ptx::let_next_kernel_start();
    __syncwarp();
  }

  const Launch& p_;
  const Work<C>& work_;
  int slot_ = 0, parity_ = 0;
};

// Every thread copies 16 bytes at a time, into the same places.
template <class C>
class ThreadPipeline {
 public:
  NYBBLE_DEVICE ThreadPipeline(const Launch& p, const Work<C>& work) : p_(p), work_(work) {}

  NYBBLE_DEVICE void start() const {
#pragma unroll 1
    for (int stage = 0; stage < C::kStages - 1; ++stage) request(stage);
  }

  NYBBLE_DEVICE const uint8_t* acquire(int stage) const {
    ptx::wait_for_pieces<C::kStages - 2>();
    __syncthreads();
    request(stage + C::kStages - 1);
    return memory(stage);
  }

  NYBBLE_DEVICE void while_busy(int) const {}
  NYBBLE_DEVICE void release() const {}

 private:
  NYBBLE_DEVICE static uint8_t* memory(unsigned stage) {
    return ptx::dynamic_shared_memory() + stage % C::kStages * C::kStageBytes;
  }

  NYBBLE_DEVICE void request(int stage) const {
    if (stage < work_.stages) {
      const int block = (work_.first_stage + stage) * C::kDepth;
      request_input(memory(stage), block * C::kPiecesPerBlock);
      request_weight(memory(stage) + C::kInputBytes, block);
    }
    ptx::commit_pieces();
  }

  NYBBLE_DEVICE void request_input(uint8_t* to, int first_piece) const {
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < C::kInputBytes / 16; i += C::kThreads) {
      const int token = work_.first_token + i / 8 % C::kTokens, piece = first_piece + i / 8 / C::kTokens;
      const bool valid = token < p_.tokens && piece < p_.x_pieces;
      const int64_t at = valid ? token * p_.x_stride + piece * 128 + (i ^ i / 8) % 8 * 16 : 0;
      ptx::copy_piece(to + i * 16, static_cast<const uint8_t*>(p_.x) + at, valid);
    }
  }

  NYBBLE_DEVICE void request_weight(uint8_t* to, int block) const {
    constexpr int kRun = C::kDepth * C::L::kBlockBytes, kSharers = C::kThreads * kTileRows / C::kRows;
    const int local = threadIdx.x / kSharers, tile = work_.tile(p_, local);
    const int valid_bytes = tile < 0 ? 0 : least<int>(p_.w.blocks - block, C::kDepth) * C::L::kBlockBytes;
    const uint8_t* from = p_.w.data + (greatest(tile, 0) * p_.w.blocks + block) * C::L::kBlockBytes;
#pragma unroll 2
    for (int at = threadIdx.x % kSharers * 16; at < kRun; at += kSharers * 16)
      ptx::copy_piece(to + local * kRun + at, at < valid_bytes ? from + at : from, at < valid_bytes);
  }

  const Launch& p_;
  const Work<C>& work_;
};

template <class C>
using Pipeline = std::conditional_t<Arch::kBulkCopy, BulkPipeline<C>, ThreadPipeline<C>>;

}  // namespace nybble::linear
