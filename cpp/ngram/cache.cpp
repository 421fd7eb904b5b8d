#include "ngram/cache.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <set>

#include "portable.h"

namespace nybble::ngram {
namespace {

// A fork takes every cache's lock, lest the child inherit one that is held by a thread which it does not have.
struct Caches {
  std::mutex mutex;
  std::set<Cache*> all;
};

Caches& caches = *new Caches;  // never destroyed, since a table may outlive static objects

void lock_all() {
  caches.mutex.lock();
  for (Cache* cache : caches.all) cache->lock();
}

void unlock_all() {
  for (Cache* cache : caches.all) cache->unlock();
  caches.mutex.unlock();
}

[[maybe_unused]] const int registered = pthread_atfork(lock_all, unlock_all, unlock_all);

void preload(const void* data, int64_t bytes) {
  constexpr uintptr_t kLine = 64;
  const auto first = reinterpret_cast<uintptr_t>(data);
  for (uintptr_t line = first / kLine * kLine; line < first + bytes; line += kLine)
    __builtin_prefetch(reinterpret_cast<const void*>(line));
}

}  // namespace

Cache::Cache(int64_t rows, int64_t row_bytes)
    : sets_(ceil_div<int64_t>(rows, kWays)),
      row_bytes_(row_bytes),
      ways_(static_cast<Way*>(std::calloc(sets_ * kWays, sizeof(Way)))),
      rows_(static_cast<uint8_t*>(std::calloc(sets_ * kWays, row_bytes))) {
  if (sets_ && !(ways_ && rows_)) throw std::bad_alloc();
  const std::lock_guard lock(caches.mutex);
  caches.all.insert(this);
}

Cache::~Cache() {
  const std::lock_guard lock(caches.mutex);
  caches.all.erase(this);
}

void Cache::expect(int64_t id) const {
  if (sets_) preload(set_of(id), kWays * sizeof(Way));
}

const uint8_t* Cache::find(int64_t id) {
  if (!sets_) return nullptr;
  for (Way *way = set_of(id), *end = way + kWays; way < end; ++way) {
    if (way->id != id || !way->used) continue;
    way->used = ++clock_;
    preload(row_of(way), row_bytes_);
    return row_of(way);
  }
  return nullptr;
}

void Cache::put(int64_t id, const uint8_t* row) {
  if (!sets_ || find(id)) return;
  Way* oldest = std::ranges::min_element(set_of(id), set_of(id) + kWays, {}, &Way::used);
  *oldest = {id, ++clock_};
  std::memcpy(row_of(oldest), row, row_bytes_);
}

}  // namespace nybble::ngram
