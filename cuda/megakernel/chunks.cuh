// A product's weights on their way from memory to the tensor cores, in chunks of 8 rows x 512 columns.
//
// A block's chunks follow each other in memory, and a slot of the ring holds as many as fit, since the copy engine
// starts only so many copies in a microsecond.
#pragma once

#include "formats/decoder.cuh"
#include "formats/visit.cuh"
#include "megakernel/experts.cuh"
#include "ptx/mma.cuh"

namespace nybble::megakernel {

// Chunks are numbered from the start of a batch of tiles.
class Chunks {
 public:
  NYBBLE_DEVICE explicit Chunks(const Product& p) : p_(p) {}

  NYBBLE_DEVICE int per_tile() const { return (p_.blocks + (1 << block_shift()) - 1) >> block_shift(); }
  NYBBLE_DEVICE int bytes() const { return p_.block_bytes << block_shift(); }
  NYBBLE_DEVICE int tile_of(int chunk) const { return chunk * p_.tiles_per_chunk >> 15; }
  NYBBLE_DEVICE int tile_bytes() const { return p_.blocks * p_.block_bytes; }
  NYBBLE_DEVICE int place_in_tile(int chunk) const { return chunk - tile_of(chunk) * per_tile(); }
  NYBBLE_DEVICE int blocks_from(int chunk) const { return p_.blocks - (place_in_tile(chunk) << block_shift()); }
  NYBBLE_DEVICE int offset(int chunk) const {
    return (tile_of(chunk) * p_.blocks + (place_in_tile(chunk) << block_shift())) * p_.block_bytes;
  }
  NYBBLE_DEVICE int slot_of(int chunk) const {
    return p_.slot_chunks == 3 ? chunk * 171 >> 9 : chunk >> p_.slot_chunks / 2;
  }

 private:
  NYBBLE_DEVICE int block_shift() const { return p_.layout == 0 ? 3 : 2; }

  const Product& p_;
};

static_assert(static_cast<int>(LayoutId::bf16) == 0 && kMaxSlotChunks == 4 && kBatchChunks + kMaxSlotChunks < 256);

NYBBLE_DEVICE void feed_product(RingWriter& ring, const Task& task) {
  const Product& p = task.product;
  const Chunks chunks(p);
#pragma unroll 1
  for (int done = 0; done < task.share.count; done += p.batch_tiles) {
    int first = task.share.first + done;
    if (p.epilogue == Epilogue::kPickedSwiglu) first = PickedTile(p.picked, first).in_stack(p.picked);
    const uint8_t* batch = p.weights + int64_t{first} * chunks.tile_bytes();
    const int total = least<int>(p.batch_tiles, task.share.count - done) * chunks.per_tile();
    ring.push(chunks.slot_of(total - 1) + 1, task.queue, [&](int slot) -> Source {
      const int start = chunks.offset(slot * p.slot_chunks);
      return {batch + start, chunks.offset(least((slot + 1) * p.slot_chunks, total)) - start};
    });
  }
}

// Each chunk is a copy and a slot of its own. An expert's last is filled up from the next tile, and meets zeros.
NYBBLE_DEVICE void feed_picked_sum(RingWriter& ring, const Task& task) {
  const Product& p = task.product;
  const Chunks chunks(p);
#pragma unroll 1
  for (int tile = task.share.first; tile < task.share.first + task.share.count; ++tile) {
    ring.push(chunks.per_tile(), task.queue, [&](int chunk) -> Source {
      const int64_t first_block = int64_t{down_tile(p.picked, tile, chunk)} * p.picked.blocks;
      return {p.weights + first_block * p.block_bytes + chunk * chunks.bytes(), chunks.bytes()};
    });
  }
}

// A chunk in a warp's registers, as bf16. That needs no input, so a phase's first chunks are decoded while theirs is
// still on its way, and after the hand-off every format costs the same sixteen instructions.
struct DecodedChunk {
  uint32_t pairs[kChunkColumns / 32][4];

  // A row's last chunk may have fewer blocks. Its last one then repeats, and meets zeros in the input.
  NYBBLE_DEVICE void decode(const Product& p, const uint8_t* chunk, int blocks, int lane) {
    if (p.layout == 0) {
#pragma unroll
      for (int i = 0; i < kChunkColumns / 32; ++i)
        ptx::load_matrices(pairs[i], chunk + least(i / 2, blocks - 1) * 1024 + i % 2 * 512 + lane * 16);
      return;
    }
    const float gain = p.gain;
    visit_low_bit(LayoutId{p.layout}, [&]<class L>(L) {
      using Table = typename L::Codes::Table;
      const GlobalTable<Table, Bf16> lookup = {lane};
#pragma unroll
      for (int block = 0; block < kChunkColumns / L::kColumns; ++block) {
        Decoder<L, Bf16> decoder;
        decoder.load(chunk + least(block, blocks - 1) * L::kBlockBytes, lane, gain);
#pragma unroll
        for (int j = 0; j < 16; ++j) pairs[4 * block + j / 4][j % 4] = decoder.operand(j, lookup);
        if constexpr (Table::kEntries || L::kBlockBytes > 720) __syncwarp();  // loading further ahead would spill
      }
    });
  }

  // The weights are mma's A operand. Its 16 rows are the tile's 8 rows twice, over even and odd cores, and columns 0
  // and 1 of B are the matching parts of x. Tiles of only 8 rows keep 128 blocks busy on a matrix of 1,024.
  //
  // Returns the sum of row r in lane 4r.
  NYBBLE_DEVICE float multiply(const uint4* x, int lane) const {
    float even[4] = {}, odd[4] = {};
#pragma unroll
    for (int i = 0; i < kChunkColumns / 64; ++i) {
      const uint4 b = x[i * 8 + lane % 8];
      ptx::mma<Dtype::kBfloat16>(even, pairs[2 * i], b.x, b.y);
      ptx::mma<Dtype::kBfloat16>(odd, pairs[2 * i + 1], b.z, b.w);
    }
    return (even[0] + even[3]) + (odd[0] + odd[3]);
  }
};

// Where `multiply` finds a column of x, so that a lane's B registers for 64 columns are one 16-byte load.
NYBBLE_DEVICE unsigned input_index(unsigned column) {
  const unsigned core = column / 8 % 8, pair = column / 2 % 4;
  return column / 64 * 64 + core % 2 * 32 + pair * 8 + core / 2 * 2 + column % 2;
}

// Waits for one of a batch's `total` chunks, decodes it, and frees its part of the slot.
NYBBLE_DEVICE void take_chunk(DecodedChunk& decoded, const RingReader& ring, const Product& p, int chunk, int total,
                              int lane) {
  const Chunks chunks(p);
  const int index = chunks.slot_of(chunk), first = index * p.slot_chunks;
  const Slot slot = ring.peek_far(index);
  const uint8_t* data = ring.data(slot) + (chunks.offset(chunk) - chunks.offset(first));
  const int others = least<int>(p.slot_chunks, total - first) - 1, blocks = chunks.blocks_from(chunk);
  const int shares = ptx::opaque(chunk == first ? kMaxSlotChunks - others : 1);
  if (index >= ring.slots()) ring.wait_until_free(slot);
  ring.wait_until_full(slot);
  decoded.decode(p, data, blocks, ptx::opaque(lane));
  ptx::fence_shared_for_copies();  // nothing has waited for the loads yet, and the next copy must not overtake them
  __syncwarp();
  if (lane == 0) ring.release(slot, shares);
}

}  // namespace nybble::megakernel
