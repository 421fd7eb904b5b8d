// The run-time layout of a 16-bit matrix: 8 x 8 cores of 128 bytes, which run along the columns and then down.
//
// A core is what ldmatrix and wgmma read without a bank conflict, and any run of columns of one band of 8 rows is
// contiguous, so a plain bulk copy delivers it ready for the tensor cores.
#pragma once

#include "portable.h"

namespace nybble {

struct Dense {
  static constexpr int kTileRows = 8;
  static constexpr int kColumnMultiple = 64;  // weights are padded with zeros to this many columns

  // In elements. `columns` is the padded width, a multiple of 8.
  template <class Index>
  NYBBLE_HOST_DEVICE static constexpr Index offset(Index row, Index column, Index columns) {
    return (row & ~7) * columns + (column & ~7) * 8 + (row & 7) * 8 + (column & 7);
  }
};

}  // namespace nybble
