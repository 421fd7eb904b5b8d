// Kernels that make a pass or two over each row. A group of threads has a row: some lanes of a warp, or a whole block.
#pragma once

#include <bit>

#include "arch.cuh"
#include "rows/vec8.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

constexpr int kMostRowThreads = 1024;

struct ThreadGroups {
  int size, shift;  // a block has one thread group if the size is above 32, and else the size is 2^shift
  int span;         // columns for a thread group
  Divisor parts;    // thread groups for a row
  int part_count;
};

template <class Params>
struct WithThreadGroups : Params {
  ThreadGroups thread_groups;
};

struct RowWork {
  int columns;
  bool reduces;          // along the row, which one thread group must then have whole
  int least_size = 4;    // of a thread group
  int pieces = 4;        // of 8 columns, for a thread of one among many rows: enough to pay for its setup
  bool keeps = false;    // a thread group of a whole block has room in shared memory for its row, in 16 bits
  int least_pieces = 1;  // for a thread of one among few rows
};

constexpr int kMostKeptColumns = 23 << 10;

inline bool are_many(int64_t rows, int columns, Stream stream) {
  return rows * ceil_div(columns, 8) > 4096 * multiprocessors(stream.device);
}

// Few rows get a thread for each 8 columns.
template <auto kKernel, class Params>
void launch_thread_groups(const char* name, const Params& p, RowWork work, Stream stream) {
  if (!p.rows || !work.columns) return;
  const int pieces = ceil_div(work.columns, 8);
  const bool are_many = NYBBLE_TIER::are_many(p.rows, work.columns, stream);
  const int wanted = greatest(ceil_div(pieces, are_many ? work.pieces : work.least_pieces), work.least_size);
  const int parts = work.reduces ? 1 : ceil_div(wanted, are_many ? 256 : 128);
  const int most = are_many ? 512 : kMostRowThreads;
  const int size = wanted > 32 ? least(round_up(ceil_div(wanted, parts), 32), most) : std::bit_ceil<unsigned>(wanted);
  const int threads = size > 32 ? size : 128, span = round_up(ceil_div(work.columns, parts), 256);
  const ThreadGroups thread_groups = {size, size > 32 ? 10 : std::countr_zero<unsigned>(size), span, Divisor(parts),
                                      parts};
  const Grid grid = {.blocks = int64_t{ceil_div(p.rows, threads / size)} * parts,
                     .threads = threads,
                     .shared_bytes = 128 + (work.keeps && work.columns <= kMostKeptColumns ? 2 * span : 0),
                     .overlaps = Arch::kClusters};
  launch_kernel<kKernel>(name, WithThreadGroups<Params>{p, thread_groups}, grid, stream);
}

struct ThreadGroup {
  int size, rank, row, first, end;
  bool is_real;  // a spare thread group repeats the last row, for the sake of its warp's shuffles, and writes nothing

  NYBBLE_DEVICE ThreadGroup(ThreadGroups thread_groups, int rows, int columns)
      : size(thread_groups.size), rank(threadIdx.x & ((1 << thread_groups.shift) - 1)) {
    const int block = blockIdx.x / thread_groups.parts;
    const int own =
        size > 32 ? block : block * (blockDim.x >> thread_groups.shift) + (threadIdx.x >> thread_groups.shift);
    row = least(own, rows - 1), is_real = own < rows;
    first = (blockIdx.x - block * thread_groups.part_count) * thread_groups.span,
    end = least(first + thread_groups.span, columns);
  }

  NYBBLE_DEVICE bool leads() const { return is_real && rank == 0 && first == 0; }

  // Calls visit(column, whether to write it), in all lanes of a warp together.
  NYBBLE_DEVICE void for_each(auto visit) const {
#pragma unroll 1
    for (int column = first + rank * 8; column - (rank & 31) * 8 < end; column += size * 8)
      visit(column, is_real && column < end);
  }

  // Loads have branches between them, so they would wait for memory one by one. This asks for all at once.
  NYBBLE_DEVICE void prefetch(const auto& row, int step = 64) const {
#pragma unroll 1
    for (int column = first + rank * step; column < end; column += size * step) row.prefetch(column);
  }

  NYBBLE_DEVICE float sum(float x) const { return size > 32 ? block_sum(x) : warp_sum(x, size); }
  NYBBLE_DEVICE float peak(float x) const {
    return size > 32 ? across_block(x, [](float part) { return warp_peak(part); }) : warp_peak(x, size);
  }
};

inline bool has_pairs(const RowSource& p) {
  return !p.interleaved && p.x.has_pairs(p.columns) && (!p.up.data || p.up.has_pairs(p.columns));
}

inline RowWork work_on(const RowSource& p, int columns, bool reduces, int least_size = 4) {
  return {columns, reduces, least_size, p.up.data && !reduces ? 2 : 4, reduces && p.up.data};
}

// It waits for the previous kernel, once it has asked for the row. With kSaturates, a SwiGLU that overflows its type
// becomes the largest finite value, so that a scale made from it is finite.
template <bool kPairs, bool kSaturates = false>
class SourceRow {
 public:
  NYBBLE_DEVICE SourceRow(const RowSource& p, int row, const ThreadGroup& thread_group)
      : SourceRow(p, row, thread_group, length(p, row)) {}

  NYBBLE_DEVICE Vec8 operator[](int column) const {
    if (is_kept_) return Vec8::of(kept(column), p_.dtype);
    if (is_masked_) return {};
    Vec8 gate, up;
    if (!kPairs && p_.interleaved) {
      gate = x_[2 * column], up = x_[2 * column + 8];
      deinterleave(gate, up);
    } else if (!p_.up.data) {
      return x_[column];
    } else if constexpr (kPairs) {
      const Words<4> both[] = {x_.pairs(column), up_.pairs(column)};
      gate = Vec8::of(both[0], p_.x.dtype), up = Vec8::of(both[1], p_.up.dtype);
    } else {
      gate = x_[column], up = up_[column];
    }
    Vec8 y = swiglu(gate, up, p_.limit);
    if (p_.weights.data) y = (kSaturates ? y.clipped(kLargestFloat) : y) * weight_;
    return (kSaturates ? y.clipped(largest_finite(p_.dtype)) : y).rounded_to(p_.dtype);
  }

  // The second pass finds a plain row in L1, and a SwiGLU in shared memory.
  NYBBLE_DEVICE float peak(const ThreadGroup& thread_group) {
    const bool keeps = p_.up.data && thread_group.size > 32 && thread_group.end <= kMostKeptColumns;
    float peak = 0;
    if (kPairs && !p_.up.data) {
      uint32_t pair = 0;  // magnitudes are in the order of their bits
#pragma unroll 1
      for (int column = thread_group.rank * 8; column < thread_group.end; column += 4 * thread_group.size * 8) {
        Words<4> batch[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) batch[i] = x_.pairs(column + i * thread_group.size * 8);
#pragma unroll
        for (int i = 0; i < 16; ++i) pair = __vmaxu2(pair, batch[i / 4].at[i % 4] & 0x7fff7fff);
      }
      peak = Vec8::of({greatest(pair >> 16, pair & 0xffff)}, p_.x.dtype).at[0];
    } else {
      thread_group.for_each([&](int column, bool) {
        const Vec8 x = (*this)[column];
        if (keeps) kept(column) = x.pairs(p_.dtype);
        peak = larger_magnitude(peak, x.peak());
      });
    }
    is_kept_ = keeps;
    return thread_group.peak(peak);
  }

 private:
  NYBBLE_DEVICE SourceRow(const RowSource& p, int row, const ThreadGroup& thread_group, int length)
      : p_(p), x_(p.x, row, length << p.interleaved), up_(p.up, row, length), is_masked_(!length) {
    ptx::let_next_kernel_start();
    if (!p.interleaved) thread_group.prefetch(x_);
    if (p.up.data) thread_group.prefetch(up_);
    ptx::wait_for_previous_kernel();
    weight_ = p.weights.data && length ? p.weights(row, 0) : 1.0f;
  }

  NYBBLE_DEVICE static int length(const RowSource& p, unsigned row) {
    if (!p.counts.data) return p.columns;
    ptx::wait_for_previous_kernel();
    const unsigned matrix = row / p.by_matrix;
    return row - matrix * p.counts.limit < p.counts.clamped(matrix) ? p.columns : 0;
  }

  NYBBLE_DEVICE static Words<4>& kept(int column) {
    return *reinterpret_cast<Words<4>*>(ptx::dynamic_shared_memory() + 128 + 2 * column);
  }

  const RowSource& p_;
  Row<kPairs> x_, up_;
  bool is_masked_;
  float weight_;
  bool is_kept_ = false;
};

}  // namespace nybble::NYBBLE_TIER
