// attention: (q, k, v, gate if any; scale, causal) -> y
#include "ops/sequences.h"

namespace nybble {
namespace {

constexpr char kName[] = "attention";

class Attention {
 public:
  explicit Attention(Arguments a) {
    const Named q = {a.array(), kName, "q"}, k = {a.array(), kName, "k"}, v = {a.array(), kName, "v"};
    p_.dtype = q.activation_dtype();
    k.check_dtype_of(q), v.check_dtype_of(q);
    batched_ = q.is_batched(3, "tokens, heads, dim");
    const bool same_rank = k.is_batched(3, "tokens, heads, dim") == batched_;
    if (!same_rank || (batched_ && k.shape[0] != q.shape[0]) || k.shape.back() != q.shape.back())
      fail("attention: q has shape ", q.shape, " and k ", k.shape, ", but they need the same batch and head size");
    v.check_shape(k.shape, "like k");
    q.check_size_on_gpu(q.shape.back(), kMaxAttentionDim, " elements in a head");

    const Shape queries = with_batch(q, batched_).shape, keys = with_batch(k, batched_).shape;
    if (queries[2] % keys[2]) fail("attention: q has ", queries[2], " heads, but needs a multiple of k's ", keys[2]);
    p_.sequences = {.count = int(queries[0]), .tokens = int(queries[1])}, p_.keys = keys[1];
    p_.kv_heads = keys[2], p_.group = queries[2] / keys[2], p_.head_dim = queries[3];
    p_.scale = scale_from(a.integer(), p_.head_dim), p_.causal = a.integer();
    y_ = {q.element, q.shape, /*strided_rows=*/true};

    inputs_.reserve(4);
    for (const Named* array : {&q, &k, &v})
      inputs_.emplace_back(with_batch(*array, batched_), Rows::kAligned, scratch_bytes_);
    if (!a.has_more()) return;
    const Named gate = {a.array(), kName, "gate"};
    gate.check_dtype_of(q), gate.check_shape(q.shape, "like q");
    inputs_.emplace_back(with_batch(gate, batched_), Rows::kContiguous, scratch_bytes_);
  }

  std::vector<Result> plan() const { return {y_, {kUint8, {scratch_bytes_}}}; }

  void run(const View& y, uint8_t* scratch, Target target) const {
    if (!target.tier) fail("attention: the kernel needs arrays on a GPU");
    if (!y.size()) return;
    AttentionParams p = p_;
    Heads<const uint16_t>* const places[] = {&p.q, &p.k, &p.v, &p.gate};
    for (size_t i = 0; i < inputs_.size(); ++i) *places[i] = inputs_[i].provide(scratch, target);
    p.y = heads_of<uint16_t>(with_batch(y, batched_));
    target.tier->attention(p, target.stream);
  }

 private:
  AttentionParams p_ = {};
  bool batched_;
  std::vector<Input> inputs_;
  Result y_;
  int64_t scratch_bytes_ = 0;
};

const Declaration attention({
    .name = kName,
    .outputs = 1,
    .plan = [](Arguments a) { return Attention(a).plan(); },
    .run = [](Arguments a, std::span<const View> results,
              Target target) { Attention(a).run(results[0], results[1].as<uint8_t>(), target); },
});

}  // namespace
}  // namespace nybble
