"""Oracles for rankings, draws and draft vocabularies in plain Python, and checks of an op against them.

A check takes `run`, which is (name, arrays, integers) -> results, so that it serves the kernels and the host alike.
"""

import heapq
import math
from collections import OrderedDict
from itertools import accumulate

import numpy as np

from nybble.ops.sample import sample_arguments
from nybble.ops.sampling import head_arguments, indexed_arguments, topk_arguments
from support.frameworks import product

LOWEST, LAST_ID = float(np.finfo(np.float32).min), 2**31 - 2
EXACT, LINEAR = 2e-5, 5e-3  # of a row's typical logit: float32 sums, and `linear`


def each_row(array, rows):
    return np.broadcast_to(array, (rows, array.shape[-1])).tolist()


def for_each_row(value, rows):
    return np.broadcast_to(np.float32(value), rows).tolist()


def integer_for_each_row(value, rows):
    return [value] * rows if isinstance(value, int) else value.tolist()


def ranked(values, ids, k):
    """The columns of the best entries of two lists."""
    valid = (column for column, token in enumerate(ids) if 0 <= token <= LAST_ID)
    return heapq.nsmallest(k, valid, lambda c: (1, 0, ids[c]) if math.isnan(values[c]) else (0, -values[c], ids[c]))


def expected_topk(values, k, ids=None, labels=None):
    """Values and ids, and the entries' `labels` if they have any."""
    rows, columns = values.shape
    ids = each_row(np.arange(columns) if ids is None else ids, rows)
    best, (best_ids, best_labels) = np.full((rows, k), -np.inf, np.float32), np.full((2, rows, k), -1, np.int32)
    for t, row in enumerate(values.astype(float).tolist()):
        for place, column in enumerate(ranked(row, ids[t], k)):
            best[t, place], best_ids[t, place] = -np.inf if math.isnan(row[column]) else row[column], ids[t][column]
            best_labels[t, place] = -1 if labels is None else labels[t][column]
    return (best, best_ids) if labels is None else (best, best_ids, best_labels)


def expected_indexed(x, values, ids, first_id=0):
    y = np.zeros((len(x), ids.shape[-1]))
    for t, row in enumerate(each_row(ids, len(x))):
        inside = [c for c, token in enumerate(row) if 0 <= token - first_id < len(values)]
        y[t, inside] = product(x[t], values[[row[c] - first_id for c in inside]])
    return y


def splitmix64(seed, index):
    z = (seed + 0x9E3779B97F4A7C15 * (index + 1)) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def gumbel(seed, position, token):
    return -math.log(-math.log1p(-((splitmix64(splitmix64(seed, position), token) >> 32) + 0.5) / 2**32))


def likely_enough(values, min_p, temperature):
    """The values, which come best first, that min-p keeps."""
    if not (min_p > 0 and temperature > 0):
        return values
    ratios = [math.exp((value - values[0]) / temperature) for value in values]
    assert not any(0 < abs(ratio / min_p - 1) < 1e-5 for ratio in ratios), "float32 could cut this case elsewhere"
    return [value for value, ratio in zip(values, ratios, strict=True) if ratio >= min(min_p, 1)]


def distribution(values, top_p, temperature):
    """The probabilities of the values that stay, which come best first."""
    if not temperature > 0:
        return [1.0]
    weights = [math.exp((value - values[0]) / temperature) for value in values]
    if not top_p >= 1:
        total = sum(weights)
        before = [mass / total for mass in accumulate(weights[:-1])]
        assert not any(0 < abs(mass - top_p) < 5e-6 for mass in before), "float32 could cut this case elsewhere"
        weights = weights[: 1 + sum(mass < top_p for mass in before)]
    total = sum(weights)
    return [weight / total for weight in weights]


def winner(scores):
    best = max(scores)
    assert not any(0 < best - score < 1e-4 * abs(best) for score in scores), "float32 could pick another winner"
    return scores.index(best)


def expected_sample(
    logits,
    *,
    top_k,
    top_p=1.0,
    min_p=0.0,
    temperature=1.0,
    ids=None,
    noise=None,
    noise_index=None,
    seed=None,
    positions=None,
):
    rows, width = logits.shape
    ids, index = (each_row(np.arange(width) if array is None else array, rows) for array in (ids, noise_index))
    top_p, min_p, temperature = (for_each_row(value, rows) for value in (top_p, min_p, temperature))
    seeds = integer_for_each_row(0 if seed is None else seed, rows)
    tokens, best_ids = np.full(rows, -1, np.int32), np.full((rows, top_k), -1, np.int32)
    probabilities = np.zeros((rows, top_k))
    for t, row in enumerate(logits.astype(float).tolist()):
        row = [math.inf if math.isnan(value) else value for value in row]
        columns = ranked(row, ids[t], top_k)
        best_ids[t, : len(columns)] = [ids[t][c] for c in columns]
        unmasked = [row[c] for c in columns if row[c] != -math.inf]
        if not unmasked or math.inf in unmasked:
            continue
        kept = distribution(likely_enough(unmasked, min_p[t], temperature[t]), top_p[t], temperature[t])
        probabilities[t, : len(kept)] = kept
        if len(kept) == 1:
            scores = [0]
        elif noise is None:
            gaps = [(row[c] - row[columns[0]], ids[t][c]) for c in columns[: len(kept)]]
            scores = [gap + temperature[t] * gumbel(seeds[t], int(positions[t]), token) for gap, token in gaps]
        else:
            table, places = noise[t] if noise.ndim == 2 else noise, [index[t][c] for c in columns]
            scores = [p / float(table[i]) if 0 <= i < len(table) else 0 for p, i in zip(kept, places, strict=False)]
        tokens[t] = best_ids[t, winner(scores)]
    return tokens, best_ids, probabilities


def expected_tail(tail, visits, base_ids, shard):
    """`shard` is the range of the head's ids."""
    recent, base_ids = OrderedDict.fromkeys(token for token in tail.tolist() if token >= 0), set(base_ids)
    for token in (token for array in visits for token in array.tolist()):
        if token in shard and token not in base_ids:
            recent[token] = None
            recent.move_to_end(token)
            if len(recent) > len(tail):
                recent.popitem(last=False)
    return np.int32([*recent, *[-1] * (len(tail) - len(recent))])


def expected_merge(values, indices, base_ids, tail_logits, tail):
    rows, base = indices.tolist(), dict(enumerate(base_ids.tolist()))
    ids = np.array([[*(base.get(i, -1) for i in row), *tail] for row in rows], int)
    places = [[*row, *range(len(base), len(base) + len(tail))] for row in rows]
    pooled = np.hstack([values, tail_logits])
    return expected_topk(pooled, values.shape[1], ids.reshape(pooled.shape), places)


def assert_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def assert_best(values, ids, logits, slack, tokens=None):
    """The result ranks these float64 logits of `tokens`, but may miss one that is within `slack` of its last."""
    tokens = np.arange(logits.shape[1]) if tokens is None else tokens
    assert (values.dtype, ids.dtype, len(ids)) == (np.float32, np.int32, len(logits))
    assert_equal((values, ids), expected_topk(values, values.shape[1], ids))  # in order, and padded as it should be
    count, column_of = min(values.shape[1], len(tokens)), {token: c for c, token in enumerate(tokens.tolist())}
    assert (ids[:, count:] == -1).all()
    for best, best_ids, row in zip(values[:, :count], ids[:, :count].tolist(), logits, strict=True):
        columns, typical = [column_of[token] for token in best_ids], max(np.sqrt(np.mean(row**2)), 0.1)
        assert len(set(columns)) == count
        np.testing.assert_allclose(best, row[columns], rtol=0, atol=EXACT * typical)
        assert (np.delete(row, columns) <= best[-1] + 2 * slack * typical).all()


def assert_drawn(results, expected):
    assert_equal(results[:2], expected[:2])
    assert results[2].dtype == np.float32
    np.testing.assert_allclose(results[2], expected[2], rtol=2e-5, atol=1e-12)
    assert not results[2][expected[2] == 0].any()


def check_topk(run, values, k, ids=None):
    assert_equal(run("topk", *topk_arguments(values, k, ids=ids)), expected_topk(values, k, ids))


def check_head(run, slack, x, w, values, k, vocab_size=None, first_id=0):
    results = run("head_topk", *head_arguments(x, w, k, vocab_size=vocab_size, first_id=first_id))
    logits = product(x, values[:vocab_size])
    assert results[0].shape == (len(x), k)
    assert_best(*results, logits, slack, first_id + np.arange(logits.shape[1]))


def check_exact_head(run, x, w, values, k, **options):
    """For logits that no rounding changes."""
    with np.errstate(invalid="ignore"):
        logits = product(x, values[: options.get("vocab_size")])
    expected = expected_topk(logits, k, options.get("first_id", 0) + np.arange(logits.shape[1]))
    assert_equal(run("head_topk", *head_arguments(x, w, k, **options)), expected)


def check_indexed(run, x, w, values, ids, first_id=0):
    (y,) = run("indexed_logits", *indexed_arguments(x, w, ids, first_id=first_id))
    expected = expected_indexed(x, values, ids, first_id)
    assert (y.dtype, y.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(y, expected, rtol=0, atol=EXACT)  # these logits are of about 1
    assert not y[expected == 0].any()


def check_sample(run, logits, **options):
    assert_drawn(run("sample", *sample_arguments(logits, **options)), expected_sample(logits, **options))


def check_frequencies(run, top_k=5, **draw):
    """`draw` is the randomness of 6000 rows."""
    logits = np.broadcast_to(np.log(np.float32([0.05, 0.4, 0.01, 0.3, 0.2, 0.04])) / 2, (6000, 6))
    tokens = run("sample", *sample_arguments(logits, top_k=top_k, top_p=0.93, temperature=0.5, **draw))[0]
    expected = np.array([0.05, 0.4, 0, 0.3, 0.2, 0]) / 0.95 * len(tokens)
    assert (abs(np.bincount(tokens, minlength=6) - expected) <= 4 * np.sqrt(expected)).all()


def mask_of(base_ids, shard):
    return np.isin(shard, base_ids).astype(np.uint8)


def check_updates(run, size, base_ids, shard, steps):
    """Each step is (observed,) or (observed, candidates)."""
    tail, mask = np.full(size, -1, np.int32), mask_of(base_ids, shard)
    for visits in steps:
        expected = expected_tail(tail, visits, base_ids, shard)
        rows, tail = run("draft_update", [mask, *visits, tail], (shard.start,))
        assert_equal((rows, tail), (np.where(expected < 0, -1, expected - shard.start), expected))


def check_merge(run, *arrays):
    assert_equal(run("draft_merge", list(arrays), ()), expected_merge(*arrays))
