"""Calls of `delta_rule` on a pool of states, and a float64 oracle for them."""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F

from support.frameworks import BF16, error, normal
from support.sequences import delta_inputs, exact

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)
TOLERANCES = {BF16: 5e-3, F16: 1e-3, F32: 1e-5}
IN_CHUNKS = 1e-2  # for the result and the state
_INDICES = ("offsets", "slots", "accepted", "checkpoints")


@dataclass(frozen=True)
class Call:
    inputs: list  # q, k, v, log_decay, beta
    state: np.ndarray
    options: dict

    @property
    def states(self):
        return [self.state, *([self.options["drafts"]] if "drafts" in self.options else [])]

    def having(self, **options):
        """Lists of indices become int32."""
        arrays = {name: np.int32(value) for name, value in options.items() if name in _INDICES and type(value) is list}
        return replace(self, options=self.options | options | arrays)

    def converted(self, convert):
        """With every array but the states converted."""
        options = {name: x for name, x in self.options.items() if isinstance(x, np.ndarray) and name != "drafts"}
        return Call(
            [*map(convert, self.inputs)], self.state, self.options | {n: convert(x) for n, x in options.items()}
        )

    def run(self, function, framework):
        options = {name: framework.put(x) if isinstance(x, np.ndarray) else x for name, x in self.options.items()}
        return function(*framework.put_all([*self.inputs, self.state]), **options)

    def expected(self):
        return expected_steps(*self.inputs, self.state, **self.options)

    def check(self, results):
        """Each token and each head's state is near the oracle's, and what is not to be written has its old bits."""
        (y, *states), (expected, *expected_states) = results, self.expected()
        assert y.dtype == self.options.get("out_dtype", self.inputs[2].dtype)
        in_chunks = self.options.get("chunked")
        assert_near(y, expected, IN_CHUNKS if in_chunks else TOLERANCES[y.dtype])
        for state, values, before in zip(states, expected_states, self.states, strict=True):
            kept = (values == before) | np.isnan(values)
            assert state[kept].tobytes() == before[kept].tobytes()
            assert_near(
                np.where(kept, 0, state), np.where(kept, 0, values), IN_CHUNKS if in_chunks else TOLERANCES[F32]
            )
        return results


def with_gaps(pool, gap):
    """The same states, with `gap` floats of NaN before each slot."""
    wide = np.full((len(pool), gap + pool[0].size), np.nan, F32)
    wide[:, gap:] = pool.reshape(len(pool), -1)
    return wide[:, gap:].reshape(pool.shape)


def assert_near(actual, expected, tolerance):
    """In the whole, and in each matrix of the last two axes. One that should be zeros must be."""
    assert actual.shape == expected.shape
    assert not expected.any() or error(actual, expected) < tolerance
    wrong, right = (np.linalg.norm(x, axis=(-2, -1)) for x in (actual.astype(float) - expected, expected))
    assert (wrong <= 3 * tolerance * right).all()


def random_call(tokens, pool, key=24, value=6, *, key_heads=1, group=2, dtype=BF16, seed=0, **options):
    """`pool` is the number of slots. `channels` gives each key channel a decay, `raw` is the shape of `dt_bias` after
    its heads, and `room` the number of drafts, which start as a previous call may have left them."""
    channels, raw, room = options.pop("channels", False), options.pop("raw", None), options.pop("room", None)
    *inputs, _ = delta_inputs(tokens, key, value, key_heads=key_heads, group=group, dtype=dtype, seed=seed)
    rng, heads = np.random.default_rng(seed + 1), key_heads * group
    if channels:
        inputs[3] = (inputs[3][..., None] * rng.uniform(0, 3, (tokens, heads, key))).astype(F32)
    if raw is not None:
        inputs[3:] = [(2 * rng.standard_normal(x.shape)).astype(dtype) for x in inputs[3:]]
        options["a_log"] = rng.uniform(-2, 1, heads).astype(F32)
        options["dt_bias"] = rng.uniform(-4, 0, (heads, *raw)).astype(F32)
    if room is not None:
        shape = (pool, heads, room)
        k, decay = rng.standard_normal((*shape, key)) * key**-0.5, rng.uniform(0.7, 1, (*shape, key if channels else 1))
        entries = [k, np.broadcast_to(decay, k.shape), rng.standard_normal((*shape, value)), rng.random((*shape, 1))]
        options["drafts"] = np.concatenate(entries, -1).astype(F32)
    return Call(inputs, normal(pool, heads, value, key, dtype=F32, seed=seed + 2) / 4, {}).having(**options)


def _update(state, k, decay, v, beta):
    """S diag(decay) (I - beta k k') + beta v k', for each head."""
    erase = torch.eye(k.shape[-1]) - torch.einsum("h,hi,hj->hij", beta[:, 0], k, k)
    return state @ torch.diag_embed(decay) @ erase + torch.einsum("h,hv,hk->hvk", beta[:, 0], v, k)


def _per_token(
    q,
    k,
    v,
    log_decay,
    beta,
    *,
    scale=None,
    normalize=False,
    tiled_heads=False,
    a_log=None,
    dt_bias=None,
    lower_bound=None,
):
    heads, (key_heads, key) = v.shape[1], k.shape[1:]
    key_head_of = [h % key_heads if tiled_heads else h * key_heads // heads for h in range(heads)]
    q, k = (exact(x)[:, key_head_of] for x in (q, k))
    g, beta = exact(log_decay if log_decay.ndim == 3 else log_decay[..., None]), exact(beta)[..., None]
    if normalize:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if a_log is not None:
        rate, g, beta = exact(a_log).exp()[:, None], g + exact(dt_bias).reshape(heads, -1), beta.sigmoid()
        g = -rate * F.softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()
    return q * (key**-0.5 if scale is None else scale), (k, g.exp().expand_as(k), exact(v), beta)


def expected_steps(q, k, v, log_decay, beta, state, *, drafts=None, out_dtype=None, chunked=None, **options):
    offsets, slots, accepted, checkpoints = (options.pop(name, None) for name in _INDICES)
    q, updates = _per_token(q, k, v, log_decay, beta, **options)
    y, pool, log = np.zeros(v.shape), state.astype(float), None if drafts is None else drafts.astype(float)
    sequences = len(offsets) - 1 if offsets is not None else len(state if slots is None else slots)
    for i in range(sequences):
        first, last = np.array([i, i + 1]) * len(v) // sequences if offsets is None else offsets[i : i + 2]
        tokens, taken = range(max(first, 0), min(last, len(v))), None if accepted is None else int(accepted[i])
        if slots is not None and slots.ndim == 2:
            stores = dict(enumerate(slots[i].tolist()))
            start = stores.get(0 if taken is None else taken - 1, -1)
        else:
            start = i if slots is None else int(slots[i])
            stores = {len(tokens) - 1: start} if drafts is None else {}
        if start not in range(len(state)):
            continue
        current = exact(state[start])
        if drafts is not None:
            for entry in exact(drafts[start]).unbind(1)[: max(taken or 0, 0)]:
                current = _update(current, *entry.split([k.shape[2], k.shape[2], v.shape[2], 1], -1))
            pool[start] = current
        for t, token in zip(count(), tokens):
            current = _update(current, *(x[token] for x in updates))
            y[token] = torch.einsum("hvk,hk->hv", current, q[token])
            wanted = int(checkpoints[i, 1]) if checkpoints is not None and checkpoints[i, 0] == t else -1
            for slot in {stores.get(t, -1), wanted} & set(range(len(state))):
                pool[slot] = current
            if drafts is not None and t < drafts.shape[2]:
                log[start, :, t] = torch.cat([x[token] for x in updates], -1)
    return (y, pool) if drafts is None else (y, pool, log)


def _saturated_gates(**options):
    call = random_call(6, 1, raw=(), **options)
    call.inputs[3][:, 0], call.inputs[4][:, 1] = [-300, -30, 19, 25, 300, 0], [0, 300, -300, 30, -30, 1]
    return call.having(a_log=np.float32([-4, 0]))


def _cleared():
    call = random_call(4, 1, channels=True)
    call.inputs[3][1, 0], call.inputs[3][2, 1, ::2] = -np.inf, -1e9
    return call


def _keys_of_any_length():
    call = random_call(5, 1, normalize=True, room=5)
    q, k = call.inputs[:2]
    k[0], k[1], k[2], q[3] = 0, k[1] * 1e4, k[2] * 1e-4, 0
    return call


def _a_state_of_a_million():
    call = random_call(3, 1, dtype=F16, channels=True, raw=(24,), lower_bound=-5, normalize=True, out_dtype="float32")
    return replace(call, state=call.state * 4e6).having(scale=1)


def _stale_drafts():
    call = random_call(2, 3, room=4, slots=[2, 0], accepted=[1, 0])
    drafts = call.options["drafts"]
    drafts[:2] = drafts[2, :, 1:] = call.state[1] = np.nan
    return call


_FAR = 2**32  # nothing in the low 32 bits
_ROWS = np.arange(12, dtype=np.int32).reshape(4, 3)

SCENARIOS = {
    "equal-sequences": lambda: random_call(6, 3, out_dtype="bfloat16"),
    "equal-sequences-in-slots": lambda: random_call(6, 4, slots=[3, 1], scale=0.3),
    "ragged": lambda: random_call(14, 5, offsets=[0, 1, 1, 12, 14], slots=[4, 0, 2, 1], normalize=True),
    "tokens-of-no-sequence": lambda: random_call(7, 3, offsets=[2, 3, 5]),
    "offsets-are-clamped": lambda: random_call(4, 4, offsets=np.int64([-_FAR, -1, 1, _FAR + 2, _FAR + 3])),
    "more-sequences-than-slots": lambda: random_call(4, 2, offsets=[0, 1, 2, 4]),
    "slots-out-of-range": lambda: random_call(5, 3, slots=np.int64([-1, 3, 2, _FAR, -_FAR + 1])),
    "no-sequences": lambda: random_call(2, 2, offsets=[0], slots=[]),
    "no-tokens": lambda: random_call(0, 2, offsets=[0, 0, 0], checkpoints=[[0, 1], [0, 0]]),
    "no-slots": lambda: random_call(2, 0, slots=[0]),
    "checkpoints": lambda: random_call(9, 7, slots=[0, 1, 2], checkpoints=[[0, 6], [1, 4], [2, 3]]),
    "checkpoints-out-of-range": lambda: random_call(
        12, 7, slots=[0, 1, 2, 3, 4, -1], checkpoints=np.int64([[-1, 5], [2, 5], [_FAR, 5], [0, 7], [1, -1], [0, 6]])
    ),
    "snapshots": lambda: random_call(9, 12, offsets=[0, 3, 5, 6, 9], slots=_ROWS[::-1], accepted=[1, 2, 3, 3]),
    "snapshots-without-counts": lambda: random_call(4, 12, slots=_ROWS[1:3], normalize=True),
    "snapshots-of-the-first-tokens": lambda: random_call(11, 4, slots=[[2, 0]], accepted=[2], checkpoints=[[9, 3]]),
    "snapshots-with-bad-counts": lambda: random_call(4, 12, slots=_ROWS, accepted=np.int64([0, 4, _FAR + 1, 2])),
    "snapshots-with-bad-slots": lambda: random_call(
        9, 6, slots=[[-1, 0, 6], [1, -1, 2], [3, 4, 9]], accepted=[2, 2, 3]
    ),
    "snapshots-of-no-tokens": lambda: random_call(2, 12, offsets=[0, 0, 2], slots=_ROWS[:2], accepted=[3, 2]),
    "replay": lambda: random_call(6, 5, room=3, offsets=[0, 3, 5, 6], slots=[4, 0, 2], accepted=[3, 0, 1]),
    "replay-without-counts": lambda: random_call(4, 2, room=3, normalize=True),
    "replay-of-the-first-tokens": lambda: random_call(11, 2, room=8, slots=[1], accepted=[8], checkpoints=[[9, 0]]),
    "replay-clamps-counts": lambda: random_call(4, 4, room=2, accepted=np.int64([-1, 3, _FAR, -_FAR + 1])),
    "replay-with-bad-slots": lambda: random_call(3, 2, room=2, slots=[-1, 1, 2], accepted=[2, 2, 2]),
    "replay-commits-without-tokens": lambda: random_call(2, 2, room=2, offsets=[0, 0, 2], accepted=[2, 1]),
    "replay-of-no-tokens-at-all": lambda: random_call(0, 2, room=2, accepted=[1, 2]),
    "replay-reads-only-what-is-accepted": _stale_drafts,
    "raw-gates": lambda: random_call(4, 2, raw=(), normalize=True),
    "raw-gates-with-a-bound": lambda: random_call(4, 2, raw=(), lower_bound=-2.5),
    "raw-gates-saturate": _saturated_gates,
    "raw-gates-saturate-at-the-bound": lambda: _saturated_gates(lower_bound=-5),
    "channels": lambda: random_call(4, 2, channels=True),
    "channels-with-a-bias-for-each-head": lambda: random_call(4, 2, channels=True, raw=()),
    "channels-with-a-bias-for-each": lambda: random_call(4, 2, channels=True, raw=(24,)),
    "channels-with-a-flat-bias": lambda: random_call(4, 2, channels=True, raw=()).having(dt_bias=normal(48)),
    "channels-replayed": lambda: random_call(4, 2, channels=True, raw=(24,), lower_bound=-5, room=2, accepted=[2, 1]),
    "tiled-heads": lambda: random_call(4, 2, key_heads=2, group=3, tiled_heads=True, raw=()),
    "tiled-heads-replayed": lambda: random_call(4, 2, key_heads=3, tiled_heads=True, room=2, accepted=[2, 1]),
    "a-decay-of-zero": _cleared,
    "keys-of-any-length": _keys_of_any_length,
    "a-state-of-a-million": _a_state_of_a_million,
}


def _chunks(tokens, pool, key=16, value=16, **options):
    return random_call(tokens, pool, key, value, chunked=True, **{"group": 1} | options)


def _many_chunked():
    """More sequences than a warp has lanes, since those search the offsets."""
    offsets = np.cumsum([1, *np.random.default_rng(0).integers(0, 4, 35)], dtype=np.int32)
    return _chunks(offsets[-1] + 1, 35, offsets=offsets)


CHUNKED_SCENARIOS = {
    "equal-sequences-in-slots": lambda: _chunks(140, 4, slots=[3, 1], scale=0.3),
    "equal-sequences-of-the-pool": lambda: _chunks(9, 3, raw=()),
    "ragged": lambda: _chunks(200, 6, offsets=[0, 1, 1, 65, 195, 200], slots=[4, 0, 2, 5, 1], normalize=True),
    "ragged-on-the-borders": lambda: _chunks(256, 4, offsets=[0, 64, 127, 128, 256], dtype=F16),
    "many-sequences": _many_chunked,
    "tokens-of-no-sequence": lambda: _chunks(210, 2, value=7, group=2, offsets=[70, 75, 80]),
    "offsets-are-clamped": lambda: _chunks(4, 4, offsets=np.int64([-_FAR, -1, 1, _FAR + 2, _FAR + 3])),
    "more-sequences-than-slots": lambda: _chunks(70, 2, offsets=[0, 1, 2, 70]),
    "slots-out-of-range": lambda: _chunks(15, 3, slots=np.int64([-1, 3, 2, _FAR, -_FAR + 1])),
    "empty-sequences-share-a-slot": lambda: _chunks(5, 1, offsets=[0, 0, 5, 5], slots=[0, 0, 0]),
    "no-sequences": lambda: _chunks(70, 2, offsets=[0], slots=[]),
    "no-tokens": lambda: _chunks(0, 2, offsets=[0, 0, 0], checkpoints=[[0, 1], [0, 0]]),
    "no-slots": lambda: _chunks(2, 0, slots=[0]),
    "checkpoints": lambda: _chunks(210, 7, slots=[0, 1, 2], checkpoints=[[0, 6], [63, 4], [69, 3]]),
    "checkpoints-of-a-ragged-batch": lambda: _chunks(
        204, 8, offsets=[1, 67, 68, 68, 203], slots=[0, 1, 2, 3], checkpoints=[[64, 7], [0, 6], [0, 5], [2, 4]]
    ),
    "checkpoints-out-of-range": lambda: _chunks(
        12, 7, slots=[0, 1, 2, 3, 4, -1], checkpoints=np.int64([[-1, 5], [2, 5], [_FAR, 5], [0, 7], [1, -1], [0, 6]])
    ),
    "a-checkpoint-of-a-skipped-sequence": lambda: _chunks(70, 2, slots=[-1], checkpoints=[[30, 1]]),
    "raw-gates": lambda: _chunks(70, 2, group=3, raw=(), normalize=True, slots=[1]),
    "raw-gates-saturate": lambda: _saturated_gates(chunked=True),
    "tiled-heads": lambda: _chunks(9, 1, key_heads=2, group=3, tiled_heads=True, raw=()),
    "kda": lambda: _chunks(150, 2, 44, 37, channels=True, slots=[1], checkpoints=[[69, 0]], scale=0.3),
    "kda-ragged": lambda: _chunks(30, 3, channels=True, offsets=[2, 3, 3, 20, 25], slots=[2, 0, 1, -1], dtype=F16),
    "kda-raw-gates": lambda: _chunks(20, 1, 128, channels=True, raw=(128,), normalize=True, group=2),
    "kda-with-a-bound": lambda: _chunks(20, 1, channels=True, raw=(), lower_bound=-5, key_heads=2),
}


def speculate(run, *, replay, channels, room, accepted):
    """Verifies `room` drafts a round for two requests, which swap places, and of which `accepted[round, request]`
    count. `run` takes a `Call`. Gives the first states, the inputs and results that count, and the last states."""
    options = {"channels": channels, "normalize": True, "out_dtype": "float32"}
    first = random_call(0, 2 if replay else 2 * room, room=room if replay else None, **options)
    homes = np.int32([1, 0]) if replay else np.arange(2 * room, dtype=np.int32).reshape(room, 2).T
    states, counts, kept = first.states, np.full(2, 0 if replay else 1, np.int32), ([], [])
    starts = first.state[homes if replay else homes[:, 0]]
    for round, taken in enumerate([*accepted, None]):
        order = [round % 2, 1 - round % 2]
        inputs = random_call(0 if taken is None else 2 * room, 1, seed=10 + round, **options).inputs
        call = Call(inputs, states[0], first.options).having(slots=homes[order], accepted=counts[order])
        y, *states = run(call.having(drafts=states[1]) if replay else call)
        if taken is not None:
            counts = np.int32(taken)
            for place, request in enumerate(order):
                kept[request].append([x[place * room :][: counts[request]] for x in (*inputs, y)])
    tokens = [[np.concatenate(pieces) for pieces in zip(*rounds, strict=True)] for rounds in kept]
    return starts, tokens, states[0][homes if replay else homes[[0, 1], counts - 1]]
