// delta_rule: (q, k, v, log decay, beta, state; scale, normalize) -> y
#include "ops/sequences.h"

namespace nybble {
namespace {

constexpr char kName[] = "delta_rule";

class DeltaRule {
 public:
  explicit DeltaRule(Arguments a) {
    const Named q = {a.array(), kName, "q"}, k = {a.array(), kName, "k"}, v = {a.array(), kName, "v"};
    const Named log_decay = {a.array(), kName, "log_decay"}, beta = {a.array(), kName, "beta"};
    const Named state = {a.array(), kName, "state"};
    p_.y_dtype = q.activation_dtype();
    k.check_dtype_of(q), v.check_dtype_of(q);
    p_.log_decay_dtype = log_decay.float_dtype(), p_.beta_dtype = beta.float_dtype();
    batched_ = q.is_batched(3, "tokens, heads, key");
    k.check_shape(q.shape, "like q");
    if (v.is_batched(3, "tokens, heads, value") != batched_ ||
        !std::equal(q.shape.begin(), q.shape.end() - 2, v.shape.begin()))
      fail("delta_rule: q has shape ", q.shape, " and v ", v.shape, ", but they need the same batch and tokens");
    q.check_size_on_gpu(q.shape.back(), kMaxDeltaKeyDim, " elements in a key");

    const Shape keys = with_batch(k, batched_).shape, values = with_batch(v, batched_).shape;
    if (values[2] % keys[2]) fail("delta_rule: v has ", values[2], " heads, but needs a multiple of k's ", keys[2]);
    for (const Named* array : {&log_decay, &beta})
      array->check_shape({v.shape.begin(), v.shape.end() - 1}, "a number for each token and head of v");
    state.check_state({values[0], values[2], values[3], keys[3]}, "which is [sequences, heads of v, value, key]");

    p_.sequences = keys[0], p_.tokens = keys[1];
    p_.key_heads = keys[2], p_.key_dim = keys[3], p_.value_heads = values[2], p_.value_dim = values[3];
    p_.scale = scale_from(a.integer(), p_.key_dim), p_.normalize = a.integer();
    p_.log_decay = heads_of<const void>(with_batch(log_decay, batched_));
    p_.beta = heads_of<const void>(with_batch(beta, batched_));
    p_.state = state.as<float>();
    y_ = {v.element, v.shape, /*strided_rows=*/true};

    // Scratch is the staged inputs, and then the kernel's own.
    inputs_.reserve(3);
    for (const Named* array : {&q, &k, &v})
      inputs_.emplace_back(with_batch(*array, batched_), Rows::kNative, staged_bytes_);
  }

  std::vector<Result> plan() const { return {y_, {kUint8, {staged_bytes_ + p_.scratch_bytes()}}}; }

  void run(const View& y, uint8_t* scratch, Target target) const {
    if (!target.tier) fail("delta_rule: the kernel needs arrays on a GPU");
    if (!y.size()) return;
    DeltaRuleParams p = p_;
    Heads<const uint16_t>* const places[] = {&p.q, &p.k, &p.v};
    for (size_t i = 0; i < inputs_.size(); ++i) *places[i] = inputs_[i].provide(scratch, target);
    p.y = heads_of<uint16_t>(with_batch(y, batched_)), p.scratch = scratch + staged_bytes_;
    target.tier->delta_rule(p, target.stream);
  }

 private:
  DeltaRuleParams p_ = {};
  bool batched_;
  std::vector<Input> inputs_;
  Result y_;
  int64_t staged_bytes_ = 0;
};

const Declaration delta_rule({
    .name = kName,
    .outputs = 1,
    .states = 1,
    .plan = [](Arguments a) { return DeltaRule(a).plan(); },
    .run = [](Arguments a, std::span<const View> results,
              Target target) { DeltaRule(a).run(results[0], results[1].as<uint8_t>(), target); },
});

}  // namespace
}  // namespace nybble
