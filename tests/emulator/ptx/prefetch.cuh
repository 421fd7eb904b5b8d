#pragma once

namespace nybble::ptx {

inline void prefetch_run_to_l2(const void*, int, uint64_t) {}

}  // namespace nybble::ptx
