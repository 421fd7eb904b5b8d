// The fibers behind device.h.
#include <setjmp.h>
#include <ucontext.h>

#include <memory>
#include <random>
#include <vector>

#include "device.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 32 << 10;

struct Fiber {
  jmp_buf registers;  // swapcontext would make a system call at every switch
  const uint32_t* watched = nullptr;
  uint32_t unchanged;
  bool started = false, ended = false;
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

struct Warp {
  Barrier barrier;
  Offer offers[2][32];
};

struct Block {
  std::vector<uint4> shared;
  std::vector<Warp> warps;
  Barrier barriers[16];
};

struct Grid {
  const std::function<void()>& kernel;
  std::vector<Block> blocks;
  std::vector<Fiber> fibers;
  std::unique_ptr<char[]> stacks;
  std::vector<std::function<void()>> deferred;
  int first_block;
  Barrier barrier;
  jmp_buf scheduler;
}* grid;

int rank() { return blockIdx.x - grid->first_block; }
size_t current() { return rank() * blockDim.x + threadIdx.x; }

void run_fiber() {
  grid->kernel();
  grid->fibers[current()].ended = true;
  grid->barrier.leave(grid->fibers.size());
  _longjmp(grid->scheduler, 1);
}

[[gnu::noinline]] void resume(Fiber& fiber) {
  if (_setjmp(grid->scheduler)) return;
  if (fiber.started) _longjmp(fiber.registers, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = &grid->stacks[current() * kStackBytes], .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
}

// Runs a warp for as long as it gets through collectives, so that warps drift as far apart as barriers let them.
size_t run_warp(int block, int warp) {
  const Barrier& collectives = grid->blocks[block].warps[warp].barrier;
  size_t ended = 0;
  for (uint32_t before = ~collectives.generation; before != collectives.generation;) {
    before = collectives.generation;
    for (int lane = 0; lane < 32; ++lane) {
      blockIdx.x = grid->first_block + block, threadIdx.x = warp * 32 + lane;
      Fiber& fiber = grid->fibers[current()];
      if (fiber.ended || (fiber.watched && *fiber.watched == fiber.unchanged)) continue;
      fiber.watched = nullptr;
      resume(fiber);
      ended += fiber.ended;
    }
  }
  return ended;
}

void run_blocks(int first, int blocks, int shared_bytes, const std::function<void()>& kernel) {
  const int threads = blockDim.x, warps = threads / 32;
  const Block poisoned = {std::vector<uint4>((shared_bytes + 15) / 16, {~0u, ~0u, ~0u, ~0u}), std::vector<Warp>(warps)};
  Grid launched = {kernel, std::vector<Block>(blocks, poisoned), std::vector<Fiber>(blocks * threads),
                   std::make_unique_for_overwrite<char[]>(blocks * threads * kStackBytes)};
  grid = &launched, launched.first_block = first;

  static std::minstd_rand random;
  for (size_t running = launched.fibers.size(); running;) {
    const int pick = random() % (blocks * warps);
    running -= run_warp(pick / warps, pick % warps);
    if (auto& deferred = launched.deferred; !deferred.empty() && random() % 2) {
      std::swap(deferred[random() % deferred.size()], deferred.back());
      deferred.back()();
      deferred.pop_back();
    }
  }
}

}  // namespace

void launch(int blocks, int together, int threads, int shared_bytes, const std::function<void()>& kernel) {
  gridDim.x = blocks, blockDim.x = threads;
  for (int first = 0; first < blocks; first += together) run_blocks(first, together, shared_bytes, kernel);
}

uint8_t* shared_memory(int rank) { return reinterpret_cast<uint8_t*>(grid->blocks.at(rank).shared.data()); }
uint8_t* shared_memory() { return shared_memory(rank()); }

// Threads that have ended count as arrived.
void barrier_of_all_blocks() { grid->barrier.wait(grid->fibers.size()); }

void yield() {
  if (!_setjmp(grid->fibers[current()].registers)) _longjmp(grid->scheduler, 1);
}

void sleep_while(const uint32_t& word, uint32_t value) {
  Fiber& fiber = grid->fibers[current()];
  fiber.watched = &word, fiber.unchanged = value;
  yield();
}

void barrier(int id, int threads) { grid->blocks[rank()].barriers[id].wait(threads); }

void defer(std::function<void()> action) { grid->deferred.push_back(std::move(action)); }

const Offer* gather_offers(const Offer& own) {
  Warp& warp = grid->blocks[rank()].warps[threadIdx.x / 32];
  Offer* offers = warp.offers[warp.barrier.generation % 2];
  offers[lane()] = own;
  warp.barrier.wait(32);
  return offers;
}

}  // namespace emulator
