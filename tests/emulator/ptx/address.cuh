#pragma once

namespace nybble::ptx {

inline uint8_t* dynamic_shared_memory() { return emulator::shared_memory(); }

auto opaque(auto x) { return x; }

}  // namespace nybble::ptx
