"""Arrivals, cancellations, preemptions and prefix hits in any order, on pools of a few pages."""

import functools
from collections import Counter
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import nybble
from nybble.engine.stream import reply_of
from support.engine import CONFIGS, HYBRID, ONE_LAYER
from support.families import FAMILIES
from support.models import arrays_of, random_model, random_tokens
from support.mtp import with_head
from support.replies import SteppedEngine, check_reply

MODELS = {
    "dense": ONE_LAYER,
    "hybrid": CONFIGS[HYBRID],
    "mtp": with_head("dense").config,
    "windows": FAMILIES["ministral"] | {"sliding_window": 40},
    "longrope": FAMILIES["phi3-longrope"] | {"original_max_position_embeddings": 130, "sliding_window": 70},
}
OPTIONS = [
    {},
    {"temperature": 0.8, "seed": 2**64 - 5},
    {"temperature": 1.3, "seed": 3, "logprobs": 2},
    {"repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": 0.4},
    {"logit_bias": {5: 3.0, 7: float("-inf")}, "logprobs": 0},
    {"prompt_logprobs": 1},
    {"temperature": 2.0, "seed": 4, "stop_tokens": range(40)},
]
# Many end just short of a page, so that a few new tokens need another.
LENGTHS = [1, 5, 60, 63, 64, 90, 124, 127, 129, 150, 188, 191, 215]


@functools.cache
def oracle_of(name):
    return with_head("dense").model if name == "mtp" else random_model(MODELS[name])


class Requests(RuleBasedStateMachine):
    def __init__(self, name, seen):
        super().__init__()
        self.config, self.oracle, self.seen = MODELS[name], oracle_of(name), seen
        self.arrays = with_head("dense").arrays if name == "mtp" else arrays_of(self.oracle)
        self.asked, self.stack, self.engine = [], ExitStack(), None

    @initialize(pages=st.integers(4, 8), prefix_cache=st.sampled_from([True, True, False]), runs_ahead=st.booleans())
    def load(self, pages, prefix_cache, runs_ahead):
        self.model = nybble.Model.from_arrays(self.config, self.arrays, device="cpu")
        backend = self.model._backend
        self.memory, backend.chunk_tokens, backend.runs_ahead = backend.memory, 96, runs_ahead
        self.memory.limit = (
            pages * (backend.pages.entry_bytes + backend.window_pages.entry_bytes) + 3 * backend.states.entry_bytes
        )
        backend.round_costs = dict.fromkeys(backend.round_costs, (0, 0.01))  # which makes its pauses short
        self.engine = SteppedEngine(backend, None, prefix_cache, "auto")
        # Random tokens seldom repeat, so it is told to draft at most lengths.
        self.engine._speculator.wanted = lambda request: len(request.tokens) % 4 * self.may_draft(request)
        self.stack.enter_context(self.memory.busy())

    def may_draft(self, request):
        return self.engine._speculator.policy(request).resume_at <= len(request.tokens) < request.limit - 1

    @rule(
        asked=st.lists(
            st.tuples(
                st.sampled_from([0, 0, 0, 1]),
                st.sampled_from(LENGTHS),
                st.sampled_from([0, 0, 3, 70]),
                st.sampled_from([1, 2, 7, 12]),
                st.sampled_from(OPTIONS),
            ),
            min_size=1,
            max_size=3,
        )
    )
    def arrive(self, asked):
        for topic, length, own, max_tokens, options in asked:
            own = min(own, length)
            prompt = random_tokens(self.config, 215, topic)[: length - own]
            prompt += random_tokens(self.config, own, 2 + len(self.asked))
            request = self.engine.request(prompt, self.model._options({**options, "max_tokens": max_tokens}))
            self.engine.submit([request])
            self.asked.append((prompt, options, request))

    @rule(count=st.sampled_from([1, 2, 5, 12]))
    def step(self, count):
        for _ in range(count):
            self.engine.step()
            self.every_entry_has_one_owner()

    @rule(which=st.integers(0, 5))
    def cancel(self, which):
        if unfinished := [request for *_, request in self.asked if not request.finished]:
            unfinished[which % len(unfinished)].cancel()

    @invariant()
    def every_entry_has_one_owner(self):
        memory, running = self.memory, self.engine._scheduler.running.values()
        nodes = list(memory.prefixes._nodes.values())
        private = [page for row in running for page in row.pages if page not in {node.page for node in row.path}]
        pages = [*private, *(node.page for node in nodes)]
        slots = [*(row.slot for row in running), *memory.prefixes._saved.values()]
        assert len(set(pages)) == len(pages) == memory.pages.used
        assert len(set(slots)) == len(slots) == memory.states.used
        assert Counter(node for row in running for node in row.path) == +Counter({node: node.users for node in nodes})
        assert memory.nbytes <= memory.limit
        windows = [row.window for row in running if row.window]
        private = [page for own in windows for i, page in enumerate(own.table) if page >= 0 and i not in own._owners]
        pages = [*private, *(node.window_page for node in nodes if node.window_page >= 0)]
        assert len(set(pages)) == len(pages) == memory.window_pages.used
        users = Counter(node for own in windows for node in own._owners.values())
        assert users == +Counter({node: node.window_users for node in nodes})

    def teardown(self):
        if not self.engine:
            return
        # The oldest request gets a token, or a chunk, in each round of three steps; and is read again at most once.
        allowed = sum(3 * (request.options.max_tokens + 8) for *_, request in self.asked if not request.finished)
        assert not all(self.engine.step() for _ in range(allowed + 3))
        for prompt, options, request in self.asked:
            reply = reply_of(request, len(request.pieces), request.error)
            assert request.finished
            assert request.error is None
            stops = [token in request.options.stop_tokens for token in reply.tokens]
            assert not any(stops[:-1])
            assert request.cancelled or stops[-1] or len(stops) == request.options.max_tokens
            check_reply(self.oracle, prompt, options, reply)
            self.seen.update(hits=reply.cached_tokens > 0, cancelled=request.finish_reason == "cancelled", replies=1)
        self.seen.update(preemptions=self.engine.statistics().preemptions, rounds=self.engine.statistics().rounds)
        self.every_entry_has_one_owner()
        self.memory.prefixes.clear()
        self.stack.close()
        assert self.memory.nbytes == 0


@pytest.mark.parametrize("name", MODELS)
def test_any_history_gives_the_replies_of_transformers(name):
    seen = Counter()
    rules = settings(
        max_examples=25,
        stateful_step_count=14,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Requests(name, seen), settings=rules)
    assert min(seen[kind] for kind in ("hits", "cancelled", "preemptions", "rounds")) >= 3, seen
