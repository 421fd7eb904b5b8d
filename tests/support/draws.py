"""An oracle in plain Python for all the options of `sample`, and the hard cases for it."""

import math
from collections import Counter

import numpy as np

from nybble.ops.sample import sample_arguments
from support import sampling
from support.cases import Case, joined
from support.cases_sampling import BAD_IDS, INF, NAN, ODD, exponential, integers, tied_maxima
from support.experts import F16, F32, scattered
from support.frameworks import BF16, normal
from support.sampling import for_each_row, integer_for_each_row

_ADJUSTMENTS = (
    "history",
    "prompt_lengths",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "bias",
    "mask",
)


def adjusted(
    logits,
    history=None,
    prompt_lengths=0,
    repetition_penalty=1,
    presence_penalty=0,
    frequency_penalty=0,
    bias=None,
    mask=None,
):
    rows, width = logits.shape
    result = logits.astype(float) + (0 if bias is None else bias.astype(float))
    penalties = (for_each_row(value, rows) for value in (repetition_penalty, presence_penalty, frequency_penalty))
    for t, (prompt, repetition, presence, frequency) in enumerate(
        zip(np.broadcast_to(prompt_lengths, rows), *penalties, strict=True)
    ):
        tokens = [] if history is None else history[t].tolist()
        replied = Counter(token for place, token in enumerate(tokens) if place >= prompt)
        for token in {token for token in tokens if 0 <= token < width}:
            result[t, token] *= 1 / repetition if result[t, token] > 0 else repetition
            result[t, token] -= replied[token] * frequency + (token in replied) * presence
    if mask is not None:
        result[np.unpackbits(mask.astype("<i4", order="C").view(np.uint8), 1, width, "little") == 0] = -INF
    return result


def kept_tokens(row, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """The ids that may be drawn from a list of logits. Equal ones stay or go together."""
    values = sampling.likely_enough(sorted((x for x in row if x > -INF), reverse=True), min_p, temperature)
    if 0 < top_k < len(values):
        values = [x for x in values if x >= values[top_k - 1]]
    least = values[len(sampling.distribution(values, top_p, temperature)) - 1]
    return [token for token, x in enumerate(row) if x >= least]


def drawn_token(row, seed, position, temperature, **cuts):
    if any(math.isnan(x) for x in row) or not -INF < max(row, default=-INF) < INF:
        return -1
    if not temperature > 0:
        return row.index(max(row))
    ids = kept_tokens(row, temperature, **cuts)
    return ids[sampling.winner([row[i] + temperature * sampling.gumbel(seed, position, i) for i in ids])]


def _from_the_vocabulary(logits, seed, positions, top_k=None, top_p=1.0, min_p=0.0, temperature=1.0):
    rows = len(logits)
    seeds, ks = integer_for_each_row(seed, rows), integer_for_each_row(0 if top_k is None else top_k, rows)
    top_p, min_p, temperature = (for_each_row(value, rows) for value in (top_p, min_p, temperature))
    tokens = [
        drawn_token(row, seeds[t], int(positions[t]), temperature[t], top_k=ks[t], top_p=top_p[t], min_p=min_p[t])
        for t, row in enumerate(logits.tolist())
    ]
    return np.int32(tokens), np.empty((rows, 0), np.int32), np.empty((rows, 0))


def _logprobs(logits, tokens, count):
    ids = np.hstack([tokens[:, None], sampling.expected_topk(logits, count)[1]])
    values = np.full(ids.shape, -INF)
    for t, row in enumerate(logits.astype(float).tolist()):
        peak = max(row, default=0)
        total = math.fsum(math.exp(x - peak) for x in row)
        values[t, ids[t] >= 0] = [row[i] - peak - math.log(total) for i in ids[t] if i >= 0]
    return ids, values


def expected_draws(logits, *, logprobs=None, **options):
    changed = adjusted(logits, **{name: options.pop(name) for name in _ADJUSTMENTS if name in options})
    has_shortlist = isinstance(options.get("top_k"), int)
    drawn = (sampling.expected_sample if has_shortlist else _from_the_vocabulary)(changed, **options)
    return drawn if logprobs is None else (*drawn, *_logprobs(logits, drawn[0], logprobs))


def assert_draws(results, expected):
    assert len(results) == len(expected)
    sampling.assert_drawn(results[:3], expected[:3])
    if len(expected) > 3:
        sampling.assert_equal(results[3:4], expected[3:4])
        assert results[4].dtype == F32
        np.testing.assert_allclose(results[4], expected[4], rtol=1e-6, atol=1e-5)


def check_draws(run, logits, **options):
    """`run` is (name, arrays, integers) -> results."""
    results = run("sample_logprobs" if "logprobs" in options else "sample", *sample_arguments(logits, **options))
    assert_draws(results, expected_draws(logits, **options))
    return results


def bitmask(allowed):
    padded = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % 32)], constant_values=True)
    return (
        (padded.reshape(len(allowed), padded.shape[1] // 32, 32) << np.arange(32))
        .sum(-1)
        .astype(np.uint32)
        .view(np.int32)
    )


def seeded(logits, **options):
    return {"logits": logits, "seed": 7, "positions": np.arange(len(logits), dtype=np.int32) * 3, **options}


def _repeated(row, rows=12):
    """One draw says little of what was kept, so each of these rows draws with other noise."""
    return np.broadcast_to(np.float32(row), (rows, len(row)))


def everything(rows, width, **options):
    """The history holds likely tokens, or its penalties would seldom change the draw."""
    logits = 2 * normal(rows, width, dtype=F32)
    likely = np.argsort(-logits)[:, :6].astype(np.int32)
    return seeded(
        logits,
        history=np.hstack([np.take_along_axis(likely, integers(0, 6, rows, 9), 1), np.full((rows, 2), -1, np.int32)]),
        prompt_lengths=integers(0, 9, rows, seed=1),
        repetition_penalty=np.linspace(0.8, 1.6, rows, dtype=F32),
        presence_penalty=-0.3,
        frequency_penalty=np.linspace(1, -0.2, rows, dtype=F32),
        bias=normal(rows, width, seed=2),
        mask=bitmask(normal(rows, width, seed=3) > -0.5),
        temperature=np.linspace(0, 1.5, rows, dtype=F32),
        top_p=0.9,
        min_p=0.02,
    ) | {"seed": integers(-99, 99, rows, seed=4), **options}


_LADDER = [0.3, -0.1, 0.1, -0.4, 0.2, 0, -0.2, -0.3]  # so flat that any token that stays may win
_SHORTLIST = {"top_k": 8, "temperature": 0.9}  # its probabilities show every adjusted logit

# The arguments of check_draws.
DRAWS = {
    "plain": seeded(2 * normal(5, 300)),
    "one-token": seeded(normal(2, 1), top_p=0.5, top_k=np.int32([1, 0]), logprobs=2),
    "more-than-a-block-loads-at-once": seeded(
        3 * normal(1, 4500, dtype=F16), top_p=0.8, top_k=np.int32([900]), logprobs=1
    ),
    "top-p": seeded(_repeated(_LADDER), top_p=0.4),
    "top-p-of-a-long-tail": seeded(normal(4, 200, dtype=F32), top_p=0.05, temperature=3.0),
    "odd-top-p": seeded(normal(4, 9), top_p=np.float32([0, -1, NAN, 7])),
    "min-p": seeded(_repeated(_LADDER), min_p=0.6, temperature=0.5),
    "odd-min-p": seeded(_repeated(_LADDER, 5), min_p=np.float32([0, -1, NAN, 1, 7])),
    "top-k": seeded(_repeated(_LADDER), top_k=np.int32([1, 2, 3, 7] * 3), temperature=9.0),
    "top-k-of-any-size": seeded(_repeated(_LADDER, 6), top_k=np.int64([0, -1, 8, 9, 2**32 + 1, 1 - 2**32])),
    "top-k-of-neighbours": seeded(
        (np.float32([[1], [-1], [-1], [1]]).view(np.int32) + integers(0, 70000, 4, 99)).view(F32),
        top_k=np.int32([2, 3, 40, 98]),
    ),
    "top-k-beyond-what-is-unmasked": seeded(_repeated([-INF, 0, -INF, 0.1, -INF], 4), top_k=np.int32([3, 4, 2, 1])),
    "cuts-in-turn": seeded(_repeated(_LADDER), top_k=np.full(12, 6), min_p=0.65, top_p=0.6),
    "ties-stay-together": seeded(
        _repeated([0, 1, -0.0, 1, -1, 1]),
        top_k=np.int32([1, 4] * 6),
        top_p=np.float32([0.01, 0.9] * 6),
        temperature=4.0,
    ),
    "greedy": seeded(
        np.vstack([tied_maxima(1, 99), np.full((1, 99), -0.0, BF16), tied_maxima(1, 99)]),
        temperature=np.float32([0, -1, NAN]),
        min_p=0.5,
    ),
    "signed-zeros": seeded(np.float32([[-1, -0.0, 0]]), temperature=0),
    "extreme-temperatures": seeded(
        normal(3, 40, dtype=F32), temperature=np.float32([1e-30, 1e-3, 1e6]), top_p=0.91, min_p=0.1
    ),
    "huge-logits": seeded(np.float32([[-3e38, 3e38, 1], [sampling.LOWEST, -INF, -INF]]), top_p=0.9, logprobs=0),
    "masked-or-broken": seeded(np.float32([[-INF] * 3, [-INF, 3, -INF], [0, NAN, 1], [0, 1, INF]]), top_p=0.5),
    "odd-floats": seeded(np.vstack([ODD, np.where(ODD < INF, ODD, -INF)]), top_k=np.int32([2, 2, 3, 3])),
    "a-wide-seed": seeded(normal(3, 50), seed=0xFEDCBA9887654321, positions=np.int64([0, 2**31 + 5, 2**40])),
    "a-seed-for-each-row": seeded(
        _repeated(_LADDER, 5), seed=np.int64([0, 1, -1, 2**40, 2**63 - 1]), positions=np.full(5, 9)
    ),
    "a-seed-for-each-row-of-a-shortlist": seeded(_repeated(_LADDER, 5), seed=np.int32([0, 1, -1, 5, 6]), top_k=6),
    "min-p-of-a-shortlist": seeded(
        _repeated(_LADDER, 5), min_p=np.float32([0, 0.6, 0.8, 1, NAN]), top_p=0.7, **_SHORTLIST
    ),
    "repetition": seeded(
        _repeated(_LADDER, 2), history=np.int32([[0, 0, 1], [5, 3, 2]]), repetition_penalty=1.5, **_SHORTLIST
    ),
    "presence-and-frequency": seeded(
        _repeated(_LADDER, 5),
        history=np.int32([[0, 2, 0, 0, 1]] * 5),
        prompt_lengths=np.int64([0, 2, 5, -3, 2**32]),
        repetition_penalty=1.25,
        presence_penalty=0.5,
        frequency_penalty=-0.125,
        **_SHORTLIST,
    ),
    "padded-history": seeded(
        _repeated(_LADDER, 1), history=np.array([[8, 2, *BAD_IDS]]), presence_penalty=1.0, **_SHORTLIST
    ),
    "long-history": seeded(normal(2, 8), history=integers(0, 7, 2, 1100), frequency_penalty=0.01, **_SHORTLIST),
    "empty-history": seeded(normal(2, 8), history=integers(0, 7, 2, 0), repetition_penalty=2.0, **_SHORTLIST),
    "one-bias-for-all": seeded(normal(2, 8), bias=np.float16([0, -INF, 1, 0, 0, 2, 0, -1]), **_SHORTLIST),
    "mask": seeded(normal(4, 70), mask=bitmask(np.arange(70) == np.c_[[31, 32, 69, 70]]), logprobs=1),
    "a-mask-hides-nan": seeded(np.float32([[NAN, 1, INF]]), mask=np.int32([[2]])),
    "everything": everything(6, 70, top_k=np.int32([5, 0, 9, 3, 50, 20]), logprobs=3),
    "everything-of-a-shortlist": everything(6, 70, top_k=20, logprobs=5),
    "everything-strided": {
        name: scattered(x) if isinstance(x, np.ndarray) else x
        for name, x in everything(3, 40, top_k=np.int32([5, 0, 9]), logprobs=2).items()
    },
    "logprobs-with-noise": {"logits": normal(2, 9), "top_k": 4, "noise": exponential(2, 9), "logprobs": 12},
    "the-most-logprobs": seeded(normal(1, 600, dtype=F32), logprobs=512),
    "logprobs-of-masked-tokens": seeded(np.float32([[-INF, 1e4, -INF, 1e4 - 9]]), logprobs=4),
    "no-rows": everything(0, 9, logprobs=2),
    "no-columns": seeded(normal(2, 0), history=integers(0, 9, 2, 3), logprobs=1),
}


def sample_logprobs():
    options = DRAWS["everything-of-a-shortlist"]
    return Case(*sample_arguments(**options), joined(*expected_draws(**options)), joined, 1e-5)


CASES = {"sample_logprobs": sample_logprobs}
