// One warp's matmul of one block of columns: sums[rows x tokens] += weight * x^T.
//
// The weight is operand A, since only that can come from registers, where it is dequantized. It also lets the other
// dimension be as small as 8 tokens.
#pragma once

#include "linear/fp4.cuh"
#include "linear/tiles.cuh"
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace nybble::linear {

// What a lane dequantizes: a block, as if it were this lane. It may so take any row of the block for its own.
struct TileRow {
  const uint8_t* block;
  int lane;
};

template <class C>
struct Multiplier {
  using L = typename C::L;
  using T = typename C::T;
  static constexpr int kTiles = 2 * C::kBands;

  typename C::Table table;
  int lane;
  float gains[kTiles];
  float sums[C::kBands][C::kTokens / 8][4] = {};

  // For the first kTokens of x. tile(i) gives a TileRow. So many batches may run while the next is dequantized, and
  // each holds its registers meanwhile.
  template <int kTokens = C::kTokens, int kPending = 1>
  NYBBLE_DEVICE void multiply(const uint8_t* x, auto tile) {
    if constexpr (C::kFp8) {
      multiply_fp8(tile, ptx::swizzled_descriptor(x));
    } else {
      Dequantizer<L, T> dequantizers[kTiles];
#pragma unroll
      for (int i = 0; i < kTiles; ++i) dequantizers[i].load(tile(i).block, tile(i).lane, gains[i]);
#pragma unroll
      for (int batch = 0; batch < L::kColumns / 32; ++batch) {
        uint32_t a[C::kBands][2][4];
#pragma unroll
        for (int i = 0; i < C::kBands * 8; ++i)
          a[i / 8][i / 4 % 2][i % 4] = dequantizers[i / 8 * 2 + i % 2].operand(batch * 4 + i / 2 % 4, table);
        const int at = batch / 2 * C::kPieceBytes + batch % 2 * 64;
        if constexpr (Arch::kWgmma) {
          issue_wgmma<kTokens>(a, ptx::swizzled_descriptor(x) + at / 16);
        } else if constexpr (Arch::kVolta) {
          issue_quads<kTokens>(a, x, at);
        } else {
          issue_mma<kTokens>(a, x, at);
        }
        if constexpr (Arch::kWgmma) ptx::wgmma_wait<kPending>();
      }
      if constexpr (Arch::kWgmma) ptx::wgmma_wait<0>(), ptx::pin(sums);
    }
  }

  // Once, after the last block.
  NYBBLE_DEVICE void finish() {
    if constexpr (Arch::kVolta) {
      const volta::Place place;
#pragma unroll
      for (int i = 0; i < C::kBands * C::kTokens / 16; ++i) {
        float (&own)[8] = quad_sums(i % C::kBands, i / C::kBands);
        float2 fetched[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) fetched[j] = place.fetch_sums(own, j % 2, j / 2);
#pragma unroll
        for (int j = 0; j < 4; ++j) own[2 * j] = fetched[j].x, own[2 * j + 1] = fetched[j].y;
      }
    }
  }

 private:
  NYBBLE_DEVICE auto& quad_sums(int band, int group) { return reinterpret_cast<float (&)[8]>(sums[band][2 * group]); }

  // Volta's four MMAs are two halves of the rows by two eights of tokens. Each lane reads its own token, and the
  // sums stay where the instruction has them until `finish`, so only the weights are shuffled.
  template <int kTokens>
  NYBBLE_DEVICE void issue_quads(const uint32_t (&a)[C::kBands][2][4], const uint8_t* x, int at) {
    const volta::Place place;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t rows[C::kBands][4][2];
#pragma unroll
      for (int i = 0; i < 4 * C::kBands; ++i) place.fetch_rows(rows[i / 4][i % 4], a[i / 4][half], i % 4);
#pragma unroll
      for (int group = 0; group < kTokens / 16; ++group) {
        const uint8_t* token = x + (16 * group + 8 * place.second + place.row) * 128;
        auto piece = [&](int i) {
          return *reinterpret_cast<const Words<4>*>(token + ((at + 32 * half + 16 * i) ^ place.row * 16));
        };
        const Words<4> b[] = {piece(0), piece(1)};
#pragma unroll
        for (int i = 0; i < 4 * C::kBands; ++i) {
          const int band = i % C::kBands, step = i / C::kBands;
          auto quarter = [&](const Words<4>& w) { return place.lower ? w.at[step ^ 1] : w.at[step]; };
          ptx::mma_quads(quad_sums(band, group), rows[band][step][0], rows[band][step][1], quarter(b[0]),
                         quarter(b[1]));
        }
      }
    }
  }

  template <int kTokens>
  NYBBLE_DEVICE void issue_wgmma(uint32_t (&a)[C::kBands][2][4], uint64_t x) {
    constexpr auto kOperands = T::kType == Dtype::kFloat16 ? ptx::Operands::kFp16 : ptx::Operands::kBf16;
    ptx::pin(a);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      const int band = i % C::kBands, step = i / C::kBands;
      ptx::wgmma<kOperands>(reinterpret_cast<float (&)[kTokens / 8][4]>(sums[band]), a[band][step], x + 2 * step, true);
    }
    ptx::wgmma_commit();
  }

  template <int kTokens>
  NYBBLE_DEVICE void issue_mma(const uint32_t (&a)[C::kBands][2][4], const uint8_t* x, int at) {
    const uint8_t* row = x + ((at + lane / 8 * 16) ^ lane % 8 * 16) + lane % 8 * 128;
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      uint32_t b[4];
      ptx::load_matrices(b, row + group * 1024);
#pragma unroll
      for (int i = 0; i < 2 * C::kBands; ++i) {
        const int band = i % C::kBands, step = i / C::kBands;
        ptx::mma<T::kType>(sums[band][group], a[band][step], b[2 * step], b[2 * step + 1]);
      }
    }
  }

  // The FP8 tensor cores keep only some 14 bits of a running sum, so each block's is added up in fp32, which is also
  // where its scale comes in. Half of the tokens are added while the other half multiply.
  NYBBLE_DEVICE void multiply_fp8(auto tile, uint64_t x) {
    constexpr int kGroups = C::kTokens / 16;
    uint32_t a[4][4];
    float scales[kTiles], parts[2][kGroups][4];
    auto issue = [&](int half) {
      ptx::wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k)
        ptx::wgmma<ptx::Operands::kE4M3>(parts[half], a[k], x + half * C::kPieceBytes / 32 + 2 * k, k > 0);
      ptx::wgmma_commit();
    };
    auto add = [&](int band, int half) {
      ptx::pin(parts[half]);
#pragma unroll
      for (int i = 0; i < kGroups * 4; ++i)
        sums[band][half * kGroups + i / 4][i % 4] += parts[half][i / 4][i % 4] * scales[2 * band + i / 2 % 2];
      ptx::pin(sums[band]);
    };
#pragma unroll
    for (int band = 0; band < C::kBands; ++band) {
#pragma unroll
      for (int i = 2 * band; i < 2 * band + 2; ++i) scales[i] = dequantize_fp8(a, i % 2, tile(i).block);
      ptx::pin(a);
      issue(0);
      if (band) add(band - 1, 1);
      issue(1);
      ptx::wgmma_wait<1>();
      add(band, 0);
      ptx::wgmma_wait<0>();
    }
    add(C::kBands - 1, 1);
  }

  // Writes the upper or lower 8 rows of `a`, relative to the scale that it returns. That is exact for 4-bit integers,
  // and for E2M1 whose scales within the block are no more than 2^8 apart.
  NYBBLE_DEVICE float dequantize_fp8(uint32_t (&a)[4][4], int lower, const uint8_t* block) const {
    const auto& scales = L::scales(block, lane / 4);
    float scale = scales.at(0).scale;
    if constexpr (std::is_same_v<typename L::Codes, E4M3Codes>) {
      const auto codes = L::Codes::load(block, lane);
#pragma unroll
      for (int i = 0; i < 8; ++i) a[i / 2][i % 2 * 2 + lower] = codes.word(2 * i);
    } else {
#pragma unroll
      for (int group = 1; group < L::kGroups; ++group) scale = fmaxf(scale, scales.at(group).scale);
      Dequantizer<L, Fp16> dequantizer;
      dequantizer.load(block, lane, fabsf(scale) < 0x1p-126f ? 0.0f : __frcp_rn(scale));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        a[i / 2][i % 2 * 2 + lower] =
            ptx::interleave_as_e4m3(dequantizer.operand(2 * i, table), dequantizer.operand(2 * i + 1, table));
    }
    return scale;
  }
};

template <class C>
using MultiplierFor = std::conditional_t<C::kFp4, Fp4Multiplier<C>, Multiplier<C>>;

}  // namespace nybble::linear
