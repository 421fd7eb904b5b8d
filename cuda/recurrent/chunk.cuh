// The gated delta rule over chunks of 64 tokens. With G the running sum of log_decay within a chunk, S the state before
// it, and decay(i, j) = exp(G_i - G_j):
//
//   R = V - exp(G) K S^T            what the old state gets wrong
//   D = (I + A)^-1 diag(beta) R     what each token writes; A_ij = beta_i decay(i, j) k_i . k_j for j < i
//   Y = exp(G) Q S^T + P D          P_ij = decay(i, j) q_i . k_j for j <= i
//   S = exp(G_last) S + (decay(last, .) D)^T K
//
// The two triangular matrices do not depend on S, so prepare.cuh makes them for all chunks at once, and scan.cuh is
// left with a short chain of matmuls. Only differences of G that are not positive are exponentiated.
#pragma once

#include "formats/codes.h"
#include "formats/tiles.cuh"
#include "recurrent/recurrent.h"

namespace nybble::delta {

constexpr int kTiles = kDeltaChunk / 16;
constexpr int kWarpThreads = 32 * kTiles;  // a warp for every 16 tokens
constexpr int kKeyBytes = kDeltaChunk * kMaxDeltaKeyDim * 2;

using Keys = SharedMatrix<kMaxDeltaKeyDim>;

// The tiles on and below the diagonal, as operand A.
struct Triangle {
  Words<4> tiles[kTiles * (kTiles + 1) / 2][32];

  NYBBLE_DEVICE Words<4>& operator()(int row, int column, int lane) {
    return tiles[row * (row + 1) / 2 + column][lane];
  }
};

// q and k reach the tensor cores as they are, so their lengths and the scale are in these factors.
struct alignas(16) TokenFactors {
  float key, query;  // of their products with the old state
  float written;     // of the token's part in the new state
  float kept;        // of the old state; the same for all
};

struct Prepared {
  Triangle writes, reads;  // (I + A)^-1 diag(beta), and P
  TokenFactors factors[kDeltaChunk];
};
static_assert(sizeof(Prepared) == kDeltaChunkBytes);

// Some tokens of a sequence, numbered as its arrays are indexed.
struct Chunk {
  int first, count;
};

// One value head of one sequence. A checkpoint cuts the sequence in two, and each part has chunks of its own.
struct Head {
  const DeltaRuleParams& p;
  Span span;
  int value_head, key_head, slot;
  Checkpoint checkpoint;

  NYBBLE_DEVICE Head(const DeltaRuleParams& p, const Span& span, int value_head)
      : p(p),
        span(span),
        value_head(value_head),
        key_head(p.tiled_heads ? value_head % p.key_heads : value_head / (p.value_heads / p.key_heads)),
        slot(span.sequence < p.sequences.count ? p.state.slot(span.sequence) : -1),
        checkpoint(Checkpoint::of(p.checkpoints, span)) {}

  NYBBLE_DEVICE int chunks_to_checkpoint() const { return ceil_div(checkpoint.tokens, kDeltaChunk); }
  NYBBLE_DEVICE int chunks() const {
    return chunks_to_checkpoint() + ceil_div(span.count - checkpoint.tokens, kDeltaChunk);
  }
  NYBBLE_DEVICE Chunk chunk(int index) const {
    const int later = index - chunks_to_checkpoint();
    const int first = later < 0 ? index * kDeltaChunk : checkpoint.tokens + later * kDeltaChunk;
    return {span.first + first, least((later < 0 ? checkpoint.tokens : span.count) - first, kDeltaChunk)};
  }

  template <class Kind = Prepared>
  NYBBLE_DEVICE Kind* prepared(int index) const {
    return reinterpret_cast<Kind*>(p.scratch) + int64_t{p.chunks().number(span, index)} * p.value_heads + value_head;
  }

  // The chunk's keys, and after them its queries.
  NYBBLE_DEVICE void request_keys(uint8_t* to, Chunk chunk, int thread) const {
#pragma unroll
    for (const bool queries : {false, true}) {
      const Heads<const uint16_t>& array = queries ? p.q : p.k;
      const uint16_t* start = array(span.sequence, chunk.first, key_head);
      Keys{to + queries * kKeyBytes}.request<kDeltaChunk, kWarpThreads>(
          thread, chunk.count, p.key_dim,
          [&](int row, int column) { return start + row * array.token_stride + column; });
    }
  }
};

}  // namespace nybble::delta
