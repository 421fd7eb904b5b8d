// Loads and stores that other threads may race with.
#pragma once

#include "ptx/address.cuh"

namespace nybble::ptx {

// Relaxed at the scope of the GPU: these go to L2, and each 32-bit word is whole.
NYBBLE_DEVICE void load_relaxed(uint32_t (&w)[1], const uint32_t* from) {
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(from) : "memory");
}

NYBBLE_DEVICE void load_relaxed(uint32_t (&w)[2], const uint32_t* from) {
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from) : "memory");
}

NYBBLE_DEVICE void load_relaxed(uint32_t (&w)[4], const uint32_t* from) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(from)
               : "memory");
}

NYBBLE_DEVICE void store_relaxed(uint32_t* to, const uint32_t (&w)[1]) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(w[0]) : "memory");
}

NYBBLE_DEVICE void store_relaxed(uint32_t* to, const uint32_t (&w)[2]) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(w[0]), "r"(w[1]) : "memory");
}

NYBBLE_DEVICE void store_relaxed(uint32_t* to, const uint32_t (&w)[4]) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
}

// Relaxed at the scope of the system, for pinned memory that the host uses while the kernel runs.
NYBBLE_DEVICE int32_t load_from_host(const int32_t* from) {
  int32_t value;
  asm volatile("ld.relaxed.sys.global.s32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

NYBBLE_DEVICE void store_to_host(int32_t* to, int32_t value) {
  asm volatile("st.relaxed.sys.global.s32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

// Likewise for memory that another GPU reads or writes.
NYBBLE_DEVICE void load_from_peer(uint32_t (&w)[1], const uint32_t* from) {
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(from) : "memory");
}

NYBBLE_DEVICE void load_from_peer(uint32_t (&w)[4], const uint32_t* from) {
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(from)
               : "memory");
}

NYBBLE_DEVICE void store_to_peer(uint32_t* to, const uint32_t (&w)[1]) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(w[0]) : "memory");
}

NYBBLE_DEVICE void store_to_peer(uint32_t* to, const uint32_t (&w)[4]) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
}

// Nanoseconds, by a clock that all multiprocessors share.
NYBBLE_DEVICE uint64_t global_time() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace nybble::ptx
