// Mixtures of experts. A route is one choice of one token: number token * top_k + j.
#pragma once

#include "formats/layouts.h"
#include "rows/rows.h"

namespace nybble {

constexpr int kMaxTopK = 32, kMaxExpertGroups = 32;

struct RouteParams {
  Strided logits, bias;  // the bias may be null
  int tokens, experts, top_k;
  bool sigmoid, renormalize;
  int32_t* ids;
  float* weights;
  int groups, top_groups;  // only the best groups' experts are eligible; a group scores as its best two together
  Strided scales;          // of each expert's weight, or null
  bool sqrt_softplus;      // scores, instead of the softmax or the sigmoid
  Indices table, hashed;   // if not null, the experts of token t are table[hashed[t]], whatever their scores
};

struct SortParams {
  Indices ids;
  int routes, divisor;
  int32_t* offsets;    // [experts + 1]
  int32_t* sources;    // [routes]: each sorted row's route / divisor, and -1 after the last
  int32_t* positions;  // [routes]: the inverse, or null
};

// out[t] = sum of weights[t, j] * y[positions[t, j]]
struct CombineParams {
  Strided y;
  const float* y_scales;  // if so, y is E4M3, with one of these for 128 columns
  Indices positions;
  bool by_route;  // y has a row for each route, and `positions` only says which are valid
  Strided weights;
  int tokens;
  Destination out;
};

// y[t] += addend[t] + sum of weights[t, j] * biases[ids[t, j]]
struct AddendParams {
  Strided addend, biases;  // one may be null
  Indices ids;
  Strided weights;
  int tokens;
  Destination y;
};

// out = addend + y * sigmoid(x . w). The addend may be null, and without w, x is the logits.
struct GateParams {
  Strided y, x, w, addend;
  bool has_w;
  int tokens, x_columns;
  Destination out;
};

// Some rows of each matrix of a stack.
struct Stack {
  LayoutId layout;
  const uint8_t* data;
  const RowFactors* factors;
  int experts, rows, blocks;
  int tile_step, expert_step;  // in tiles
  int ordered_columns;         // the size of `order`, or 0
  const int32_t* order;

  NYBBLE_HOST_DEVICE int tiles() const { return ceil_div(rows, kTileRows); }
  NYBBLE_HOST_DEVICE int64_t place(int expert, int tile) const {
    return int64_t{expert} * expert_step + tile * tile_step;
  }
  Stack from_tile(int tile) const {
    Stack rest = *this;
    rest.data += int64_t{tile} * blocks * visit_layout(layout, []<class L>(L) { return L::kBlockBytes; });
    rest.factors += tile * kTileRows;
    return rest;
  }
};

// Where a projection's gate and up rows are. A GEMM applies SwiGLU to the second and third of these by itself.
enum class Pairing {
  kNone,
  kTwins,     // w and up, which differ in nothing but their addresses
  kAdjacent,  // even and odd rows of w
  kApart,     // w and up
  kGateFirst,
  kUpFirst,
};

struct Projection {
  Stack w, up;
  Pairing pairing;
  float limit;

  NYBBLE_HOST_DEVICE bool is_fused() const { return pairing == Pairing::kTwins || pairing == Pairing::kAdjacent; }
  bool is_unfused() const { return pairing >= Pairing::kApart; }
  int outputs() const { return pairing == Pairing::kAdjacent || pairing > Pairing::kApart ? w.rows / 2 : w.rows; }
};

// Rows that a GEMM can read: aligned to 16 bytes, as are their ends.
struct ExpertInput {
  const uint8_t* data;
  Dtype dtype;
  int64_t stride;  // in bytes
  int rows, columns;
  const float* scales;  // of each row, or null
  bool is_fp4;          // in Fp4Blocks
};

// Which rows go to which expert: by `ids` where the routes are not sorted, and else by `offsets`.
struct Assignment {
  int rows;
  Divisor divisor;  // route r reads row r / divisor of x
  Indices ids;
  const int32_t *offsets, *sources;  // sorted row r is route sources[r], or without those r
  bool scatters;                     // y has a row for each route, rather than for each sorted row
};

struct ExpertGemm {
  Projection projection;
  ExpertInput x;
  Assignment assignment;
  Destination y;
  float* y_scales;  // for sorted rows: y is then E4M3, with one of these for 128 columns
  Strided weights;  // for unsorted ones: y then has a row for each token, the weighted sum of its routes
};

struct GroupedLinearParams {
  Strided x;
  int x_rows, x_columns;
  Projection projection;
  Assignment assignment;
  Destination y;
  uint8_t* scratch;
};

enum class MoePath { kAuto, kDirect, kSorted };

struct MoeParams {
  Strided x;  // its type is that of the intermediates, even if x is packed
  Packed packed;
  int tokens;
  Indices ids;
  Strided weights;
  Projection gate_up;
  GluParams glu;  // its activation, run and biases; any but the plain SwiGLU need an unfused projection
  Stack down;
  Strided down_bias, addend;  // each may be null
  Rounding rounding;
  GivenScales x_scales, h_scales;
  bool fp8_experts;
  Destination y;
  MoePath path;
  int chunk;  // tokens in one pass, or 0 for as many as the scratch may hold
  uint8_t* scratch;
};

}  // namespace nybble
