"""Inputs of the sampling ops: a case of each for every framework, and the hard ones for the kernels and the host."""

import numpy as np

from nybble import Weight
from nybble.ops.sample import sample_arguments
from nybble.ops.sampling import head_arguments, indexed_arguments, topk_arguments
from support import sampling
from support.cases import Case, joined
from support.experts import F16, F32, scattered
from support.frameworks import BF16, normal, product
from support.sampling import LAST_ID
from support.weights import random_weight

INF, NAN = np.inf, np.nan
ODD = np.float32([[0, NAN, -INF, -0.0, INF, 1e-42, -NAN, sampling.LOWEST, 0, INF, -1e-42, -INF], [NAN] * 12])
BAD_IDS = [-1, -7, 2**31 - 1, 2**31, 2**32 + 3, 3 - 2**32, 2**63 - 1, -(2**63)]


def integers(low, high, *shape, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def distinct(high, count, seed=0):
    return np.random.default_rng(seed).choice(high, count, replace=False).astype(np.int32)


def exponential(*shape, dtype=F32):
    return np.random.default_rng(5).exponential(1, shape).astype(dtype)


def tied_maxima(rows, width):
    values = normal(rows, width)
    values[:, distinct(width, 24)] = 9
    return values


# The arguments of check_topk.
RANKINGS = {
    "one": (normal(1, 1), 1),
    "best": (normal(2, 777, dtype=F32), 1),
    "shortlist": (normal(7, 64, dtype=F32), 20, distinct(248320, 7 * 64).reshape(7, 64).astype(np.int64)),
    "several-blocks": (normal(1, 20001, dtype=F16), 20),
    "longest": (normal(1, 1500), 512),
    "too-few": (normal(2, 5, dtype=F16), 33),
    "tied-maxima": (tied_maxima(2, 300), 20, distinct(10**6, 300)),
    "all-tied": (np.ones((1, 3000), F32), 40, np.arange(3000)[::-1]),
    "neighbours": ((np.float32(1).view(np.int32) + integers(0, 300, 1, 1100)).view(F32), 65),
    "odd-floats": (ODD, 13),
    "odd-floats-bf16": (ODD.astype(BF16), 10, np.arange(12, 0, -1)),
    "repeats": (integers(0, 3, 2, 200, dtype=F32), 50, integers(0, 4, 2, 200, seed=1)),
    "bad-ids": (np.float32([range(11), [-INF] * 11]), 5, np.array([LAST_ID, 5, 0, *BAD_IDS])),
    "no-valid-id": (normal(2, 3), 2, np.int32([[-1, 2**31 - 1, -5], [4, -1, -1]])),
    "strides": (scattered(normal(3, 99)), 7, scattered(integers(-9, 999, 3, 99))),
    "reversed": (normal(99, 3, dtype=F32).T[::-1, ::-1], 7),
    "no-rows": (normal(0, 9), 3),
    "no-columns": (normal(2, 0), 3),
}


def _draw(logits, top_k, **options):
    draw = {} if "seed" in options else {"noise": exponential(*logits.shape)}
    return {"logits": logits, "top_k": top_k, **draw, **options}


# The arguments of check_sample.
DRAWS = {
    "plain": _draw(2 * normal(3, 500), 20, top_p=0.95),
    "several-blocks": _draw(normal(1, 20001, dtype=F16), 20, temperature=0.7, noise=exponential(20001, dtype=F16)),
    "packed": _draw(
        normal(3, 80, dtype=F32),
        20,
        top_p=0.8,
        ids=integers(-(2**26), 2**28, 3, 80),
        noise=exponential(300),
        noise_index=integers(0, 300, 3, 80, dtype=np.int64),
    ),
    "longest": _draw(3 * normal(1, 700, dtype=F32), 512, top_p=0.9, temperature=1.5),
    "one-keeps-all": _draw(np.float32([[0, -20, -21, -22]]), 4),
    "first-alone": _draw(normal(2, 40), 1),
    "too-few": _draw(normal(3, 3), 8, ids=np.int32([[-1, -1, -1], [7, -1, 2], [-1, 0, -1]])),
    "at-the-threshold": _draw(np.zeros((3, 4), F32), 4, top_p=np.float32([0.5, 0.501, 1e-9])),
    "odd-floats": _draw(ODD, 12),
    "odd-finite-floats": _draw(np.where(ODD < INF, ODD, -INF), 12),
    "masked": _draw(np.float32([[-INF] * 4, [-INF, -INF, 3, -INF], [1, -INF, 1, -INF]]), 3),
    "masked-greedy": _draw(np.float32([[-INF] * 4, [0, 1, NAN, 2], [0, INF, 1, 2]]), 1, temperature=0.0),
    "nan-of-a-dropped-id": _draw(np.float32([[1, NAN, 2]]), 3, ids=np.int32([4, -1, 5])),
    "odd-top-p": _draw(normal(4, 9), 5, top_p=np.float32([0, -1, NAN, 7])),
    "each-row-its-own": _draw(
        normal(6, 40),
        9,
        top_p=scattered(np.linspace(0.3, 1, 6).astype(F16)),
        temperature=scattered(np.float32([0, -1, NAN, 1e-30, 0.5, 1e6]).astype(BF16)),
    ),
    "greedy": _draw(tied_maxima(2, 99), 20, temperature=0),
    "huge-logits": _draw(np.float32([[3e38, -3e38, 3e38, 1], [1e4, 1e4 + 1, -INF, 1e4 - 1]]), 4, temperature=0.25),
    "tied-scores": _draw(tied_maxima(1, 99), 20, noise=np.ones(99, F32), ids=distinct(999, 99)),
    "repeats": _draw(np.ones((3, 4), F32), 4, ids=np.int32([5, 5, 2, 2]), noise=1.5 - np.eye(4, dtype=F32)[:3]),
    "noise-out-of-range": _draw(
        np.float32([[9, 8, 0], [1, 3, 2], [9, 8, 0]]),
        3,
        noise=exponential(3, 4),
        noise_index=np.array([[4, -1, 0], [-1, 2**32, 4], [2**32 + 1, 3, 1 - 2**32]]),
    ),
    "short-noise": _draw(np.float32([[0, 1, 9]]), 3, noise=exponential(2)),
    "strides": _draw(
        scattered(normal(3, 33)),
        9,
        ids=scattered(distinct(999, 99).reshape(3, 33)),
        noise=scattered(exponential(3, 50)),
        noise_index=scattered(integers(0, 50, 3, 33)),
    ),
    "seed": _draw(normal(4, 300), 20, top_p=0.9, temperature=0.8, seed=7, positions=np.int32([0, 1, 519, 2**31 - 1])),
    "wide-seed": _draw(
        normal(4, 50, dtype=F16),
        50,
        temperature=np.float32([1, 2, 3, 0]),
        ids=LAST_ID - distinct(999, 50),
        seed=0xFEDCBA9887654321,
        positions=scattered(np.array([262143, 5, 5, 0])),
    ),
    "seed-and-huge-logits": _draw(np.float32([[1e9] * 9, [-INF] * 9] * 2), 9, seed=1, positions=np.arange(4)),
    "seed-and-no-candidate": _draw(normal(1, 2), 3, ids=np.int32([-1, -1]), seed=0, positions=np.int32([3])),
    "no-rows": _draw(normal(0, 9), 3),
    "no-columns": _draw(normal(2, 0), 3, seed=1, positions=np.int32([0, 1])),
}


def _exact_head(x, matrix, k, **options):
    return {"x": x.astype(BF16), "w": Weight.from_dense(matrix.astype(BF16)), "values": matrix, "k": k, **options}


def _with_rows(matrix, rows, value):
    matrix[rows] = value
    return matrix


_ONES, _SIGNED = np.ones((1, 24), F32), integers(-3, 4, 3, 24, dtype=F32, seed=1)

# The arguments of check_exact_head. Small integers are exact in every type, and tie often.
EXACT_HEADS = {
    "tied-maxima": _exact_head(_ONES, _with_rows(integers(-2, 3, 900, 24), distinct(900, 24), 3), 20, first_id=62080),
    "tied-best": _exact_head(_ONES, _with_rows(integers(-2, 3, 300, 24), [299, 170, 71, 70], 3), 1),
    "best-in-one-group": _exact_head(_ONES, _with_rows(integers(-2, 3, 300, 24), slice(64, 96), 3), 20),
    "padding-rows": _exact_head(_ONES, _with_rows(integers(-2, 3, 200, 24), slice(70, None), 9), 2, vocab_size=70),
    "all-negative": _exact_head(_ONES, _with_rows(integers(-3, 0, 67, 24), slice(64, None), -5), 1),
    "too-few": _exact_head(_SIGNED, integers(-3, 4, 40, 24), 20, vocab_size=5),
    "one-row": _exact_head(_SIGNED, integers(-3, 4, 1, 24), 1, first_id=LAST_ID),
    "longest": _exact_head(_SIGNED[:1], integers(-3, 4, 530, 24), 512),
    "nan-and-zero": _exact_head(_SIGNED * [[NAN], [1], [0]], integers(-3, 4, 130, 24), 3),
    "no-rows": _exact_head(_SIGNED[:0], integers(-3, 4, 40, 24), 3),
}


def _vectors(*lists):
    return tuple(np.array(ids, dtype) for ids, dtype in zip(lists, (np.int32, np.int64), strict=False))


def _random_steps(shard, *sizes):
    low, high = shard.start - 5, shard.stop + 5
    return [
        (integers(low, high, a, seed=2 * i), integers(low, high, b, dtype=np.int64, seed=2 * i + 1))
        for i, (a, b) in enumerate(sizes)
    ]


_SHARD = range(62080, 65080)

# The arguments of check_updates.
UPDATES = {
    "order": (4, [1], range(20), [_vectors([5, 1, 7], [3, 5]), _vectors([7]), _vectors([9, 8], [9]), _vectors([], [])]),
    "return-after-eviction": (3, [0], range(9), [_vectors([1, 2, 3]), _vectors([4, 5, 1, 6, 4])]),
    "filter": (5, [100, 109], range(100, 110), [_vectors([99, 100, 101, 109, 110, 1], [*BAD_IDS, 2**32 + 102, 108])]),
    "one-place": (1, [0], range(4), [_vectors([2, 3, 0]), _vectors([], [1, 1])]),
    "last-ids": (2, [LAST_ID - 1], range(LAST_ID - 2, LAST_ID + 1), [_vectors([LAST_ID, LAST_ID + 1, LAST_ID - 2])]),
    "many-repeats": (33, [3], range(50), _random_steps(range(50), (300, 5), (8, 20))),
    "usual": (512, _SHARD[::3], _SHARD, _random_steps(_SHARD, (400, 160), (8, 700), (8, 160))),
    "longest": (1024, _SHARD[::7], _SHARD, _random_steps(_SHARD, (2500, 1100), (1, 20))),
    "strides": (9, [3], range(50), [tuple(map(scattered, step)) for step in _random_steps(range(50), (7, 6))]),
}


def _merge(rows, k, base, tail, *, filled=None, levels=999):
    """`filled` places of the tail hold an id. With few `levels` the values tie."""
    tokens = distinct(10**6, base + tail)
    values = -np.sort(-integers(0, levels, rows, k, dtype=F32))
    indices = np.full((rows, k), -1, np.int32)
    for t in range(rows):
        indices[t, :base], values[t, base:] = distinct(base, min(base, k), seed=t), -INF
    tail_logits = integers(0, levels, rows, tail, dtype=F32, seed=1)
    ids = np.where(np.arange(tail) < (tail if filled is None else filled), tokens[base:], -1)
    return values, indices, np.sort(tokens[:base]), tail_logits, ids


# The arguments of check_merge.
MERGES = {
    "usual": _merge(3, 20, 999, 40),
    "ties": _merge(2, 20, 99, 512, filled=30, levels=3),
    "empty-tail": _merge(1, 20, 99, 64, filled=0),
    "too-few": _merge(2, 9, 3, 5, filled=2),
    "longest": _merge(1, 512, 999, 1024),
    "best": _merge(4, 1, 9, 1),
    "bad-indices": (np.float32([[9, 8, 7]]), np.int32([[2, -5, 1]]), np.int32([4, 6]), ODD[:1, 1:3], np.int32([1, 9])),
    "no-rows": _merge(0, 3, 9, 4),
}


def topk():
    values, ids = normal(5, 300), integers(-9, 999, 5, 300)
    return Case(*topk_arguments(values, 7, ids=ids), joined(*sampling.expected_topk(values, 7, ids)), joined)


def head_topk():
    x, matrix = integers(-3, 4, 5, 256, dtype=BF16), integers(-3, 4, 200, 256, dtype=BF16, seed=1)
    expected = sampling.expected_topk(product(x, matrix[:190]), 3, np.arange(7, 197))
    return Case(*head_arguments(x, Weight.from_dense(matrix), 3, vocab_size=190, first_id=7), joined(*expected), joined)


def indexed_logits():
    x, (w, values), ids = normal(5, 256), random_weight("gptq-act-order", 24, 256), integers(0, 36, 5, 9)
    expected = sampling.expected_indexed(x, values, ids, 7)
    return Case(*indexed_arguments(x, w, ids, first_id=7), expected, tolerance=1e-5)


def sample():
    logits, options = normal(5, 40), {"top_k": 7, "top_p": 0.9, "seed": 2**64 - 3, "positions": integers(0, 99, 5)}
    options["temperature"] = np.float32([0, 0.5, 1, 2, 3])
    expected = joined(*sampling.expected_sample(logits, **options))
    return Case(*sample_arguments(logits, **options), expected, joined, 1e-6)


def draft_update():
    shard, base_ids, tail = range(10, 40), [11, 12, 30], np.int32([13, 20, 25, -1, -1, -1, -1])
    visits = np.int32([20, 12, 39, 5]), np.int32([14, 40, 13, 15])
    expected = sampling.expected_tail(tail, visits, base_ids, shard)
    arrays = [sampling.mask_of(base_ids, shard), *visits, tail]
    return Case(arrays, (10,), joined(np.maximum(expected - 10, -1), expected), joined)


def draft_merge():
    return Case(list(MERGES["usual"]), (), joined(*sampling.expected_merge(*MERGES["usual"])), joined)


CASES = {case.__name__: case for case in (topk, head_topk, indexed_logits, sample, draft_update, draft_merge)}
