import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import nybble
from nybble._checks import NonFiniteLogitsError
from support.errors import refused
from support.models import TINY, arrays_of, oracle_logits, random_model, random_tokens, relative_error

CONFIG = TINY["qwen3_5-ratio2"]
VOCAB = CONFIG["vocab_size"]
PROMPT = random_tokens(CONFIG, 9)


@pytest.fixture(scope="module")
def oracle():
    return random_model(CONFIG)


@pytest.fixture(scope="module")
def model(oracle):
    return nybble.Model.from_arrays(CONFIG, arrays_of(oracle), device="cpu")


@pytest.fixture
def context(model):
    context = model.context(64)
    context.prefill(PROMPT)
    return context


@pytest.mark.parametrize("penalty", [1.0, 1.8])
def test_greedy_decode_is_that_of_transformers(oracle, context, penalty):
    expected = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False, repetition_penalty=penalty)
    assert PROMPT + context.decode(20, repetition_penalty=penalty) == expected[0].tolist()
    assert len(context) == len(PROMPT) + 20


def test_a_seed_gives_the_same_tokens_however_the_calls_are_cut(context):
    options = {"temperature": 1.5, "top_k": 50, "top_p": 0.95, "seed": 7}
    whole = context.copy().decode(12, **options)
    assert context.copy().decode(12, **options | {"seed": 8}) != whole
    assert context.decode(5, **options) + context.decode(7, **options) == whole


def test_no_seed_means_a_fresh_one(context):
    assert context.copy().decode(16, temperature=5) != context.copy().decode(16, temperature=5)


@pytest.mark.parametrize("options", [{"temperature": 1e-300}, {"temperature": 1, "top_p": 1e-300}])
def test_vanishing_options_are_greedy(context, options):
    assert context.copy().decode(5, **options) == context.decode(5)


@pytest.mark.parametrize("at", [0, 3])
def test_decode_ends_with_the_stop_token(oracle, context, at):
    free = context.copy().decode(8)
    assert free[at] not in free[:at]
    assert context.decode(8, stop_tokens={free[at]}) == free[: at + 1]
    assert relative_error(context.step(1), oracle_logits(oracle, [*PROMPT, *free[: at + 1], 1])[-1]) < 1e-3


def test_stop_tokens_default_to_those_of_the_model(oracle, context):
    free = context.decode(4)
    stopping = nybble.Model.from_arrays(CONFIG | {"eos_token_id": free[1]}, arrays_of(oracle), device="cpu").context()
    stopping.prefill(PROMPT)
    assert stopping.copy().decode(4) == free[:2]
    assert stopping.decode(4, stop_tokens=()) == free


def test_capacity(model):
    context = model.context(64)
    with refused("65 tokens.*capacity is 64"):
        context.prefill([1] * 65)
    with refused("context is empty"):
        context.decode(1)
    context.prefill([1] * 60)
    assert context.decode(0) == []
    assert len(context.decode(10)) == 4
    assert context.decode(10) == []
    with refused("capacity is 64"):
        context.step(1)
    context.reset()
    context.prefill([1] * 64)
    assert len(context) == 64


@pytest.mark.parametrize("second", [PROMPT[:1], PROMPT[:4], [3, 1, 4]])
def test_nothing_survives_a_reset(model, context, second):
    context.reset()
    assert len(context) == 0
    np.testing.assert_array_equal(context.prefill(second), model.context(100).prefill(second))


@pytest.mark.parametrize("duplicate", [nybble.Context.copy, copy.copy, copy.deepcopy])
def test_copies_are_independent(oracle, context, duplicate):
    twin = duplicate(context)
    twin.prefill([1, 2])
    context.prefill([3, 4, 5])
    assert relative_error(twin.step(6), oracle_logits(oracle, [*PROMPT, 1, 2, 6])[-1]) < 1e-3


def test_logits_belong_to_the_caller(context):
    logits = context.step(1)
    best = logits.argmax()
    logits[:] = -logits
    assert context.decode(1) == [best]


@pytest.mark.parametrize(
    ("make", "kind"), [(list, np.ndarray), (np.uint16, np.ndarray), (torch.tensor, torch.Tensor), (tuple, np.ndarray)]
)
def test_logits_are_of_the_kind_of_the_tokens(model, make, kind):
    context, tokens = model.context(), make(PROMPT)
    results = context.prefill(tokens), context.prefill(tokens, all_logits=True), context.step(tokens[0])
    assert [tuple(logits.shape) for logits in results] == [(VOCAB,), (len(PROMPT), VOCAB), (VOCAB,)]
    assert all(isinstance(logits, kind) and str(logits.dtype).endswith("float32") for logits in results)


def test_non_finite_logits_are_an_error_until_a_reset(oracle):
    arrays = {name: array.clone() for name, array in arrays_of(oracle).items()}
    arrays["model.embed_tokens.weight"][0] = math.nan
    model = nybble.Model.from_arrays(CONFIG, arrays, device="cpu")
    context = model.context()
    for call in (lambda: context.prefill([*PROMPT, 0] * 2), lambda: context.step(1), lambda: context.decode(1)):
        with refused("NaN", NonFiniteLogitsError):
            call()
    with refused("NaN", NonFiniteLogitsError):
        model.generate([0])
    context.reset()
    assert relative_error(context.prefill(PROMPT), oracle_logits(oracle, PROMPT)[-1]) < 1e-3


def test_threads_take_turns(oracle, context):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(context.step, [5] * 40))
    assert relative_error(context.step(1), oracle_logits(oracle, [*PROMPT, *[5] * 40, 1])[-1]) < 1e-3


@pytest.mark.parametrize(
    ("method", "argument", "options", "kind", "message"),
    [
        ("prefill", [], {}, ValueError, "tokens is empty"),
        ("prefill", np.array([]), {}, ValueError, "tokens is empty"),
        ("prefill", [1, VOCAB], {}, ValueError, rf"tokens\[1\] is {VOCAB}.*0 to {VOCAB - 1}"),
        ("prefill", np.array([-1]), {}, ValueError, r"tokens\[0\] is -1"),
        ("prefill", [2**70], {}, ValueError, r"tokens\[0\]"),
        ("prefill", [1] * 56, {}, ValueError, "capacity"),
        ("prefill", torch.ones(1, 3, dtype=torch.long), {}, ValueError, r"shape \[1, 3\]"),
        ("prefill", torch.ones(3), {}, TypeError, "dtype float32"),
        ("prefill", [1.0], {}, TypeError, "integer"),
        ("prefill", [True], {}, TypeError, "integer"),
        ("prefill", [[1, 2]], {}, TypeError, "integer"),
        ("prefill", {1, 2}, {}, TypeError, "sequence of token ids"),
        ("prefill", "text", {}, TypeError, "sequence of token ids"),
        ("prefill", b"text", {}, TypeError, "sequence of token ids"),
        ("prefill", 3, {}, TypeError, "sequence of token ids"),
        ("step", VOCAB, {}, ValueError, "token is"),
        ("step", np.arange(2), {}, TypeError, "token is"),
        ("decode", -1, {}, ValueError, "n is -1"),
        ("decode", 1.5, {}, TypeError, "n is 1.5"),
        ("decode", 1, {"temperature": -0.1}, ValueError, "temperature"),
        ("decode", 1, {"temperature": math.nan}, ValueError, "temperature"),
        ("decode", 1, {"temperature": math.inf}, ValueError, "temperature"),
        ("decode", 1, {"temperature": "1"}, TypeError, "temperature"),
        ("decode", 1, {"top_k": 0}, ValueError, "top_k"),
        ("decode", 1, {"top_k": 2.0}, TypeError, "top_k"),
        ("decode", 1, {"top_p": 0}, ValueError, "top_p"),
        ("decode", 1, {"top_p": 1.01}, ValueError, "top_p"),
        ("decode", 1, {"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ("decode", 1, {"seed": -1}, ValueError, "seed"),
        ("decode", 1, {"seed": 2**64}, ValueError, "seed"),
        ("decode", 1, {"stop_tokens": [VOCAB]}, ValueError, "stop_tokens"),
        ("decode", 1, {"stop_tokens": 2}, TypeError, "stop_tokens"),
    ],
)
def test_bad_arguments_change_nothing(context, method, argument, options, kind, message):
    untouched = context.copy()
    with refused(message, kind):
        getattr(context, method)(argument, **options)
    assert len(context) == len(PROMPT)
    np.testing.assert_array_equal(context.step(1), untouched.step(1))
