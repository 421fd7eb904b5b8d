// Turns blocks in shared memory into operands of the tensor cores.
#pragma once

#include <bit>

#include "arch.cuh"
#include "formats/layouts.h"
#include "ptx/convert.cuh"
#include "warp.cuh"

namespace nybble {

// A codebook in shared memory. An entry is repeated across the banks as often as kRoom allows: at 128 bytes every lane
// has a bank to itself. Large codebooks would get too few copies as pairs of T. Their values are made of at most eight
// distinct bytes, so they hold the 16 bits with which a byte permutation picks a pair.
template <class Table, class T, int kRoom = Arch::kSharedBytes < (96 << 10) ? 8 << 10 : 32 << 10>
class SharedTable {
  static constexpr int kStride = least(128, greatest(kRoom / greatest(Table::kEntries, 1), 8));
  static constexpr int kStrideBits = std::countr_zero<unsigned>(kStride);
  static constexpr bool kPicks = requires { Table::palettes(); }, kFp16 = T::kType == Dtype::kFloat16;

 public:
  static constexpr int kBytes = Table::kEntries * kStride;

  NYBBLE_DEVICE SharedTable(uint8_t* memory, int lane) : memory_(memory), own_(lane * (kPicks ? 2 : 4) % kStride) {
    // Read by each lane, since the compiler would copy a constant into a register anew for each permutation.
    if constexpr (kPicks) palette_ = Table::palettes()[2 * (lane % 2) + kFp16];
  }

  template <int kThreads>
  NYBBLE_DEVICE void fill() const {
#pragma unroll 4
    for (int first = 0; first < kBytes / 16; first += kThreads) {
      const uint32_t piece = first + threadIdx.x;
      if (kBytes / 16 % kThreads && piece >= kBytes / 16) break;
      auto word = [&](int i) {
        const uint32_t entry = (piece * 4 + i) / (kStride / 4);
        if constexpr (kPicks) {
          return Table::picks(kFp16)[2 * entry + i % 2];
        } else {
          return table_pair<Table, T>(entry, i);
        }
      };
      reinterpret_cast<uint4*>(memory_)[piece] = {word(0), word(1), word(2), word(3)};
    }
  }

  NYBBLE_DEVICE uint32_t operator()(uint64_t bits, int at) const {
    // A shift of 64 bits would cost a second instruction, to clear the low word's dropped bits.
    const uint32_t low = bits, high = bits >> 32;
    const uint32_t moved = at < kStrideBits ? low << (kStrideBits - at) : __funnelshift_r(low, high, at - kStrideBits);
    const uint8_t* place = memory_ + and_or(moved, kBytes - kStride, own_);
    if constexpr (kPicks) {
      return ptx::permute_bytes(palette_, palette_ >> 32, *reinterpret_cast<const uint16_t*>(place));
    } else {
      return *reinterpret_cast<const uint32_t*>(place);
    }
  }

 private:
  uint8_t* memory_;
  uint32_t own_;
  uint64_t palette_ = 0;
};

// A codebook that is read through L1, where there is no shared memory or no time to fill it.
template <class Table, class T>
struct GlobalTable {
  int lane;

  NYBBLE_DEVICE uint32_t operator()(auto bits, int at) const {
    if constexpr (Table::kEntries) {
      constexpr unsigned kPairs = Table::kWidth / 2;
      const uint32_t pair =
          __ldg(Table::bf16_pairs() + (unsigned(bits >> at) % Table::kEntries * kPairs + lane % kPairs));
      return T::kType == Dtype::kBfloat16 ? pair : T::pack(Bf16::value(pair & 0xffff), Bf16::value(pair >> 16));
    }
    return 0;
  }
};

// A lane's part of one block, times `gain`, as pairs of T. Every lane needs all scales of its row, so the four lanes
// of a row work out a quarter each and exchange them.
template <class L, class T>
class Dequantizer {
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
      for (int i = 0; i < kOwnWords; ++i) own[i] = scale_word(scales, 4 * i + (lane & least(kWords - 1, 3)), gain);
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
    // Two E4M3 scales widen together, like codes. Each product is exact.
    if constexpr (std::is_same_v<typename L::Scales, Plain<E4M3, uint8_t, 8>>) {
      auto two_to_the = [](int exponent) { return ((T::kBias + exponent) << T::kMantissaBits) * 0x10001; };
      gain = fminf(gain, 512);  // only a row of zeros has more
      const uint32_t both = ptx::permute_bytes(reinterpret_cast<const uint16_t*>(scales.scales)[index], 0, 0x4140);
      const uint32_t values = T::mul(widen<E4M3, T>(both, 7, 0), two_to_the(E4M3Codes::kShortfall<T>));
      return T::mul(T::mul(values, T::pack(gain, gain)), two_to_the(kShortfall));
    }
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

// Whether dequantizing a layout takes few registers.
template <class L, class T>
constexpr bool kIsLight =
    sizeof(Dequantizer<L, T>) <= (L::kForm == Form::kBare ? 36 : 32) && !L::Codes::Table::kEntries;

}  // namespace nybble
