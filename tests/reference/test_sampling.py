import math

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from nybble.reference.sampling import candidates, gumbel, penalize, sample

LOGITS = np.random.default_rng(0).normal(0, 2, 301).astype(np.float32)
HISTORY = [int(LOGITS.argmax()), int(LOGITS.argmin()), 7, 7, 7, 12]


def probabilities(temperature, top_k, top_p, repetition_penalty):
    scores = torch.tensor(LOGITS)[None]
    for step in (
        RepetitionPenaltyLogitsProcessor(repetition_penalty),
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or len(LOGITS)),
        TopPLogitsWarper(top_p),
    ):
        scores = step(torch.tensor([HISTORY]), scores)
    return scores[0].double().softmax(0).numpy()


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.5])
@pytest.mark.parametrize("top_k", [None, 1, 20, 1000])
@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.95, 1.0])
def test_kept_tokens_are_those_of_transformers(temperature, top_k, top_p):
    kept = candidates(penalize(LOGITS, HISTORY, 1.3), temperature=temperature, top_k=top_k, top_p=top_p)
    assert kept.tolist() == np.flatnonzero(probabilities(temperature, top_k, top_p, 1.3)).tolist()


@pytest.mark.parametrize(("temperature", "top_k", "top_p", "penalty"), [(1.0, None, 1.0, 1.0), (1.7, 20, 0.8, 1.5)])
def test_frequencies(temperature, top_k, top_p, penalty):
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": penalty}
    draws = [sample(LOGITS, HISTORY, seed=seed, **options) for seed in range(5000)]
    counts, expected = np.bincount(draws, minlength=len(LOGITS)), probabilities(**options) * len(draws)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


def test_positions_draw_independently():
    draws = np.array([sample(np.zeros(2, np.float32), [0] * length, temperature=1) for length in range(600)])
    assert 0.42 < draws.mean() < 0.58
    assert 0.42 < (draws[1:] == draws[:-1]).mean() < 0.58


def test_ties():
    values = np.array([1, 3, 0, 3, 2, 2], np.float32)
    assert sample(values, []) == 1
    assert candidates(values, temperature=1, top_k=3, top_p=1).tolist() == [1, 3, 4, 5]
    assert candidates(values, temperature=1, top_k=None, top_p=0.01).tolist() == [1, 3]


def test_penalty_applies_once_and_to_greedy_choice():
    assert penalize(np.array([4, -4, 3], np.float32), [0, 0, 1], 2).tolist() == [2, -8, 3]
    assert sample(np.array([4, -4, 3], np.float32), [0], repetition_penalty=2) == 2


def splitmix64(seed, index):
    """Output number `index` of the generator, in Python's integers."""
    z = (seed + 0x9E3779B97F4A7C15 * (index + 1)) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("seed", "position"), [(0, 0), (42, 519), (2**64 - 1, 262_143)])
def test_noise_is_the_specified_hash(seed, position):
    assert splitmix64(0, 0) == 0xE220A8397B1DCDAF  # the generator's well-known first output
    ids = [0, 1, 248_319]
    uniform = [((splitmix64(splitmix64(seed, position), i) >> 32) + 0.5) / 2**32 for i in ids]
    np.testing.assert_allclose(gumbel(seed, position, np.array(ids)), [-math.log(-math.log1p(-u)) for u in uniform])
