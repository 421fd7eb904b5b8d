// The records of a decode plan. Python builds them through dtypes that cpp/records.cpp derives from these structs.
#pragma once

#include "formats/layouts.h"

namespace nybble::megakernel {

constexpr int kWarps = 16, kConsumers = kWarps * 32;
constexpr int kEpilogueThreads = 64;  // threads for the GEMVs' epilogues
constexpr int kProducers = 2;         // warps
constexpr int kThreads = kConsumers + kEpilogueThreads + 32 * kProducers;

constexpr int kSlotBytes = 8192;      // of the ring
constexpr int kRingAlignment = 1024;  // as TMA's swizzle needs
constexpr int kMaxSlots = 32;
constexpr int kControlBytes = 16256;  // shared memory before the input vector and the ring

constexpr int kLineWords = 32;
constexpr int kCopies = 4;  // of each exchanged vector, so that the polls of 132 blocks spread over L2

constexpr int kChunkColumns = 512;  // of one tile of 8 rows, which a warp takes at a time
constexpr int kMaxSlotChunks = 4;
constexpr int kBatchChunks = 128;                 // chunks whose sums wait in shared memory at one time
constexpr int kLogitRows = 4 * kEpilogueThreads;  // in a batch; other GEMVs have one row for each epilogue thread
constexpr int kUnit = 4;                          // outputs that one warp computes in the delta rule and in the merge

constexpr int kMaxHeadDim = 256;
constexpr int kMaxGroup = 8;    // query heads that share one pass over a cache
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

// A vector in the exchange, as one phase writes it.
struct Buffer {
  uint32_t offset;  // in words
  uint16_t lines;   // from one copy to the next
  uint16_t tag;     // 1 to 127

  NYBBLE_HOST_DEVICE uint32_t stride() const { return lines * kLineWords; }
};

enum class Kind : int8_t { kSample, kEmbed, kGemv, kAttention, kMerge, kDelta, kRouter };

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
  uint16_t phase;          // the router's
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

  NYBBLE_HOST_DEVICE WeightView view() const { return {layout, weights, factors, 1, 0, blocks}; }
};

// For kAttention, work ranges count (group, split) pairs; for kMerge, units of the output.
struct Attention {
  const float* query_norm;  // [head_dim], or null
  const float* key_norm;
  const double* turns;  // per position, for each rotating pair; with LongRoPE, those of a long sequence follow
  int32_t head_dim, rotating_pairs;
  int32_t group;  // query heads that share a pass over one KV head
  int32_t groups_per_kv_head;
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

// Work ranges count tiles of 8 logits. Each buffer has room for two rounds.
struct Sample {
  Buffer partials, counts;
};

struct Phase {
  Kind kind;
  // The phase before keeps only a few warps busy. The others may dequantize meanwhile, but their polls would slow the
  // few.
  int8_t follows_few;
  int8_t queue;  // slots of this phase that each producer may have in flight
  int8_t ahead;  // so many slots' worth after those are on their way to L2
  int32_t index;
  Buffer input, side, output;
  union {
    Gemv gemv;
    Embed embed;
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

// The pool of KV pages, as rows of `head_dim` values, and the pages of the sequence.
struct Pages {
  uint16_t* pool;
  const int32_t* table;
  int32_t pool_rows, page_rows, head_dim;
  int32_t tile_shift;  // log2 of the tokens that one slot of the ring holds
};

// What only some models have. The kernel has an instantiation of its own for these, and for biases, kSandwich and the
// last fields of Attention, so that the other models' hand-offs wait for none of it.
struct Options {
  int32_t any;
  int32_t gelu;                  // in place of every SiLU
  float logit_cap, temperature;  // each 0 for none; the latter as in RotaryParams
  int32_t temperature_period;
  int32_t is_long;  // the sequence has outgrown LongRoPE's short length
  Pages window_pages;
};

struct Launch {
  // The model.
  const Phase* phases;
  const WorkRange* ranges;  // [blocks, phase_count]
  uint32_t* exchange;       // all zero at the start; word 0 tells every block that one has given up
  float* residual;
  int32_t phase_count, vocabulary;
  int32_t input_bytes, slots;  // of shared memory
  int32_t laps_per_slot;       // times 2^16 and rounded up
  uint32_t patience;           // polls before a wait gives up

  // The sequence.
  int32_t position;
  Pages pages;
  float* state;  // the sequence's slot of the pool
  float* logits;

  // The call.
  int32_t steps, stop_count;
  const int32_t* prompt;  // the tokens to append, or null to sample them
  float* all_logits;      // [steps, vocabulary], or null
  Sampling sampling;
  const int32_t* stop_tokens;
  uint8_t* seen;      // [vocabulary], for the repetition penalty
  int32_t* appended;  // [steps], pinned: each step's token, written as the step begins
  HostFlags* host_flags;
  uint64_t* timeline;  // [blocks, phase_count, 3] for the last step, or null

  Options options;
};

constexpr int shared_bytes(const Launch& launch) {
  return kControlBytes + launch.input_bytes + launch.slots * kSlotBytes;
}

}  // namespace nybble::megakernel
