"""Calls of `causal_conv` on a pool of states, and an oracle that gives each sequence to torch's conv1d on its own."""

import numpy as np

from support.experts import F16, F32
from support.frameworks import BF16, normal
from support.kernels import check_rounded_once
from support.sequences import expected_causal_conv

_FAR = 2**32  # nothing in the low 32 bits


def conv_call(tokens, pool, channels=10, taps=4, *, room=None, dtype=BF16, seed=0, **options):
    """The arguments of `causal_conv` by name. `room` is the number of drafts, and lists become int32."""
    arrays = {
        "x": normal(tokens, channels, dtype=dtype, seed=seed),
        "weight": normal(channels, taps, dtype=dtype, seed=1),
        "state": normal(pool, channels, taps - 1, dtype=F32, seed=2),
    }
    if room is not None:
        arrays["drafts"] = normal(pool, channels, room, dtype=F32, seed=3)
    return arrays | {name: np.int32(value) if type(value) is list else value for name, value in options.items()}


def expected_conv(
    x, weight, state, *, offsets=None, slots=None, accepted=None, drafts=None, checkpoints=None, **options
):
    y, pool, log = np.zeros(x.shape), state.copy(), None if drafts is None else drafts.copy()

    def convolved(inputs, before):
        if not len(inputs):
            return inputs, before
        outputs, after = expected_causal_conv(inputs, weight, before[None], **options)
        return outputs, after[0]

    count = len(offsets) - 1 if offsets is not None else len(state if slots is None else slots)
    for i in range(count):
        first, last = np.array([i, i + 1]) * len(x) // count if offsets is None else offsets[i : i + 2]
        rows, slot = slice(max(first, 0), max(last, 0)), i if slots is None else int(slots[i])
        if slot not in range(len(state)):
            continue
        start, own = state[slot], x[rows]
        if accepted is not None:
            start = convolved(drafts[slot].T[: max(accepted[i], 0)], start)[1]
        y[rows], end = convolved(own, start)
        token, copy = (-1, -1) if checkpoints is None else checkpoints[i].tolist()
        if token in range(len(own)) and copy in range(len(state)):
            pool[copy] = convolved(own[: token + 1], start)[1]
        if len(own) or (accepted is not None and accepted[i] > 0):
            pool[slot] = end if drafts is None else start
        for t in range(0 if drafts is None else min(len(own), drafts.shape[2])):
            log[slot, :, t] = own[t]
    return (y, pool) if drafts is None else (y, pool, log)


def check_conv(results, call):
    """States only move inputs around, so they are exact."""
    (y, *states), (expected, *expected_states) = results, expected_conv(**call)
    assert y.dtype == call["x"].dtype
    check_rounded_once(y, expected, slack=1e-6 * (expected != 0))
    for state, values in zip(states, expected_states, strict=True):
        np.testing.assert_array_equal(state, values, strict=True)
    return results


def _many():
    """More sequences than a warp has lanes, since those search the offsets."""
    offsets = np.cumsum([1, *np.random.default_rng(0).integers(0, 12, 70)], dtype=np.int32)
    return conv_call(offsets[-1] + 1, 70, 2, offsets=offsets)


def _stale_drafts():
    call = conv_call(2, 3, room=4, slots=[2, 0], accepted=[1, 0])
    call["drafts"][:2] = call["drafts"][2, :, 1:] = call["state"][1] = np.nan
    return call


def _nan_in_padding():
    call = conv_call(110, 2, offsets=[40, 42, 75])
    call["x"][:40] = call["x"][75:] = np.nan
    return call


# A thread takes 8 tokens if the sequences have at most 8 on average, and otherwise 32.
CONV_SCENARIOS = {
    "one-token-each": lambda: conv_call(3, 5, slots=[4, 0, 2], activation="silu"),
    "equal-sequences": lambda: conv_call(70, 4, slots=[3, 1]),
    "ragged-and-short": lambda: conv_call(27, 6, offsets=[0, 1, 1, 3, 24, 27], slots=[4, 0, 2, 5, 1]),
    "ragged-and-long": lambda: conv_call(135, 6, offsets=[0, 1, 1, 33, 100, 102, 135], activation="silu"),
    "ragged-on-the-borders": lambda: conv_call(128, 4, offsets=[0, 32, 63, 64, 128], dtype=F16),
    "many-sequences": _many,
    "short-padding": lambda: conv_call(23, 3, offsets=[9, 10, 10, 12]),
    "long-padding": _nan_in_padding,
    "offsets-are-clamped": lambda: conv_call(4, 4, offsets=np.int64([-_FAR, -1, 1, _FAR + 2, _FAR + 3])),
    "more-sequences-than-slots": lambda: conv_call(70, 2, offsets=[0, 1, 2, 70]),
    "slots-out-of-range": lambda: conv_call(200, 3, slots=np.int64([-1, 3, 2, _FAR, -_FAR + 1])),
    "empty-sequences-share-a-slot": lambda: conv_call(5, 1, offsets=[0, 0, 5, 5], slots=[0, 0, 0]),
    "no-sequences": lambda: conv_call(40, 2, offsets=[0], slots=[]),
    "no-tokens": lambda: conv_call(0, 2, offsets=[0, 0, 0], checkpoints=[[0, 1], [0, 0]]),
    "no-slots": lambda: conv_call(2, 0, slots=[0]),
    "checkpoints": lambda: conv_call(160, 8, slots=[0, 1, 2, 3], checkpoints=[[0, 6], [1, 4], [32, 7], [39, 5]]),
    "checkpoints-out-of-range": lambda: conv_call(
        12, 7, slots=[0, 1, 2, 3, 4, -1], checkpoints=np.int64([[-1, 5], [2, 5], [_FAR, 5], [0, 7], [1, -1], [0, 6]])
    ),
    "replay": lambda: conv_call(6, 5, room=3, offsets=[0, 3, 5, 6], slots=[4, 0, 2], accepted=[3, 0, 1]),
    "replay-without-counts": lambda: conv_call(4, 2, room=3),
    "replay-of-the-first-tokens": lambda: conv_call(41, 2, room=8, slots=[1], accepted=[8], checkpoints=[[1, 0]]),
    "replay-clamps-counts": lambda: conv_call(4, 4, room=2, accepted=np.int64([-1, 3, _FAR, -_FAR + 1])),
    "replay-with-bad-slots": lambda: conv_call(3, 2, room=2, slots=[-1, 1, 2], accepted=[2, 2, 2]),
    "replay-commits-without-tokens": lambda: conv_call(2, 2, room=2, offsets=[0, 0, 2], accepted=[2, 1]),
    "replay-of-no-tokens-at-all": lambda: conv_call(0, 2, room=2, accepted=[1, 2]),
    "replay-reads-only-what-is-accepted": _stale_drafts,
}
