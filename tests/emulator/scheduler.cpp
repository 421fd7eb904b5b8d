// The fibers behind device.h. A test switches between them up to a billion times, so one jumps straight to the next.
#include <sched.h>
#include <ucontext.h>

#include <memory>
#include <random>
#include <vector>

#include "device.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

// Not a power of two, or the tops of all stacks would share a few sets of the cache.
constexpr size_t kStackBytes = (32 << 10) + 5 * 64;

// For the compiler's own setjmp, which is inline. swapcontext would make a system call at every switch.
using Registers = void* [5];

[[noreturn, gnu::noinline]] void jump(Registers& to) { __builtin_longjmp(to, 1); }

// It runs one thread after another, since making one takes system calls.
struct Fiber {
  Registers registers;
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
};

struct Barrier {
  uint32_t arrived = 0, left = 0, generation = 0;

  void wait(uint32_t threads) {
    if (++arrived + left < threads) return sleep_while(generation, generation);
    arrived = 0, ++generation;
  }

  void leave(uint32_t threads) {
    if (arrived + ++left == threads) arrived = 0, ++generation;
  }
};

constexpr uint32_t kZero = 0;

struct Thread {
  const uint32_t* watched = &kZero;
  uint32_t unchanged = 1;
  uint32_t turns = 0;  // after which it wakes anyway, if not 0

  bool can_run() { return *watched != unchanged || (turns && !--turns); }
};

struct RecentLoads {
  std::pair<const uint32_t*, uint32_t> seen[8];
  uint32_t count = 0;
};

struct Warp {
  Thread threads[32];
  RecentLoads loads[32];
  Barrier barrier;
  alignas(16) uint8_t offers[2][32 * kOfferBytes];
};

struct Block {
  std::vector<uint4> shared;
  Barrier barriers[16];
};

struct Grid {
  const std::function<void()>& kernel;
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  std::vector<std::function<void()>> deferred;
  int first_block;
  Barrier barrier;
}* grid;

std::vector<std::unique_ptr<Fiber>> fibers;
Registers launcher;

// Who runs.
struct {
  Block* block;
  Warp* warp;
  const std::unique_ptr<Fiber>* fibers;  // of the warp
  uint32_t first_thread, lane;
  uint32_t collectives;  // that the warp had done when its first lane had its turn
} turn;

void pick_warp() {
  static std::minstd_rand random;
  if (auto& deferred = grid->deferred; !deferred.empty() && random() % 2) {
    std::swap(deferred[random() % deferred.size()], deferred.back());
    deferred.back()();
    deferred.pop_back();
  }
  const uint32_t pick = uint32_t(random()) % uint32_t(grid->warps.size()), rank = pick * 32 / blockDim.x;
  turn = {&grid->blocks[rank], &grid->warps[pick], &fibers[pick * 32], pick * 32 - rank * blockDim.x};
  blockIdx.x = grid->first_block + rank;
}

// A warp runs for as long as it gets through collectives, so that warps drift as far apart as barriers let them.
[[noreturn, gnu::noinline]] void run_from(uint32_t lane) {
  for (;; lane = 0) {
    for (; lane < 32; ++lane) {
      if (!turn.warp->threads[lane].can_run()) continue;
      turn.lane = lane, threadIdx.x = turn.first_thread + lane;
      jump(turn.fibers[lane]->registers);
    }
    if (turn.collectives == turn.warp->barrier.generation) pick_warp();
    turn.collectives = turn.warp->barrier.generation;
  }
}

void run_fiber() {
  if (!__builtin_setjmp(fibers.back()->registers)) jump(launcher);
  for (;;) {
    grid->kernel();
    const uint32_t threads = 32 * grid->warps.size();
    grid->barrier.leave(threads);
    if (grid->barrier.left < threads) {
      sleep_while(kZero, 0);
    } else if (!__builtin_setjmp(turn.fibers[turn.lane]->registers)) {
      jump(launcher);
    }
  }
}

[[gnu::noinline]] void add_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibers.emplace_back(new Fiber)->stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, run_fiber, 0);
  if (!__builtin_setjmp(launcher)) setcontext(&context);
}

void run_blocks(int first, int blocks, int shared_bytes, const std::function<void()>& kernel) {
  const Block poisoned = {std::vector<uint4>((shared_bytes + 15) / 16, {~0u, ~0u, ~0u, ~0u})};
  Grid launched = {kernel, std::vector<Block>(blocks, poisoned), std::vector<Warp>(blocks * blockDim.x / 32)};
  grid = &launched, launched.first_block = first;
  while (fibers.size() < blocks * blockDim.x) add_fiber();
  pick_warp();
  if (!__builtin_setjmp(launcher)) run_from(0);
}

}  // namespace

void launch(int blocks, int together, int threads, int shared_bytes, const std::function<void()>& kernel) {
  if (threads % 32) std::abort();
  gridDim.x = blocks, blockDim.x = threads;
  for (int first = 0; first < blocks; first += together) run_blocks(first, together, shared_bytes, kernel);
}

uint8_t* shared_memory(int rank) { return reinterpret_cast<uint8_t*>(grid->blocks.at(rank).shared.data()); }
uint8_t* shared_memory() { return reinterpret_cast<uint8_t*>(turn.block->shared.data()); }

// Threads that have ended count as arrived.
void barrier_of_all_blocks() { grid->barrier.wait(32 * grid->warps.size()); }

void yield() { sleep_while(kZero, 1); }

void sleep_while(const uint32_t& word, uint32_t value, uint32_t turns) {
  turn.warp->threads[turn.lane] = {&word, value, turns};
  if (!__builtin_setjmp(turn.fibers[turn.lane]->registers)) run_from(turn.lane + 1);
}

void poll(const uint32_t& word) {
  auto& [seen, count] = turn.warp->loads[turn.lane];
  const std::pair now = {&word, word};
  if (std::ranges::find(seen, now) != std::end(seen)) {
    static uint32_t in_vain;
    if (++in_vain % 1024 == 0) sched_yield();  // the word may be another rank's, whose process needs this core
    return sleep_while(word, word, 16);
  }
  seen[count++ % std::size(seen)] = now;
  yield();
}

void barrier(int id, int threads) { turn.block->barriers[id].wait(threads); }

void defer(std::function<void()> action) { grid->deferred.push_back(std::move(action)); }

void* warp_offers() { return turn.warp->offers[turn.warp->barrier.generation % 2]; }

void wait_for_warp() { turn.warp->barrier.wait(32); }

}  // namespace emulator
