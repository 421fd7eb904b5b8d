#pragma once

#include <chrono>

#include "portable.h"

namespace nybble::ptx {

template <int N>
void load_relaxed(uint32_t (&words)[N], const uint32_t* from) {
  if (reinterpret_cast<uintptr_t>(from) % sizeof words) std::abort();
  emulator::poll(*from);
  std::copy_n(from, N, words);
}

template <int N>
void store_relaxed(uint32_t* to, const uint32_t (&words)[N]) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof words) std::abort();
  std::copy_n(words, N, to);
}

void load_from_peer(auto& words, const uint32_t* from) { load_relaxed(words, from); }
void store_to_peer(uint32_t* to, const auto& words) { store_relaxed(to, words); }
inline int32_t load_from_host(const volatile int32_t* from) { return *from; }
inline void store_to_host(volatile int32_t* to, int32_t value) { *to = value; }
inline uint64_t global_time() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

}  // namespace nybble::ptx
