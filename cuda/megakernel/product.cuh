// out = epilogue(W * prologue(in)), for the tiles of 8 rows in the block's share.
//
// A warp takes one chunk at a time from the ring, and one thread per row adds the chunks' sums in a fixed order.
#pragma once

#include "activations.cuh"
#include "megakernel/input.cuh"
#include "ptx/tensor_copy.cuh"

namespace nybble::megakernel {

// Within a prompt only the last token needs logits.
NYBBLE_DEVICE bool runs_only_last(const Product& p, const Launch& launch) {
  return p.epilogue == Epilogue::kLogits && launch.prompt && !launch.all_logits;
}

NYBBLE_DEVICE float4* history(const Consumer& self, const Product& p, int row) {
  return reinterpret_cast<float4*>(self.launch.state + p.history) + row;
}

// What a row's epilogue reads is requested before the block waits for its input. The registers are full of weights by
// then, so it goes to shared memory.
NYBBLE_DEVICE void request_row(const Consumer& self, const Product& p, int row) {
  if (p.factors) ptx::copy_word(&control().multipliers[self.thread], &p.factors[row].multiplier);
  if (p.epilogue == Epilogue::kResidual) ptx::copy_word(&control().past[self.thread], self.launch.residual + row);
  if (row < p.filtered_rows) {
    ptx::copy_piece(&control().taps[self.thread], p.taps + row * kTaps, true);
    ptx::copy_piece(&control().past[self.thread], history(self, p, row), true);
  }
  ptx::commit_pieces();
}

// Called by whole warps.
NYBBLE_DEVICE void finish_row(const Consumer& self, const Task& task, int row, bool live, float sum) {
  const Product& p = task.product;
  const Launch& launch = self.launch;
  const float4 past = control().past[self.thread % kStatefulRows], taps = control().taps[self.thread % kStatefulRows];
  const float y = p.factors ? sum * control().multipliers[self.thread] : sum;
  const float neighbor = __shfl_xor_sync(kAllLanes, y, 8);
  if (!live) return;
  if (p.epilogue == Epilogue::kResidual) {
    self.exchange.publish(task.output, row, past.x + y);
    launch.residual[row] = past.x + y;
  } else if (p.epilogue == Epilogue::kSwiglu) {
    if (row % 16 < 8) self.exchange.publish(task.output, row / 16 * 8 + row % 8, silu(y) * neighbor);
  } else if (p.epilogue == Epilogue::kLogits) {
    if (row >= p.rows) return;
    launch.logits[row] = y;
    if (launch.all_logits) launch.all_logits[int64_t{self.step} * p.rows + row] = y;
  } else {
    const bool filtered = row < p.filtered_rows;
    const float z = filtered ? taps.x * past.x + taps.y * past.y + taps.z * past.z + taps.w * y : y;
    self.exchange.publish(task.output, row, row < p.activated_rows ? silu(z) : z);
    if (filtered) *history(self, p, row) = {past.y, past.z, y, 0.0f};
  }
}

NYBBLE_DEVICE void run_product(Consumer& self, const Task& task) {
  const Product& p = task.product;
  const Chunks chunks(p);
  for (int done = 0; done < task.share.count; done += p.batch_tiles) {
    const int tiles = least<int>(p.batch_tiles, task.share.count - done), total = tiles * chunks.per_tile();
    const bool live = self.thread < tiles * 8, live_warp = self.warp * 32 < tiles * 8;
    auto row = [&] { return (task.share.first + done) * 8 + self.thread; };
    // No more warps than slots, so that none waits a whole lap ahead of the producer.
    const int readers = min(kWarps, self.ring.slots());
    // One loop for all chunks, so that there is one copy of each layout's decoder.
#pragma unroll 1
    for (int chunk = self.warp; chunk == self.warp || (chunk < total && self.warp < readers); chunk += readers) {
      const bool reads = chunk < total && self.warp < readers;
      DecodedChunk decoded;
      if (reads) {
        take_chunk(decoded, self.ring, p, chunk, total, self.lane);
      } else {
        decoded = {};  // or ptxas would keep these registers through every other phase
      }
      const auto* x = reinterpret_cast<const uint4*>(input_memory() + chunks.place_in_tile(chunk) * kChunkColumns * 2);
      if (chunk == self.warp) {
        if (live) request_row(self, p, row());
        if (done == 0) receive_input(self, task);
        self.sync();
        if (done == 0) self.record(Moment::kFed);
      }
      if (!reads) break;
      const float sum = decoded.multiply(x, self.lane);
      if (self.lane % 4 == 0) control().sums[chunk][self.lane / 4] = sum;
    }
    float scale = 1;
    ptx::wait_for_pieces<0>();
    if (live_warp) scale = __fdividef(p.prologue == Prologue::kNorm ? norm_scale(p) : 1.0f, p.gain);
    self.sync();
    self.ring.advance(chunks.slot_of(total - 1) + 1);
    if (!live_warp) continue;
    float y = 0;
    const int per_tile = chunks.per_tile(), first_chunk = self.thread / 8 * per_tile;
#pragma unroll 1
    for (int i = 0; i < per_tile; i += 8) {
#pragma unroll
      for (int j = 0; j < 8; ++j)
        if (live && i + j < per_tile) y += control().sums[first_chunk + i + j][self.thread % 8];
    }
    finish_row(self, task, row(), live, y * scale);
  }
}

}  // namespace nybble::megakernel
