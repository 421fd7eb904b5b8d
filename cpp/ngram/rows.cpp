#include "ngram/rows.h"

#include "formats/numbers.h"

namespace nybble::ngram {
namespace {

// A block of IQ4_NL is an fp16 scale and 16 bytes, whose low nibbles are its first 16 codes.
constexpr int kBlock = 32, kBlockBytes = 18;

const auto kFp8Values = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; ++code) values[code] = E4M3::value(code);
  return values;
}();

uint32_t half_at(const uint8_t* bytes) { return bytes[0] | bytes[1] << 8; }

}  // namespace

int64_t RowFormat::bytes() const {
  return kind == kFp8 ? width : kind == kIq4Nl ? width / kBlock * kBlockBytes : (kind == kFloat32 ? 4 : 2) * width;
}

bool RowFormat::is_finite(const uint8_t* row) const {
  uint8_t bad = 0;
  if (kind == kFp8) {
    for (int64_t at = 0; at < width; ++at) bad |= (row[at] & 0x7f) > E4M3::kLargestCode;
  } else if (kind == kFloat32) {
    for (int64_t at = 0; at < width; ++at) bad |= (half_at(row + 4 * at + 2) & Bf16::kInfinity) == Bf16::kInfinity;
  } else {
    const uint32_t infinity = kind == kBfloat16 ? Bf16::kInfinity : Fp16::kInfinity;
    for (int64_t at = 0, end = bytes(); at < end; at += kind == kIq4Nl ? kBlockBytes : 2)
      bad |= (half_at(row + at) & infinity) == infinity;
  }
  return !bad;
}

void RowFormat::dequantize(const uint8_t* row, float* values) const {
  if (kind == kFp8) {
    for (int64_t i = 0; i < width; ++i) values[i] = kFp8Values[row[i]];
  } else if (kind == kIq4Nl) {
    for (const float* end = values + width; values < end; values += kBlock, row += kBlockBytes) {
      const float scale = Fp16::value(half_at(row));
      for (int i = 0; i < kBlock / 2; ++i)
        values[i] = scale * levels[row[2 + i] & 15], values[i + kBlock / 2] = scale * levels[row[2 + i] >> 4];
    }
  } else if (kind == kFloat32) {
    std::memcpy(values, row, bytes());
  } else if (kind == kBfloat16) {
    for (int64_t i = 0; i < width; ++i) values[i] = Bf16::value(half_at(row + 2 * i));
  } else {
    for (int64_t i = 0; i < width; ++i) values[i] = Fp16::value(half_at(row + 2 * i));
  }
}

}  // namespace nybble::ngram
