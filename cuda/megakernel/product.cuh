// out = epilogue(W * prologue(in)), for the tiles of 8 rows in the block's share.
//
// Every block gathers and normalizes the whole input for itself, which saves a hand-off. Then a warp takes one chunk of
// 8 rows x 512 columns at a time from the ring, and one thread per row adds the chunks' sums in a fixed order.
#pragma once

#include "activations.cuh"
#include "formats/dense.h"
#include "megakernel/consumer.cuh"
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

static_assert(kChunkColumns * Dense::kTileRows * 2 == kSlotBytes);

NYBBLE_DEVICE int padded_columns(const Product& p) { return round_up(p.columns, Dense::kColumnMultiple); }

// Within a prompt only the last token needs logits.
NYBBLE_DEVICE bool runs_only_last(const Product& p, const Launch& launch) {
  return p.epilogue == Epilogue::kLogits && launch.prompt && !launch.all_logits;
}

NYBBLE_DEVICE void feed_product(RingWriter& ring, const Task& task) {
  const int tile_bytes = padded_columns(task.product) * Dense::kTileRows * 2, queue = task.queue;
  const uint8_t* tile = task.product.weights + int64_t{task.share.first} * tile_bytes;
  for (int tiles = task.share.count; tiles; --tiles, tile += tile_bytes) {
#pragma unroll 1
    for (int at = 0; at < tile_bytes; at += kSlotBytes) ring.push(tile + at, min(kSlotBytes, tile_bytes - at), queue);
  }
}

// The weights are mma's A operand. Its 16 rows are the tile's 8 rows twice, over even and odd cores, and columns 0 and
// 1 of B are the matching parts of x. Tiles of only 8 rows keep 128 blocks busy on a matrix of 1,024.
//
// Returns the sum of row r in lane 4r.
NYBBLE_DEVICE float multiply_chunk(const uint8_t* chunk, const uint4* x, int columns, int lane) {
  float even[4] = {}, odd[4] = {};
  auto multiply_64_columns = [&](int i) {
    uint32_t first[4], second[4];
    const uint4 b = x[i * 8 + lane % 8];
    ptx::load_matrices(first, chunk + i * 1024 + lane * 16);
    ptx::load_matrices(second, chunk + i * 1024 + 512 + lane * 16);
    ptx::mma<Dtype::kBfloat16>(even, first, b.x, b.y);
    ptx::mma<Dtype::kBfloat16>(odd, second, b.z, b.w);
  };
  if (columns >= kChunkColumns) {
#pragma unroll
    for (int i = 0; i < kChunkColumns / 64; ++i) multiply_64_columns(i);
  } else {
#pragma unroll 1
    for (int i = 0; i < columns / 64; ++i) multiply_64_columns(i);
  }
  return (even[0] + even[3]) + (odd[0] + odd[3]);
}

// Stores four columns of x where multiply_chunk finds a lane's B registers for 64 columns in one 16-byte load.
NYBBLE_DEVICE void store_input(int column, const float (&x)[4]) {
  const int core = column / 8 % 8, pair = column / 2 % 4;
  uint32_t* to = reinterpret_cast<uint32_t*>(input_memory()) + column / 64 * 32 + core % 2 * 16 + pair * 4 + core / 2;
  to[0] = ptx::pack_bf16(x[0], x[1]);
  to[4] = ptx::pack_bf16(x[2], x[3]);
}

// Each thread has kDepth parcels in flight. RMSNorm's divisor is one number, so it is left for the epilogue.
template <Prologue kPrologue, int kDepth>
NYBBLE_DEVICE void gather_input(const Consumer& self, const Task& task) {
  const Product& p = task.product;
  const int columns = p.columns, padded = padded_columns(p);
  float squares = 0;
  for (int base = self.warp * 128; base < padded; base += kDepth * kConsumers * 4) {
    auto column = [&](int i) { return base + i * kConsumers * 4 + self.lane * 4; };
    Parcel<4> in[kDepth], gates[kDepth];
    float4 norm[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const bool wanted = column(i) < columns;
      in[i] = self.exchange.expect<4>(task.input, column(i), wanted);
      if (kPrologue == Prologue::kGatedNorm) gates[i] = self.exchange.expect<4>(task.side, column(i), wanted);
      if (kPrologue != Prologue::kPlain && wanted) norm[i] = __ldg(reinterpret_cast<const float4*>(p.norm + column(i)));
    }
    if constexpr (kPrologue == Prologue::kGatedNorm) {
      self.exchange.await(in, gates);
    } else {
      self.exchange.await(in);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      float x[4] = {in[i][0], in[i][1], in[i][2], in[i][3]};
      if constexpr (kPrologue != Prologue::kPlain) {
        const float own = x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
        x[0] *= norm[i].x, x[1] *= norm[i].y, x[2] *= norm[i].z, x[3] *= norm[i].w;
        squares += own;
        if constexpr (kPrologue == Prologue::kGatedNorm) {
          const float scale = rsqrtf(__fdividef(warp_sum(own, p.norm_width / 4), p.norm_width) + p.eps);
#pragma unroll
          for (int j = 0; j < 4; ++j) x[j] = column(i) < columns ? x[j] * scale * gates[i][j] : 0.0f;
        }
      }
      if (column(i) < padded) store_input(column(i), x);
    }
  }
  if constexpr (kPrologue == Prologue::kNorm) {
    squares = warp_sum(squares);
    if (self.lane == 0) control().squares[self.warp] = squares;
  }
}

NYBBLE_DEVICE float norm_scale(const Product& p) {
  float total = 0;
#pragma unroll
  for (int i = 0; i < kWarps / 4; ++i) {
    const float4 four = reinterpret_cast<const float4*>(control().squares)[i];
    total += (four.x + four.y) + (four.z + four.w);
  }
  return rsqrtf(__fdividef(total, p.columns) + p.eps);
}

// One row's epilogue. What it reads from global memory is requested before the block waits for its input.
class RowEpilogue {
 public:
  NYBBLE_DEVICE RowEpilogue(const Consumer& self, const Task& task, int row, bool live)
      : self_(self), task_(task), row_(row), live_(live) {
    const Product& p = task.product;
    if (live && p.epilogue == Epilogue::kResidual) past_.x = __ldcg(self.launch.residual + row);
    if (live && row < p.filtered_rows) {
      taps_ = __ldg(reinterpret_cast<const float4*>(p.taps) + row);
      past_ = __ldcg(history());
    }
  }

  // Called by whole warps.
  NYBBLE_DEVICE void finish(float y) const {
    const Product& p = task_.product;
    const Launch& launch = self_.launch;
    const float neighbor = __shfl_xor_sync(kAllLanes, y, 1);
    if (!live_) return;
    if (p.epilogue == Epilogue::kResidual) {
      self_.exchange.publish(task_.output, row_, past_.x + y);
      launch.residual[row_] = past_.x + y;
    } else if (p.epilogue == Epilogue::kSwiglu) {
      if (row_ % 2 == 0) self_.exchange.publish(task_.output, row_ / 2, silu(y) * neighbor);
    } else if (p.epilogue == Epilogue::kLogits) {
      if (row_ >= p.rows) return;
      launch.logits[row_] = y;
      if (launch.all_logits) launch.all_logits[int64_t{self_.step} * p.rows + row_] = y;
    } else {
      const bool filtered = row_ < p.filtered_rows;
      const float z = filtered ? taps_.x * past_.x + taps_.y * past_.y + taps_.z * past_.z + taps_.w * y : y;
      self_.exchange.publish(task_.output, row_, row_ < p.activated_rows ? silu(z) : z);
      if (filtered) *history() = {past_.y, past_.z, y, 0.0f};
    }
  }

 private:
  NYBBLE_DEVICE float4* history() const {
    return reinterpret_cast<float4*>(self_.launch.state + task_.product.history) + row_;
  }

  const Consumer& self_;
  const Task& task_;
  int row_;
  bool live_;
  float4 past_ = {}, taps_ = {};
};

NYBBLE_DEVICE void multiply_batch(Consumer& self, const Product& p, int chunks, int chunks_per_tile) {
  // No more warps than slots, so that none waits a whole lap ahead of the producer.
  const int readers = min(kWarps, self.ring.slots());
  if (self.warp < readers) {
    Slot slot = self.ring.peek(self.warp);
    for (int chunk = self.warp; chunk < chunks; chunk += readers, slot = self.ring.after(slot, readers)) {
      const int column = (chunk - (chunk * p.tiles_per_chunk >> 16) * chunks_per_tile) * kChunkColumns;
      const auto* x = reinterpret_cast<const uint4*>(input_memory() + column * 2);
      if (chunk >= self.ring.slots()) self.ring.wait_until_free(slot);
      self.ring.wait_until_full(slot);
      const float sum = multiply_chunk(self.ring.data(slot), x, padded_columns(p) - column, self.lane);
      if (self.lane % 4 == 0) control().sums[chunk][self.lane / 4] = sum;
      __syncwarp();
      if (self.lane == 0) self.ring.release(slot);
    }
  }
  self.ring.advance(chunks);
}

NYBBLE_DEVICE void run_product(Consumer& self, const Task& task) {
  const Product& p = task.product;
  const int chunks_per_tile = ceil_div(p.columns, kChunkColumns);
  for (int done = 0; done < task.share.count; done += p.batch_tiles) {
    const int tiles = min(p.batch_tiles, task.share.count - done);
    const bool live = self.thread < tiles * 8, live_warp = self.warp * 32 < tiles * 8;
    const RowEpilogue epilogue(self, task, (task.share.first + done) * 8 + self.thread, live);
    if (done == 0) {
      if (p.prologue == Prologue::kNorm) gather_input<Prologue::kNorm, 2>(self, task);
      if (p.prologue == Prologue::kPlain) gather_input<Prologue::kPlain, 4>(self, task);
      if (p.prologue == Prologue::kGatedNorm) gather_input<Prologue::kGatedNorm, 1>(self, task);
    }
    self.sync();
    if (done == 0) self.record(Moment::kFed);
    const float scale = live_warp && p.prologue == Prologue::kNorm ? norm_scale(p) : 1.0f;
    multiply_batch(self, p, tiles * chunks_per_tile, chunks_per_tile);
    self.sync();
    if (!live_warp) continue;
    float y = 0;
    const int first_chunk = self.thread / 8 * chunks_per_tile;
#pragma unroll 1
    for (int i = 0; i < chunks_per_tile; i += 8) {
#pragma unroll
      for (int j = 0; j < 8; ++j)
        if (live && i + j < chunks_per_tile) y += control().sums[first_chunk + i + j][self.thread % 8];
    }
    epilogue.finish(y * scale);
  }
}

}  // namespace nybble::megakernel
