// Rows that stay in files, with a cache before them. Any number of threads may gather at once.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "ngram/cache.h"
#include "ngram/file.h"
#include "ngram/rows.h"

namespace nybble::ngram {

struct Shard {
  std::string path;
  int64_t offset, rows;
};

// Where rows go, one after the other. Without `data` they only reach the cache.
struct Output {
  void* data = nullptr;
  bool dequantize = false;
};

struct Counts {
  int64_t hits = 0, misses = 0, cold = 0;  // cold misses are those that may have waited for the disk
};

class Table {
 public:
  Table(const std::vector<Shard>& shards, const RowFormat& format, int64_t cache_rows);

  int64_t rows() const { return starts_.back(); }
  int64_t bytes_per_row(Output output) const { return output.dequantize ? 4 * format_.width : format_.bytes(); }

  // Checks all ids before it writes. Returns false, with rows left out, if `gives_way` has said so between two reads.
  bool gather(
      std::span<const int64_t> ids, Output output, Counts& counts,
      const std::function<bool()>& gives_way = [] { return false; });

 private:
  struct Place {
    File* file;
    int64_t offset;
  };

  Place place_of(int64_t id) const;
  void write(const uint8_t* row, Output output, size_t index) const;

  const RowFormat format_;
  std::deque<File> files_;
  std::vector<Place> shards_;
  std::vector<int64_t> starts_ = {0};
  Cache cache_;
};

}  // namespace nybble::ngram
