// Attention for many queries: the kernel, over either of its two kinds of thread block.
#pragma once

#include "attention/flash_mma.cuh"
#include "attention/flash_wgmma.cuh"

namespace nybble::flash {

template <class T, int kDim, bool kPaged, bool kOptions>
using Config =
    std::conditional_t<Arch::kWgmma, WgmmaConfig<T, kDim, kPaged, kOptions>, MmaConfig<T, kDim, kPaged, kOptions>>;

}  // namespace nybble::flash

namespace nybble::NYBBLE_TIER {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) attention_kernel(const __grid_constant__ flash::Launch p) {
  const int index = flash::QueryTile<C>::own_tile(p);
  ptx::let_next_kernel_start();
  if constexpr (C::kPaged) {
    ptx::wait_for_previous_kernel();  // for the offsets and the lengths
    flash::clear_padding<C::kRows, C::kThreads>(p, index);
  }
  const flash::QueryTile<C> tile(p, Tiling<C::kRows>{p.sequences, p.group}.locate(index));
  if (tile.rows() <= 0) return;
  if constexpr (Arch::kWgmma) {
    flash::attend_by_wgmma(p, tile);
  } else {
    flash::attend_by_mma(p, tile);
  }
}

}  // namespace nybble::NYBBLE_TIER
