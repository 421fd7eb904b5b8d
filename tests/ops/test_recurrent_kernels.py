"""The kernels of `delta_rule` and `causal_conv` against transformers and torch, on each tier, emulated and real."""

from itertools import pairwise

import numpy as np
import pytest

from nybble.ops.conv import causal_conv_arguments
from nybble.ops.recurrent import delta_rule_arguments
from support.frameworks import BF16, error
from support.kernels import both_dtypes, check_rows, on_real_tiers, run_kernels
from support.sequences import LAYOUTS, conv_inputs, delta_inputs, expected_causal_conv, expected_delta_rule

DELTA_TOLERANCE, CONV_TOLERANCE = 1e-2, 5e-3
BORDERS = [1, 2, 3, *(edge + step for edge in (16, 32, 64, 128) for step in (-1, 0, 1))]


def delta_rule(device, *arrays, gap=0, **options):
    inputs, integers = delta_rule_arguments(*arrays[:-1], **options)
    return run_kernels(device, "delta_rule", [*inputs, arrays[-1]], integers, gap=gap)


def check_delta_rule(device, *arrays, gap=0, **options):
    y, state = delta_rule(device, *arrays, gap=gap, **options)
    expected, expected_state = expected_delta_rule(*arrays, **options)
    check_rows(y, expected, DELTA_TOLERANCE, axes=2)
    check_rows(state, expected_state, DELTA_TOLERANCE, axes=2)
    return y, state


def causal_conv(device, x, weight, state, *, gap=0, **options):
    inputs, integers = causal_conv_arguments(x, weight, **options)
    return run_kernels(device, "causal_conv", [*inputs, state], integers, gap=gap)


def check_causal_conv(device, *arrays, gap=0, **options):
    y, state = causal_conv(device, *arrays, gap=gap, **options)
    expected, expected_state = expected_causal_conv(*arrays, **options)
    check_rows(y, expected, CONV_TOLERANCE)
    np.testing.assert_array_equal(state, expected_state)
    return y, state


def bits(results):
    return [result.tobytes() for result in results]


def unaligned(state):
    return np.append(np.float32(np.nan), state)[1:].reshape(state.shape)


@both_dtypes
@pytest.mark.parametrize(("key", "value"), [(64, 64), (128, 128), (128, 256), (127, 17), (40, 7), (3, 33)])
def test_delta_head_sizes(tier, key, value, dtype):
    tokens, heads = (70, 1) if tier.tier == "emulated" else (140, 2)
    arrays = delta_inputs(tokens, key, value, key_heads=heads, group=1, dtype=dtype)
    check_delta_rule(tier, *arrays, normalize=dtype == BF16, gap=value % 3)


@pytest.mark.parametrize("group", [1, 3, 8])
def test_delta_groups_of_several_sequences_and_the_same_bits_twice(tier, group):
    arrays = delta_inputs(5 if tier.tier == "emulated" and group == 8 else 67, 32, 16, group=group, batch=(2,))
    assert bits(check_delta_rule(tier, *arrays, scale=0.3)) == bits(delta_rule(tier, *arrays, scale=0.3))


def test_delta_lengths_around_the_chunks(tier):
    *inputs, state = delta_inputs(385, 32, 16, key_heads=1)
    for tokens in [*BORDERS, 385]:  # the last goes around every stage of the pipeline
        check_delta_rule(tier, *(x[:tokens] for x in inputs), state, normalize=True)


def test_delta_pieces_equal_the_whole(tier):
    *inputs, state = delta_inputs(200, 64, 16, key_heads=1)
    whole, last = check_delta_rule(tier, *inputs, state)
    pieces = []
    for start, end in pairwise([0, 1, 2, 2, 19, 83, 148, 200]):
        y, state = delta_rule(tier, *(x[start:end] for x in inputs), state)
        pieces.append(y)
    check_rows(np.concatenate(pieces), whole.astype(float), DELTA_TOLERANCE, axes=2)
    assert error(state, last) < DELTA_TOLERANCE


def test_delta_token_by_token_does_not_drift(tier):
    """A state that went through 16 bits at each call would not show a decay as slow as this one."""
    q, k, v, log_decay, beta, first = delta_inputs(40, 16, 16, key_heads=1, group=1)
    inputs, state = (q, k, v, np.full_like(log_decay, -1e-3), np.zeros_like(beta)), first
    for t in range(len(q)):
        state = delta_rule(tier, *(x[t : t + 1] for x in inputs), state)[1]
    assert error(state, first * np.exp(-1e-3 * len(q))) < 1e-4


@pytest.mark.parametrize(
    ("tokens", "decay", "identical"),
    [(3, 0.5, False), (64, 1e-12, False), (70, 0, False), (256, 0.9999, True), (256, 1, True)],
)
def test_delta_decays(tier, tokens, decay, identical):
    *inputs, state = delta_inputs(tokens, 128, 16 if tier.tier == "emulated" else 128, key_heads=1)
    if identical:
        inputs = [np.repeat(x[:1], tokens, axis=0) for x in inputs]
        inputs[4][:, 0] = 1  # the first token then leaves nothing for the others to write
    inputs[3][:] = np.log(decay) if decay else -np.inf
    check_delta_rule(tier, *inputs, state, normalize=True)


def test_delta_a_reset_in_the_middle_of_a_chunk(tier):
    *inputs, state = delta_inputs(100, 32, 16, key_heads=1)
    inputs[3][[5, 6, 70]] = -1e9
    check_delta_rule(tier, *inputs, state)


def test_delta_a_state_of_a_million(tier):
    """The tiers without bf16 hold states up to 65,504."""
    *inputs, state = delta_inputs(70, 128, 16, key_heads=1)
    check_delta_rule(tier, *inputs, state * (4e6 if tier.kernels.has_bf16 else 4e3), normalize=True)


def test_delta_normalizes_keys_of_any_length(tier):
    q, k, *others = delta_inputs(20, 32, 16, key_heads=1)
    k[3], k[4], k[5], q[6] = 0, k[4] * 1e4, k[5] * 1e-4, 0
    check_delta_rule(tier, q, k, *others, normalize=True)


@pytest.mark.parametrize(("first", "second"), [(BF16, np.float32), (np.float16, np.float16)], ids=["bf16", "fp16"])
def test_delta_dtypes_of_the_decay_and_beta(tier, first, second):
    q, k, v, log_decay, beta, state = delta_inputs(20, 16, 16)
    check_delta_rule(tier, q, k, v, log_decay.astype(first), beta.astype(second), state)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_delta_any_strides_give_the_same_bits(tier, layout):
    *inputs, state = delta_inputs(9, 24, 16, group=1, batch=(2,))
    results = delta_rule(tier, *map(LAYOUTS[layout], inputs), unaligned(state))
    assert bits(results) == bits(check_delta_rule(tier, *inputs, state))


def test_delta_nan_stays_in_its_slot(tier):
    arrays = delta_inputs(9, 24, 16, key_heads=1, batch=(2,))
    clean = check_delta_rule(tier, *arrays)
    arrays[-1][0] = np.nan
    for result, before in zip(delta_rule(tier, *arrays), clean, strict=True):
        assert np.isnan(result[0].astype(np.float32)).all()
        assert result[1].tobytes() == before[1].tobytes()


@pytest.mark.parametrize(("tokens", "heads"), [(8192, 1), (130, 16)])
@on_real_tiers
def test_delta_at_the_size_of_a_model(tier, tokens, heads):
    check_delta_rule(tier, *delta_inputs(tokens, 128, 128, key_heads=heads, group=1), normalize=True)


@both_dtypes
@pytest.mark.parametrize("taps", [1, 2, 3, 4])
def test_conv_taps_and_lengths(tier, taps, dtype):
    x, weight, state = conv_inputs(129, 38, taps, batch=(2,), dtype=dtype)
    for tokens in BORDERS:
        check_causal_conv(tier, x[:, :tokens], weight, state, activation="silu" if tokens % 2 else None)


@pytest.mark.parametrize("gap", [0, 1, 2])
@pytest.mark.parametrize("channels", [1, 7, 128, 257, 520])
def test_conv_channels(tier, channels, gap):
    check_causal_conv(tier, *conv_inputs(35, channels), activation="silu", gap=gap)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_conv_weights_of_another_dtype(tier, dtype):
    x, _, state = conv_inputs(9, 24)
    check_causal_conv(tier, x, conv_inputs(9, 24, dtype=dtype)[1], state)


def test_conv_pieces_give_the_bits_of_the_whole(tier):
    x, weight, state = conv_inputs(100, 24)
    whole, pieces = check_causal_conv(tier, x, weight, state, activation="silu"), []
    for start, end in pairwise([0, 1, 2, 2, 4, 7, 40, 100]):
        y, state = causal_conv(tier, x[start:end], weight, state, activation="silu")
        pieces.append(y)
    assert bits([np.concatenate(pieces), state]) == bits(whole)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_conv_any_strides_give_the_same_bits(tier, layout):
    x, weight, state = conv_inputs(35, 24, batch=(2,))
    results = causal_conv(tier, LAYOUTS[layout](x), LAYOUTS[layout](weight), unaligned(state))
    assert bits(results) == bits(check_causal_conv(tier, x, weight, state))


@pytest.mark.parametrize("taps", [2, 4])
def test_conv_nan_reaches_as_far_as_the_taps(tier, taps):
    x, weight, state = conv_inputs(40, 8, taps)
    x[30, 3] = np.nan
    y = causal_conv(tier, x, weight, state)[0].astype(np.float32)
    assert np.argwhere(np.isnan(y)).tolist() == [[30 + i, 3] for i in range(taps)]


@on_real_tiers
def test_conv_at_the_size_of_a_model(tier):
    for tokens, channels in [(8192, 64), (70, 6144)]:
        check_causal_conv(tier, *conv_inputs(tokens, channels), activation="silu")


def test_no_tokens_leave_the_state_as_it_was(tier):
    for run, arrays in [(delta_rule, delta_inputs(0, 7, 7)), (causal_conv, conv_inputs(0, 7))]:
        y, state = run(tier, *arrays)
        assert len(y) == 0
        assert state.tobytes() == arrays[-1].tobytes()
