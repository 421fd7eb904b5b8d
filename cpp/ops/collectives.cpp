// Collectives over peer memory. The integers of each start with its peers.
#include "ops/peers.h"

namespace nybble {
namespace {

template <class Params>
struct AmongPeers : Checks {
  Params p = {};

  AmongPeers(const char* op, Arguments& a) : Checks(op) { p.peers = read_peers(*this, a); }

  void fits(int64_t bytes) const { check_message(*this, p.peers, bytes); }

  void contiguous(const char* name, const View& view) const {
    if (!view.is_contiguous()) fail(name, " has strides ", view.strides, ", but must be contiguous; copy it first");
  }
};

// (x, addend if any; has addend, the codec's bits) -> y
struct AllReduce : AmongPeers<AllReduceParams> {
  const View& x;

  explicit AllReduce(Arguments a) : AmongPeers("all_reduce", a), x(a.array()) {
    contiguous("x", x), p.x = {x.data, float_dtype("x", x), 0, 1};
    if (const View* addend = a.optional()) {
      shape("addend", *addend, "like x", x.shape), same_dtype("addend", *addend, "x", x);
      contiguous("addend", *addend), p.addend = {addend->data, p.x.dtype, 0, 1};
    }
    p.codec_bits = a.integer();
    if (p.codec_bits && p.codec_bits != 4 && p.codec_bits != 6 && p.codec_bits != 8)
      fail("there is no codec of ", p.codec_bits, " bits");
    fits(x.size() * size_of(p.x.dtype));
    p.signature = {Signature::kSum, uint32_t(p.x.dtype) | p.codec_bits << 8, 1, uint32_t(x.size())};
  }

  std::vector<Result> plan() const { return {{x.element, x.shape}}; }

  void run(std::span<const View> results, Target target) {
    p.y = {results[0].data, p.x.dtype, 0, int(x.size())};
    tier(target).all_reduce(p, target.stream);
  }
};

// (x, weight if any, residual; eps, offset, has weight) -> y
struct AllReduceNorm : AmongPeers<AllReduceNormParams> {
  const View& x;

  explicit AllReduceNorm(Arguments a) : AmongPeers("all_reduce_norm", a), x(a.array()) {
    NormParams& n = p.norm;
    n.x = rows("x", x), n.columns = x.shape.back(), n.rows = count_rows(x);
    n.eps = a.real(), n.offset = a.real();
    if (const View* weight = a.optional()) n.weight = vector("weight", *weight, "[columns]", n.columns);
    const View& residual = a.array();
    n.residual = rows_like("residual", residual, x), n.sum = updated_rows("residual", residual);
    fits(int64_t{n.rows} * round_up(n.columns, 8) * size_of(n.x.dtype));
    p.signature = {Signature::kSumAndNorm, uint32_t(n.x.dtype), uint32_t(n.rows), uint32_t(n.columns)};
  }

  std::vector<Result> plan() const { return {{x.element, x.shape, /*strided_rows=*/true}}; }

  void run(std::span<const View> results, Target target) {
    p.norm.y = destination_of(results[0]);
    tier(target).all_reduce_norm(p, target.stream);
  }
};

// (for each part x and its weight if any; eps, offset, has weights) -> y for each part
template <int kParts>
struct ShardedNorm : AmongPeers<ShardedNormParams> {
  std::vector<Result> outputs;

  explicit ShardedNorm(Arguments a) : AmongPeers("sharded_rms_norm", a) {
    p.eps = a.real(), p.offset = a.real(), p.part_count = kParts;
    const bool has_weights = a.integer();
    for (auto& part : std::span(p.parts, kParts)) {
      const View& x = a.array();
      part.x = rows("x", x), p.rows = count_rows(x);
      if (has_weights) part.weight = vector("weight", a.array(), "[columns]", x.shape.back());
      outputs.push_back({x.element, x.shape, /*strided_rows=*/true});
      Shape leading = outputs[0].shape;
      leading.back() = -1, shape("the second x", x, "like the first in all but its last axis", leading);
    }
    fits(int64_t{8} * p.rows * kParts * p.peers.ranks);
    p.signature = {Signature::kShardedNorm, kParts, uint32_t(p.rows)};
  }

  std::vector<Result> plan() const { return outputs; }

  void run(std::span<const View> results, Target target) {
    for (int i = 0; i < kParts; ++i) p.parts[i].y = destination_of(results[i]);
    tier(target).sharded_rms_norm(p, target.stream);
  }
};

// (x; axis) -> y
struct AllGather : AmongPeers<AllGatherParams> {
  Result output;

  explicit AllGather(Arguments a) : AmongPeers("all_gather", a) {
    const View& x = a.array();
    const int64_t axis = a.integer(), item_bytes = x.element.bits * x.element.lanes / 8;
    if (axis < 0 || axis >= std::ssize(x.shape)) fail("axis is ", axis, ", but x has shape ", x.shape);
    if (!item_bytes) fail<TypeError>("x is ", x.element.name(), ", but needs 8 bits or more; pass it as uint8");
    contiguous("x", x), fits(x.size() * item_bytes * p.peers.ranks);
    output = {x.element, x.shape}, output.shape[axis] *= p.peers.ranks;
    p.x = x.as<uint8_t>(), p.rows = x.size() != 0;
    for (int i = 0; i < axis; ++i) p.rows *= x.shape[i];
    p.row_bytes = p.rows ? x.size() * item_bytes / p.rows : 0;
    const uint32_t form = x.element.code << 8 | x.element.bits;
    p.signature = {Signature::kGather, form, uint32_t(p.rows), uint32_t(p.row_bytes)};
  }

  std::vector<Result> plan() const { return {output}; }

  void run(std::span<const View> results, Target target) {
    p.y = results[0].as<uint8_t>();
    tier(target).all_gather(p, target.stream);
  }
};

// (values, ids) -> ids
struct AllArgmax : AmongPeers<AllArgmaxParams> {
  Result output;

  explicit AllArgmax(Arguments a) : AmongPeers("all_argmax", a) {
    const View &values = a.array(), &ids = a.array();
    p.values = vector("values", values, "[rows]", -1), p.ids = index_list("ids", ids, "like values", values.size(), 0);
    fits(16 * values.size() * p.peers.ranks);
    output = {ids.element, ids.shape}, p.signature = {Signature::kArgmax, 0, uint32_t(values.size())};
  }

  std::vector<Result> plan() const { return {output}; }

  void run(std::span<const View> results, Target target) {
    p.winners = results[0].data;
    tier(target).all_argmax(p, target.stream);
  }
};

const Declaration declarations[] = {declare<AllReduce>("all_reduce", 1),
                                    declare<AllReduceNorm>("all_reduce_norm", 1, 1),
                                    declare<ShardedNorm<1>>("sharded_rms_norm", 1),
                                    declare<ShardedNorm<2>>("sharded_rms_norm_pair", 2),
                                    declare<AllGather>("all_gather", 1),
                                    declare<AllArgmax>("all_argmax", 1)};

}  // namespace
}  // namespace nybble
