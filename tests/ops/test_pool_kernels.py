"""The token-by-token kernel of `delta_rule` against float64, on each tier, emulated and real."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from nybble.ops.delta_steps import steps_arguments
from support.experts import scattered
from support.frameworks import BF16
from support.kernels import both_dtypes, on_real_tiers, run_kernels
from support.pools import (
    F16,
    F32,
    SCENARIOS,
    TOLERANCES,
    Call,
    assert_near,
    expected_steps,
    random_call,
    speculate,
    with_gaps,
)
from support.sequences import LAYOUTS
from support.tiers import REAL

each_mode = pytest.mark.parametrize("replay", [False, True], ids=["snapshots", "replay"])
# The tiers differ here only in their number of warps, so the longer tests are emulated on one.
emulated_once = pytest.mark.parametrize(
    "tier", ["emulated-90", *(pytest.param(name, marks=pytest.mark.gpu) for name in REAL)], indirect=True
)


def run(device, call, gap=0):
    return run_kernels(device, *steps_arguments(*call.inputs, call.state, **call.options), gap=gap)


def check(device, call, gap=0):
    return call.check(run(device, call, gap))


def bits(results):
    return [result.tobytes() for result in results]


def verification(sequences, tokens, *sizes, replay, **options):
    accepted = [tokens - i % tokens for i in range(sequences)]
    slots = np.random.default_rng(0).permutation(sequences * (1 if replay else tokens) + 1).astype(np.int32)
    mode = {"slots": slots[1:], "room": tokens} if replay else {"slots": slots[1:].reshape(sequences, tokens)}
    return random_call(sequences * tokens, len(slots), *sizes, accepted=accepted, normalize=True, **mode, **options)


@pytest.mark.parametrize("name", SCENARIOS)
@emulated_once
def test_scenario(tier, name):
    check(tier, SCENARIOS[name]())


@each_mode
@pytest.mark.parametrize(("key", "value"), [(128, 128), (64, 260), (127, 17), (100, 1), (33, 7), (1, 33)])
@emulated_once
def test_head_sizes(tier, key, value, replay):
    sequences, tokens, group = (1, 2, 1) if tier.tier == "emulated" else (2, 5, 2)
    options = {"dtype": F16 if replay == value % 2 else BF16, "channels": key % 2 == 0, "group": group}
    check(tier, verification(sequences, tokens, key, value, replay=replay, **options), gap=value % 3)


@both_dtypes
@pytest.mark.parametrize(("key_heads", "group"), [(3, 1), (2, 3)])
def test_groups_of_heads(tier, key_heads, group, dtype):
    check(tier, verification(1, 2, 16, 4, key_heads=key_heads, group=group, dtype=dtype, raw=(), replay=dtype == F16))


@pytest.mark.parametrize("tokens", [7, 8, 9, 16, 17, 35])
@emulated_once
def test_lengths(tier, tokens):
    check(tier, random_call(tokens, 2, 16, 4, group=1, slots=[1], checkpoints=[[tokens - 2, 0]]))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_dtypes_of_the_gates_and_the_result(tier, dtype):
    call = random_call(2, 1, channels=True, raw=(24,), out_dtype=dtype.name, dtype=F16 if dtype == BF16 else BF16)
    call.inputs[3:] = call.inputs[3].astype(dtype), call.inputs[4].astype(F32 if dtype == F16 else F16)
    check(tier, call.having(a_log=call.options["a_log"].astype(dtype), dt_bias=call.options["dt_bias"].astype(F16)))


@each_mode
@pytest.mark.parametrize("channels", [False, True], ids=["gdn", "kda"])
@emulated_once
def test_rounds_of_speculation_equal_the_accepted_tokens_alone(tier, channels, replay):
    room = 2 if tier.tier == "emulated" else 8
    accepted = [(count, room + 1 - count) for count in range(1, room + 1)]
    results = speculate(partial(run, tier), replay=replay, channels=channels, room=room, accepted=accepted)
    for start, (*inputs, y), last in zip(*results, strict=True):
        expected, state = expected_steps(*inputs, start[None], normalize=True)
        assert_near(y, expected, TOLERANCES[F32])
        assert_near(last, state[0], TOLERANCES[F32])


@each_mode
@emulated_once
def test_any_strides_give_the_same_bits(tier, replay):
    call = verification(2, 2, 16, 4, replay=replay, channels=True, raw=(16,), offsets=[0, 2, 3])
    call = call.having(checkpoints=[[0, np.setdiff1d(range(len(call.state)), call.options["slots"])[0]], [-1, 0]])
    results = bits(check(tier, call))
    assert bits(run(tier, call.converted(scattered))) == results
    for layout in ("aligned-slice", "heads-first", "backwards"):
        assert bits(run(tier, replace(call, inputs=[*map(LAYOUTS[layout], call.inputs)]))) == results


def test_states_aligned_only_to_their_elements(tier):
    call = verification(1, 2, 32, 8, replay=True)
    state, drafts = (np.append(np.float32(np.nan), x)[1:].reshape(x.shape) for x in call.states)
    check(tier, replace(call, state=state).having(drafts=drafts))


@each_mode
@pytest.mark.parametrize("gap", [4, 3])  # with the second, a slot is not aligned to 16 bytes
def test_pools_with_gaps_between_their_slots(tier, gap, replay):
    call = verification(2, 2, 16, 4, replay=replay)
    spaced = replace(call, state=with_gaps(call.state, gap))
    if replay:
        spaced = spaced.having(drafts=with_gaps(call.options["drafts"], gap + 1))
    assert bits(run(tier, spaced)) == bits(check(tier, call))


def test_a_batch_gives_the_bits_of_each_sequence_alone(tier):
    call = random_call(6, 3, channels=True, raw=(24,), lower_bound=-5, normalize=True, dtype=F16)
    y, state = check(tier, call)
    for i in range(3):
        rows = slice(2 * i, 2 * i + 2)
        alone = Call([x[rows] for x in call.inputs], call.state[i : i + 1], call.options)
        assert bits(run(tier, alone)) == bits([y[rows], state[i]])


def decoding(device, key, value, **options):
    """Enough sequences to fill the device, in shuffled slots, with one token each."""
    count = (32 if device.tier == "emulated" else 4 * device.multiprocessors) // (2 * -(-value // 16)) + 5
    slots = np.random.default_rng(0).permutation(count + 1)[1:].astype(np.int32)
    return random_call(count, count + 1, key, value, slots=slots, **options)


@pytest.mark.parametrize(
    ("key", "value", "options"),
    [
        (128, 128, {"raw": (), "normalize": True}),
        (24, 6, {"dtype": F16, "scale": 0.3}),
        (4, 70, {"channels": True, "raw": (4,), "lower_bound": -5, "out_dtype": "float32"}),
        (100, 17, {"key_heads": 2, "group": 2, "tiled_heads": True}),
    ],
)
def test_a_batch_that_decodes_gives_the_bits_of_each_sequence_alone(tier, key, value, options):
    call = decoding(tier, key, value, **options)
    y, state = check(tier, call, gap=value % 3)
    for i, slot in enumerate(call.options["slots"][:3].tolist()):
        alone = Call([x[i : i + 1] for x in call.inputs], call.state[slot : slot + 1], call.options).having(slots=[0])
        assert bits(run(tier, alone)) == bits([y[i], state[slot]])


def test_a_batch_that_decodes_with_padding_gaps_and_bad_slots(tier):
    call = decoding(tier, 16, 20)
    slots = call.options["slots"].copy()
    counts = np.ones(len(slots), np.int32)
    counts[:4], counts[-3:], slots[:3], slots[-1] = (0, 1, 1, 3), 0, (slots[3], -1, len(call.state)), -1
    call = call.having(offsets=np.cumsum([1, *counts], dtype=np.int32), slots=slots)
    assert bits(run(tier, replace(call, state=with_gaps(call.state, 4)))) == bits(check(tier, call))


def test_nan_reaches_only_the_later_tokens_of_its_sequence_and_head(tier):
    call = random_call(6, 6, slots=[[0, 1, 2], [3, 4, 5]])
    clean = check(tier, call)
    call.inputs[2][1, 1] = np.nan
    for result, before in zip(run(tier, call), clean, strict=True):  # a token and its snapshot have the same index
        assert np.isnan(result[1:3, 1].astype(F32)).all()
        result[1:3, 1] = before[1:3, 1]
        assert result.tobytes() == before.tobytes()


@each_mode
@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
@on_real_tiers
def test_at_the_size_of_a_model(tier, kda, replay):
    gates = {"channels": True, "raw": (128,), "lower_bound": -5} if kda else {"raw": ()}
    call = verification(1, 8, 128, 128, key_heads=64 if kda else 16, group=1 if kda else 3, replay=replay, **gates)
    assert bits(check(tier, call)) == bits(run(tier, call))


@on_real_tiers
def test_drafts_are_read_before_they_are_replaced_with_more_blocks_than_fit_a_gpu(tier):
    check(tier, verification(40, 2, 16, 128, key_heads=12, group=4, replay=True))
