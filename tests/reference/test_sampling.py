"""The host's draw from the whole vocabulary, against the logits processors of transformers."""

import math

import numpy as np
import pytest
import torch
import transformers

import nybble
from nybble.reference.sampling import Options, candidates, gumbel, penalized
from support import draws
from support.sampling import splitmix64

LOGITS = np.random.default_rng(0).normal(0, 2, 301).astype(np.float32)
HISTORY = np.array([[LOGITS.argmax(), LOGITS.argmin(), 7, 7, 7, 12]])


def probabilities(temperature, top_k, top_p, min_p, repetition_penalty):
    scores = torch.tensor(LOGITS)[None]
    for step in (
        transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.MinPLogitsWarper(min_p),
        transformers.TopKLogitsWarper(top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(top_p),
    ):
        scores = step(torch.tensor(HISTORY), scores)
    return scores[0].double().softmax(0).numpy()


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.5])
@pytest.mark.parametrize("top_k", [0, 1, 20, 1000])
@pytest.mark.parametrize(
    ("top_p", "min_p"), [(1e-6, 0.0), (0.5, 0.0), (0.95, 0.0), (1.0, 0.0), (1.0, 0.05), (0.8, 0.2)]
)
def test_kept_tokens_are_those_of_transformers(temperature, top_k, top_p, min_p):
    """This also checks the oracle that the kernels' tests use."""
    expected = np.flatnonzero(probabilities(temperature, top_k, top_p, min_p, 1.3)).tolist()
    (logits,) = penalized(LOGITS[None], HISTORY, None, *np.float32([[[1.3]], [[0]], [[0]]]))
    floor = Options(*np.float32([top_p, temperature, min_p])).floor(logits.max())
    assert candidates(logits, floor, top_k, top_p, temperature).tolist() == expected
    (row,) = draws.adjusted(LOGITS[None], HISTORY, repetition_penalty=1.3).tolist()
    assert draws.kept_tokens(row, temperature, top_k, top_p, min_p) == expected


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p", "penalty"), [(1.0, 0, 1.0, 0.0, 1.0), (1.7, 20, 0.8, 0.3, 1.5)]
)
def test_frequencies(temperature, top_k, top_p, min_p, penalty):
    rows, options = 5000, {"temperature": temperature, "top_p": top_p, "min_p": min_p, "repetition_penalty": penalty}
    each = {"top_k": np.full(rows, top_k), "seed": np.arange(rows), "positions": np.full(rows, 6)}
    tokens = nybble.sample(np.tile(LOGITS, (rows, 1)), history=HISTORY.repeat(rows, 0), **each, **options)[0]
    counts, expected = np.bincount(tokens, minlength=len(LOGITS)), probabilities(top_k=top_k, **options) * rows
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


def test_positions_draw_independently():
    tokens = nybble.sample(np.zeros((600, 2), np.float32), seed=0, positions=np.arange(600))[0]
    assert 0.42 < tokens.mean() < 0.58
    assert 0.42 < (tokens[1:] == tokens[:-1]).mean() < 0.58


def test_ties():
    values = np.array([1, 3, 0, 3, 2, 2], np.float32)
    assert nybble.sample(**draws.seeded(values[None]), temperature=0)[0] == 1
    assert candidates(values, -np.inf, top_k=3, top_p=1, temperature=1).tolist() == [1, 3, 4, 5]
    assert candidates(values, -np.inf, top_k=0, top_p=0.01, temperature=1).tolist() == [1, 3]


def test_the_repetition_penalty_applies_once_and_the_others_only_to_the_reply():
    logits, history = np.float32([[4, -4, 3, 1]]), np.array([[1, 0, 0, 0, 3]])
    penalties = np.float32([[[2]], [[0.5]], [[0.25]]])
    assert penalized(logits, history, np.array([2]), *penalties).tolist() == [[1, -8, 3, -0.25]]
    assert nybble.sample(**draws.seeded(logits), history=history, repetition_penalty=2, temperature=0)[0] == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("seed", "position"), [(0, 0), (42, 519), (2**64 - 1, 262_143)])
def test_noise_is_the_specified_hash(seed, position):
    assert splitmix64(0, 0) == 0xE220A8397B1DCDAF  # the generator's well-known first output
    ids = [0, 1, 248_319]
    uniform = [((splitmix64(splitmix64(seed, position), i) >> 32) + 0.5) / 2**32 for i in ids]
    np.testing.assert_allclose(gumbel(seed, position, np.array(ids)), [-math.log(-math.log1p(-u)) for u in uniform])
