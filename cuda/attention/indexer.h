// The indexer of sparse attention, which chooses the keys that each query attends to.
#pragma once

#include "heads.h"
#include "rows/rows.h"

namespace nybble {

constexpr int kMaxIndexerDim = 256, kMaxIndexerHeads = 64;

enum class SlotsOf { kGroups, kTokens, kTokensAndTail };

// A key stands for a group of `ratio` tokens, and lies in the page of the last of them.
struct SelectKeysParams {
  Strided q, weights;               // rows of (token, head), and [tokens, heads] or null
  Heads<const uint16_t> keys;       // its sequences are the pages
  Indices pages, lengths, offsets;  // the offsets may be null
  int tokens, requests, heads, dim, ratio, page_size, page_rows;
  int k, columns;  // groups to keep, and slots in a row of the result
  SlotsOf selected;
  int32_t* slots;
  uint32_t* scores;  // [round_tokens, most_groups], as `ordered_bits`

  static constexpr int64_t kScoreBytes = 128 << 20;

  NYBBLE_HOST_DEVICE int most_groups() const { return lengths.limit / ratio; }
  bool has_choice() const { return k < most_groups(); }

  // The tokens take turns with the scratch, so many at a time.
  int round_tokens() const {
    return has_choice() ? least<int64_t>(greatest<int64_t>(kScoreBytes / 4 / most_groups(), 1), tokens) : tokens;
  }
};

}  // namespace nybble
