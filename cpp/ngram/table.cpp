#include "ngram/table.h"

#include <algorithm>
#include <cstring>

#include "ngram/hash.h"

namespace nybble::ngram {
namespace {

// Rows whose pages are asked for together: enough to fill a disk's queue, and too few to be evicted before their use.
constexpr size_t kWindow = 512;

}  // namespace

Table::Table(const std::vector<Shard>& shards, const RowFormat& format, int64_t cache_rows)
    : format_(format), cache_(cache_rows, format.bytes()) {
  for (const Shard& shard : shards) {
    const auto known = std::ranges::find(files_, shard.path, &File::path);
    shards_.push_back({known == files_.end() ? &files_.emplace_back(shard.path) : &*known, shard.offset});
    starts_.push_back(rows() + shard.rows);
  }
}

Table::Place Table::place_of(int64_t id) const {
  const size_t shard = std::ranges::upper_bound(starts_, id) - starts_.begin() - 1;
  return {shards_[shard].file, shards_[shard].offset + (id - starts_[shard]) * format_.bytes()};
}

void Table::write(const uint8_t* row, Output output, size_t index) const {
  if (!output.data) return;
  void* target = static_cast<uint8_t*>(output.data) + index * bytes_per_row(output);
  if (output.dequantize) return format_.dequantize(row, static_cast<float*>(target));
  std::memcpy(target, row, format_.bytes());
}

bool Table::gather(std::span<const int64_t> ids, Output output, Counts& counts,
                   const std::function<bool()>& gives_way) {
  for (const int64_t id : ids)
    if (id < 0 || id >= rows()) refuse("ids holds ", id, ", but the table's rows are 0 to ", rows() - 1);

  const size_t bytes = format_.bytes();
  std::vector<size_t> misses, cold;  // places in `ids`, and places in `misses`
  std::vector<uint8_t> fetched;      // not the output, which others can write to before the cache has its copy
  const auto row = [&](size_t miss) { return std::span(fetched).subspan(miss * bytes, bytes); };
  for (size_t first = 0; first < ids.size(); first += kWindow, misses.clear(), cold.clear()) {
    if (gives_way()) return false;
    const size_t end = std::min(first + kWindow, ids.size());
    {
      // In three passes, so that the loads of different rows from main memory overlap.
      const uint8_t* cached[kWindow];
      for (size_t i = first; i < end; ++i) cache_.expect(ids[i]);
      const std::lock_guard lock(cache_);
      for (size_t i = first; i < end; ++i) cached[i - first] = cache_.find(ids[i]);
      for (size_t i = first; i < end; ++i)
        cached[i - first] ? write(cached[i - first], output, i) : misses.push_back(i);
    }
    fetched.resize(misses.size() * bytes);
    for (size_t miss = 0; miss < misses.size(); ++miss) {
      if (gives_way()) return false;
      const auto [file, offset] = place_of(ids[misses[miss]]);
      if (!file->read_or_request(offset, row(miss))) cold.push_back(miss);
    }
    for (const size_t miss : cold) {
      if (gives_way()) return false;
      const auto [file, offset] = place_of(ids[misses[miss]]);
      file->read(offset, row(miss));
    }
    for (size_t miss = 0; miss < misses.size(); ++miss) {
      if (const int64_t id = ids[misses[miss]]; !format_.is_finite(row(miss).data()))
        refuse(place_of(id).file->path(), " is damaged or of another format: row ", id, " holds a NaN or an infinity");
      write(row(miss).data(), output, misses[miss]);
    }
    counts.hits += end - first - misses.size(), counts.misses += misses.size(), counts.cold += cold.size();
    const std::lock_guard lock(cache_);
    for (size_t miss = 0; miss < misses.size(); ++miss) cache_.put(ids[misses[miss]], row(miss).data());
  }
  return true;
}

}  // namespace nybble::ngram
