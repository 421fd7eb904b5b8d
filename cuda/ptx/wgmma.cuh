// Hopper's warpgroup MMAs, with A in registers and B in shared memory. Each of the four warps holds 16 rows of A
// and of the result, in the fragments of mma.cuh.
#pragma once

#include "ptx/address.cuh"

namespace nybble::ptx {

enum class Operands { kBf16, kFp16, kE4M3 };

// Rows of 128 bytes with the 128-byte swizzle. Adding n moves it by 16n bytes.
NYBBLE_DEVICE uint64_t swizzled_descriptor(const void* matrix) {
  return (shared_address(matrix) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

NYBBLE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

NYBBLE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
NYBBLE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Warpgroups of a block trade registers: each of their threads then has kCount.
template <int kCount>
NYBBLE_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
NYBBLE_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Keeps the compiler from moving work on these registers across the statements above.
NYBBLE_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
NYBBLE_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T, int N>
NYBBLE_DEVICE void pin(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(registers[i]);
}

// clang-format off
#define NYBBLE_SUMS_8(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define NYBBLE_SUMS_16(i) NYBBLE_SUMS_8(i), NYBBLE_SUMS_8(i + 1)
#define NYBBLE_SUMS_32(i) NYBBLE_SUMS_16(i), NYBBLE_SUMS_16(i + 2)
#define NYBBLE_SUMS_48(i) NYBBLE_SUMS_32(i), NYBBLE_SUMS_16(i + 4)
#define NYBBLE_SUMS_64(i) NYBBLE_SUMS_32(i), NYBBLE_SUMS_32(i + 4)
#define NYBBLE_SUMS_96(i) NYBBLE_SUMS_64(i), NYBBLE_SUMS_32(i + 8)
#define NYBBLE_SUMS_128(i) NYBBLE_SUMS_64(i), NYBBLE_SUMS_64(i + 8)
#define NYBBLE_SUMS_256(i) NYBBLE_SUMS_128(i), NYBBLE_SUMS_128(i + 16)
#define NYBBLE_TEN(t) ", %" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9"
#define NYBBLE_UP_TO_9 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9"
#define NYBBLE_UP_TO_29 NYBBLE_UP_TO_9 NYBBLE_TEN(1) NYBBLE_TEN(2)
#define NYBBLE_UP_TO_59 NYBBLE_UP_TO_29 NYBBLE_TEN(3) NYBBLE_TEN(4) NYBBLE_TEN(5)
#define NYBBLE_UP_TO_119 NYBBLE_UP_TO_59 NYBBLE_TEN(6) NYBBLE_TEN(7) NYBBLE_TEN(8) NYBBLE_TEN(9) NYBBLE_TEN(10) NYBBLE_TEN(11)

#define NYBBLE_WGMMA_AS(n, sums, inputs, flag, types, transpose)                                                  \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n types    \
               " {" sums "}, " inputs ", keep, 1, 1" transpose "; }"                                              \
               : NYBBLE_SUMS_##n(0)                                                                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{keep}))

// d[64 x n] = a * b^T, plus d if `keep`, over 32 bytes of each row.
#define NYBBLE_WGMMA(n, ...)                                                                                      \
  template <Operands kOperands>                                                                                   \
  NYBBLE_DEVICE void wgmma(float (&d)[n / 8][4], const uint32_t (&a)[4], uint64_t b, bool keep) {                 \
    if constexpr (kOperands == Operands::kBf16) NYBBLE_WGMMA_AS(n, __VA_ARGS__, "k16.f32.bf16.bf16", ", 0");      \
    if constexpr (kOperands == Operands::kFp16) NYBBLE_WGMMA_AS(n, __VA_ARGS__, "k16.f32.f16.f16", ", 0");        \
    if constexpr (kOperands == Operands::kE4M3) NYBBLE_WGMMA_AS(n, __VA_ARGS__, "k32.f32.e4m3.e4m3", "");         \
  }

NYBBLE_WGMMA(8, "%0, %1, %2, %3", "{%4, %5, %6, %7}, %8", "%9")
NYBBLE_WGMMA(16, "%0, %1, %2, %3, %4, %5, %6, %7", "{%8, %9, %10, %11}, %12", "%13")
NYBBLE_WGMMA(32, NYBBLE_UP_TO_9 ", %10, %11, %12, %13, %14, %15", "{%16, %17, %18, %19}, %20", "%21")
NYBBLE_WGMMA(48, NYBBLE_UP_TO_9 NYBBLE_TEN(1) ", %20, %21, %22, %23", "{%24, %25, %26, %27}, %28", "%29")
NYBBLE_WGMMA(64, NYBBLE_UP_TO_29 ", %30, %31", "{%32, %33, %34, %35}, %36", "%37")
NYBBLE_WGMMA(96, NYBBLE_UP_TO_29 NYBBLE_TEN(3) ", %40, %41, %42, %43, %44, %45, %46, %47", "{%48, %49, %50, %51}, %52", "%53")
NYBBLE_WGMMA(128, NYBBLE_UP_TO_59 ", %60, %61, %62, %63", "{%64, %65, %66, %67}, %68", "%69")
NYBBLE_WGMMA(256, NYBBLE_UP_TO_119 ", %120, %121, %122, %123, %124, %125, %126, %127", "{%128, %129, %130, %131}, %132", "%133")
// clang-format on

}  // namespace nybble::ptx
