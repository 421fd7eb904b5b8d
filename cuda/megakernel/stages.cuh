// How a step of several tokens begins: by drawing one for each sequence, or by verifying the drafts of the step before
// and making new ones.
//
// A draft is accepted if it equals the model's own draw. Rolling the others back costs nothing: their keys and values
// are overwritten before anything sees them, and the next round starts from the state after the last accepted one.
// Nothing is accepted from a launch's last round, so it leaves what one token would have left.
#pragma once

#include "megakernel/sample.cuh"

namespace nybble::megakernel {

NYBBLE_DEVICE bool begins_stage(const Task& task) { return task.kind == Kind::kSample || task.kind == Kind::kDraft; }

// Threads 0 to kMaxTokens - 1 bring the position of a token each.
NYBBLE_DEVICE void begin_stage(const Consumer& self, int position) {
  if (self.warp == 0) {
    control().stages.write(self.lane, [&] {
      if (self.lane < kMaxTokens) control().stage.positions[self.lane] = position;
    });
  }
  self.sync();
}

// The MTP head's stages give its cache to different blocks, so the reductions between them also order memory.
NYBBLE_DEVICE void fence_for_mtp(const Consumer& self) {
  if (self.launch.drafting.drafter == Drafter::kMtp && self.warp == 0) __threadfence();
}

// The distance back to the latest of the longest earlier occurrences of the last tokens, or 1. Every block searches its
// own writes of the same history, which saves a hand-off.
NYBBLE_DEVICE int find_ngram(const Consumer& self, const int32_t* history, int last) {
  PartialResult best = blank_result();
  offer(best, 0, 1, 0);
#pragma unroll 1
  for (int distance = 1 + self.thread; distance <= last; distance += kConsumers) {
    if (history[last - distance] != history[last]) continue;
    uint32_t differences = 1 << kLongestMatch;
#pragma unroll
    for (int back = 1; back < kLongestMatch; ++back)
      differences |= (distance + back > last || history[last - distance - back] != history[last - back]) << back;
    offer(best, __ffs(differences), distance, 0);
  }
  return GridReduction::block_combine(self, best).id;
}

// Returns whether the step is the last.
NYBBLE_DEVICE bool choose_tokens(Consumer& self, const Task& task) {
  const Launch& launch = self.launch;
  const auto [drafter, mtp_offset, history] = launch.drafting;
  Stage& stage = control().stage;
  Round& round = control().round;
  const int32_t halt = await_logits(self);
  fence_for_mtp(self);

  int token = 0;
  bool is_last = false;
  auto position = [&] {
    return launch.has_drafts() && self.step ? round.position + 1 + token : launch.sequences[token].position + self.step;
  };
  for (;; ++token) {
    const bool has_more = token + 1 < task.tokens;
    const int draft = launch.has_drafts() && self.step && has_more ? round.ids[token + 1] : kNoToken;
    const Draw of = {launch.sequences[token], launch.logits_of(token), position()};
    const Choice choice = choose(self, task, of, self.step ? nullptr : launch.prompt + token, halt, draft);
    is_last = in_any_lane(is_last || choice.is_last);
    if (self.thread == 0) stage.ids[token] = choice.token;
    if (self.thread == 0 && drafter == Drafter::kNgram) history[of.position] = choice.token;
    self.sync();  // for these, and for the tokens that the repetition penalty has seen
    if (!in_any_lane(launch.has_drafts() ? choice.token == draft && !is_last : has_more)) break;
  }

  const int own = self.lane % kMaxTokens, newest = position(), id = stage.ids[token];
  int begins = launch.sequences[own].position + self.step;
  if (launch.has_drafts()) {
    const int period = drafter == Drafter::kNgram ? find_ngram(self, history, newest) : 1;
    fence_for_mtp(self), self.sync();
    if (self.thread == 0) round.position = newest, round.accepted = stage.newest = token, stage.source = 0;
    if (self.thread < kMaxTokens) {
      const bool looks_up = drafter == Drafter::kNgram && own;
      round.ids[own] = looks_up ? history[newest + 1 - period + (own - 1) % period] : id;
      // The MTP head first reads the accepted tokens, beside the model's own hidden states.
      if (drafter == Drafter::kNgram || own > token) stage.ids[own] = round.ids[own];
    }
    begins = newest + own + (drafter == Drafter::kMtp ? mtp_offset - token : 0);
  }
  begin_stage(self, begins);
  return is_last;
}

// Draws with the noise that the model's own draw will have. Then the MTP head goes on from that draft, or after the
// last the model runs them all.
NYBBLE_DEVICE void run_draft(Consumer& self, const Task& task) {
  const Launch& launch = self.launch;
  Stage& stage = control().stage;
  Round& round = control().round;
  const int draft = task.sample.draft, newest = stage.newest, own = self.lane % kMaxTokens;
  sync_with_epilogue(), fence_for_mtp(self);
  const Draw of = {launch.sequences[0], launch.logits_of(task.sample.logits_row + newest), round.position + draft};
  const int id = min(uint32_t(draw(self, task, of, true, 0).id), launch.vocabulary - 1u);
  self.forget_indices(), self.record(task, Moment::kFed), fence_for_mtp(self);

  const bool is_last = draft + 1 == launch.tokens;
  if (self.thread == draft) round.ids[draft] = id;
  if (self.thread < kMaxTokens) stage.ids[own] = is_last ? round.ids[own] : id;
  if (self.thread == 0) stage.source = newest, stage.newest = 0;
  begin_stage(self, round.position + (is_last ? own : draft + launch.drafting.mtp_offset));
}

// [embedding, stream] becomes [norm(embedding), norm(norm(stream))]. The second of those norms needs no pass of its
// own.
NYBBLE_DEVICE void run_join(const Consumer& self, const Task& task) {
  const Join& p = task.join;
  for (int token = task.range.first; token < task.range.first + task.range.count; ++token) {
    const Exchange exchange = self.exchange(token);
    auto for_own_columns = [&](auto visit) {
#pragma unroll 1
      for (int base = self.warp * 32; base < p.columns; base += kConsumers) {
        const int column = base + self.lane;
        const bool live = column < p.columns;
        auto weight = [&](const float* norm) { return live ? __ldg(norm + column) : 0.0f; };
        const float of_embedding = weight(p.embedding_norm), last = weight(p.last_norm), hidden = weight(p.hidden_norm);
        auto e = exchange.expect<1>(task.input, column, live),
             x = exchange.expect<1>(task.input, p.columns + column, live);
        exchange.await(e, x);
        if (live) visit(column, e[0], x[0], x[0] * last, of_embedding, hidden);
      }
    };
    float means[3] = {};
    for_own_columns([&](int, float e, float x, float scaled, float, float) {
      means[0] += e * e, means[1] += x * x, means[2] += scaled * scaled;
    });
    self.record(task, Moment::kFed);
#pragma unroll
    for (int i = 0; i < 3; ++i)
      if (means[i] = warp_sum(means[i]); self.lane == 0) control().warp_squares[i][self.warp] = means[i];
    self.sync();
#pragma unroll
    for (int i = 0; i < 3; ++i)
      means[i] = warp_sum(control().warp_squares[i][self.lane % kWarps], kWarps) * ptx::reciprocal(p.columns);
    self.sync();
    const float e_scale = ptx::rsqrt(means[0] + p.eps), x_scale = ptx::rsqrt(means[2] + p.eps * (means[1] + p.eps));
    for_own_columns([&](int column, float e, float, float scaled, float of_embedding, float hidden) {
      exchange.tagged_store(task.output, column).publish(e * e_scale * of_embedding);
      exchange.tagged_store(task.output, p.columns + column).publish(scaled * x_scale * hidden);
    });
  }
}

}  // namespace nybble::megakernel
