// The delta rule on a pool of states.
//
// (q, k, v, log decay, beta, then if any offsets, slots, accepted, checkpoints, a_log and dt_bias, then the state and
//  for replay the drafts; out dtype, scale, normalize, has each of those five, lower bound, tiled heads) -> y
#include "ops/pools.h"
#include "ops/sequences.h"

namespace nybble {
namespace {

template <bool kReplays>
struct Steps : Checks {
  DeltaStepsParams p = {};
  Result y;

  explicit Steps(Arguments a) : Checks("delta_rule") {
    const View &q = a.array(), &k = a.array(), &v = a.array(), &log_decay = a.array(), &beta = a.array();
    y = {Element::of(a.choice(Dtype::kFloat32)), v.shape, /*strided_rows=*/true};
    read_tokens(q, k, v, log_decay, beta);
    p.scale = scale_from(a.integer(), p.key_dim), p.normalize = a.integer();
    const View *offsets = a.optional(), *slots = a.optional(), *accepted = a.optional(), *checkpoints = a.optional();
    if (const View* a_log = a.optional()) {
      p.a_log = vector("a_log", *a_log, "[heads]", p.value_heads);
      p.dt_bias = read_dt_bias(*this, a.array(), p.value_heads, p.key_dim);
    }
    p.lower_bound = a.real(), p.tiled_heads = a.integer();

    const StatePool state =
        read_pool(*this, "state", a.array(), "[slots, heads, value, key]", {-1, p.value_heads, p.value_dim, p.key_dim});
    p.state = state.data, p.state_stride = state.stride, p.pool = state.size;
    if (kReplays) {
      const View& drafts = a.array();
      const StatePool log = read_pool(*this, "drafts", drafts, "[slots, heads, tokens, 2 * key + value + 1]",
                                      {p.pool, p.value_heads, -1, 2 * p.key_dim + p.value_dim + 1});
      p.drafts = log.data, p.drafts_stride = log.stride, p.draft_count = drafts.shape[2];
      if (p.draft_count < 1 || p.draft_count > kMaxDrafts)
        fail("drafts has shape ", drafts.shape, ", but must hold from 1 to ", kMaxDrafts, " tokens");
    }
    read_sequences(offsets, slots);
    if (accepted && !kReplays && !p.snapshots) fail("accepted needs drafts, or slots of [sequences, tokens]");
    if (accepted) p.accepted = index_list("accepted", *accepted, "[sequences]", p.sequences, 0);
    p.checkpoints = read_checkpoints(*this, checkpoints, p.sequences, p.pool);
  }

  void read_tokens(const View& q, const View& k, const View& v, const View& log_decay, const View& beta) {
    activation_dtype("q", q), same_dtype("k", k, "q", q), same_dtype("v", v, "q", q);
    shape("q", q, "[tokens, key heads, key]", {-1, -1, -1}), shape("k", k, "like q", q.shape);
    shape("v", v, "[tokens, heads, value]", {q.shape[0], -1, -1}), count_rows(v);
    p.tokens = q.shape[0], p.key_heads = q.shape[1], p.key_dim = q.shape[2], p.value_heads = v.shape[1],
    p.value_dim = v.shape[2];
    if (!p.key_heads || !p.key_dim || !p.value_heads || !p.value_dim)
      fail("q has shape ", q.shape, " and v ", v.shape, ", but only the tokens may be none");
    if (p.value_heads % p.key_heads) fail("v has ", p.value_heads, " heads, but needs a multiple of k's ", p.key_heads);
    if (q.on_gpu() && p.key_dim > kMaxDeltaKeyDim)
      fail("a key has ", p.key_dim, " elements, but on a GPU at most ", kMaxDeltaKeyDim);
    const Shape each = {p.tokens, p.value_heads};
    const bool by_channel = log_decay.shape.size() == 3;
    shape("log_decay", log_decay, "[tokens, heads] or [tokens, heads, key]",
          by_channel ? Shape{p.tokens, p.value_heads, p.key_dim} : each);
    shape("beta", beta, "[tokens, heads]", each);
    p.q = rows("q", q), p.k = rows("k", k), p.v = rows("v", v), p.beta = rows("beta", with_axis(beta, 2));
    p.log_decay = rows("log_decay", by_channel ? log_decay : with_axis(log_decay, 2));
    if (!by_channel) p.log_decay.column_stride = 0;
  }

  void read_sequences(const View* offsets, const View* slots) {
    const Division division(*this, std::nullopt, p.tokens, offsets, slots, p.pool);
    p.offsets = division.sequences.offsets, p.sequences = division.sequences.count;
    if (!slots) return;
    p.snapshots = slots->shape.size() == 2 && !kReplays;
    shape("slots", *slots, kReplays ? "[sequences] with drafts" : "[sequences] or [sequences, tokens]",
          p.snapshots ? Shape{p.sequences, -1} : Shape{p.sequences});
    p.slots = indices("slots", *slots, p.pool);
  }

  std::vector<Result> plan() const { return {y}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    tier(target).delta_steps(p, target.stream);
  }
};

const Declaration declarations[] = {declare<Steps<false>>("delta_steps", 1, 1),
                                    declare<Steps<true>>("delta_replay", 1, 2)};

}  // namespace
}  // namespace nybble
