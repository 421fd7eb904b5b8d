"""The public sampling functions: the host against oracles, each framework, and bad input."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import nybble
from nybble.dispatch import call
from support import sampling
from support.cases_sampling import BAD_IDS, DRAWS, EXACT_HEADS, RANKINGS, exponential, integers
from support.errors import refused
from support.experts import F16, F32, random_stack, scattered
from support.frameworks import BF16, JAX, TORCH, WRITABLE, in_each, normal, product
from support.weights import random_weight

W, VALUES = random_weight("nvfp4", 100, 64)
X, LOGITS, NOISE, IDS = normal(3, 64), normal(3, 9), exponential(3, 9), integers(0, 9, 3, 9)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize("case", RANKINGS)
def test_topk(case):
    sampling.check_topk(call, *RANKINGS[case])


def test_the_order_of_odd_floats():
    values, ids = nybble.topk(np.float32([[np.nan, -0.0, -np.inf, 0, np.inf, -0.0]]), 7)
    assert ids.tolist() == [[4, 1, 3, 5, 2, 0, -1]]
    assert values.tolist() == [[np.inf, 0, 0, 0, -np.inf, -np.inf, -np.inf]]


@pytest.mark.parametrize("case", EXACT_HEADS)
def test_head_topk_of_exact_logits(case):
    sampling.check_exact_head(call, **EXACT_HEADS[case])


@pytest.mark.parametrize(("name", "dtype"), [("fp16", BF16), ("gptq-act-order", F16), ("Q4_K", F32)], ids=str)
def test_nothing_is_rounded(name, dtype):
    (w, values), x = random_weight(name, 77, 256), scattered(normal(7, 256, dtype=dtype))
    sampling.check_head(call, sampling.EXACT, x, w, values, 20, vocab_size=70, first_id=1000)
    sampling.check_indexed(call, x, w, values, integers(0, 90, 7, 11), first_id=5)
    sampling.check_indexed(call, x, w, values, np.array([4, 5, 81, 82, *BAD_IDS]), first_id=5)
    sampling.check_indexed(call, x, values.astype(F32), values, np.array([4, 5, 81, 82, *BAD_IDS]), first_id=5)


def test_equal_rows_tie_wherever_they_are():
    w, x = nybble.Weight.from_dense(normal(1, 333, dtype=F32).repeat(39, 0)), normal(7, 333, dtype=F32, seed=1)
    values, ids = nybble.head_topk(x, w, 39)
    assert (ids == np.arange(39)).all()
    assert (values == nybble.indexed_logits(x, w, np.int32([38]))).all()


@pytest.mark.parametrize("case", DRAWS)
def test_sample(case):
    options = DRAWS[case]
    sampling.assert_drawn(nybble.sample(**options), sampling.expected_sample(**options))


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.5])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (20, 0.95), (20, 1e-6), (301, 0.5), (400, 1.0)])
def test_probabilities_are_those_of_transformers(temperature, top_k, top_p):
    logits, noise = 2 * normal(8, 301, dtype=F32), exponential(8, 301)
    scores = torch.tensor(logits).double()
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    expected = scores.softmax(1).numpy()
    tokens, ids, probabilities = nybble.sample(logits, top_k=top_k, top_p=top_p, temperature=temperature, noise=noise)
    dense = np.zeros((8, 302))
    np.put_along_axis(dense, ids, probabilities, 1)
    np.testing.assert_allclose(dense[:, :-1], expected, rtol=1e-5, atol=1e-30)
    assert tokens.tolist() == (expected / noise).argmax(1).tolist()


def test_a_top_p_of_one_keeps_what_the_sum_loses():
    probabilities = nybble.sample(np.float32([[0, -50, -60]]), top_k=3, noise=NOISE[0])[2]
    np.testing.assert_allclose(probabilities, np.exp([[0, -50, -60]]), rtol=1e-6)


def test_a_shortlist_draws_what_the_whole_vocabulary_draws():
    logits, options = normal(60, 301, dtype=F32), {"top_k": 40, "top_p": 0.9, "temperature": 0.8, "seed": 2**63 + 5}
    tokens = nybble.sample(logits, positions=np.arange(60), **options)[0]
    whole = nybble.sample(logits, positions=np.arange(60), **options | {"top_k": np.full(60, 40)})[0]
    assert tokens.tolist() == whole.tolist()
    assert (tokens != logits.argmax(1)).mean() > 0.5


def test_frequencies():
    sampling.check_frequencies(call, noise=exponential(6000, 6))
    sampling.check_frequencies(call, seed=3, positions=np.arange(6000))


@pytest.mark.parametrize("temperature", [0, -2.5, np.nan, -1e300, np.float32(0)])
def test_temperatures_that_are_greedy(temperature):
    tokens, _, probabilities = nybble.sample(LOGITS, top_k=2, temperature=temperature, noise=NOISE)
    assert (tokens.tolist(), probabilities.tolist()) == (LOGITS.argmax(1).tolist(), [[1, 0]] * 3)


def pipeline(x, w, temperature, positions):
    shortlist = nybble.head_topk(x, w, 30, first_id=7)[1]
    values, ids = nybble.topk(nybble.indexed_logits(x, w, shortlist, first_id=7), 9, ids=shortlist)
    return nybble.sample(values, top_k=5, top_p=0.9, temperature=temperature, ids=ids, seed=2**63, positions=positions)


def check_pipeline(framework, function, tokens):
    x, temperature, positions = normal(tokens, 64), np.linspace(0, 2, tokens, dtype=F32), integers(0, 99, tokens)
    results = function(framework.put(x), framework.weight(W), *framework.put_all([temperature, positions]))
    options = {"temperature": temperature, "ids": np.arange(7, 107), "seed": 2**63, "positions": positions}
    expected = sampling.expected_sample(product(x, VALUES), top_k=5, top_p=0.9, **options)
    sampling.assert_equal(map(framework.get, results[:2]), expected[:2])
    np.testing.assert_allclose(framework.get(results[2]), expected[2], atol=1e-5)


@in_each(["numpy", *TORCH, *JAX, "cupy"])
def test_every_op_in_every_framework(framework):
    check_pipeline(framework, pipeline, 9)


@in_each(JAX)
def test_jit(framework):
    check_pipeline(framework, jax.jit(pipeline), 9)


@in_each(TORCH)
def test_one_compiled_graph_serves_all_numbers_of_tokens(framework):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(pipeline, fullgraph=True, backend=counter)
    for tokens in (5, 7, 11, 40):
        check_pipeline(framework, compiled, tokens)
    assert counter.frame_count == 2  # torch first tries fixed sizes


@in_each(WRITABLE)
def test_out(framework):
    x, logits, noise, ids = framework.put_all([X, LOGITS, NOISE, IDS])
    w, stream = framework.weight(W), {"stream": framework.stream} if hasattr(framework, "stream") else {}
    drawn = sampling.expected_sample(LOGITS, top_k=4, noise=NOISE)[0]
    for op, expected in [
        (partial(nybble.topk, logits, 4), sampling.expected_topk(LOGITS, 4)[0]),
        (partial(nybble.head_topk, x, w, 4), sampling.expected_topk(product(X, VALUES), 4)[0]),
        (partial(nybble.indexed_logits, x, w, ids), sampling.expected_indexed(X, VALUES, IDS).astype(F32)),
        (partial(nybble.sample, logits, top_k=4, noise=noise), drawn),
    ]:
        out = framework.put(np.full_like(expected, -99))
        result = op(out=out, **stream)
        assert (result[0] if isinstance(result, tuple) else result) is out
        np.testing.assert_allclose(framework.get(out), expected, atol=sampling.EXACT)


_VALID = {
    nybble.topk: {"values": LOGITS, "k": 2},
    nybble.head_topk: {"x": X, "w": W, "k": 2},
    nybble.indexed_logits: {"x": X, "w": W, "ids": IDS},
    nybble.sample: {"logits": LOGITS, "top_k": 2, "noise": NOISE},
}
_SEEDED = {"noise": None, "seed": 1, "positions": IDS[:, 0]}


@pytest.mark.parametrize(
    ("op", "change", "kind", "message"),
    [
        (nybble.topk, {"k": 0}, ValueError, "topk: k is 0, but must be from 1 to 512"),
        (nybble.topk, {"k": 513}, ValueError, "k is 513"),
        (nybble.topk, {"k": 2.0}, TypeError, "k is 2.0"),
        (nybble.topk, {"values": [[1.0]]}, TypeError, "values: got a list"),
        (nybble.topk, {"values": LOGITS[0]}, ValueError, "values has shape"),
        (nybble.topk, {"values": IDS}, TypeError, "values is int32"),
        (nybble.topk, {"ids": IDS[:, 1:]}, ValueError, "ids has shape"),
        (nybble.topk, {"ids": IDS[0, 1:]}, ValueError, "ids has shape"),
        (nybble.topk, {"ids": NOISE}, TypeError, "ids is float32"),
        (nybble.head_topk, {"w": VALUES}, TypeError, "w is a ndarray, but must be a Weight"),
        (nybble.head_topk, {"w": random_stack("nvfp4", 2, 8, 64)[0]}, ValueError, r"w has shape \(2, 8, 64\)"),
        (nybble.head_topk, {"x": X[:, 1:]}, ValueError, "x has shape"),
        (nybble.head_topk, {"x": X[0]}, ValueError, "x has shape"),
        (nybble.head_topk, {"x": X.astype(int)}, TypeError, "x is int64"),
        (nybble.head_topk, {"vocab_size": 101}, ValueError, "vocab_size is 101, but must be from 1 to 100"),
        (nybble.head_topk, {"first_id": -1}, ValueError, "first_id is -1"),
        (nybble.head_topk, {"first_id": 2**31 - 100}, ValueError, "first_id is 2147483548"),
        (nybble.indexed_logits, {"w": [[1.0]]}, TypeError, "w: got a list"),
        (nybble.indexed_logits, {"w": NOISE[0]}, ValueError, "but must be one matrix"),
        (nybble.indexed_logits, {"w": np.zeros((9, 64), np.int32)}, TypeError, "w is int32"),
        (nybble.indexed_logits, {"ids": [1]}, TypeError, "ids: got a list"),
        (nybble.indexed_logits, {"ids": IDS[1:]}, ValueError, "ids has shape"),
        (nybble.indexed_logits, {"ids": NOISE}, TypeError, "ids is float32"),
        (nybble.indexed_logits, {"x": X[:, 1:]}, ValueError, "x has shape"),
        (nybble.sample, {"top_k": None}, ValueError, "got noise, which needs a number for top_k"),
        (nybble.sample, {"top_k": 513}, ValueError, "top_k is 513"),
        (nybble.sample, {"top_p": 0}, ValueError, "top_p is 0, but must be above 0 and at most 1"),
        (nybble.sample, {"top_p": np.nan}, ValueError, "top_p is nan"),
        (nybble.sample, {"top_p": [1, 1, 1]}, TypeError, r"top_p is \[1, 1, 1\], but must be a number or an array"),
        (nybble.sample, {"top_p": NOISE[0]}, ValueError, "top_p has shape"),
        (nybble.sample, {"temperature": np.inf}, ValueError, "temperature is inf"),
        (nybble.sample, {"temperature": True}, TypeError, "temperature is True"),
        (nybble.sample, {"temperature": IDS[:, 0]}, TypeError, "temperature is int32"),
        (nybble.sample, {"noise": None}, ValueError, "neither noise nor seed"),
        (nybble.sample, {"seed": 1}, ValueError, "both noise and seed"),
        (nybble.sample, {"noise": NOISE[1:]}, ValueError, "noise has shape"),
        (nybble.sample, {"noise_index": IDS[:, 1:]}, ValueError, "noise_index has shape"),
        (nybble.sample, {"positions": IDS[:, 0]}, ValueError, "positions without a seed"),
        (nybble.sample, _SEEDED | {"positions": None}, ValueError, "a seed without positions"),
        (nybble.sample, _SEEDED | {"positions": IDS[0]}, ValueError, "positions has shape"),
        (nybble.sample, _SEEDED | {"noise_index": IDS}, ValueError, "noise_index with a seed"),
        (nybble.sample, _SEEDED | {"seed": 2**64}, ValueError, "seed is 18446744073709551616"),
    ],
    ids=lambda value: getattr(value, "__name__", None) if not isinstance(value, dict) else "-".join(value),
)
def test_bad_input(op, change, kind, message):
    with refused(message, kind):
        op(**_VALID[op] | change)
