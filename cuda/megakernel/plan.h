// The records of a decode plan. Python builds them through dtypes that cpp/records.cpp derives from these structs.
#pragma once

#include "formats/layouts.h"

namespace nybble::megakernel {

constexpr int kWarps = 16, kConsumers = kWarps * 32;
constexpr int kEpilogueThreads = 64;  // threads for the GEMVs' epilogues
constexpr int kProducers = 2;         // warps
constexpr int kThreads = kConsumers + kEpilogueThreads + 32 * kProducers;

constexpr int kMaxTokens = 8;  // in a step: of as many sequences, or one token and its drafts
constexpr int kMmaTokens = 4;  // that one pass of the tensor cores has columns for

constexpr int kSlotBytes = 8192;      // of the ring
constexpr int kRingAlignment = 1024;  // as TMA's swizzle needs
constexpr int kMaxSlots = 32;
constexpr int kControlBytes = 16256;  // shared memory before the input vector and the ring

constexpr int kLineWords = 32;
constexpr int kCopies = 4;  // of each exchanged vector, so that the polls of 132 blocks spread over L2

constexpr int kChunkColumns = 512;  // of one tile of 8 rows, which a warp takes at a time
constexpr int kMaxSlotChunks = 4;
constexpr int kBatchChunks = 128;                 // whose sums wait in shared memory at one time, if of one token
constexpr int kLogitRows = 4 * kEpilogueThreads;  // in a batch; other GEMVs have one row for each epilogue thread
constexpr int kUnit = 4;                          // outputs that one warp computes in the delta rule and in the merge

constexpr int kMaxHeadDim = 256;
constexpr int kMaxGroup = 8;    // queries that share one pass over a cache
constexpr int kMaxSplits = 64;  // blocks that share one cache
constexpr int kRoundTokens = 128;
constexpr int kPageTokens = 64;
constexpr int kPoolMargin = 128;  // bytes that a copy may read past the last page
constexpr int kQueryBytes = kMaxGroup * (kMaxHeadDim + 8) * 2;
constexpr int kPartialExtra = 8;  // words after a split's output: its maximum, its sum, and padding to a sector

constexpr int kMaxKeyDim = 128;
constexpr int kMaxValueDim = 128;
constexpr int kTaps = 4;

constexpr int kMaxExperts = 512, kMaxSelected = 16;
constexpr int kSelectedChunks = kBatchChunks / 2;  // in a batch of a down projection; their multipliers take the rest

constexpr int kPartialResultWords = 16;
constexpr int kBins = 32;

constexpr int kLongestMatch = 16;     // of n-gram lookup
constexpr int kWasDrafted = 1 << 30;  // in `Sequence::appended`

// The pools of KV pages: of full attention, of sliding windows, and of the MTP head.
constexpr int kPools = 3;

// A vector in the exchange, as one phase writes it.
struct Buffer {
  uint32_t offset;  // in words
  uint16_t lines;   // from one copy to the next
  uint16_t tag;     // 1 to 127

  NYBBLE_HOST_DEVICE uint32_t stride() const { return lines * kLineWords; }
};

enum class Kind : int8_t { kSample, kEmbed, kGemv, kAttention, kMerge, kDelta, kRouter, kDraft, kJoin };

enum class Prologue : uint8_t {
  kPlain,
  kNorm,      // RMSNorm over the vector
  kGated,     // times the vector at `side`, after RMSNorm over each head if there is a `norm`
  kSelected,  // a vector for each selected expert, padded to whole chunks
  kSandwich,  // like kNorm, of the stream at `side` plus the normalized input, which is a branch
};

enum class Epilogue : uint8_t {
  kResidual,  // adds to the residual stream and publishes that
  kSwiglu,    // even tiles gate odd tiles
  kPublish,   // after a causal convolution on the first `conv_rows` and SiLU on the first `activated_rows`
  kLogits,
  kSharedExpert,    // adds to the residual stream, times the shared expert's weight
  kSelectedSwiglu,  // the rows are those of each selected expert in turn, and the result is weighted
  kSelectedSum,     // like kResidual, where the columns are those of each selected expert in turn
};

struct Convolution {
  int32_t conv_rows;
  uint32_t conv_state;  // the offset of [conv_rows, kTaps - 1] in the state
};

struct Published {
  int32_t activated_rows;
  union {
    Convolution conv;
    Buffer stream;  // for kSandwich: where one block publishes the new residual stream, unless the tag is 0
  };
};

// A GEMV whose matrix is put together from the experts that a router has selected.
struct Selected {
  uint16_t tiles, blocks;  // of one expert, and of one of its tiles
  uint16_t width, chunks;  // of an expert's intermediate vector
};

// How a matrix is cut up. Whatever can be is worked out beforehand, since every hand-off waits for this arithmetic.
struct GemvTiling {
  uint16_t tiles_per_chunk, slots_per_chunk;  // times 2^15 and rounded up, to stand in for divisions
  uint16_t chunk_bytes, shortfall;            // a tile's last chunk has so many bytes fewer
  uint8_t tile_chunks, slot_chunks, batch_tiles;
  uint8_t last_blocks;  // in a tile's last chunk
};

// Work ranges count tiles of 8 rows.
struct Gemv {
  GemvTiling tiling;
  uint16_t blocks, block_bytes;  // of the layout, in a tile
  const uint8_t* weights;
  const RowFactors* factors;  // null for bf16
  const int32_t* order;       // the true column of each stored one, or -1; null if they are in order
  const float* norm;          // [columns], padded to a multiple of 4; for kSandwich, the branch's follow
  union {
    const float* taps;  // [conv_rows, kTaps]
    const float* bias;  // [rows], or null; for kPublish without a convolution, and for kResidual
  };
  int32_t rows, columns;
  float gain;  // the least of the rows' gains: the rows are near enough in size to share it
  float eps;
  union {
    Published published;
    Selected selected;
    int32_t logits_row;  // for the first token
  };
  uint8_t layout, norm_width;
  Prologue prologue;
  Epilogue epilogue;
};

// Work ranges count tiles of 8 columns.
struct Embed {
  uint8_t* weights;
  RowFactors* factors;
  LayoutId layout;
  int32_t columns, blocks;
  float scale;
  int32_t feeds_mtp;  // the old residual stream is published after the embedding, and the new one starts as zeros

  NYBBLE_HOST_DEVICE WeightView view() const { return {layout, weights, factors, 1, 0, blocks}; }
};

// Normalizes the two halves of the MTP head's input. Work ranges count tokens.
struct Join {
  const float *embedding_norm, *last_norm, *hidden_norm;  // the stream goes through two
  int32_t columns;                                        // of a half
  float eps;
};

// For kAttention, work ranges count (group, split, pass) triples; for kMerge, units of the output.
struct Attention {
  const float* query_norm;  // [head_dim], or null
  const float* key_norm;
  const double* turns;  // per position, for each rotating pair; with LongRoPE, those of a long sequence follow
  int32_t head_dim, rotating_pairs;
  int16_t group;  // query heads that share a pass over one KV head
  int16_t groups_per_kv_head;
  int16_t pass_tokens, passes;  // several drafts share a pass too, if there is room for their queries
  int32_t query_stride, key_offset, value_offset;  // in the input; a query stride of 2 * head_dim means gates
  int32_t key_row, value_row;                      // of the first head, within a page
  int32_t splits;
  int32_t round_tiles;
  float eps, scale;                // the scale includes log2(e)
  int32_t window;                  // or 0. The splits are so few that each has a tile of a full window
  float rotary_scale, tanh_scale;  // as in RotaryParams and AttentionOptions
};

// Work ranges count units of the output.
struct Delta {
  const float* decay;  // [value_heads, 2]: -exp(A_log) and dt_bias
  int32_t key_heads, value_heads, key_dim, value_dim;
  int32_t a_offset, b_offset;  // in the input
  int32_t tiled;               // as in DeltaRuleParams
  uint32_t state;
};

// Every block with a work range does all of it.
struct Router {
  int32_t experts, top_k, renormalize;
  int32_t gate_offset;  // of the shared expert's logit in the input, or 0
};

// For kSample and kDraft. Work ranges count tiles of 8 logits. Each buffer has room for two rounds.
struct Sample {
  Buffer partials, counts;
  int32_t draft, logits_row;  // which one kDraft draws, from 1, and as for the head before it
};

struct Phase {
  Kind kind;
  // The phase before keeps only a few warps busy. The others may dequantize meanwhile, but their polls would slow the
  // few.
  int8_t follows_few;
  int8_t queue;  // slots of this phase that each producer may have in flight
  int8_t ahead;  // so many slots' worth after those are on their way to L2
  uint16_t index;
  uint8_t tokens, pool;
  Buffer input, side, output;
  union {
    Gemv gemv;
    Embed embed;
    Join join;
    Attention attention;
    Delta delta;
    Router router;
    Sample sample;
  };
};

// One block's part of a phase.
struct WorkRange {
  int32_t first;
  uint16_t count;
  uint16_t next;  // the next phase in which the block has work, or 0
};

enum class Status : int32_t { kOk, kTimedOut, kNonFinite };

// Pinned host memory, shared with a running kernel.
struct HostFlags {
  int32_t cancel;  // from the host: make the next step the last
  int32_t status;
};

struct Sampling {
  uint64_t seed;
  float temperature, top_p, repetition_penalty;
  int32_t top_k;  // 0 for none
};

// A pool of KV pages, as rows of `head_dim` values.
struct Pages {
  uint16_t* pool;
  int32_t pool_rows, page_rows, head_dim;
  int32_t tile_shift;  // log2 of the tokens that one slot of the ring holds
};

// What only some models have. The kernel has instantiations of their own for these, and for biases, kSandwich and the
// last fields of Attention, so that the other models' hand-offs wait for none of it.
struct Options {
  int32_t any;
  int32_t gelu;                  // in place of every SiLU
  float logit_cap, temperature;  // each 0 for none; the latter as in RotaryParams
  int32_t temperature_period;
};

struct Sequence {
  int32_t position;  // of the launch's first token
  int32_t is_long;   // it has outgrown LongRoPE's short length
  const int32_t* tables[kPools];
  float* state;  // its slot of the pool

  Sampling sampling;
  const int32_t* stop_tokens;
  int32_t stop_count;
  uint8_t* seen;      // [vocabulary], for the repetition penalty
  int32_t* appended;  // [steps], pinned: each token, written as soon as it is chosen
  int32_t* status;    // pinned, for logits that are not finite
};

enum class Drafter : int32_t { kNone, kNgram, kMtp };

// With a drafter, all of a launch's sequences are the same but for `state`, which gets the state after that token.
struct Drafting {
  Drafter drafter;
  int32_t mtp_offset;  // from a token's position to that of its entry in the MTP head's cache
  int32_t* history;    // for n-grams: all tokens up to the launch's first, with room for those to come
};

struct Launch {
  // The model.
  const Phase* phases;
  const WorkRange* ranges;  // [blocks, phase_count]
  uint32_t* exchange;       // all zero at the start; word 0 tells every block that one has given up
  float* residual;          // [tokens, hidden], with rows of `residual_stride`
  int32_t tokens, residual_stride;
  int32_t phase_count, vocabulary;
  int32_t input_bytes, slots;  // of shared memory
  int32_t laps_per_slot;       // times 2^16 and rounded up
  uint32_t patience;           // polls before a wait gives up
  Pages pages[kPools];
  Options options;
  LayoutId only_layout;  // of all low-bit weights, or else bf16

  // The call.
  Sequence sequences[kMaxTokens];
  Drafting drafting;
  int32_t steps;  // the most tokens that a sequence gets
  // With one token to a step: those to append, or null to sample them. With more: each sequence's first.
  const int32_t* prompt;
  float* logits;      // rows of whole tiles: one for each token, and then the MTP head's
  float* all_logits;  // [steps, vocabulary], or null
  HostFlags* host_flags;
  uint64_t* timeline;  // [blocks, phase_count, 3] for the last step, or null

  NYBBLE_HOST_DEVICE bool has_drafts() const { return drafting.drafter != Drafter::kNone; }
  NYBBLE_HOST_DEVICE float* logits_of(int token) const { return logits + token * round_up(vocabulary, 8); }
};

constexpr int shared_bytes(const Launch& launch) {
  return kControlBytes + launch.input_bytes + launch.slots * kSlotBytes;
}

}  // namespace nybble::megakernel
