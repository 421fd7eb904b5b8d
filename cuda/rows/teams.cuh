// Kernels that make a pass or two over each row. A team of threads has a row: some lanes of a warp, or a whole block.
#pragma once

#include <bit>

#include "arch.cuh"
#include "rows/eight.cuh"
#include "runtime.cuh"

namespace nybble {

constexpr int kMostRowThreads = 1024;

struct Teams {
  int size, shift;  // a block has one team if the size is above 32, and else the size is 2^shift
};

template <class Params>
struct Teamed : Params {
  Teams teams;
};

// Few rows get a thread for each 8 columns. With many, a thread has several times that, to pay for its setup.
template <auto kKernel, class Params>
void launch_teams(const char* name, const Params& p, int columns, int least_size, Stream stream) {
  if (!p.rows || !columns) return;
  const int pieces = ceil_div(columns, 8);
  const bool are_many = int64_t{p.rows} * pieces > 4096 * multiprocessors(stream.device);
  const int wanted = greatest(ceil_div(pieces, are_many ? TUNE("PIECES", 4) : 1), least_size);
  const int size =
      wanted > 32 ? least(round_up(wanted, 32), are_many ? 256 : kMostRowThreads) : std::bit_ceil<unsigned>(wanted);
  const int threads = size > 32 ? size : 128;
  const Grid grid = {ceil_div(p.rows, threads / size), threads, /*shared_bytes=*/128, 1, false, Arch::kClusters};
  launch_kernel<kKernel>(name, Teamed<Params>{p, {size, size > 32 ? 10 : std::countr_zero<unsigned>(size)}}, grid,
                         stream);
}

struct Team {
  int size, rank, row;
  bool is_real;  // a spare team repeats the last row, for the sake of its warp's shuffles, and writes nothing

  NYBBLE_DEVICE Team(Teams teams, int rows) : size(teams.size), rank(threadIdx.x & ((1 << teams.shift) - 1)) {
    const int own = size > 32 ? blockIdx.x : blockIdx.x * (blockDim.x >> teams.shift) + (threadIdx.x >> teams.shift);
    row = least(own, rows - 1), is_real = own < rows;
  }

  NYBBLE_DEVICE bool leads() const { return is_real && rank == 0; }

  // Calls visit(column, whether to write it), in all lanes of a warp together.
  NYBBLE_DEVICE void for_each(int columns, auto visit) const {
#pragma unroll 1
    for (int column = rank * 8; column - rank % 32 * 8 < columns; column += size * 8)
      visit(column, is_real && column < columns);
  }

  NYBBLE_DEVICE float sum(float x) const { return size > 32 ? block_sum(x) : warp_sum(x, size); }
  NYBBLE_DEVICE float peak(float x) const {
    return size > 32 ? across_block(x, [](float part) { return warp_peak(part); }) : warp_peak(x, size);
  }
};

class SourceRow {
 public:
  NYBBLE_DEVICE SourceRow(const RowSource& p, int row, const Team& team)
      : p_(p), x_(p.x, row, length(p, row) << p.interleaved), up_(p.up, row, length(p, row)) {
    x_.prefetch(team.rank, team.size);
    if (p.up.data) up_.prefetch(team.rank, team.size);
    weight_ = p.weights.data && length(p, row) ? p.weights(row, 0) : 1.0f;
  }

  NYBBLE_DEVICE Eight operator[](int column) const {
    Eight gate = x_[column << p_.interleaved], up;
    if (p_.interleaved) {
      const Eight low = gate, high = x_[2 * column + 8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        gate.at[i] = (i < 4 ? low : high).at[i % 4 * 2], up.at[i] = (i < 4 ? low : high).at[i % 4 * 2 + 1];
    } else if (p_.up.data) {
      up = up_[column];
    } else {
      return gate;
    }
    return (swiglu(gate, up, p_.limit) * weight_).rounded_to(p_.dtype);
  }

  // The second pass then finds the row in L1.
  NYBBLE_DEVICE float peak(const Team& team) const {
    float peak = 0;
    team.for_each(p_.columns, [&](int column, bool) { peak = larger_magnitude(peak, (*this)[column].peak()); });
    return team.peak(peak);
  }

 private:
  NYBBLE_DEVICE static int length(const RowSource& p, unsigned row) {
    return !p.counts.data || row % p.counts.limit < p.counts.clamped(row / p.counts.limit) ? p.columns : 0;
  }

  const RowSource& p_;
  Row x_, up_;
  float weight_;
};

}  // namespace nybble
