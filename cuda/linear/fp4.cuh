// One warp's matmul of one block of NVFP4 weights with NVFP4 tokens, on Blackwell's block-scaled tensor cores.
#pragma once

#include "linear/tiles.cuh"
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"

#ifdef NYBBLE_EMULATE_FP4
#include "ptx/mma_fp4_emulated.cuh"
#else
#include "ptx/mma_fp4.cuh"
#endif

namespace nybble::linear {

// The weights lie ready for 16-bit MMAs: a word is four pairs, 8 columns apart, with their bits woven. This gives
// lane c of a row the eight plain codes from column 8c on.
NYBBLE_DEVICE uint32_t plain_codes(uint32_t word, int lane) {
  auto nibbles = [word](int pair) {
    return and_or(word >> E2M1Codes::magnitude_at(pair), 0x70007, word >> (E2M1Codes::sign_at(pair) - 3) & 0x80008);
  };
  auto bytes = [&](int pair) {
    const uint32_t two = nibbles(pair) | nibbles(pair + 1) << 8;
    return two | two >> 12;
  };
  uint32_t codes = ptx::permute_bytes(bytes(0), bytes(2), 0x5410);
  // The row's four lanes transpose their bytes.
  codes = ptx::permute_bytes(codes, __shfl_xor_sync(kAllLanes, codes, 1), lane & 1 ? 0x3715 : 0x6240);
  return ptx::permute_bytes(codes, __shfl_xor_sync(kAllLanes, codes, 2), lane & 2 ? 0x3276 : 0x5410);
}

template <class C>
struct Fp4Multiplier {
  using L = typename C::L;

  typename C::Table table;
  int lane;
  float gains[2 * C::kBands];  // unused: the scales go to the tensor cores as they are
  float sums[C::kBands][C::kTokens / 8][4] = {};

  template <int kTokens = C::kTokens, int = 0>
  NYBBLE_DEVICE void multiply(const uint8_t* x, auto tile) {
    uint32_t a[C::kBands][2][4];
    Words<2> scales[C::kBands];
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      const auto codes = L::Codes::load(tile(i).block, tile(i).lane);
      const auto row_scales = reinterpret_cast<const Words<2>&>(L::scales(tile(i).block, tile(i).lane / 4));
      // The instruction takes unsigned scales, so a scale's sign moves to its codes.
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t is_negative = row_scales.at[j / 2] >> (j % 2 * 16 + lane % 4 / 2 * 8 + 7) & 1;
        a[i / 2][j / 2][j % 2 * 2 + i % 2] = plain_codes(codes.word(4 * j), lane) ^ is_negative * 0x88888888;
      }
      if (i % 2 == 0 || lane % 2) scales[i / 2] = {row_scales.at[0] & 0x7f7f7f7f, row_scales.at[1] & 0x7f7f7f7f};
    }
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      const auto* tokens = reinterpret_cast<const Fp4Block*>(x) + group * 8;
      uint32_t b[4];
      ptx::load_matrices(b, tokens[lane % 8].codes + lane / 8 * 4);
      const auto token_scales = reinterpret_cast<const Words<2>&>(tokens[lane / 4].scales);
#pragma unroll
      for (int i = 0; i < 2 * C::kBands; ++i) {
        const int band = i % C::kBands, step = i / C::kBands;
        ptx::mma_nvfp4(sums[band][group], a[band][step], b[2 * step], b[2 * step + 1], scales[band].at[step],
                       token_scales.at[step]);
      }
    }
  }

  NYBBLE_DEVICE void finish() const {}
};

}  // namespace nybble::linear
