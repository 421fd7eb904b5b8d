#include "ngram/hash.h"

#include <algorithm>

namespace nybble::ngram {
namespace {

void check_offsets(const std::vector<int64_t>& offsets, int64_t tokens) {
  if (offsets[0]) refuse("offsets starts at ", offsets[0], ", but must start at 0");
  if (const auto fall = std::ranges::is_sorted_until(offsets); fall != offsets.end())
    refuse("offsets[", fall - offsets.begin(), "] is ", *fall, " after ", fall[-1], ", but offsets must not fall");
  if (offsets.back() > tokens) refuse("offsets ends at ", offsets.back(), ", but tokens has only ", tokens);
}

}  // namespace

Hash::Hash(std::vector<int64_t> multipliers, std::vector<int64_t> sizes, int64_t eos)
    : multipliers_(std::move(multipliers)), sizes_(std::move(sizes)), eos_(eos) {
  if (multipliers_.size() < 2) refuse("multipliers has ", multipliers_.size(), " entries, but needs at least 2");
  if (!heads() || heads() % context())
    refuse("sizes has ", heads(), " heads, but ", context() + 1, " multipliers need a multiple of ", context());
  for (const int64_t size : sizes_) {
    if (size < 1) refuse("sizes holds ", size, ", but a head needs at least one row");
    if (size > (int64_t{1} << 31) - rows_) refuse("sizes add up to more than 2^31 rows, but ids are int32");
    rows_ += size;
  }
}

void Hash::operator()(const Batch& batch, std::vector<int64_t>& ids) const {
  check_offsets(batch.offsets, batch.tokens.size());
  ids.resize(batch.offsets.back() * heads());
  const int64_t share = heads() / context();
  int64_t* id = ids.data();
  for (size_t sequence = 0; sequence + 1 < batch.offsets.size(); ++sequence) {
    const int64_t first = batch.offsets[sequence];
    const auto token_at = [&](int64_t t) {
      return std::max<int64_t>(0, t < first ? batch.history[(sequence + 1) * context() + t - first] : batch.tokens[t]);
    };
    for (int64_t t = first; t < batch.offsets[sequence + 1]; ++t) {
      uint64_t mixed = static_cast<uint64_t>(token_at(t)) * multipliers_[0];
      bool ended = false;
      for (int64_t back = 1, head = 0, start = 0; back <= context(); ++back) {
        const int64_t token = ended ? eos_ : token_at(t - back);
        ended = token == eos_;
        mixed ^= static_cast<uint64_t>(token) * multipliers_[back];
        for (; head < back * share; start += sizes_[head++]) {
          const int64_t remainder = static_cast<int64_t>(mixed) % sizes_[head];
          *id++ = start + remainder + (remainder < 0 ? sizes_[head] : 0);
        }
      }
    }
  }
}

}  // namespace nybble::ngram
