"""The kernel draws the token that the reference draws from the same logits."""

import functools

import pytest
import torch

import nybble
from support.engine import next_token
from support.models import TINY, arrays_of, random_model

OPTIONS = [
    {},
    {"repetition_penalty": 4.0},
    {"temperature": 0.7},
    {"temperature": 1e-30},
    {"temperature": 1.0, "top_k": 1},
    {"temperature": 5.0, "top_k": 3},
    {"temperature": 50.0, "top_k": 200},
    {"temperature": 1.0, "top_k": 10**9},
    {"temperature": 1.0, "top_p": 0.3},
    {"temperature": 2.0, "top_p": 1e-6},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.6, "repetition_penalty": 0.2},
]


@functools.cache
def weights(vocabulary, distinct_rows):
    config = {**TINY["llama"], "vocab_size": vocabulary, "num_hidden_layers": 1, "hidden_size": 40}
    arrays = arrays_of(random_model(config))
    arrays["lm_head.weight"] = arrays["lm_head.weight"][torch.arange(vocabulary) % distinct_rows]
    return config, arrays


@pytest.mark.parametrize("distinct_rows", [10**6, 37], ids=["distinct", "ties"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_draws(device, options, distinct_rows):
    vocabulary, steps = (263, 6) if device.tier == "emulated" else (49155, 24)
    prompt = [3, 1, 4]
    for blocks in (None,) if device.tier == "emulated" else (None, 3):
        model = nybble.Model.from_arrays(*weights(vocabulary, distinct_rows), device="cuda", blocks=blocks)
        context = model.context(64)
        context.prefill(prompt)
        tokens = prompt + context.decode(steps // 2, seed=2**63 + 5, **options)
        tokens += context.decode(steps // 2, seed=2**63 + 5, **options)
        stepped = model.context(64)  # the prefill's logits would differ by rounding
        logits = [stepped.step(token) for token in tokens]
        expected = [next_token(logits[i - 1], tokens[:i], seed=2**63 + 5, **options) for i in range(3, 3 + steps)]
        assert tokens[3:] == expected
