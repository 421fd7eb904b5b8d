// Enough of CUDA to run the kernels' own sources on a CPU. Each thread is a fiber, and ptx/ here stands in for
// cuda/ptx/.
//
// It checks indices and protocols, with blocks running in random order and copies landing late. It says nothing about
// speed or about the memory model.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Runs `together` consecutive blocks at a time.
void launch(int blocks, int together, int threads, int shared_bytes, const std::function<void()>& kernel);

// Of this block, or of one of those that run together with it.
uint8_t* shared_memory();
uint8_t* shared_memory(int rank);

template <class T>
T* at_rank(T* place, int rank) {
  return reinterpret_cast<T*>(shared_memory(rank) + (reinterpret_cast<const uint8_t*>(place) - shared_memory()));
}

// Lets other threads run.
void yield();

// Sleeps until the word differs from `value`, or else for so many of its warp's turns.
void sleep_while(const uint32_t& word, uint32_t value, uint32_t turns = 0);

// Yields before a load. A thread that has lately seen the same there sleeps longer, or polls would take half the time.
void poll(const uint32_t& word);

void barrier(int id, int threads);
void barrier_of_all_blocks();

// Runs `action` at some later time.
void defer(std::function<void()> action);

inline int lane() { return threadIdx.x % 32; }

// Room for what each lane brings to the warp's coming collective.
constexpr size_t kOfferBytes = 64;
void* warp_offers();
void wait_for_warp();

// Waits for the warp, and returns what each lane brought. That stays valid until the warp's next collective.
template <class T>
auto gather(const T& value) {
  static_assert(sizeof(T) <= kOfferBytes);
  T* offers = static_cast<T*>(warp_offers());
  offers[lane()] = value;
  wait_for_warp();
  return [offers](int lane) -> const T& { return offers[lane]; };
}

}  // namespace emulator

inline void __syncthreads() { emulator::barrier(0, blockDim.x); }
inline void __syncwarp() { emulator::gather(0); }
inline void __nanosleep(unsigned) { emulator::yield(); }
inline void __threadfence() {}

auto __shfl_sync(unsigned, auto value, int lane, int width = 32) {
  return emulator::gather(value)(emulator::lane() / width * width + lane);
}
auto __shfl_xor_sync(unsigned, auto value, int mask) { return emulator::gather(value)(emulator::lane() ^ mask); }
auto __shfl_down_sync(unsigned, auto value, int distance) {
  return emulator::gather(value)(emulator::lane() + (emulator::lane() + distance < 32 ? distance : 0));
}
auto __shfl_up_sync(unsigned, auto value, int distance) {
  return emulator::gather(value)(emulator::lane() - (emulator::lane() >= distance ? distance : 0));
}
unsigned reduce_lanes(unsigned value, auto combine) {
  const auto values = emulator::gather(value);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result = combine(result, values(lane));
  return result;
}
inline unsigned __reduce_add_sync(unsigned, unsigned value) { return reduce_lanes(value, std::plus{}); }
inline unsigned __reduce_max_sync(unsigned, unsigned value) { return reduce_lanes(value, std::ranges::max); }
inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = emulator::gather(vote);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= unsigned{votes(lane)} << lane;
  return mask;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }

auto __ldg(const auto* from) { return *from; }
auto __ldcs(const auto* from) { return *from; }
auto __ldcg(const auto* from) { return *from; }
template <class T>
void __stcg(T* to, T value) {
  *to = value;
}
inline uint32_t atomicAdd(uint32_t* to, uint32_t value) { return (*to += value) - value; }
inline uint32_t atomicOr(uint32_t* to, uint32_t value) { return std::exchange(*to, *to | value); }
inline uint32_t atomicExch(uint32_t* to, uint32_t value) { return std::exchange(*to, value); }

using std::max, std::min;
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, int n) { return (uint64_t{high} << 32 | low) >> n % 32; }
inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, int n) {
  return (uint64_t{high} << 32 | low) << n % 32 >> 32;
}
inline uint32_t __vmaxu2(uint32_t a, uint32_t b) { return max(a & 0xffff, b & 0xffff) | max(a >> 16, b >> 16) << 16; }
inline int __ffs(unsigned x) { return x ? std::countr_zero(x) + 1 : 0; }
inline int __popc(unsigned x) { return std::popcount(x); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline float __uint_as_float(uint32_t x) { return std::bit_cast<float>(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return x > 0 ? min(x, 1.0f) : 0.0f; }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float rsqrtf(float x) { return 1.0f / std::sqrt(x); }
#define __expf std::exp
#define __sincosf sincosf
