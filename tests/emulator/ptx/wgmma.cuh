// Each warp computes its own 16 rows, at once.
#pragma once

#include <array>

#include "formats/numbers.h"

namespace nybble::ptx {

enum class Operands { kBf16, kFp16, kE4M3 };

inline uint64_t swizzled_descriptor(const void* matrix) {
  return (static_cast<const uint8_t*>(matrix) - emulator::shared_memory()) / 16;
}

inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int kPending>
void wgmma_wait() {}
template <int kCount>
void give_up_registers() {}
template <int kCount>
void take_registers() {}
void pin(auto&) {}

template <Operands kOperands, int kGroups>
[[gnu::noinline]] void wgmma(float (&d)[kGroups][4], const uint32_t (&a)[4], uint64_t b, bool keep) {
  constexpr int kBits = kOperands == Operands::kE4M3 ? 8 : 16;
  using T = std::conditional_t<kBits == 8, E4M3, std::conditional_t<kOperands == Operands::kFp16, Fp16, Bf16>>;
  auto value = [](uint32_t word, int at) { return T::value(word >> at & ((1 << kBits) - 1)); };
  const auto registers = emulator::gather(std::array{a[0], a[1], a[2], a[3]});
  const uint8_t* shared = emulator::shared_memory();
  const int g = emulator::lane() / 4, c = emulator::lane() % 4;
  for (int i = 0; i < 4 * kGroups; ++i) {
    float& sum = d[i / 4][i % 4];
    if (!keep) sum = 0;
    for (int word = 0; word < 8; ++word) {
      const uint32_t address = (b & 0x3fff) * 16 + (i / 4 * 8 + 2 * c + i % 2) * 128 + word * 4;
      const uint32_t x = *reinterpret_cast<const uint32_t*>(shared + (address ^ (address >> 3 & 0x70)));
      const uint32_t w = registers(4 * g + word % 4)[i / 2 % 2 + word / 4 * 2];
      for (int at = 0; x && at < 32; at += kBits) sum += value(w, at) * value(x, at);
    }
  }
}

}  // namespace nybble::ptx
