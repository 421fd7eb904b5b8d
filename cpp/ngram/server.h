// A thread that answers requests for rows in memory which it shares with a client, such as a GPU.
//
// The client fills in the request, clears `ready`, and waits until the 32-bit word that holds `ready` and `status` is
// not zero. Only constants are written and awaited, so a graph can replay this. And no client writes `status`, so once
// the thread has ended, every wait passes: those already queued on a stream too.
#pragma once

#include <chrono>
#include <thread>

#include "ngram/hash.h"
#include "ngram/table.h"

namespace nybble::ngram {

enum Status : uint8_t { kServing, kStopped, kFailed };

struct alignas(4) Flags {
  uint8_t ready, status, zeros[2], draft_taken;
};

// A Batch of the server's capacity. Sequences that are not needed are empty.
struct RequestBuffer {
  int32_t *tokens, *offsets, *history;
};

struct Memory {
  int64_t tokens, sequences;  // the capacity
  Flags* flags;
  RequestBuffer request, draft;
  Output rows;
};

struct Stats : Counts {
  int64_t requests = 0, prefetched = 0;
  double seconds = 0;
};

class Server {
 public:
  Server(std::shared_ptr<Table> table, Hash hash, const Memory& memory);
  ~Server() { stop(); }

  // What a client on the host does. `wait` returns whether the request is answered or the thread has ended.
  void submit();
  void prefetch();
  bool wait(std::chrono::nanoseconds patience) const;
  bool is_ready() const;
  Status status() const;

  // Returns once the thread has ended. A request that waits stays unanswered.
  void stop();
  const std::string& fault() const { return fault_; }  // once the status is kFailed
  Stats stats() const;

 private:
  void run();
  void end(Status status);
  void answer();
  void look_ahead();
  void hash(const RequestBuffer& request_buffer);

  const std::shared_ptr<Table> table_;
  const Hash hash_;
  const Memory memory_;
  Batch batch_;
  std::vector<int64_t> ids_;
  std::string fault_;
  mutable std::mutex counting_;
  Stats stats_;
  std::atomic<bool> stopping_ = false;
  std::mutex joining_;
  std::thread thread_;
};

}  // namespace nybble::ngram
