"""Calls that all ranks make, each with its inputs and an oracle in float64. Nothing here imports a framework."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

BF16, F16, F32 = FLOATS = tuple(map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32)))
MAX_BYTES = 2 << 20  # the default


class Step(NamedTuple):
    method: str
    arguments: list  # for each rank, the positional ones
    options: list  # and the keywords
    outputs: list  # and arrays like its outputs, without the residual
    check: Callable  # (rank, the outputs and the residual, whether the sums were nybble's own)

    def __str__(self):
        shapes = [f"{y.dtype}{list(y.shape)}" for y in self.outputs[0]]
        return f"{self.method} to {shapes}, codec {self.options[0].get('codec')}"


def mapped(function, tree):
    """Applies a function to the arrays in nested tuples and dicts."""
    if isinstance(tree, dict):
        return {name: mapped(function, value) for name, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(mapped(function, value) for value in tree)
    return function(tree) if isinstance(tree, np.ndarray) else tree


def normal(seed, shape, dtype):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, F32)).astype(dtype)


def eps_of(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def ordered_sum(xs):
    total = np.zeros(xs[0].shape, F32)
    for x in xs:
        total += x.astype(F32)
    return total.astype(xs[0].dtype)


def assert_within(y, expected, bound):
    assert y.shape == expected.shape
    wrong = np.flatnonzero(~(np.abs(y.astype(float) - expected) <= bound + 1e-7))
    assert not wrong.size, f"{wrong.size} wrong from {wrong[0]}: {y.flat[wrong[0]]} for {expected.flat[wrong[0]]}"


def block_peaks(x):
    blocks = np.pad(np.abs(x).ravel(), (0, -x.size % 32)).reshape(-1, 32)
    return np.repeat(blocks.max(1), 32)[: x.size].reshape(x.shape)


def all_reduce(ranks, shape, dtype, *, addend=False, codec=None):
    arguments = [tuple(normal([rank, i], shape, dtype) for i in range(1 + addend)) for rank in range(ranks)]
    parts = np.array([np.sum(arrays, 0, dtype=float) for arrays in arguments])
    total, magnitude = parts.sum(0), np.abs(parts).sum(0)

    def check(rank, results, is_ours):
        (y,) = results
        assert y.dtype == dtype
        if not is_ours or ranks == 1 or not codec:
            assert_within(y, total, eps_of(dtype) * magnitude * (1 if is_ours and dtype != F32 else ranks))
            assert not is_ours or np.array_equal(y, ordered_sum([ordered_sum(arrays) for arrays in arguments]))
            return
        largest = 2 ** (int(codec[3:]) - 1) - 1
        steps = np.array([block_peaks(part) for part in parts]) / largest
        first = steps.sum(0) / 2
        assert_within(y, total, first + block_peaks(np.abs(total) + first) / largest / 2 + eps_of(dtype) * magnitude)
        if y.size > 500:  # rounding to the nearest step has a variance of a twelfth of its square
            assert 0.8 < np.sum((y.astype(float) - total) ** 2) / np.sum(steps**2 / 12) < 2.8

    return Step("all_reduce", arguments, [{"codec": codec}] * ranks, [[np.empty(shape, dtype)]] * ranks, check)


def extremes(ranks, codec):
    """An infinity spoils its own block and keeps its sign, if any. Zeros beside a subnormal peak stay zeros."""
    x = np.zeros(96, F32)
    x[0], x[32], x[64] = np.inf, 1e-40, 1

    def check(rank, results, is_ours):
        (y,) = results
        assert not y[0] < np.inf
        assert not y[33:64].any()
        assert abs(y[64] - ranks) < 1e-5

    return Step("all_reduce", [(x,)] * ranks, [{"codec": codec}] * ranks, [[np.empty_like(x)]] * ranks, check)


def normed(x, weight, offset, eps):
    x = x.astype(float)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * (1 if weight is None else offset + weight.astype(float))


def all_reduce_norm(ranks, shape, dtype, *, residual_dtype=F32, has_weight=True):
    xs, before = [normal(rank, shape, dtype) for rank in range(ranks)], normal(100, shape, residual_dtype)
    weight, offset = (normal(101, shape[-1:], dtype), 1.0) if has_weight else (None, 0.0)
    terms = np.array([*xs, before], float)

    def check(rank, results, is_ours):
        y, residual = results
        assert (y.dtype, residual.dtype) == (dtype, residual_dtype)
        assert_within(residual, terms.sum(0), (ranks * eps_of(dtype) + eps_of(residual_dtype)) * np.abs(terms).sum(0))
        stored = (ordered_sum(xs).astype(F32) + before.astype(F32)).astype(residual_dtype)
        assert not is_ours or np.array_equal(residual, stored)
        expected = normed(residual, weight, offset, 0.01)
        assert_within(y, expected, (eps_of(dtype) + 1e-5) * np.abs(expected))

    options = {"residual": before, "eps": 0.01, "offset": offset}
    return Step("all_reduce_norm", [(x, weight) for x in xs], [options] * ranks, [xs[:1]] * ranks, check)


def sharded_rms_norm(ranks, rows, widths, dtype, *, has_weight=True):
    """Later ranks have more columns, and larger values. The two parts of a pair are views of one array."""
    xs, weights, offset = [], [], 0.5 * has_weight
    for rank in range(ranks):
        own = np.array(widths) + 8 * rank
        whole = ((1 + rank) * normal(rank, (*rows, own.sum() + 8), F32)).astype(dtype)
        xs.append(tuple(np.split(whole, own.cumsum(), -1)[:-1]))
        weights.append(tuple(normal([rank, i], n, dtype) for i, n in enumerate(own)))

    def check(rank, results, is_ours):
        assert len(results) == len(widths)
        for i, y in enumerate(results):
            parts, weight = [x[i] for x in xs], np.concatenate([w[i] for w in weights]) if has_weight else None
            whole = normed(np.concatenate(parts, -1), weight, offset, 0.01)
            expected = np.split(whole, np.cumsum([part.shape[-1] for part in parts]), -1)[rank]
            assert y.dtype == dtype
            assert_within(y, expected, (eps_of(dtype) + 1e-5) * np.abs(expected))

    def unwrapped(parts):
        return parts if len(widths) == 2 else parts[0]

    arguments = [(unwrapped(x), unwrapped(w) if has_weight else None) for x, w in zip(xs, weights, strict=True)]
    return Step("sharded_rms_norm", arguments, [{"eps": 0.01, "offset": offset}] * ranks, xs, check)


def all_gather(ranks, shape, dtype, axis):
    """Any bits, with many words of all ones."""
    xs = []
    for rank in range(ranks):
        rng, size = np.random.default_rng(rank), int(np.prod(shape)) * np.dtype(dtype).itemsize
        words = rng.integers(0, 2**32, size // 4 + 1, np.uint32)
        words[rng.random(words.size) < 0.3] = 2**32 - 1
        xs.append(words.view(np.uint8)[:size].view(dtype).reshape(shape))
    expected = np.concatenate(xs, axis)

    def check(rank, results, is_ours):
        (y,) = results
        assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
        assert np.array_equal(y.view(np.uint8), expected.view(np.uint8))

    return Step("all_gather", [(x,) for x in xs], [{"axis": axis}] * ranks, [[expected]] * ranks, check)


def all_argmax(ranks, rows, dtype, id_dtype):
    """Few distinct values, for many ties. Each rank's arrays are columns of wider ones."""
    rng = np.random.default_rng(rows)
    values = rng.choice([np.nan, -np.inf, -2.5, -0.0, 0.0, 1.0, np.inf], (ranks, rows, 2)).astype(dtype)
    ids = rng.integers(0, np.iinfo(id_dtype).max, (ranks, rows, 3), id_dtype)
    ids[rng.random(ids.shape) < 0.2] = -3
    ids[:, 3:4] = -1

    def winner(values, ids):
        ranked = [(v != v, -v if v == v else 0, i) for v, i in zip(values, ids, strict=True) if i >= 0]
        return min(ranked)[2] if ranked else -1

    def check(rank, results, is_ours):
        (y,) = results
        assert y.dtype == id_dtype
        assert y.tolist() == list(map(winner, values[..., 0].T.astype(float).tolist(), ids[..., 0].T.tolist()))

    arguments = [(v[:, 0], i[:, 0]) for v, i in zip(values, ids, strict=True)]
    return Step("all_argmax", arguments, [{}] * ranks, [[ids[0, :, 0]]] * ranks, check)


def one_of_each(ranks):
    return [
        all_reduce(ranks, (3, 341), BF16, addend=True),
        all_reduce_norm(ranks, (3, 520), BF16),
        sharded_rms_norm(ranks, (5,), (64, 16), F16),
        all_gather(ranks, (3, 40), np.int32, -1),
        all_argmax(ranks, 40, F32, np.int32),
    ]


def small(ranks):
    steps = [*one_of_each(ranks), extremes(ranks, "int6")]
    for dtype in FLOATS:
        steps += [all_reduce(ranks, shape, dtype, addend=shape == (77,)) for shape in [(), (0, 4), (77,), (2, 1024)]]
        steps += [all_reduce(ranks, (1001,), dtype, addend=bits == 6, codec=f"int{bits}") for bits in (8, 6, 4)]
        steps += [
            all_reduce_norm(ranks, (2, 2, 77), dtype, residual_dtype=dtype, has_weight=False),
            all_reduce_norm(ranks, (1, 5120), dtype),
            sharded_rms_norm(ranks, (2, 3), (301,), dtype, has_weight=dtype != F16),
            sharded_rms_norm(ranks, (1,), (768, 5), dtype, has_weight=dtype == F16),
            all_argmax(ranks, 300, dtype, np.int64),
        ]
    gathered = [((7,), np.uint8, 0), ((3, 5, 3), F16, 1), ((4, 8), BF16, 0), ((2, 3), np.int64, -1), ((0, 3), F32, 1)]
    steps += [all_gather(ranks, *arguments) for arguments in gathered]
    return [*steps, all_reduce_norm(ranks, (0, 64), BF16), all_argmax(ranks, 0, F32, np.int32)]


def large(ranks):
    """From 3 ranks on, the kernels take two hops for these sums. The first is small but for that."""
    count = (540 << 10) // max(ranks, 3) + 3
    return [
        all_reduce(ranks, (count // 2,), BF16, addend=True),
        all_reduce(ranks, (count // 4,), F32),
        *(all_reduce(ranks, (count * 8 // (bits + 1),), F16, codec=f"int{bits}") for bits in (8, 6, 4)),
        all_reduce_norm(ranks, (count // 8200 + 1, 4100), F16),
        all_reduce_norm(ranks, (count // 1000 + 1, 250), F32, residual_dtype=BF16),
        sharded_rms_norm(ranks, (333,), (768, 128), BF16),
        all_gather(ranks, (3, 30_001), F16, 1),
    ]


def largest(ranks, max_bytes, beyond=0):
    """For each op, the most that fits, or so many rows or elements more."""
    return [
        all_reduce(ranks, (max_bytes // 2 + beyond,), F16, addend=True),
        all_reduce(ranks, (max_bytes // 4 + beyond,), F32, codec="int8"),
        all_reduce(ranks, (max_bytes // 2 + beyond,), BF16, codec="int8"),
        all_reduce_norm(ranks, (max_bytes // 256 + beyond, 121), BF16),
        sharded_rms_norm(ranks, (max_bytes // 8 // ranks + beyond,), (3,), BF16),
        sharded_rms_norm(ranks, (max_bytes // 16 // ranks + beyond,), (3, 2), F16),
        all_gather(ranks, (max_bytes // ranks + beyond,), np.uint8, 0),
        all_argmax(ranks, max_bytes // 16 // ranks + beyond, F32, np.int64),
    ]


def check(step, rank, results, is_ours=True):
    try:
        step.check(rank, results, is_ours)
    except AssertionError as error:
        error.add_note(f"on rank {rank}, in {step}")
        raise


def shared_bits(step, results):
    """What must be the same on all ranks."""
    return b"" if step.method == "sharded_rms_norm" else b"".join(y.tobytes() for y in results)


def run_in_framework(communicator, step, put, get, *, with_out=False):
    """One rank's results."""
    rank = communicator.rank
    arguments, options = mapped(put, (step.arguments[rank], step.options[rank]))
    outs = tuple(put(np.full(y.shape, 99, y.dtype)) for y in step.outputs[rank]) if with_out else ()
    results = getattr(communicator, step.method)(*arguments, **options, out=outs[0] if len(outs) == 1 else outs or None)
    results = results if isinstance(results, tuple) else (results,)
    assert all(result is out for result, out in zip(results, outs, strict=False))
    return [get(result) for result in results]
