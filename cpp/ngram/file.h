// A file of rows, read through the system's page cache.
//
// It is not mapped. A mapping raises SIGBUS when its file is cut short or its disk fails, and saves no time here: to
// ask for a row's page ahead of use takes one system call, as reading the row does.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string>

namespace nybble::ngram {

class File {
 public:
  explicit File(std::string path);
  ~File();

  const std::string& path() const { return path_; }

  // Reads bytes that are in memory. If they may not be, it has the system start to fetch them, and returns false.
  bool read_or_request(int64_t offset, std::span<uint8_t> bytes);
  void read(int64_t offset, std::span<uint8_t> bytes) const;

 private:
  const std::string path_;
  const int descriptor_;
  std::atomic<bool> can_try_ = true;  // not every file system can refuse to wait
};

}  // namespace nybble::ngram
