// Checks of arguments that are rows or lists, which give the views that kernels take.
#pragma once

#include "op.h"

namespace nybble {

class Checks {
 public:
  explicit Checks(const char* op) : op_(op) {}

  template <class Error = std::invalid_argument>
  [[noreturn]] void fail(const auto&... parts) const {
    nybble::fail<Error>(op_, ": ", parts...);
  }

  // `meaning` is like "[tokens, experts]". A negative size is free.
  void shape(const char* name, const View& view, const char* meaning, const Shape& sizes) const;

  // A vector counts as one row.
  Strided floats(const char* name, const View& view) const;
  Strided activations(const char* name, const View& view) const;  // on a GPU, only 16 bits
  Dtype float_dtype(const char* name, const View& view) const;
  Dtype activation_dtype(const char* name, const View& view) const;
  void same_dtype(const char* name, const View& view, const char* other_name, const View& other) const;
  Strided vector(const char* name, const View& view, const char* meaning, int64_t size) const;

  // All axes but the last count rows.
  Strided rows(const char* name, const View& view) const;
  Strided rows_like(const char* name, const View& view, const View& x) const;
  Destination updated_rows(const char* name, const View& view) const;
  int count_rows(const View& view) const;

  Indices index_list(const char* name, const View& view, const char* meaning, int64_t size, int64_t limit) const;
  Indices indices(const char* name, const View& view, int64_t limit) const;
  const int32_t* int32s(const char* name, const View& view) const;  // contiguous

  const Tier& tier(Target target) const;

 private:
  const char* op_;
};

// The rows must be regular.
Destination destination_of(const View& view);

}  // namespace nybble
