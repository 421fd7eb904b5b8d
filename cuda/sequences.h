// A batch of sequences, and how a kernel's blocks divide it.
#pragma once

#include "rows/rows.h"

namespace nybble {

// The tokens of one sequence, and one of its tiles.
struct Span {
  int sequence, first, count;
  int tile;  // it may lie past the last token, since the host does not know the lengths of a ragged batch
};

// With offsets the batch is ragged: sequence i has tokens offsets[i] up to offsets[i + 1] of all `tokens`, and arrays
// have a sequence stride of 0. Without them each sequence has `tokens`, and starts at its own token 0.
struct Sequences {
  Indices offsets;
  int count, tokens;

  NYBBLE_HOST_DEVICE bool is_ragged() const { return offsets.data; }

  NYBBLE_HOST_DEVICE Span span(int sequence, int tile = 0) const {
    if (!is_ragged()) return {sequence, 0, tokens, tile};
    const int first = offsets.clamped(sequence);
    return {sequence, first, sequence < count ? offsets.clamped(sequence + 1) - first : 0, tile};
  }

  // Whether a token of a ragged batch belongs to no sequence, as padding does.
  NYBBLE_HOST_DEVICE bool is_padding(int token) const {
    return is_ragged() && token < tokens && (token < offsets.clamped(0) || token >= offsets.clamped(count));
  }
};

// Cuts each sequence into tiles of kRows rows, and numbers the tiles of all. A ragged sequence's tiles start at the
// number that its first row would have in one long sequence, plus room for the partial tiles before it.
template <int kRows>
struct Tiling {
  const Sequences& sequences;
  int rows_per_token = 1;
  int partial_tiles = 1;  // the most that one sequence has

  // Every sequence has at least one, and tile i * kRows exists for every row of a ragged batch.
  NYBBLE_HOST_DEVICE int64_t tiles(bool is_ragged) const {
    const int64_t rows = int64_t{sequences.tokens} * rows_per_token;
    if (is_ragged) return rows / kRows + greatest(sequences.count, 1) * partial_tiles;
    return sequences.count * (greatest<int64_t>(ceil_div<int64_t>(rows, kRows), 1) + partial_tiles - 1);
  }

  NYBBLE_HOST_DEVICE int number(const Span& span, int tile) const {
    if (!sequences.is_ragged()) return tile * sequences.count + span.sequence;
    return int(int64_t{span.first} * rows_per_token / kRows) + span.sequence * partial_tiles + tile;
  }

#ifdef NYBBLE_TIER
  // The inverse of `number`. All lanes of a warp take part.
  NYBBLE_DEVICE Span locate(int tile) const {
    if (!sequences.is_ragged()) return sequences.span(tile % sequences.count, tile / sequences.count);
    int sequence = 0;
#pragma unroll 1
    for (int other = 1 + threadIdx.x % 32; other - int(threadIdx.x % 32) < sequences.count; other += 32) {
      const bool has_begun = other < sequences.count && number({other, sequences.offsets.clamped(other)}, 0) <= tile;
      sequence += __popc(__ballot_sync(~0u, has_begun));
    }
    Span span = sequences.span(sequence);
    span.tile = tile - number(span, 0);
    if (span.tile < 0) span.count = 0, span.tile = 1;  // before the first sequence
    return span;
  }
#endif
};

}  // namespace nybble
