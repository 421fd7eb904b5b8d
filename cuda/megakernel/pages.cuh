// The KV cache, on its way from the pool of pages to the ring.
//
// In the pool, one head of one page is kPageTokens row-major rows, as `paged_attention` reads them. A ring slot takes a
// KV tile: 16 to 64 of those rows. ldmatrix would find all of their columns in the same banks, so a tile lands in
// panels of 64 columns with the 128-byte swizzle. Hopper's TMA does that for free.
#pragma once

#include "megakernel/ring.cuh"
#include "ptx/tensor_copy.cuh"

namespace nybble::megakernel {

constexpr int kPanelColumns = 64, kPanelRowBytes = 2 * kPanelColumns;

struct MappedLaunch : Launch {
  ptx::TensorMap maps[kPools];  // all rows of each pool; only Hopper needs them
};

// Where a value lies in its slot, in bytes.
NYBBLE_DEVICE int tile_offset(const Pages& pages, unsigned token, unsigned column) {
  const unsigned row = (column / kPanelColumns << pages.tile_shift) + token;
  return row * kPanelRowBytes + (column % kPanelColumns * 2 ^ token % 8 * 16);
}

// The pool's row for a position of a sequence. `first_row` is that of a layer's head within a page.
NYBBLE_DEVICE int pool_row(const Launch& launch, int pool, int sequence, int first_row, unsigned position) {
  const int page = __ldg(launch.sequences[sequence].tables[pool] + position / kPageTokens);
  return page * launch.pages[pool].page_rows + first_row + position % kPageTokens;
}

// A last panel that is not full brings along the start of the next row, which nothing reads.
NYBBLE_DEVICE void copy_tile(const MappedLaunch& launch, int pool, int first_row, uint8_t* to, ptx::Mbarrier& landed) {
  const Pages& pages = launch.pages[pool];
  const int bytes = ceil_div(pages.head_dim, kPanelColumns) * kPanelRowBytes << pages.tile_shift;
  if constexpr (Arch::kBulkCopy) {
    ptx::expect_bytes(landed, bytes);
    ptx::copy_box(to, launch.maps[pool], first_row, 0, landed, ptx::evict_first());
  } else {
    const uint16_t* first = pages.pool + int64_t{first_row} * pages.head_dim;
    ptx::copy_pieces(to, bytes, landed, threadIdx.x % 32, true, [&](unsigned at) {
      const unsigned row = at / kPanelRowBytes, token = row & ((1 << pages.tile_shift) - 1);
      return first + (token * pages.head_dim + (row >> pages.tile_shift) * kPanelColumns + (at / 16 ^ token) % 8 * 8);
    });
  }
}

}  // namespace nybble::megakernel
