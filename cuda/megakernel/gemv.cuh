// W * prologue(in), for the tiles of 8 rows in the block's work range. A warp takes one chunk at a time from the ring,
// and leaves its sums to epilogue.cuh.
#pragma once

#include "megakernel/input.cuh"

namespace nybble::megakernel {

// Within a prompt only the last token needs logits.
template <class V>
NYBBLE_DEVICE bool runs_only_last(const Gemv& p, const Launch& launch) {
  return !V::kSeveral && p.epilogue == Epilogue::kLogits && launch.prompt && !launch.all_logits;
}

template <class V>
NYBBLE_DEVICE bool is_skipped(const Gemv& p, const Launch& launch) {
  if (p.epilogue != Epilogue::kLogits) [[likely]]
    return false;
  return runs_only_last<V>(p, launch) && !is_last_step();
}

// With several tokens there is no register to keep it in.
template <class V>
NYBBLE_DEVICE int lane_of(const Consumer& self) {
  return V::kSeveral ? ptx::own_thread() % 32 : self.lane;
}

template <class V, bool kPrecedesChunks>
NYBBLE_DEVICE void await_input(Consumer& self, const Task& task, const EarlyPoll& early = {}) {
  if (precedes_chunks<V>(task.gemv.prologue) != kPrecedesChunks) return;
  if (task.follows_few) self.sync();
  self.forget_indices(), receive_input<V, kPrecedesChunks>(self, task, early), sync_with_epilogue();
}

// Leaves the sums of one part of a chunk for the epilogue.
template <class V>
NYBBLE_DEVICE void multiply_part(const Consumer& self, const Task& task, const DequantizedChunk& dequantized,
                                 const uint8_t* x, PerToken<V::kTokens>* sums, int part) {
  constexpr int kPasses = ceil_div(V::kTokens, kMmaTokens);
  const int lane = lane_of<V>(self), own = V::kSeveral ? lane % 4 : 0;
  float products[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int token = V::kSeveral ? least(pass * kMmaTokens + lane / 8, task.tokens - 1) : 0;
    products[pass] =
        dequantized.multiply(reinterpret_cast<const uint4*>(x + 2 * token * input_stride(task.gemv)), lane);
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    float& so_far = sums[lane >> 2].of[pass * kMmaTokens + own];
    if (lane % 4 == own) so_far = part ? so_far + products[pass] : products[pass];
  }
}

template <class V>
NYBBLE_DEVICE void run_gemv(Consumer& self, const Task& task) {
  const Gemv& p = task.gemv;
  await_input<V, true>(self, task);
  // The last warps take the first chunks, since the first warps have the most to do in other phases. There are no more
  // readers than slots, so that none waits a whole lap ahead of the producer.
  const int readers = min(kWarps, self.ring.slots());
  bool has_input = false;
#pragma unroll 1
  for (int batch = 0, left; (left = task.range.count - batch * p.tiling.batch_tiles) > 0; ++batch) {
    const Chunks kept(p);
    // Several tokens leave only Hopper the registers to keep the tiling.
    auto tiling = [&] { return V::kSeveral && !Arch::kWgmma ? Chunks(p) : kept; };
    const int total = least<int>(p.tiling.batch_tiles, left) * kept.per_tile();
    const int place = kWarps - 1 - recalled_warp(self.warp), own = place < readers ? place : kBatchChunks;
    // One loop for all chunks, so that there is one copy of each layout's dequantizer.
#pragma unroll 1
    for (int chunk = own, part = 0;;) {
      const Chunks chunks = tiling();
      const bool reads = chunk < total;
      const uint8_t* x = ordered_input(self, p) +
                         2 * (chunks.place_in_tile(chunk) * kChunkColumns + part * DequantizedChunk::kColumns);
      DequantizedChunk dequantized;
      EarlyPoll early;
      if (reads) {
        take_chunk<V>(dequantized, self.ring, p, chunks, chunk, part, total, lane_of<V>(self), [&] {
          if (!V::kSeveral && !has_input) early.make(self, task);
        });
      } else {
        dequantized.clear();  // or ptxas would keep these registers through every other phase
      }
      if (!has_input) await_input<V, false>(self, task, early), has_input = true;
      if (!reads) break;
      multiply_part<V>(self, task, dequantized, x, batch_sums<V::kTokens>(batch % 2) + 8 * chunk, part);
      if (++part < DequantizedChunk::kParts) continue;
      if (part = 0; (chunk += readers) >= total) break;
    }
    sync_with_epilogue();
    self.ring.advance(tiling().slot_of(total - 1) + 1);
  }
}

}  // namespace nybble::megakernel
