"""The kernel of `causal_conv` on a pool of states against torch, on each tier, emulated and real."""

import numpy as np
import pytest

import nybble
from nybble.ops import conv
from support.conv_pools import CONV_SCENARIOS, check_conv, conv_call
from support.experts import scattered
from support.frameworks import normal
from support.kernels import both_dtypes, check_rounded_once
from support.pools import with_gaps
from support.rows import run_on
from support.sequences import expected_causal_conv


def run(device, call, gap=0):
    return run_on(device, conv, nybble.causal_conv, gap=gap, **call)


def check(device, call, gap=0):
    return check_conv(run(device, call, gap), call)


@pytest.mark.parametrize("name", CONV_SCENARIOS)
def test_scenario(tier, name):
    for gap in 0, 1:  # a thread has two channels, and then one
        check(tier, CONV_SCENARIOS[name](), gap)


@both_dtypes
@pytest.mark.parametrize("taps", [1, 2, 3, 4])
@pytest.mark.parametrize("last", [5, 40], ids=["short", "long"])
def test_taps_and_channels(tier, last, taps, dtype):
    indices = {"offsets": [1, 2, 4, 4 + last], "slots": [2, 0, 4], "checkpoints": [[0, 1], [0, 5], [3, 3]]}
    for channels, drafts in (7, {}), (258, {}), (6, {"room": 5, "accepted": [1, 5, 2]}), (129, {"room": 1}):
        check(tier, conv_call(last + 5, 6, channels, taps, dtype=dtype, activation="silu", **indices, **drafts))


@pytest.mark.parametrize("taps", [2, 4])
def test_rounds_of_speculation_equal_the_accepted_tokens_alone(tier, taps):
    room, call = 5, conv_call(0, 2, 6, taps, room=5, slots=[1], accepted=[0])
    start, inputs, outputs = call["state"][1:], [], []
    for seed, taken in enumerate([1, 5, 0, 2, 4, 3]):
        x = normal(room, 6, seed=10 + seed)
        y, state, drafts = run(tier, call | {"x": x})
        call |= {"state": state, "drafts": drafts, "accepted": np.int32([taken])}
        inputs.append(x[:taken]), outputs.append(y[:taken])
    expected, last = expected_causal_conv(np.concatenate(inputs), call["weight"], start)
    check_rounded_once(np.concatenate(outputs), expected, slack=1e-6)
    np.testing.assert_array_equal(run(tier, call)[1][1:], last)  # a call without tokens commits the last round


def decoding(tokens, channels, **options):
    """With float32 taps, as the engine has them."""
    call = conv_call(tokens, 7, channels, **options)
    return call | {"weight": normal(channels, 4, dtype=np.dtype(np.float32))}


@both_dtypes
@pytest.mark.parametrize(("channels", "activation"), [(4, None), (516, "silu")])
def test_a_batch_that_decodes_gives_the_bits_of_each_sequence_alone(tier, channels, activation, dtype):
    call = decoding(3, channels, dtype=dtype, activation=activation, slots=[5, 0, 2])
    y, state = check(tier, call)
    for i, slot in enumerate(call["slots"].tolist()):
        own, after = run(tier, call | {"x": call["x"][i : i + 1], "slots": np.int32([slot])})
        assert (own.tobytes(), after[slot].tobytes()) == (y[i].tobytes(), state[slot].tobytes())
    assert run(tier, call | {"x": call["x"][:, None]})[0].tobytes() == y.tobytes()


@pytest.mark.parametrize("gap", [4, 3])  # with the second, a slot is not aligned to 16 bytes
def test_a_batch_that_decodes_with_padding_gaps_and_bad_slots(tier, gap):
    call = decoding(8, 12, offsets=[1, 1, 2, 3, 6, 7, 7, 7, 7], slots=[4, -1, 7, 4, 0, -1, -1, 0])
    check(tier, call | {"state": with_gaps(call["state"], gap)}, gap)


def test_a_batch_axis_with_slots_checkpoints_and_drafts(tier):
    call = conv_call(6, 4, room=3, slots=[3, 0], accepted=[2, 1], checkpoints=[[1, 2], [-1, 1]])
    y, *states = run(tier, call | {"x": call["x"].reshape(2, 3, 10)})
    check_conv([y.reshape(6, 10), *states], call)


def test_strided_arrays_and_gaps_between_slots(tier):
    call = conv_call(9, 4, room=3, offsets=[0, 5, 8], slots=[2, 0], accepted=[3, 1], checkpoints=[[1, 3], [-1, 1]])
    gaps = {"state": 3, "drafts": 8}
    check(tier, {name: with_gaps(x, gaps[name]) if name in gaps else scattered(x) for name, x in call.items()})
