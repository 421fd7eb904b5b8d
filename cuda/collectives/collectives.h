// Small messages among the GPUs of one host. peer_buffers.cuh has the protocol.
#pragma once

#include "rows/rows.h"

namespace nybble {

constexpr int kMaxRanks = 8;
constexpr int64_t kMaxMessageBytes = 128 << 20;

// Each rank has a buffer, which starts as all ones and which every rank has mapped: a header, and then two inboxes.
struct Peers {
  static constexpr int kHeaderBytes = 2048;
  enum Failure { kSilence = 1, kMismatch = 2 };

  int rank, ranks;
  int64_t max_bytes, timeout_ms;
  int32_t* status;  // in the host's memory: 0, or a Failure | peer << 8
  uint32_t* buffers[kMaxRanks];

  // A message passes through twice at most, and each rank's part is padded to a warp's packets.
  NYBBLE_HOST_DEVICE int64_t inbox_bytes() const { return 2 * round_up<int64_t>(max_bytes, 256) + (32 << 10); }
  int64_t buffer_bytes() const { return kHeaderBytes + 2 * inbox_bytes(); }
};

// What all ranks must agree on. No word is all ones.
struct Signature {
  enum Kind : uint32_t { kSum, kSumAndNorm, kShardedNorm, kGather, kArgmax } kind;
  uint32_t form, rows, columns;
};

struct Collective {
  Peers peers;
  Signature signature;
};

// y = the sum over the ranks of x + addend, as one row.
struct AllReduceParams : Collective {
  Strided x, addend;  // the addend may be null
  int codec_bits;     // or 0
  Destination y;
};

// residual += the sum over the ranks of x; y = rms(residual) * (offset + weight).
struct AllReduceNormParams : Collective {
  NormParams norm;
};

// Each part is normalized over its columns on all ranks.
struct ShardedNormParams : Collective {
  struct Part {
    Strided x, weight;  // the weight may be null
    Destination y;
  } parts[2];
  int rows, part_count;
  float eps, offset;
};

// x is [rows, row_bytes], and y is [rows, ranks, row_bytes].
struct AllGatherParams : Collective {
  const uint8_t* x;
  uint8_t* y;
  int rows, row_bytes;
};

struct AllArgmaxParams : Collective {
  Strided values;
  Indices ids;
  void* winners;  // as wide as the ids
};

}  // namespace nybble
