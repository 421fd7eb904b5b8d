// How a table's rows are stored.
#pragma once

#include <array>
#include <cstdint>

namespace nybble::ngram {

struct RowFormat {
  enum Kind { kFp8, kIq4Nl, kBfloat16, kFloat16, kFloat32 };

  Kind kind;
  int64_t width;                 // values in a row; for IQ4_NL a multiple of 32
  std::array<float, 16> levels;  // IQ4_NL's codebook

  int64_t bytes() const;
  bool is_finite(const uint8_t* row) const;
  void dequantize(const uint8_t* row, float* values) const;
};

}  // namespace nybble::ngram
