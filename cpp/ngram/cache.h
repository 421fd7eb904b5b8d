// Rows by id, in sets of eight. A full set gives up the row that was used longest ago.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>

namespace nybble::ngram {

class Cache {
 public:
  Cache(int64_t rows, int64_t row_bytes);
  ~Cache();

  // The lock is held around `find` and `put`, and while a found row is read.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

  void expect(int64_t id) const;    // starts to load what `find` will look at
  const uint8_t* find(int64_t id);  // or null
  void put(int64_t id, const uint8_t* row);

 private:
  static constexpr int kWays = 8;
  struct Way {
    int64_t id;
    uint64_t used;  // 0 while it is empty
  };
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  Way* set_of(int64_t id) const { return &ways_[id % sets_ * kWays]; }
  uint8_t* row_of(const Way* way) const { return &rows_[(way - ways_.get()) * row_bytes_]; }

  const int64_t sets_, row_bytes_;
  // From calloc, whose pages cost nothing until they are used.
  const std::unique_ptr<Way[], Free> ways_;
  const std::unique_ptr<uint8_t[], Free> rows_;
  uint64_t clock_ = 0;
  std::mutex mutex_;
};

}  // namespace nybble::ngram
