"""`ngram_gate` and the dilation of `causal_conv`: their references, and their kernels on each tier."""

import numpy as np
import pytest

import nybble
from nybble.ops import conv, ngram_gate
from support.conv_pools import CONV_SCENARIOS, check_conv, conv_call
from support.frameworks import BF16, normal
from support.kernels import both_dtypes, check_rounded_once, check_rows
from support.ngram import expected_gate, gate_inputs
from support.rows import run_on


@both_dtypes
@pytest.mark.parametrize("has_y", [False, True])
@pytest.mark.parametrize("shape", [(3, 4, 40), (2, 1, 7), (1, 3, 2563)])
def test_the_gate_against_transformers(anywhere, shape, has_y, dtype):
    inputs = gate_inputs(*shape, has_y=has_y, dtype=dtype)
    results = run_on(anywhere, ngram_gate, nybble.ngram_gate, **inputs)
    for result, expected in zip(results, expected_gate(**inputs), strict=True):
        assert result.dtype == dtype
        check_rows(result, expected, 5e-3 if dtype == BF16 else 7e-4)


def test_a_score_of_zero_lets_half_of_the_value_through(anywhere):
    inputs = gate_inputs(2, 2, 16, has_y=False)
    inputs["residual"] = np.broadcast_to(np.zeros(16, BF16), (2, 2, 16))
    _, residual = run_on(anywhere, ngram_gate, nybble.ngram_gate, **inputs)
    check_rounded_once(residual, np.stack([inputs["value"].astype(float) / 2] * 2, axis=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": None}, "logits is None"),
        ({"weights": [np.ones(32, BF16)] * 2}, "a list of three"),
        ({"weights": [np.ones(16, BF16)] * 3}, r"weights\[0\] has shape"),
        ({"key": np.ones((2, 32), BF16)}, "key has shape"),
    ],
)
def test_the_gates_refusals(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nybble.ngram_gate(**gate_inputs(2, 2, 16) | change)


def check_dilated(device, call, dilation):
    """The oracle has zeros between the taps."""
    channels, taps = call["weight"].shape
    spread = np.zeros((channels, (taps - 1) * dilation + 1), call["weight"].dtype)
    spread[:, ::dilation] = call["weight"]
    call["state"] = normal(len(call["state"]), channels, (taps - 1) * dilation, dtype=np.float32, seed=2)
    check_conv(run_on(device, conv, nybble.causal_conv, **call, dilation=dilation), call | {"weight": spread})


@pytest.mark.parametrize("name", [name for name in CONV_SCENARIOS if "replay" not in name])
def test_a_dilated_convolution_of_a_pool(anywhere, name):
    check_dilated(anywhere, CONV_SCENARIOS[name](), 3)


@pytest.mark.parametrize(("taps", "dilation"), [(1, 2), (2, 32), (9, 4)])
def test_as_far_as_the_taps_can_reach(anywhere, taps, dilation):
    call = conv_call(75, 4, 131, taps, offsets=[0, 5, 75], checkpoints=[[1, 2], [33, 3]], activation="silu")
    check_dilated(anywhere, call, dilation)


def test_a_dilated_convolution_starts_from_zeros_and_takes_no_drafts():
    x, weight = np.arange(1, 6, dtype=np.float32)[:, None], np.float32([[10, 1]])
    y, state = nybble.causal_conv(x, weight, dilation=3)
    assert (y.ravel().tolist(), state.tolist()) == ([1, 2, 3, 14, 25], [[[3, 4, 5]]])
    with pytest.raises(ValueError, match="drafts do not go with a dilation"):
        nybble.causal_conv(x, weight, state, dilation=3, drafts=np.zeros((1, 1, 2), np.float32))
