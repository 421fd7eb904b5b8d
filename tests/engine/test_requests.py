"""Many requests at once, as a caller sees them. The CPU and the GPU run the same scheduler."""

import gc
import multiprocessing
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import nybble
from nybble.engine import graphs
from nybble.engine.scheduler import MOST_RUNNING
from nybble.megakernel.launch import Megakernel
from support.command_line import write_chat_model
from support.engine import CONFIGS, HYBRID, ONE_LAYER
from support.errors import refused
from support.models import arrays_of, oracle_logits, random_model, random_tokens
from support.replies import SteppedEngine, check_reply
from support.scripted import dictate, is_idle

MIXED = [
    (70, {"max_tokens": 5}),
    (3, {"max_tokens": 6, "temperature": 0.9, "seed": 2**64 - 1}),
    (62, {"max_tokens": 4, "temperature": 1.4, "seed": 1, "logprobs": 3}),
    (1, {"max_tokens": 7, "repetition_penalty": 1.4, "frequency_penalty": 2.0}),
    (9, {"max_tokens": 2, "logit_bias": {4: 2.5}, "prompt_logprobs": 2}),
    (5, {"max_tokens": 3, "presence_penalty": -3.0}),
]


both_kinds = pytest.mark.parametrize("name", ["llama", HYBRID])


def load(config, device="cpu", change=lambda arrays: None, **options):
    """The model, and its oracle."""
    oracle = random_model(config)
    change(arrays := {name: array.clone() for name, array in arrays_of(oracle).items()})
    return nybble.Model.from_arrays(config, arrays, device=device, **options), oracle


def run_together(model, asked):
    requests = [model._request(prompt, options) for prompt, options in asked]
    streams = [nybble.Stream(request) for request in requests]
    model._engine.submit(requests)
    for stream in streams:
        list(stream)
    return [stream.reply for stream in streams]


@both_kinds
def test_each_request_has_its_own_options(where, name):
    model, oracle = load(CONFIGS[name], where)
    asked = [(random_tokens(CONFIGS[name], length, seed), options) for seed, (length, options) in enumerate(MIXED)]
    for (prompt, options), reply in zip(asked, run_together(model, asked), strict=True):
        assert (len(reply.tokens), reply.prompt_tokens) == (options["max_tokens"], len(prompt))
        check_reply(oracle, prompt, options, reply, where)
    assert is_idle(model)


@both_kinds
def test_what_a_neighbour_says_changes_no_bit(where, name):
    def poison(arrays):
        embedding = next(key for key in arrays if "embed_tokens" in key)
        arrays["lm_head.weight"] = arrays.get("lm_head.weight", arrays[embedding]).clone()
        arrays[embedding][9] = torch.nan

    model, _ = load(CONFIGS[name], where, poison)
    options = {"max_tokens": 3, "logprobs": 8, "logit_bias": {9: float("-inf")}, "temperature": 1.0, "seed": 0}
    own = [11, 12, 13, 14, 15]
    first, second = (model.generate_batch([[a] * 7, own, [b] * 4], **options) for a, b in ((1, 2), (3, 4)))
    assert first[1] == second[1]
    assert first[0].logprobs != second[0].logprobs

    # A neighbour that fails leaves the batch, so only the first step has the same shape.
    beside_nan = model.generate_batch([[9] * 7, own, [2] * 4], **options)
    assert [reply.finish_reason for reply in beside_nan] == ["error", "length", "length"]
    assert "NaN" in beside_nan[0].error
    assert beside_nan[1].logprobs[0] == first[1].logprobs[0]
    assert model.generate_batch([[1] * 7, own, [2] * 4], **options) == first  # in the pages that held NaN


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


@pytest.fixture
def launches(monkeypatch):
    """The number of steps that each launch of the megakernel was asked for."""
    steps, launch = [], Megakernel.launch
    monkeypatch.setattr(
        Megakernel, "launch", lambda self, fields: steps.append(fields["steps"]) or launch(self, fields)
    )
    return steps


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_k": 9, "repetition_penalty": 1.3, "seed": 2**63}])
def test_a_lone_request_runs_in_the_megakernel_as_a_context_does(device, launches, options):
    model, _ = load(CONFIGS[HYBRID], "cuda")
    prompt, context = random_tokens(CONFIGS[HYBRID], 58), model.context(80)
    context.prefill(prompt)
    expected = context.decode(12, **options)
    launches.clear()
    assert model.generate(prompt, max_tokens=12, **options).tokens == expected
    assert launches == [1, 10]  # the first token is drawn after the prefill, and the last needs no step of its own

    model._backend.lone_decoder.most_steps = 4
    assert model.generate(prompt, max_tokens=12, **options).tokens == expected
    stop = expected[6]
    assert model.generate(prompt, stop_tokens=[stop], **options).tokens == expected[: expected.index(stop) + 1]


def test_a_newcomer_ends_the_megakernels_launch(device, launches):
    where, config = "cuda", CONFIGS[HYBRID]
    model, oracle = load(config, where)
    prompts, options = [random_tokens(config, 6, seed) for seed in range(2)], {"temperature": 1.0, "seed": 1}
    long = model.stream(prompts[0], max_tokens=60000, **options)
    long._request.wait(3)
    short = model.generate(prompts[1], max_tokens=3)
    long._request.wait(len(long._request.pieces) + 4)
    long.close()
    assert is_idle(model)
    assert launches[:4] == [1, 1023, 1, 1023]  # before the newcomer, and after it
    check_reply(oracle, prompts[1], {}, short, where)
    tokens = long._request.reply_tokens(0, 2000)
    check_reply(oracle, prompts[0], options, nybble.Reply("", tokens, "stop"), where)


def test_batches_of_many_sizes_share_few_graphs():
    sizes = [graphs._rounded_up(size, 8) for size in range(5, MOST_RUNNING + 1)]
    assert len(set(sizes)) == 16
    assert all(size <= padded < size + max(size / 4, 8) for size, padded in enumerate(sizes, 5))


@pytest.fixture
def model():
    return load(ONE_LAYER)[0]


def test_min_p_keeps_what_transformers_keeps(model):
    prompt, oracle = [3, 1, 4], random_model(ONE_LAYER)
    scores = torch.tensor(oracle_logits(oracle, prompt)[-1:]) / 1.5
    kept = transformers.MinPLogitsWarper(0.3)(None, scores).isfinite()[0].nonzero()[:, 0].tolist()
    replies = model.generate_batch([prompt] * 400, max_tokens=1, temperature=1.5, min_p=0.3, seed=0)
    assert 1 < len(kept) < 30
    assert sorted({reply.tokens[0] for reply in replies}) == kept


def test_prompt_i_has_seed_plus_i(model):
    prompts, options = np.array([[1, 2, 3]] * 3), {"max_tokens": 5, "temperature": 2.0}
    replies = model.generate_batch(prompts, seed=2**64 - 2, **options)
    assert replies == [model.generate([1, 2, 3], seed=seed, **options) for seed in (2**64 - 2, 2**64 - 1, 0)]
    assert len({tuple(reply.tokens) for reply in model.generate_batch(prompts, **options)}) == 3
    assert model.generate_batch([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ("Hi", {}, TypeError, "must be a list of prompts"),
        ([[1], []], {}, ValueError, r"prompts\[1\]: prompt is empty"),
        ([[1], [1, 999]], {}, ValueError, r"prompts\[1\]: prompt\[1\] is 999"),
        ([1, 2], {}, TypeError, r"prompts\[0\]: prompt is 1"),
        ([[1]], {"max_new_tokens": 1}, TypeError, "'max_new_tokens' is no option"),
        ([[1]], {"logit_bias": {999: 1}}, ValueError, "a key of logit_bias is 999"),
        ([[1]], {"logit_bias": {1: float("nan")}}, ValueError, r"logit_bias\[1\] is nan"),
        ([[1]], {"logit_bias": [1]}, TypeError, "must map token ids to numbers"),
        ([[1]], {"logprobs": True}, TypeError, "logprobs is True, but must be an integer"),
        ([[1]], {"prompt_logprobs": 264}, ValueError, "prompt_logprobs is 264, but must be from 0 to 263"),
        ([[1]], {"min_p": 1.5}, ValueError, "min_p is 1.5"),
        ([[1]], {"presence_penalty": float("inf")}, ValueError, "presence_penalty is inf"),
        ([[1]], {"stop_tokens": [-1]}, ValueError, r"stop_tokens\[0\] is -1"),
        ([[1]], {"json_schema": {}}, ValueError, "json_schema needs a tokenizer"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(model, prompts, options, error, message):
    steps = dictate(model, lambda _: 1)
    with refused(message, error):
        model.generate_batch(prompts, **options)
    assert not steps


def test_a_request_that_bans_every_token_fails_alone(model):
    banned = dict.fromkeys(range(ONE_LAYER["vocab_size"]), float("-inf"))
    other = model.stream([1], max_tokens=30)
    with refused("no token can be drawn", RuntimeError):
        model.generate([1], logit_bias=banned)
    assert (list(other), len(other.reply.tokens)) == ([], 30)


def test_what_can_never_fit_is_refused_at_once(model):
    small, _ = load(ONE_LAYER, cache_memory=model._backend.memory.bytes_for(128))
    assert len(small.generate([1] * 100, max_tokens=29).tokens) == 29
    with refused("100 tokens and a reply of 30 need 120.0 KiB for their caches, but cache_memory is 80.0", MemoryError):
        small.stream([1] * 100, max_tokens=30)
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


def test_threads_share_the_batch(model):
    """No step ends until all eight have asked."""
    asked = threading.Barrier(8, action=lambda: go.set())
    go = threading.Event()
    steps = dictate(model, lambda tokens: go.wait() and tokens[0])

    def ask(token):
        stream = model.stream([token], max_tokens=20)
        asked.wait()
        return list(stream), stream.reply.tokens

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [([], [token] * 20) for token in range(8)]
    assert len(steps) <= 21


def test_a_reader_that_stops_holds_up_nobody(model):
    small, _ = load(ONE_LAYER, cache_memory=model._backend.memory.bytes_for(64))  # one request at a time
    unread = small.stream([1], max_tokens=10)
    expected = small.generate([1], max_tokens=10)
    assert (list(unread), unread.reply) == ([], expected)


@pytest.mark.parametrize("is_reading", [True, False], ids=["a long prompt", "a long reply"])
def test_a_short_request_passes(model, is_reading):
    steps, engine = dictate(model, lambda _: 1), SteppedEngine(model._backend, None, False)
    ahead = [model._request([1] * (9000 if is_reading else 9), {"max_tokens": 9000}) for _ in range(3)]
    engine.submit(ahead)
    for _ in range(5):
        engine.step()
    engine.submit([short := model._request([2] * 20, {"max_tokens": 8})])
    steps.clear()
    while not short.pieces:
        engine.step()
    assert steps == [[(0, 20)]]
    while not short.finished:
        engine.step()
    assert len(steps) <= 1 + 2 * 7
    assert len(steps) > 8 if is_reading else len(steps[-1]) == 4


def test_a_stream_of_short_requests_starves_no_long_one(model):
    small, _ = load(ONE_LAYER, cache_memory=model._backend.memory.bytes_for(1024))
    dictate(small, lambda _: 1)
    engine, long = SteppedEngine(small._backend, None, False), small._request([1] * 1000, {"max_tokens": 5})
    with small._backend.memory.busy(0):
        for step in range(60):
            engine.submit([long] if step == 10 else [small._request([2] * 30, {"max_tokens": 6})])
            engine.step()
    assert long.finish_reason == "length"


def test_a_long_queue_costs_in_proportion(model):
    """The work is counted in calls of Python functions."""

    def cost(count):
        calls = [0]

        def profile(*_):
            calls[0] += 1

        gc.collect()
        tracemalloc.start()
        threading.setprofile(profile)
        try:
            replies = model.generate_batch([[i % 200] for i in range(count)], max_tokens=2)
            assert [reply.tokens for reply in replies] == [[i % 200] * 2 for i in range(count)]
            return np.array([calls[0], tracemalloc.get_traced_memory()[1]])
        finally:
            threading.setprofile(None)
            tracemalloc.stop()
            assert is_idle(model)

    steps = dictate(model, lambda tokens: tokens[0])
    assert (cost(10_000) < 11 * cost(1000)).all()
    assert max(map(len, steps)) == MOST_RUNNING


def test_a_cancelled_prompt_is_not_read_to_the_end_of_its_chunk(monkeypatch):
    model, _ = load(CONFIGS["llama3"])
    request, layer = model._request([1] * 300, {}), type(model._architecture.layers[0])
    calls, forward = [], layer.__call__
    monkeypatch.setattr(layer, "__call__", lambda *arguments: (calls.append(request.cancel()), forward(*arguments)))
    assert list(model._as_completed([request])) == [request]
    assert (len(calls), request.finish_reason) == (1, "cancelled")
    assert is_idle(model)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_generates(model):
    expected, results = model.generate([1, 2], max_tokens=3), multiprocessing.get_context("fork").SimpleQueue()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: results.put(model.generate([1, 2], max_tokens=3))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert results.get() == expected


def test_a_program_may_end_in_the_middle_of_a_reply(tmp_path):
    program = "import nybble, sys; stream = nybble.load(sys.argv[1], device='cpu').stream('Hi', max_tokens=60000)"
    command = [sys.executable, "-c", f"{program}; next(stream)", write_chat_model(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
