// Checks of two-dimensional arguments, which give the views that kernels take.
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
  Indices indices(const char* name, const View& view, int64_t limit) const;
  const int32_t* int32s(const char* name, const View& view) const;  // contiguous

  const Tier& tier(Target target) const;

 private:
  const char* op_;
};

Destination destination_of(const View& matrix);

}  // namespace nybble
