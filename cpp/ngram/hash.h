// From tokens to the rows of a table of hashed n-gram embeddings.
#pragma once

#include <cstdint>
#include <span>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace nybble::ngram {

// As `fail`, which would bring DLPack's header along.
template <class Error = std::invalid_argument, class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

// Sequence i has the tokens from offsets[i] up to offsets[i + 1], and before them row i of `history`, oldest first.
struct Batch {
  std::vector<int64_t> tokens, offsets, history;
};

class Hash {
 public:
  // The longest n-gram has a token for each multiplier. The heads, of sizes[h] rows each, are shared evenly among the
  // lengths from 2 up.
  Hash(std::vector<int64_t> multipliers, std::vector<int64_t> sizes, int64_t eos);

  int64_t heads() const { return sizes_.size(); }
  int64_t context() const { return multipliers_.size() - 1; }
  int64_t rows() const { return rows_; }
  int64_t eos() const { return eos_; }

  // Gives [offsets.back(), heads] ids, once it has checked the offsets.
  void operator()(const Batch& batch, std::vector<int64_t>& ids) const;

 private:
  std::vector<int64_t> multipliers_, sizes_;
  int64_t eos_, rows_ = 0;
};

}  // namespace nybble::ngram
