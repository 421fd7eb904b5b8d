// W * prologue(in), for the tiles of 8 rows in the block's share. A warp takes one chunk at a time from the ring, and
// leaves its sums to finish.cuh.
#pragma once

#include "megakernel/input.cuh"

namespace nybble::megakernel {

// Within a prompt only the last token needs logits.
NYBBLE_DEVICE bool runs_only_last(const Product& p, const Launch& launch) {
  return p.epilogue == Epilogue::kLogits && launch.prompt && !launch.all_logits;
}

NYBBLE_DEVICE void run_product(Consumer& self, const Task& task) {
  const Product& p = task.product;
  const Chunks chunks(p);
  // The last warps take the first chunks, since the first warps have the most to do in other phases. There are no more
  // readers than slots, so that none waits a whole lap ahead of the producer.
  const int own = kWarps - 1 - self.warp, readers = min(kWarps, self.ring.slots());
#pragma unroll 1
  for (int batch = 0; batch * p.batch_tiles < task.share.count; ++batch) {
    const int total = least<int>(p.batch_tiles, task.share.count - batch * p.batch_tiles) * chunks.per_tile();
    // One loop for all chunks, so that there is one copy of each layout's decoder.
#pragma unroll 1
    for (int chunk = own, part = 0;;) {
      const bool reads = chunk < total && own < readers;
      DecodedChunk decoded;
      if (reads) {
        take_chunk(decoded, self.ring, p, chunk, part, total, self.lane);
      } else {
        decoded = {};  // or ptxas would keep these registers through every other phase
      }
      if (batch == 0 && chunk == own && part == 0) {
        if (task.follows_few) self.sync();
        self.forget_indices(), receive_input(self, task), sync_with_finishers();
      }
      if (!reads) break;
      const uint8_t* x =
          input_memory() + 2 * (chunks.place_in_tile(chunk) * kChunkColumns + part * DecodedChunk::kColumns);
      const float sum = decoded.multiply(reinterpret_cast<const uint4*>(x), self.lane);
      float& so_far = control().sums[batch % 2][chunk][self.lane / 4];
      if (self.lane % 4 == 0) so_far = part ? so_far + sum : sum;
      if (++part < DecodedChunk::kParts) continue;
      if (part = 0; (chunk += readers) >= total) break;
    }
    sync_with_finishers();
    self.ring.advance(chunks.slot_of(total - 1) + 1);
  }
}

}  // namespace nybble::megakernel
