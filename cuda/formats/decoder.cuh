// Turns blocks in shared memory into operands of the tensor cores.
#pragma once

#include "formats/layouts.h"
#include "warp.cuh"

namespace nybble {

// A codebook in shared memory, as pairs of T. An entry is repeated across the banks as often as 32 KB allow: at 128
// bytes every lane has a bank to itself.
template <class Table, class T>
class SharedTable {
 public:
  static constexpr int kStride = least(128, (32 << 10) / greatest(Table::kEntries, 1));
  static constexpr int kBytes = Table::kEntries * kStride;

  NYBBLE_DEVICE SharedTable(uint8_t* memory, int lane) : memory_(memory), own_(lane * 4 % kStride) {}

  template <int kThreads>
  NYBBLE_DEVICE void fill() const {
#pragma unroll 4
    for (int first = 0; first < kBytes / 16; first += kThreads) {
      const uint32_t piece = first + threadIdx.x;
      auto pair = [&](int i) { return table_pair<Table, T>(piece * 16 / kStride, i); };
      reinterpret_cast<uint4*>(memory_)[piece] = {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  NYBBLE_DEVICE uint32_t operator()(uint32_t entry) const {
    return *reinterpret_cast<const uint32_t*>(memory_ + (entry * kStride | own_));
  }

 private:
  uint8_t* memory_;
  uint32_t own_;
};

// A lane's part of one block, times `gain`, as pairs of T. Every lane needs all scales of its row, so the four lanes
// of a row work out a quarter each and exchange them.
template <class L, class T>
class Decoder {
  using Codes = typename L::Codes;
  static constexpr bool kTwoToAWord = L::kForm == Form::kScaled && L::kGroups == 8;
  static constexpr int kWords = kTwoToAWord ? 4 : L::kGroups, kOwnWords = ceil_div(kWords, 4);
  static constexpr int kOffset = Codes::template kOffset<T>, kShortfall = Codes::template kShortfall<T>;

 public:
  NYBBLE_DEVICE void load(const uint8_t* block, int lane, float gain) {
    codes_ = Codes::load(block, lane);
    if constexpr (L::kForm != Form::kBare) {
      const auto& scales = L::scales(block, lane / 4);
      uint32_t own[kOwnWords];
#pragma unroll
      for (int i = 0; i < kOwnWords; ++i) own[i] = scale_word(scales, kWords == 1 ? 0 : 4 * i + (lane & 3), gain);
#pragma unroll
      for (int i = 0; i < kWords; ++i) words_[i] = kWords == 1 ? own[0] : __shfl_sync(kAllLanes, own[i / 4], i % 4, 4);
    }
  }

  NYBBLE_DEVICE uint32_t operand(int j, const auto& table) const {
    uint32_t pair = Codes::template pair<T>(codes_, j, table);
    if constexpr (L::kForm == Form::kBare) return pair;
    const int group = j / L::kPairsPerGroup;
    const uint32_t word = words_[kTwoToAWord ? group / 2 : group], low = spread<0>(word), high = spread<1>(word);
    // Subtracting is exact, so only the scale and the product round.
    if constexpr (L::kForm == Form::kZeroed) return T::mul(T::sub(pair, high), low);
    if constexpr (kOffset != 0) pair = T::sub(pair, kIntegerMagic<T> + Codes::kCenter * 0x10001);
    if constexpr (L::kForm == Form::kShifted) return T::fma(pair, low, high);
    return T::mul(pair, kTwoToAWord && group % 2 ? high : low);
  }

 private:
  NYBBLE_DEVICE static uint32_t scale_word(const auto& scales, unsigned index, float gain) {
    auto scale = [&](Affine affine) { return affine.scale * gain * power_of_two(kShortfall); };
    if constexpr (kTwoToAWord) return T::pack(scale(scales.at(2 * index)), scale(scales.at(2 * index + 1)));
    const Affine affine = scales.at(index);
    if constexpr (L::kForm == Form::kZeroed) return T::pack(scale(affine), affine.other + kOffset);
    // Measured from the middle code, the rounding of the scale is multiplied by less, and the shift is smaller.
    return T::pack(scale(affine),
                   L::kForm == Form::kShifted ? (affine.other + Codes::kCenter * affine.scale) * gain : 0);
  }

  typename Codes::Registers codes_;
  uint32_t words_[kWords];
};

}  // namespace nybble
