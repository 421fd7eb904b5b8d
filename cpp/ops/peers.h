// What the ops that run over peer memory share.
#pragma once

#include "ops/matrices.h"

namespace nybble {

// (; rank, ranks, max bytes, timeout, the status word's address, each rank's buffer's address)
inline Peers read_peers(const Checks& checks, Arguments& a) {
  const int64_t rank = a.integer(), ranks = a.integer();
  if (rank < 0 || rank >= ranks || ranks > kMaxRanks)
    checks.fail("this is rank ", rank, " of ", ranks, ", but the kernels take at most ", kMaxRanks, " ranks");
  Peers peers = {int(rank), int(ranks), a.integer(), a.integer(), reinterpret_cast<int32_t*>(a.integer())};
  if (peers.max_bytes < 0 || peers.max_bytes > kMaxMessageBytes)
    checks.fail("max_bytes is ", peers.max_bytes, ", but must be at most ", kMaxMessageBytes);
  for (int i = 0; i < ranks; ++i) peers.buffers[i] = reinterpret_cast<uint32_t*>(a.integer());
  return peers;
}

inline void check_message(const Checks& checks, const Peers& peers, int64_t bytes) {
  if (bytes > peers.max_bytes)
    checks.fail("the message takes ", bytes, " bytes, but the Communicator's max_bytes is ", peers.max_bytes);
}

}  // namespace nybble
