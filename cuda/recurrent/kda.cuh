// The chunks of chunk.cuh where each key channel has a decay of its own (KDA). It is then inside the dot products:
//
//   R = V - (K exp(G)) S^T          A_ij = beta_i sum over c of k_ic k_jc exp(G_ic - G_jc)
//   D = (I + A)^-1 diag(beta) R     P_ij =        sum over c of q_ic k_jc exp(G_ic - G_jc)
//   Y = (Q exp(G)) S^T + P D        S = S exp(G_last) + D^T (K exp(G_last - G))
//
// kda_prepare.cuh leaves all that does not depend on S as MMA operands, which kda_scan.cuh loads straight to registers.
#pragma once

#include "recurrent/chunk.cuh"
#include "rows/vec8.cuh"

namespace nybble::kda {

using delta::Chunk, delta::Head, delta::kTiles, delta::kWarpThreads, delta::Triangle;

constexpr int kSteps = kMaxDeltaKeyDim / 16;  // tiles across the keys

struct Prepared {
  Words<4> keys[kTiles][kSteps][32], queries[kTiles][kSteps][32];  // times exp(G), as operand A
  Words<4> written[kSteps][kTiles][32];                            // K exp(G_last - G), transposed, as operand B
  Triangle writes, reads;                                          // (I + A)^-1 diag(beta), and P
  float4 kept[kSteps][4];                                          // exp(G_last), for the lanes of a row
};
static_assert(sizeof(Prepared) == kKdaChunkBytes);

// Keys and values take their places in the tiles in this order, which gives each lane eight neighbors in two tiles.
NYBBLE_DEVICE int channel_at(int place) { return (place & ~30) | (place & 6) << 2 | (place & 24) >> 2; }

// A lane's part of a 16 x 16 tile, in the order of `Sums`. Element n lies in the lower row if n & 2.
using Tile = Vec8;

NYBBLE_DEVICE Tile tile_of(const Sums& sums) {
  return {sums[0][0], sums[0][1], sums[0][2], sums[0][3], sums[1][0], sums[1][1], sums[1][2], sums[1][3]};
}

// The first or second tile, from a lane's eight channels of its two rows.
NYBBLE_DEVICE Tile tile_of(const Vec8 (&rows)[2], int second) {
  Tile tile;
#pragma unroll
  for (int n = 0; n < 8; ++n) tile.at[n] = rows[n / 2 % 2].at[4 * second + n / 4 * 2 + n % 2];
  return tile;
}

// The same four factors in both rows.
NYBBLE_DEVICE Tile tile_of(const float4& x) { return {x.x, x.y, x.x, x.y, x.z, x.w, x.z, x.w}; }

// Some channels of a token's q, k or v, or zeros past the chunk or the row.
template <int kPairs>
NYBBLE_DEVICE Words<kPairs> load_channels(const Heads<const uint16_t>& array, int sequence, Chunk chunk, int token,
                                          int head, int first, int channels) {
  if (token >= chunk.count || first >= channels) return {};
  return *reinterpret_cast<const Words<kPairs>*>(array(sequence, chunk.first + token, head) + first);
}

}  // namespace nybble::kda
