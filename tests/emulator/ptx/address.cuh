#pragma once

namespace nybble::ptx {

inline uint8_t* dynamic_shared_memory() { return emulator::shared_memory(); }

inline unsigned own_thread() { return threadIdx.x; }

auto opaque(auto x) { return x; }

}  // namespace nybble::ptx
