"""`sample` from the whole vocabulary, with penalties, masks and log-probabilities, as its callers meet it."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import nybble
from nybble.dispatch import call
from support import draws, sampling
from support.cases_sampling import integers
from support.errors import refused
from support.experts import F32
from support.frameworks import ALL, JAX, TORCH, in_each, normal


@pytest.mark.parametrize("case", draws.DRAWS)
def test_draw(case):
    options = draws.DRAWS[case]
    draws.assert_draws(nybble.sample(**options), draws.expected_draws(**options))


@pytest.mark.parametrize("name", ["history", "prompt_lengths", "bias", "mask", "seed", "top_k", "top_p", "min_p"])
def test_each_option_of_a_full_call_decides_some_token(name):
    options = draws.everything(200, 70, top_k=integers(1, 30, 200), min_p=0.1)
    neutral = {"history": options["history"][:, -2:], "prompt_lengths": None, "seed": 0, "top_p": 1, "min_p": 0}
    tokens = draws.check_draws(call, **options)[0]
    assert (nybble.sample(**options | {name: neutral.get(name)})[0] != tokens).any()


def test_logprobs_are_the_log_softmax_of_torch():
    options = draws.everything(6, 301, logprobs=5)
    tokens, _, _, ids, logprobs = nybble.sample(**options)
    expected = torch.tensor(options["logits"]).double().log_softmax(1)
    assert ids.tolist() == np.c_[tokens, expected.topk(5).indices].tolist()
    np.testing.assert_allclose(logprobs, np.take_along_axis(expected.numpy(), ids, 1), atol=1e-5)


def test_the_logits_stay_as_they_came():
    options = draws.everything(6, 70)
    before = options["logits"].copy()
    nybble.sample(**options)
    np.testing.assert_array_equal(options["logits"], before)


def test_frequencies():
    sampling.check_frequencies(call, top_k=np.full(6000, 5), seed=np.arange(6000), positions=np.full(6000, 9))


def check_in(framework, function, rows, **more):
    """`function` takes the arrays, and has the numbers already."""
    options = draws.everything(rows, 70, top_k=integers(0, 30, rows), **more)
    results = function(**{name: framework.put(x) for name, x in options.items() if isinstance(x, np.ndarray)})
    draws.assert_draws([*map(framework.get, results)], draws.expected_draws(**options))


with_numbers = partial(nybble.sample, presence_penalty=-0.3, top_p=0.9, min_p=0.02)


@in_each(ALL)
def test_in_each_framework(framework):
    check_in(framework, with_numbers, 5)


@in_each(JAX)
def test_under_jit(framework):
    check_in(framework, jax.jit(partial(with_numbers, logprobs=2)), 5, logprobs=2)


@in_each(TORCH)
def test_one_compiled_graph_serves_all_numbers_of_rows(framework):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(partial(with_numbers, logprobs=2), fullgraph=True, backend=counter)
    for rows in (5, 7, 12):
        check_in(framework, compiled, rows, logprobs=2)
    assert counter.frame_count == 2  # torch first tries fixed sizes


_ROWS, _HISTORY = integers(0, 9, 3), {"history": integers(0, 9, 3, 4)}


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"top_k": 0}, ValueError, "top_k is 0, but must be from 1 to 512"),
        ({"top_k": _ROWS[1:]}, ValueError, "top_k has shape"),
        ({"top_k": normal(3)}, TypeError, "top_k is bfloat16"),
        ({"ids": integers(0, 9, 40)}, ValueError, "got ids, which needs a number for top_k"),
        ({"ids": integers(0, 9, 40), "top_k": 3, "logprobs": 1}, ValueError, "need logits whose columns are the ids"),
        ({"min_p": 1.5}, ValueError, "min_p is 1.5"),
        ({"min_p": normal(2)}, ValueError, "min_p has shape"),
        ({"seed": _ROWS[1:]}, ValueError, "seed has shape"),
        ({"seed": normal(3)}, TypeError, "seed is bfloat16"),
        ({"repetition_penalty": 1.1}, ValueError, "no history"),
        ({"frequency_penalty": normal(3)}, ValueError, "no history"),
        ({"prompt_lengths": _ROWS}, ValueError, "no history"),
        ({"history": _ROWS}, ValueError, "history has shape"),
        ({"history": normal(3, 4)}, TypeError, "history is bfloat16"),
        (_HISTORY | {"prompt_lengths": _ROWS[1:]}, ValueError, "prompt_lengths has shape"),
        (_HISTORY | {"repetition_penalty": 0}, ValueError, "repetition_penalty is 0"),
        (_HISTORY | {"presence_penalty": np.nan}, ValueError, "presence_penalty is nan"),
        ({"bias": normal(39)}, ValueError, "bias has shape"),
        ({"bias": {3: 1.0}}, TypeError, "bias: got a dict"),
        ({"mask": integers(0, 9, 3, 1)}, ValueError, "mask has shape"),
        ({"mask": integers(0, 9, 3, 2, dtype=np.int64)}, TypeError, "mask is int64, but must be int32"),
        ({"logprobs": 513}, ValueError, "logprobs is 513"),
        ({"logprobs": True}, TypeError, "logprobs is True"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_bad_input(change, kind, message):
    with refused(message, kind):
        nybble.sample(**draws.seeded(normal(3, 40, dtype=F32)) | change)
