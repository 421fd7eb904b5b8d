#include "op.h"

#include "ngram/hash.h"

namespace nybble::ngram {
namespace {

Hash read_hash(Arguments& a) {
  const auto list = [&] {
    std::vector<int64_t> values;
    for (int64_t left = a.integer(); left > 0; --left) values.push_back(a.integer());
    return values;
  };
  auto multipliers = list(), sizes = list();
  return {std::move(multipliers), std::move(sizes), a.integer()};
}

const View& checked(const char* name, const View& array) {
  if (array.element != kInt32 && array.element != Element::named("int64"))
    fail<TypeError>("ngram_ids: ", name, " is ", array.element.name(), ", but must be int32 or int64");
  if (array.on_gpu()) fail("ngram_ids: ", name, " is on ", array.place(), ", but must be on the host");
  return array;
}

// Of a vector or a matrix, row by row.
std::vector<int64_t> values(const View& array) {
  const View matrix = array.merged(1);
  std::vector<int64_t> all;
  for (int64_t row = 0; row < matrix.shape[0]; ++row) {
    for (int64_t column = 0; column < matrix.shape[1]; ++column) {
      const int64_t at = row * matrix.strides[0] + column * matrix.strides[1];
      all.push_back(array.element == kInt32 ? array.as<int32_t>()[at] : array.as<int64_t>()[at]);
    }
  }
  return all;
}

// (tokens, offsets if any, history if any; the multipliers and the sizes, each after their number, eos, whether there
// are offsets) -> ids
struct Ids {
  const Hash hash;
  const View& tokens;
  const View *offsets = nullptr, *history = nullptr;
  int64_t sequences = 1;

  explicit Ids(Arguments a) : hash(read_hash(a)), tokens(checked("tokens", a.array())) {
    if (tokens.shape.size() != 1) fail("ngram_ids: tokens has shape ", tokens.shape, ", but needs [tokens]");
    if (a.integer()) {
      offsets = &checked("offsets", a.array());
      if (offsets->shape.size() != 1 || !offsets->size())
        fail("ngram_ids: offsets has shape ", offsets->shape, ", but needs [sequences + 1]");
      sequences = offsets->size() - 1;
    }
    if (!a.has_more()) return;
    history = &checked("history", a.array());
    const Shape needed = {sequences, hash.context()};
    if (history->shape != needed && (offsets || history->shape != Shape{hash.context()}))
      fail("ngram_ids: history has shape ", history->shape, ", but needs ", needed, ", a row for each sequence");
  }

  std::vector<Result> plan() const { return {{kInt32, {tokens.size(), hash.heads()}}}; }

  void run(std::span<const View> results, Target target) const {
    if (target.tier) fail("ngram_ids takes arrays on the host");
    std::vector<int64_t> ids;
    hash({values(tokens), offsets ? values(*offsets) : std::vector<int64_t>{0, tokens.size()},
          history ? values(*history) : std::vector<int64_t>(sequences * hash.context(), hash.eos())},
         ids);
    ids.resize(results[0].size());  // padding reads row 0
    std::ranges::copy(ids, results[0].as<int32_t>());
  }
};

const Declaration declaration = declare<Ids>("ngram_ids", 1);

}  // namespace
}  // namespace nybble::ngram
