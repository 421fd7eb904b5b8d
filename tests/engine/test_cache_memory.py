"""Preemption, the prefix cache, and the memory that they share."""

import gc
from dataclasses import replace

import pytest

from nybble.engine import eager, graphs
from support.engine import CONFIGS, HYBRID, ONE_LAYER
from support.errors import refused
from support.models import random_tokens
from support.replies import check_reply, load
from support.scripted import dictate, is_idle

both_kinds = pytest.mark.parametrize("name", ["llama", HYBRID])


@pytest.fixture
def model():
    return load(ONE_LAYER)[0]


@both_kinds
def test_preempted_requests_go_on_where_they_were(where, name):
    memory = load(CONFIGS[name], where)[0]._backend.memory
    model, oracle = load(CONFIGS[name], where, cache_memory=2 * memory.bytes_for(64))
    prompts = [random_tokens(CONFIGS[name], 62, seed) for seed in range(2)]
    options = {"max_tokens": 6, "temperature": 1.0, "logprobs": 1}
    for i, reply in enumerate(model.generate_batch(prompts, seed=5, **options)):
        assert len(reply.tokens) == 6
        check_reply(oracle, prompts[i], options | {"seed": 5 + i}, reply, where)
    assert model._engine.statistics().preemptions >= 1


@both_kinds
def test_a_prefix_is_read_once(where, name):
    model, oracle = load(CONFIGS[name], where, prefix_cache=True)
    text, options = random_tokens(CONFIGS[name], 170), {"max_tokens": 2, "logprobs": 2}
    prompts = [text[:165], [*text, 1, 2], [*text[:70], 3], [*text[:66], 4, 5]]
    replies = [model.generate(prompt, **options) for prompt in prompts]
    # A hybrid needs a saved state. It has one near the end of each prompt, and where two prompts have parted.
    assert [reply.cached_tokens for reply in replies] == [0, 128, 0 if name == HYBRID else 64, 64]
    for prompt, reply in zip(prompts, replies, strict=True):
        check_reply(oracle, prompt, options, reply, where)


def test_a_step_saves_a_state_without_cutting_its_prompt_but_only_one():
    model = load(CONFIGS[HYBRID], prefix_cache=True)[0]
    steps = dictate(model, lambda _: 1)
    assert [cached(model, prompt) for prompt in ([1] * 170, [1] * 70 + [2] * 160, [1] * 65, [1] * 129)] == [
        0,
        0,
        64,
        128,
    ]
    assert steps == [[(0, 170)], [(0, 64)], [(64, 230)], [(64, 65)], [(128, 129)]]


def test_two_prompts_of_one_step_keep_one_copy_of_their_state(where):
    model, oracle = load(CONFIGS[HYBRID], where, prefix_cache=True)
    text, options = random_tokens(CONFIGS[HYBRID], 100), {"max_tokens": 2, "logprobs": 2}
    model.generate_batch([text, [3] * 5, text[:97]], **options)
    assert model._backend.states.used == 1
    reply = model.generate(text[:70], **options)
    assert reply.cached_tokens == 64
    check_reply(oracle, text[:70], options, reply, where)


def test_copies_of_a_prompt_evict_no_more_states_than_one_does():
    model = with_room_for(9, CONFIGS[HYBRID], states=7)
    model._engine._scheduler._chunk_tokens = 4096
    chats = [[token] * 100 for token in range(3)]
    for chat in chats:
        cached(model, chat)
    model.generate_batch([[5] * 100] * 3, max_tokens=1)
    assert [cached(model, chat) for chat in chats] == [64] * 3


def test_what_can_never_fit_is_refused_at_once(model):
    small, _ = load(ONE_LAYER, cache_memory=model._backend.memory.bytes_for(128))
    assert len(small.generate([1] * 100, max_tokens=29).tokens) == 29
    with refused("100 tokens and a reply of 30 need 120.0 KiB for their caches, but cache_memory is 80.0", MemoryError):
        small.stream([1] * 100, max_tokens=30)
    with refused("130 tokens and a reply of 70 need 160.0 KiB", MemoryError):
        small.stream([1] * 130, max_tokens=70)
    with refused("cache_memory, in bytes, is 0.9, but must be an integer", TypeError):
        load(ONE_LAYER, cache_memory=0.9)


def test_contexts_and_requests_share_the_limit(model):
    small, _ = load(ONE_LAYER, cache_memory=float(model._backend.memory.bytes_for(128)), prefix_cache=True)
    small.generate([1] * 100, max_tokens=1)
    context = small.context()
    context.prefill([2] * 100)  # at the cost of the prefix cache
    with refused("cache_memory is 80.0 KiB, and has no room for a request of 1 tokens", MemoryError):
        small.generate([1], max_tokens=1)
    with refused("no room for a context", MemoryError):
        context.prefill([2] * 100)
    del context
    gc.collect()  # the tracebacks above refer to it
    assert small.generate([1] * 100, max_tokens=1).cached_tokens == 0


def test_salts_keep_prefixes_apart():
    model, _ = load(ONE_LAYER, prefix_cache=True)

    def cached(salt):
        options = model._options({"max_tokens": 1})
        (request,) = model._as_completed([model._request([1] * 70, {}, replace(options, cache_salt=salt))])
        return request.cached_tokens

    assert [cached(salt) for salt in "abab"] == [0, 0, 64, 64]


def cached(model, prompt):
    return model.generate(prompt, max_tokens=1).cached_tokens


def with_room_for(pages, config=ONE_LAYER, states=1):
    backend = load(config)[0]._backend
    limit = pages * backend.pages.entry_bytes + states * backend.states.entry_bytes
    return load(config, prefix_cache=True, cache_memory=limit)[0]


def test_a_page_is_found_only_after_the_same_pages():
    model, oracle = load(CONFIGS["llama"], prefix_cache=True)
    a, b, shared, other = (random_tokens(CONFIGS["llama"], 64, seed) for seed in range(4))
    assert [cached(model, [*first, *second, 1]) for first, second in ((a, shared), (b, other))] == [0, 0]
    reply = model.generate(prompt := [*b, *shared, 1], max_tokens=1, logprobs=1)
    assert reply.cached_tokens == 64
    check_reply(oracle, prompt, {"logprobs": 1}, reply)


def test_the_least_recently_used_goes_first_and_from_its_end():
    model = with_room_for(6)
    a, b, c = ([token] * 129 for token in (1, 2, 3))
    assert [cached(model, prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 128, 0, 128, 64]


def test_the_least_recently_used_state_goes_first():
    model = with_room_for(4, CONFIGS[HYBRID], states=3)
    a, b, c = ([token] * 100 for token in (1, 2, 3))
    assert [cached(model, prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 64, 0, 64, 0]


def test_a_request_that_fits_gets_past_what_the_prefix_cache_has_left_behind():
    model = with_room_for(16, CONFIGS[HYBRID])
    model.generate_batch([[1] * 5, [2] * 500], max_tokens=1)
    assert len(model.generate([3] * 1000, max_tokens=2).tokens) == 2


def test_without_a_limit_the_caches_take_half_of_what_is_free(monkeypatch):
    model, _ = load(ONE_LAYER, prefix_cache=True)
    pages, sizes = model._backend.pages, []
    monkeypatch.setattr(eager.memory, "available", lambda: 20 * pages.entry_bytes - pages.nbytes)
    dictate(model, lambda _: sizes.append(pages.nbytes // pages.entry_bytes) or 1)
    for i in range(12):
        model.generate_batch([[i, j] * 65 for j in range(1 + i % 2 * 5)], max_tokens=2)
        assert is_idle(model)
    assert max(sizes) == 10
    assert len(model.generate([7] * 900, max_tokens=2).tokens) == 2  # which could not run otherwise
    assert is_idle(model)
    assert (max(sizes), pages.nbytes) == (15, 0)


def test_the_prefix_cache_gives_way_to_activations(device, monkeypatch):
    model, _ = load(ONE_LAYER, "cuda", prefix_cache=True)
    context = model.context(64)  # so that the cached page lies at the pool's end
    cached(model, [1] * 70)
    del context
    backend, capture = model._backend, graphs.Graphs._capture

    def capture_if_there_is_room(*arguments):
        if backend.memory.prefixes.evictable_bytes:
            raise MemoryError
        return capture(*arguments)

    monkeypatch.setattr(graphs.Graphs, "_capture", capture_if_there_is_room)
    assert len(model.generate([2] * 20, max_tokens=1).tokens) == 1


def test_the_youngest_is_preempted_and_keeps_its_place_in_the_queue():
    model = with_room_for(2)
    dictate(model, lambda _: 1)
    requests = [model._request([token] * 60, {"max_tokens": 10}) for token in (2, 3, 4)]
    assert list(model._as_completed(requests)) == requests
    assert model._engine.statistics()[3:6] == (1, 180, 0)  # a prompt is counted once
