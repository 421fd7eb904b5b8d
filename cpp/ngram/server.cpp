#include "ngram/server.h"

#include <pthread.h>

#include <cstring>

namespace nybble::ngram {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A GPU cannot wake a thread, so it polls: without rest for longer than a decode step takes, and then between naps.
constexpr auto kAlert = 200ms;
constexpr auto kNap = 200us;

uint8_t load(uint8_t& flag) { return std::atomic_ref(flag).load(std::memory_order_acquire); }
void store(uint8_t& flag, uint8_t value) { std::atomic_ref(flag).store(value, std::memory_order_release); }

// The other side may be waiting for this very core.
void relax(unsigned turn) {
  if (turn % 64 == 63) return std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// The client may write meanwhile, so only a copy is checked and used.
void snapshot(int32_t* shared, int64_t count, std::vector<int64_t>& copy) {
  copy.resize(count);
  for (int64_t i = 0; i < count; ++i) copy[i] = std::atomic_ref(shared[i]).load(std::memory_order_relaxed);
}

}  // namespace

Server::Server(std::shared_ptr<Table> table, Hash hash, const Memory& memory)
    : table_(std::move(table)), hash_(std::move(hash)), memory_(memory) {
  if (hash_.rows() > table_->rows())
    refuse("sizes add up to ", hash_.rows(), " rows, but the table has only ", table_->rows());
  *memory_.flags = {.ready = 1, .status = kServing, .zeros = {}, .draft_taken = 1};
  thread_ = std::thread(&Server::run, this);
  pthread_setname_np(thread_.native_handle(), "nybble-ngram");
}

void Server::submit() { store(memory_.flags->ready, 0); }
// Both sides exchange, so that the thread either sees the new draft or leaves the flag clear.
void Server::prefetch() { std::atomic_ref(memory_.flags->draft_taken).exchange(0); }
bool Server::is_ready() const { return load(memory_.flags->ready); }
Status Server::status() const { return Status(load(memory_.flags->status)); }

bool Server::wait(std::chrono::nanoseconds patience) const {
  const auto deadline = Clock::now() + patience;
  for (unsigned turn = 0; !is_ready() && status() == kServing; relax(turn++))
    if (Clock::now() > deadline) return false;
  return true;
}

void Server::stop() {
  stopping_ = true;
  const std::lock_guard lock(joining_);
  if (thread_.joinable()) thread_.join();
}

Stats Server::stats() const {
  const std::lock_guard lock(counting_);
  return stats_;
}

void Server::run() try {
  auto worked = Clock::now();
  for (unsigned turn = 0; !stopping_; ++turn) {
    if (!is_ready()) {
      answer(), worked = Clock::now();
    } else if (!load(memory_.flags->draft_taken)) {
      look_ahead(), worked = Clock::now();
    } else {
      Clock::now() - worked < kAlert ? relax(turn) : std::this_thread::sleep_for(kNap);
    }
  }
  end(kStopped);
} catch (const std::exception& error) {
  fault_ = error.what();
  end(kFailed);
}

void Server::end(Status status) {
  // A stream goes on to read the rows, and must not find some of this request's among the last one's.
  const int64_t bytes = memory_.tokens * hash_.heads() * table_->bytes_per_row(memory_.rows);
  if (!is_ready()) std::memset(memory_.rows.data, 0, bytes);
  store(memory_.flags->status, status);
}

void Server::hash(const RequestBuffer& request_buffer) {
  snapshot(request_buffer.offsets, memory_.sequences + 1, batch_.offsets);
  const int64_t count = batch_.offsets.back();
  snapshot(request_buffer.tokens, count < 0 || count > memory_.tokens ? memory_.tokens : count, batch_.tokens);
  snapshot(request_buffer.history, memory_.sequences * hash_.context(), batch_.history);
  hash_(batch_, ids_);
}

void Server::answer() {
  const auto began = Clock::now();
  hash(memory_.request);
  Stats stats = this->stats();  // no other thread writes them
  if (!table_->gather(ids_, memory_.rows, stats, [&] { return stopping_.load(); })) return;
  ++stats.requests, stats.seconds += std::chrono::duration<double>(Clock::now() - began).count();
  {
    const std::lock_guard lock(counting_);
    stats_ = stats;
  }
  store(memory_.flags->ready, 1);
}

void Server::look_ahead() {
  std::atomic_ref(memory_.flags->draft_taken).exchange(1);
  Counts counts;
  try {
    hash(memory_.draft);
    table_->gather(ids_, {}, counts, [&] { return stopping_ || !is_ready(); });
  } catch (const std::invalid_argument&) {
    // A draft may be half rewritten, and its rows may never be needed. A request for them reports what is wrong.
  }
  const std::lock_guard lock(counting_);
  stats_.prefetched += counts.misses;
}

}  // namespace nybble::ngram
