// A GEMV's weights on their way from memory to the tensor cores, in chunks of 8 rows x 512 columns.
//
// A block's chunks follow each other in memory, and a slot of the ring holds as many as fit, since TMA
// starts only so many copies in a microsecond.
#pragma once

#include "formats/dequantizer.cuh"
#include "formats/visit.cuh"
#include "megakernel/experts.cuh"
#include "ptx/mma.cuh"
#include "ptx/prefetch.cuh"

namespace nybble::megakernel {

NYBBLE_DEVICE bool is_dense(const Gemv& p) { return LayoutId{p.layout} == NativeLayout::kId; }

// Chunks are numbered from the start of a batch of tiles.
class Chunks {
 public:
  NYBBLE_DEVICE explicit Chunks(const Gemv& p) : cuts_(p.tiling) {}

  NYBBLE_DEVICE int per_tile() const { return cuts_.tile_chunks; }
  NYBBLE_DEVICE int per_slot() const { return cuts_.slot_chunks; }
  NYBBLE_DEVICE int bytes() const { return cuts_.chunk_bytes; }
  NYBBLE_DEVICE int tile_bytes() const { return per_tile() * bytes() - cuts_.shortfall; }
  NYBBLE_DEVICE int tile_of(int chunk) const { return chunk * cuts_.tiles_per_chunk >> 15; }
  NYBBLE_DEVICE int slot_of(int chunk) const { return chunk * cuts_.slots_per_chunk >> 15; }
  NYBBLE_DEVICE int place_in_tile(int chunk) const { return chunk - tile_of(chunk) * per_tile(); }
  NYBBLE_DEVICE int offset(int chunk) const { return chunk * bytes() - tile_of(chunk) * cuts_.shortfall; }

  // At least the index of its last block. A whole chunk needs no bound, and has fewer blocks than columns.
  NYBBLE_DEVICE int last_block(int chunk) const {
    return place_in_tile(chunk + 1) ? kChunkColumns : cuts_.last_blocks - 1;
  }

 private:
  const GemvTiling cuts_;
};

NYBBLE_DEVICE void feed_gemv(RingWriter& ring, const Task& task) {
  const Gemv& p = task.gemv;
  const Chunks chunks(p);
#pragma unroll 1
  for (int done = 0; done < task.range.count; done += p.tiling.batch_tiles) {
    int first = task.range.first + done;
    if (p.epilogue == Epilogue::kSelectedSwiglu) first = SelectedTile(p.selected, first).in_stack(p.selected);
    const uint8_t* batch = p.weights + int64_t{first} * chunks.tile_bytes();
    const int total = least<int>(p.tiling.batch_tiles, task.range.count - done) * chunks.per_tile();
    const int ahead = task.ahead * kSlotBytes, all = chunks.offset(total);
    auto prefetch = [&](int at, int bytes) {
      if (ahead && at < all) ptx::prefetch_run_to_l2(batch + at, least(bytes, all - at), ptx::evict_first());
    };
    if (threadIdx.x % (32 * kProducers) == 0) prefetch(0, ahead);
    ring.push(chunks.slot_of(total - 1) + 1, task.queue, [&](int slot) -> Source {
      const int start = chunks.offset(slot * chunks.per_slot());
      prefetch(start + ahead, kSlotBytes);
      return {batch + start, chunks.offset(least((slot + 1) * chunks.per_slot(), total)) - start};
    });
  }
}

// Each chunk is a copy of its own. An expert's last is filled up from the next tile, and meets zeros.
NYBBLE_DEVICE void feed_selected_sum(RingWriter& ring, const Task& task) {
  const Gemv& p = task.gemv;
  const Chunks chunks(p);
#pragma unroll 1
  for (int done = 0; done < task.range.count; done += p.tiling.batch_tiles) {
    const int total = least<int>(p.tiling.batch_tiles, task.range.count - done) * chunks.per_tile();
    ring.for_own(chunks.slot_of(total - 1) + 1, [&](int slot) {
      const int first = slot * chunks.per_slot(), end = least(first + chunks.per_slot(), total);
      ring.make_room(task.queue);
#pragma unroll 1
      for (int chunk = first; chunk < end; ++chunk) {
        int place = chunks.place_in_tile(chunk);
        const int64_t block =
            int64_t{down_tile(p.selected, task.range.first + done + chunks.tile_of(chunk), place)} * p.selected.blocks;
        ring.copy((chunk - first) * chunks.bytes(),
                  {p.weights + block * p.block_bytes + place * chunks.bytes(), chunks.bytes()}, chunk + 1 == end);
      }
    });
  }
}

// No expert can be fetched before it is selected, and the ring takes its weights in order. So memory would idle through
// the routing; instead it brings the first of the weights that follow the experts' as far as L2.
NYBBLE_DEVICE void prefetch_past_experts(const Launch& launch, int selected_sum) {
  constexpr int kMostBytes = 64 << 10;  // for a block; more would hold up the experts' own
  const WorkRange* ranges = launch.ranges + blockIdx.x * launch.phase_count;
  const int next = ranges[selected_sum].next;
  if (launch.phases[next].kind != Kind::kGemv || launch.phases[next].gemv.epilogue >= Epilogue::kSelectedSwiglu) return;
  const Gemv& p = launch.phases[next].gemv;
  const int tile_bytes = Chunks(p).tile_bytes(),
            bytes = least<int64_t>(int64_t{ranges[next].count} * tile_bytes, kMostBytes);
  if (bytes) ptx::prefetch_run_to_l2(p.weights + int64_t{ranges[next].first} * tile_bytes, bytes, ptx::evict_first());
}

// A chunk in a warp's registers, in 16 bits. That needs no input, so a phase's first chunks are dequantized while
// theirs is still on its way, and after the hand-off every format costs the same sixteen instructions. Only Hopper's
// consumers can borrow the registers for a whole chunk; the others take it in parts.
struct DequantizedChunk {
  static constexpr int kParts = Arch::kWgmma ? 1 : Arch::kVolta ? 4 : 2, kColumns = kChunkColumns / kParts;
  uint32_t pairs[kColumns / 32][4];

  NYBBLE_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) pairs[i / 4][i % 4] = ptx::opaque(0);
  }

  // A row's last chunk may have fewer blocks. Its last one then repeats, and meets zeros in the input. On Hopper,
  // layouts that leave registers to spare call halfway().
  template <class Known>
  NYBBLE_DEVICE void dequantize(const Gemv& p, const uint8_t* chunk, int part, int last, int lane, auto halfway) {
    if (is_dense(p)) {
#pragma unroll
      for (int i = 0; i < kColumns / 32; ++i) {
        const uint8_t* cores = chunk + least(part * kColumns / 64 + i / 2, last) * 1024 + i % 2 * 512;
        if constexpr (!Arch::kVolta) ptx::load_matrices(pairs[i], cores + lane * 16);
#pragma unroll
        for (int j = 0; j < 4 * Arch::kVolta; ++j)
          pairs[i][j] = reinterpret_cast<const uint32_t*>(cores)[32 * j + lane];
      }
      return;
    }
    const float gain = p.gain;
    visit_low_bit<Known>(LayoutId{p.layout}, [&]<class L>(L) {
      using Table = typename L::Codes::Table;
      const GlobalTable<Table, Native> lookup = {lane};
#pragma unroll
      for (int block = 0; block < kColumns / L::kColumns; ++block) {
        if (kParts == 1 && kIsLight<L, Native> && 2 * block * L::kColumns == kColumns) halfway();
        Dequantizer<L, Native> dequantizer;
        dequantizer.load(chunk + least(part * kColumns / L::kColumns + block, last) * L::kBlockBytes, lane, gain);
#pragma unroll
        for (int j = 0; j < 16; ++j) pairs[4 * block + j / 4][j % 4] = dequantizer.operand(j, lookup);
        if constexpr (Table::kEntries || L::kBlockBytes > 576 || L::kForm != Form::kScaled)
          __syncwarp();  // loading further ahead would spill
      }
    });
  }

  // The weights are mma's A operand. Its 16 rows are the tile's 8 rows twice, over even and odd cores, and columns 2t
  // and 2t + 1 of B are the matching parts of token t's x. Tiles of only 8 rows keep 128 blocks busy on a matrix of
  // 1,024.
  //
  // Lanes 8t to 8t + 7 bring the x of token t, and lane 4r + t returns its sum for row r.
  NYBBLE_DEVICE float multiply(const uint4* x, int lane) const {
    if constexpr (Arch::kVolta) {
      volta::Dots dots;
#pragma unroll
      for (int i = 0; i < kColumns / 32; ++i) {
        const int group = i / 2 * 2, parity = i % 2;
        const uint4 b = x[i * 4 + lane % 4];
        dots.add(pairs[group][parity], pairs[group][parity + 2], b.x, b.y);
        dots.add(pairs[group + 1][parity], pairs[group + 1][parity + 2], b.z, b.w);
      }
      return warp_sum(dots.get(lane), 4);
    }
    float sums[4][4] = {};  // in four chains, since each mma waits 30 clocks for the one before
#pragma unroll
    for (int i = 0; i < kColumns / 64; ++i) {
      const uint4 b = x[i * 8 + lane % 8];
      ptx::mma<Arch::kNative>(sums[i % 2 * 2], pairs[2 * i], b.x, b.y);
      ptx::mma<Arch::kNative>(sums[i % 2 * 2 + 1], pairs[2 * i + 1], b.z, b.w);
    }
    auto row = [&](int i) { return sums[i][0] + sums[i][3]; };
    return (row(0) + row(1)) + (row(2) + row(3));
  }
};

// Where `multiply` finds a column of x, so that a lane's B registers for 64 columns are one 16-byte load.
NYBBLE_DEVICE unsigned input_index(unsigned column) {
  const unsigned core = column / 8 % 8, pair = column / 2 % 4;
  return column / 64 * 64 + core % 2 * 32 + pair * 8 + core / 2 * 2 + column % 2;
}

// Waits for one of a batch's `total` chunks, dequantizes it, and frees its part of the slot.
template <class V>
NYBBLE_DEVICE void take_chunk(DequantizedChunk& dequantized, const RingReader& ring, const Gemv& p,
                              const Chunks& chunks, int chunk, int part, int total, int lane, auto halfway) {
  const int index = chunks.slot_of(chunk), first = index * chunks.per_slot();
  const Slot slot = ring.peek(index);
  const uint8_t* data = ring.data(slot) + (chunks.offset(chunk) - chunks.offset(first));
  const int others = least(chunks.per_slot(), total - first) - 1, last = chunks.last_block(chunk);
  const int ranges = ptx::opaque(chunk == first ? kMaxSlotChunks - others : 1);
  if (index >= ring.slots()) ring.wait_until_free(slot);
  ring.wait_until_full(slot);
  dequantized.dequantize<typename V::Layout>(p, data, part, last, ptx::opaque(lane) & 31, halfway);
  if (part + 1 < DequantizedChunk::kParts) return;
  ptx::fence_shared_for_copies();  // nothing has waited for the loads yet, and the next copy must not overtake them
  ring.release(slot, ranges, lane);
}

}  // namespace nybble::megakernel
