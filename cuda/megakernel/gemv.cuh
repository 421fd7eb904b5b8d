// W * prologue(in), for the tiles of 8 rows in the block's work range. A warp takes one chunk at a time from the ring,
// and leaves its sums to epilogue.cuh.
#pragma once

#include "megakernel/input.cuh"

namespace nybble::megakernel {

// Within a prompt only the last token needs logits.
NYBBLE_DEVICE bool runs_only_last(const Gemv& p, const Launch& launch) {
  return p.epilogue == Epilogue::kLogits && launch.prompt && !launch.all_logits;
}

NYBBLE_DEVICE bool is_skipped(const Gemv& p, const Launch& launch) {
  if (p.epilogue != Epilogue::kLogits) [[likely]]
    return false;
  return runs_only_last(p, launch) && !is_last_step();
}

template <bool kOptions>
NYBBLE_DEVICE void run_gemv(Consumer& self, const Task& task) {
  const Gemv& p = task.gemv;
  // The last warps take the first chunks, since the first warps have the most to do in other phases. There are no more
  // readers than slots, so that none waits a whole lap ahead of the producer.
  const int readers = min(kWarps, self.ring.slots());
  const int own = kWarps - 1 - self.warp < readers ? kWarps - 1 - self.warp : kBatchChunks;
  bool has_input = false;
#pragma unroll 1
  for (int left = task.range.count, turn = 0; left > 0; turn ^= 1) {
    const Chunks chunks(p);
    const int total = least<int>(p.tiling.batch_tiles, left) * chunks.per_tile();
    left -= p.tiling.batch_tiles;
    const int slots = chunks.slot_of(total - 1) + 1;
    // One loop for all chunks, so that there is one copy of each layout's dequantizer.
#pragma unroll 1
    for (int chunk = own, part = 0;;) {
      const bool reads = chunk < total;
      const uint8_t* x = ordered_input(self, p) +
                         2 * (chunks.place_in_tile(chunk) * kChunkColumns + part * DequantizedChunk::kColumns);
      DequantizedChunk dequantized;
      if (reads) {
        take_chunk(dequantized, self.ring, p, chunks, chunk, part, total, self.lane);
      } else {
        dequantized.clear();  // or ptxas would keep these registers through every other phase
      }
      if (!has_input) {
        if (task.follows_few) self.sync();
        self.forget_indices(), receive_input<kOptions>(self, task), sync_with_epilogue();
        has_input = true;
      }
      if (!reads) break;
      const float sum = dequantized.multiply(reinterpret_cast<const uint4*>(x), self.lane);
      float& so_far = control().sums[turn][chunk][self.lane >> 2];
      if (self.lane % 4 == 0) so_far = part ? so_far + sum : sum;
      if (++part < DequantizedChunk::kParts) continue;
      if (part = 0; (chunk += readers) >= total) break;
    }
    sync_with_epilogue();
    self.ring.advance(slots);
  }
}

}  // namespace nybble::megakernel
