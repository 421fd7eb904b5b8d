"""The two recurrences of Gated DeltaNet, for sequences whose states lie in a pool and are updated in place."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nybble.reference.activations import sigmoid, softplus
from nybble.reference.types import Floats

Indices = NDArray[np.int64]

_BLOCK_VALUES = 1 << 16  # of a state, which stay in the cache through a token's three passes


def forget_gate(raw: Floats, a_log: Floats, dt_bias: Floats, lower_bound: float | None = None) -> Floats:
    """The logarithm of the decay."""
    rate, x = np.exp(a_log), raw + dt_bias
    return -rate * softplus(x) if lower_bound is None else lower_bound * sigmoid(rate * x)


def advance(state: Floats, k: Floats, decay: Floats, v: Floats, beta: Floats) -> None:
    """One token, in place. `k` and `decay` are ``[heads, key]``, `v` ``[heads, value]`` and `beta` ``[heads, 1]``."""
    step = max(_BLOCK_VALUES // max(k.shape[1] * v.shape[1], 1), 1)
    for heads in (slice(start, start + step) for start in range(0, len(state), step)):
        block = state[heads]
        block *= decay[heads, None, :]
        prediction = (block @ k[heads, :, None])[..., 0]  # from the decayed state
        block += np.einsum("hv,hk->hvk", beta[heads] * (v[heads] - prediction), k[heads])


@dataclass(frozen=True)
class Tokens:
    """`q`, and the arguments of `advance`, each with a leading axis of tokens."""

    q: Floats
    updates: tuple[Floats, Floats, Floats, Floats]

    @classmethod
    def of(
        cls, q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats, tiled_heads: bool = False
    ) -> "Tokens":
        """
        Args:
            q, k: ``[T, key_heads, key]``. Value head ``j`` uses key head ``j // (heads // key_heads)``, or with
                `tiled_heads` ``j % key_heads``.
            v: ``[T, heads, value]``.
            log_decay, beta: ``[T, heads, 1 or key]`` and ``[T, heads]``.
        """
        ratio = v.shape[1] // k.shape[1]
        q, k = (np.tile(x, (1, ratio, 1)) if tiled_heads else np.repeat(x, ratio, axis=1) for x in (q, k))
        return cls(q, (k, np.broadcast_to(np.exp(log_decay), k.shape), v, beta[..., None]))

    def step(self, t: int, state: Floats) -> Floats:
        """Advances `state` by token `t`, and returns that token's result."""
        advance(state, *(x[t] for x in self.updates))
        return (state @ self.q[t, :, :, None])[..., 0]


@dataclass(frozen=True)
class Batch:
    """N sequences in a pool of states.

    Attributes:
        offsets: ``[N + 1]``, where their tokens start.
        slots: ``[N]``, or ``[N, n]`` with a slot for the state after each of the first n tokens.
        accepted: ``[N]``, how many of the previous call's tokens count.
        checkpoints: ``[N, 2]``, a token and one more slot for the state after it.
    """

    offsets: Indices
    slots: Indices
    accepted: Indices | None = None
    checkpoints: Indices | None = None

    def sequences(self, tokens: int) -> Iterator[tuple[int, range]]:
        bounds = [min(max(offset, 0), tokens) for offset in self.offsets.tolist()]
        return enumerate(map(range, bounds[:-1], bounds[1:]))

    def checkpoint(self, i: int, t: int) -> list[int]:
        """The slot, if any, that keeps the state of sequence `i` after its token `t`."""
        return [self.checkpoints[i, 1]] if self.checkpoints is not None and self.checkpoints[i, 0] == t else []


def causal_conv(
    x: Floats, weight: Floats, batch: Batch, pool: Floats, drafts: Floats | None = None, *, dilation: int = 1
) -> Floats:
    """Convolve each channel of ``x [T, C]`` with ``weight [C, taps]``, whose last tap meets the current token.

    A slot of `pool` holds the earlier inputs that the taps reach, oldest first. With ``drafts [slots, C, n]``
    it takes only the accepted ones of those, and the new inputs are logged there.
    """
    y, past = np.zeros_like(x), pool.shape[2]
    for i, span in batch.sequences(len(x)):
        if not 0 <= (slot := batch.slots[i]) < len(pool):
            continue
        before, own = pool[slot].T, x[span.start : span.stop]
        if drafts is not None:
            accepted = drafts[slot].T[: 0 if batch.accepted is None else max(batch.accepted[i], 0)]
            before = np.concatenate([before, accepted])[len(accepted) :]
            drafts[slot, :, : len(own)] = own[: drafts.shape[2]].T
        inputs = np.concatenate([before, own])
        for tap in range(weight.shape[1]):
            y[span.start : span.stop] += inputs[tap * dilation :][: len(own)] * weight[:, tap]
        for t in range(len(own) if batch.checkpoints is not None else 0):
            _store(pool, batch.checkpoint(i, t), inputs[t + 1 : t + 1 + past].T)
        pool[slot] = (inputs[len(own) :] if drafts is None else inputs[:past]).T
    return y


def steps(tokens: Tokens, batch: Batch, pool: Floats) -> Floats:
    """The gated delta rule. `pool` gets each sequence's last state, or with ``[N, n]`` slots its snapshots."""
    y = np.zeros_like(tokens.updates[2])
    for i, span in batch.sequences(len(y)):
        slots, column = np.atleast_1d(batch.slots[i]), 0 if batch.accepted is None else int(batch.accepted[i]) - 1
        if not (0 <= column < len(slots) and 0 <= slots[column] < len(pool)):
            continue
        state = pool[slots[column]].astype(np.float32, copy=batch.slots.ndim == 2)
        for t, token in enumerate(span):
            y[token] = tokens.step(token, state)
            _store(pool, batch.checkpoint(i, t), state)
            if batch.slots.ndim == 2:
                _store(pool, slots[t : t + 1].tolist(), state)
            elif token == span[-1]:
                pool[slots[0]] = state
    return y


def replay(tokens: Tokens, batch: Batch, pool: Floats, drafts: Floats) -> Floats:
    """The same with drafts: `pool` gets only the accepted ones applied, and the new tokens are logged in their place.

    ``drafts`` is ``[slots, heads, n, 2 * key + value + 1]``, and an entry is the arguments of `advance` side by side.
    """
    y = np.zeros_like(tokens.updates[2])
    (value, key), room = pool.shape[2:], drafts.shape[2]
    for i, span in batch.sequences(len(y)):
        if not 0 <= (slot := batch.slots[i]) < len(pool):
            continue
        state = pool[slot].astype(np.float32)
        for t in range(0 if batch.accepted is None else min(batch.accepted[i], room)):
            advance(state, *np.split(drafts[slot, :, t], [key, 2 * key, 2 * key + value], axis=-1))
        pool[slot] = state
        for t, token in enumerate(span):
            y[token] = tokens.step(token, state)
            _store(pool, batch.checkpoint(i, t), state)
            if t < room:
                drafts[slot, :, t] = np.concatenate([x[token] for x in tokens.updates], axis=-1)
    return y


def _store(pool: Floats, slots: list[int], state: Floats) -> None:
    for slot in slots:
        if 0 <= slot < len(pool):
            pool[slot] = state
