"""The chunked kernels of `delta_rule` on a pool of states against float64, on each tier, emulated and real."""

from dataclasses import replace

import numpy as np
import pytest

import nybble
from nybble.ops import recurrent
from support.experts import scattered
from support.frameworks import BF16, error
from support.kernels import on_real_tiers
from support.pools import CHUNKED_SCENARIOS, F16, F32, Call, random_call, with_gaps
from support.rows import run_on

WITH_EQUAL_KEYS = 2.5e-2, 5e-2  # for the result and the state


def run(device, call, gap=0):
    return run_on(device, recurrent, nybble.delta_rule, *call.inputs, call.state, gap=gap, **call.options)


def check(device, call, gap=0):
    return call.check(run(device, call, gap))


def bits(results):
    return [result.tobytes() for result in results]


@pytest.mark.parametrize("name", CHUNKED_SCENARIOS)
def test_scenario(tier, name):
    check(tier, CHUNKED_SCENARIOS[name](), gap=len(name) % 2)


def test_a_checkpoint_and_its_sequence_have_the_bits_of_two_calls(tier):
    """So a prefix cache that starts from the checkpoint repeats what the first request got."""
    call = random_call(100, 2, 16, 16, group=1, chunked=True, slots=[0], checkpoints=[[69, 1]])
    y, state = check(tier, call)
    first, rest = (Call([x[rows] for x in call.inputs], call.state[:1], {}) for rows in (slice(70), slice(70, None)))
    before, between = run(tier, first)
    after, last = run(tier, replace(rest, state=between))
    assert bits([y, state]) == bits([np.concatenate([before, after]), np.concatenate([last, between])])


def test_a_ragged_batch_gives_the_bits_of_each_sequence_alone(tier):
    offsets = [3, 10, 80, 81]
    call = random_call(83, 3, 16, 16, group=1, chunked=True, raw=(), normalize=True)
    for x in call.inputs:
        x[:3] = x[81:] = np.nan
    y, state = check(tier, call.having(offsets=offsets))
    for i, rows in enumerate(map(slice, offsets, offsets[1:])):
        alone = Call([x[rows] for x in call.inputs], call.state[i : i + 1], call.options)
        assert bits(run(tier, alone)) == bits([y[rows], state[i]])


def test_a_batch_axis_with_slots_and_checkpoints(tier):
    call = random_call(10, 4, 16, 16, chunked=True, slots=[3, 0], checkpoints=[[1, 2], [-1, 1]])
    y, state = run(tier, replace(call, inputs=[x.reshape(2, 5, *x.shape[1:]) for x in call.inputs]))
    call.check([y.reshape(10, 2, 16), state])


@pytest.mark.parametrize("gap", [4, 3])
def test_any_strides_and_gaps_between_slots_give_the_same_bits(tier, gap):
    indices = {"offsets": [0, 5, 8], "slots": [2, 0], "checkpoints": [[1, 3], [-1, 1]]}
    call = random_call(9, 4, 16, 16, chunked=True, raw=(), **indices)
    spaced = replace(call.converted(scattered), state=with_gaps(call.state, gap))
    assert bits(run(tier, spaced)) == bits(check(tier, call))


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_dtypes_of_raw_gates(tier, dtype):
    call = random_call(5, 1, 16, 16, chunked=True, raw=())
    call.inputs[3:] = (x.astype(F32).astype(dtype) for x in call.inputs[3:])
    check(tier, call.having(a_log=call.options["a_log"].astype(F16), dt_bias=call.options["dt_bias"].astype(BF16)))


@pytest.mark.parametrize("kind", ["steep", "resets", "none"])
def test_kda_with_any_decay(tier, kind):
    """exp(-G) overflows within two tokens of the first."""
    call, rng = (
        random_call(80, 1, 32, 16, group=1, chunked=True, channels=True, normalize=True),
        np.random.default_rng(0),
    )
    log_decay = call.inputs[3]
    if kind == "steep":
        log_decay[..., ::2] = -rng.uniform(0, 100, (80, 1, 16))
    elif kind == "resets":
        log_decay[rng.random(log_decay.shape) < 0.05] = -np.inf
    else:
        log_decay[:] = 0
    check(tier, call)


@pytest.mark.parametrize("channels", [False, True], ids=["gdn", "kda"])
@pytest.mark.parametrize(("decay", "beta"), [(0, 0.83), (0.01, 0.99)])
def test_equal_keys_with_slow_decay(tier, channels, decay, beta):
    """Each write undoes the one before, so the sums are far smaller than their terms, which are rounded to bf16."""
    call = random_call(256, 1, 128, 16, group=1, chunked=True, channels=channels, normalize=True, seed=3)
    _, k, _, log_decay, _ = call.inputs
    k[:], call.inputs[4] = k[0], np.full((256, 1), beta, F32)
    log_decay *= decay / -log_decay.mean()
    for result, expected, bound in zip(run(tier, call), call.expected(), WITH_EQUAL_KEYS, strict=True):
        assert error(result, expected) < bound


@pytest.mark.parametrize("tier", ["emulated-70"], indirect=True)
def test_kda_on_volta_which_loads_nothing_ahead(tier):
    check(tier, CHUNKED_SCENARIOS["kda"]())


def test_kda_with_any_strides_and_a_batch_axis(tier):
    call = random_call(10, 2, 16, 16, group=1, chunked=True, channels=True, raw=(16,))
    y, state = run(tier, replace(call, inputs=[x.reshape(2, 5, *x.shape[1:]) for x in call.inputs]))
    assert bits(run(tier, call.converted(scattered))) == bits(call.check([y.reshape(10, 1, 16), state]))


@on_real_tiers
@pytest.mark.parametrize("gates", [{"raw": ()}, {"raw": (128,), "channels": True}], ids=["gdn", "kda"])
def test_at_the_size_of_a_model(tier, gates):
    indices = {
        "offsets": [0, 1, 331, 332, 520],
        "slots": [5, 0, 3, 1],
        "checkpoints": [[-1, 0], [255, 2], [0, 6], [99, 4]],
    }
    call = random_call(
        528, 7, 128, 128, key_heads=2, chunked=True, normalize=True, tiled_heads=True, **gates, **indices
    )
    assert bits(check(tier, call)) == bits(run(tier, call))
