"""Many requests at once, as a caller sees them. The CPU and the GPU run the same scheduler."""

import gc
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import torch
import transformers

import nybble
from nybble._checks import NonFiniteLogitsError
from nybble.engine import draws, graphs
from nybble.engine.scheduler import MOST_RUNNING
from nybble.megakernel.launch import Megakernel
from support.checkpoints import IM_END, write_tokenizer
from support.engine import CONFIGS, HYBRID, ONE_LAYER
from support.errors import refused
from support.models import oracle_logits, random_model, random_tokens
from support.replies import SteppedEngine, check_reply, load, run_together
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


@pytest.mark.parametrize("name", ["llama", HYBRID, "all-experts"])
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
    options = {"max_tokens": 3, "logprobs": 8, "logit_bias": {9: np.float32("-inf")}, "temperature": 1.0, "seed": 0}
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
    assert launches == [11]  # it draws the first token too, and the last needs no step of its own

    model._backend.decoder.most_steps = 4
    assert model.generate(prompt, max_tokens=12, **options).tokens == expected
    stop = expected[6]
    assert model.generate(prompt, stop_tokens=[stop], **options).tokens == expected[: expected.index(stop) + 1]


def test_a_newcomer_ends_the_megakernels_launch(device, launches):
    where, config = "cuda", CONFIGS[HYBRID]
    model, oracle = load(config, where, speculate=None)
    prompts, options = [random_tokens(config, 6, seed) for seed in range(2)], {"temperature": 1.0, "seed": 1}
    long = model.stream(prompts[0], max_tokens=60000, **options)
    long._request.wait(3)
    short = model.generate(prompts[1], max_tokens=3)
    long._request.wait(len(long._request.pieces) + 4)
    long.close()
    assert is_idle(model)
    assert [steps for steps in launches if steps > 2][:2] == [1024, 1023]  # before the newcomer, and after it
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
        (["y" * (2**20 + 1)], {}, ValueError, "more than 1,048,576 characters, which cannot fit"),
        ([[{"role": "user", "content": "y" * 2**19}] * 3], {}, ValueError, "more than 1,048,576 characters"),
        ([[{"role": "user", "content": [{"text": "y" * 2**19}] * 3}]], {}, ValueError, "more than 1,048,576"),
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
    with small._backend.memory.busy():
        for step in range(60):
            engine.submit([long] if step == 10 else [small._request([2] * 30, {"max_tokens": 6})])
            engine.step()
    assert long.finish_reason == "length"


@pytest.mark.parametrize(("decoding", "together"), [(2, 1), (16, 2), (100, 8)])
def test_prompts_that_trickle_into_a_large_batch_are_read_together(model, decoding, together):
    """One comes with each step of decoding. Each ends with its first token, and the first is not held back."""

    def next_token(tokens):
        if tokens[0] == 2 and 5 <= len(tokens) < 30:
            model._engine.submit([model._request([3] * 9, {"max_tokens": 1})])
        return 1

    steps = dictate(model, next_token)
    model.generate_batch([[2]] + [[1]] * (decoding - 1), max_tokens=50, stop_tokens=())
    reads = [len(step) for step in steps if step[0] == (0, 9)]
    assert reads[:-1] == [1] + [together] * (len(reads) - 2)
    assert sum(reads) == 25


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


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {3: 50.0}},
        {"presence_penalty": -50.0},
        {"frequency_penalty": -50.0},
        {"min_p": 1.0, "temperature": 100.0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_lone_request_gets_the_options_that_the_megakernel_lacks(device, launches, options):
    model, oracle = load(ONE_LAYER, "cuda")
    reply = model.generate([1, 2], max_tokens=4, **options)
    check_reply(oracle, [1, 2], {} if "min_p" in options else options, reply, "cuda")  # which leaves only the best
    assert launches == [1, 1, 1]


@pytest.mark.parametrize("options", [{}, {"logprobs": 1}], ids=["in one launch", "a launch for each token"])
def test_nan_ends_a_lone_request_and_no_later_one(device, options):
    def poison(arrays):
        arrays["model.embed_tokens.weight"][second] = torch.nan

    clean, oracle = load(ONE_LAYER, "cuda")
    first, second = clean.generate([1, 2], max_tokens=2).tokens
    model, _ = load(ONE_LAYER, "cuda", poison)
    with pytest.raises(NonFiniteLogitsError), (stream := model.stream([1, 2], max_tokens=9, **options)):
        list(stream)
    assert stream.reply.tokens == [first, second]
    check_reply(oracle, [5], options, model.generate([5], max_tokens=3, **options), "cuda")


def test_a_lone_request_crosses_pages_a_launch_at_a_time(device):
    (model, oracle), options = load(CONFIGS[HYBRID], "cuda"), {"logprobs": 2, "temperature": 1.0, "seed": 0}
    prompt, _other = random_tokens(CONFIGS[HYBRID], 61), model.context(64)  # which has the first page and slot
    check_reply(oracle, prompt, options, model.generate(prompt, max_tokens=7, **options), "cuda")


def test_a_schema_holds_alone_and_in_a_batch(where, tmp_path):
    folder, schema = (
        write_tokenizer(tmp_path),
        {"type": "array", "items": {"enum": [7, "x"]}, "minItems": 2, "maxItems": 2},
    )
    model, _ = load(ONE_LAYER | {"eos_token_id": IM_END}, where, tokenizer=folder)
    options = {"json_schema": schema, "temperature": 5.0, "seed": 0}
    for reply in (model.generate("a", stop_tokens=(), **options), *model.generate_batch(["a", "b", "c"], **options)):
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema)


def test_a_longer_neighbour_adds_nothing_to_the_penalties(model):
    options = {"max_tokens": 1, "logit_bias": {0: 40.0}, "presence_penalty": 1000.0}
    assert [reply.tokens for reply in model.generate_batch([[1, 1], [2] * 9], **options)] == [[0], [0]]


def test_tokens_on_the_device_follow_their_rows_as_others_leave_and_join():
    model, oracle = load(ONE_LAYER)
    model._backend.runs_ahead, options = True, [{}, {}, {}, {"logprobs": 0}, {"logprobs": 0}, {}]
    engine = SteppedEngine(model._backend, None, False)
    requests = [model._request([i + 1], {"max_tokens": 9, **own}) for i, own in enumerate(options)]
    late = model._request([9], {"max_tokens": 4})
    engine.submit(requests)
    engine.step(), engine.step()
    requests[1].cancel()  # which leaves a gap among the drawn tokens
    engine.step()
    engine.submit([late]), engine._read_mail(), engine._scheduler.decoding()
    running = engine._scheduler.running
    for request in (requests[2], requests[5]):  # a row whose token the host has comes between two of the others
        running[request] = running.pop(request)
    while engine.step():
        pass
    for request in (*requests, late):
        reply = nybble.Reply("", request.reply_tokens(0, 9), "stop")
        check_reply(oracle, request.tokens[:1].tolist(), {}, reply)


def test_steps_keep_to_their_size_and_sample_in_few_groups(model, monkeypatch):
    steps, calls = dictate(model, lambda _: 1), []
    monkeypatch.setattr(draws, "sample", lambda *a, **k: calls.append(len(a[0])) or nybble.sample(*a, **k))
    run_together(model, [([1] * 100, {"max_tokens": 9, "logprobs": [None, 0][i % 2]}) for i in range(8)])
    assert max(sum(end - start for start, end in step) for step in steps) == 300
    assert len(calls) <= 2 * len(steps)


def test_prompts_are_scored_together():
    def poison(arrays):
        arrays["model.embed_tokens.weight"][9] = torch.nan

    model, oracle = load(ONE_LAYER, change=poison)
    asked = [([10 + i] * 99 + [5], {"max_tokens": 1, "prompt_logprobs": i % 3}) for i in range(8)]
    steps, forward = [], model._backend.forward
    model._backend.forward = lambda *arguments: steps.append(arguments[1]) or forward(*arguments)
    for (prompt, options), reply in zip(asked, run_together(model, asked), strict=True):
        check_reply(oracle, prompt, options, reply)
    assert sum(steps) == 3
    with pytest.raises(NonFiniteLogitsError), (stream := model.stream([1, 9, 2], prompt_logprobs=0)):
        list(stream)
    assert stream.reply.prompt_logprobs == [None]
