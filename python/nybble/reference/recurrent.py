"""The two recurrences of Gated DeltaNet. Each returns its new state and leaves the old one as it was."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nybble.reference.activations import sigmoid, softplus
from nybble.reference.types import Floats

Indices = NDArray[np.int64]


def causal_conv(x: Floats, weight: Floats, history: Floats) -> tuple[Floats, Floats]:
    """Filter each channel of ``x [T, C]`` with ``weight [C, taps]``, whose last tap meets the current token.

    ``history [taps - 1, C]`` holds the inputs before ``x``, oldest first.
    """
    inputs = np.concatenate([history, x])
    y = np.zeros_like(x)
    for tap in range(weight.shape[1]):
        y += inputs[tap : tap + len(x)] * weight[:, tap]
    return y, inputs[len(x) :].copy()


def delta_rule(
    q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats, state: Floats
) -> tuple[Floats, Floats]:
    """The gated delta rule, token by token.

    Args:
        q, k: ``[T, key_heads, key]``. Value head ``j`` uses key head ``j // (heads // key_heads)``.
        v: ``[T, heads, value]``.
        log_decay, beta: ``[T, heads]``.
        state: ``[heads, value, key]``.
    """
    tokens, y = Tokens.of(q, k, v, log_decay[..., None], beta), np.empty_like(v)
    for t in range(len(v)):
        state, y[t] = tokens.step(t, state)
    return y, state


def forget_gate(raw: Floats, a_log: Floats, dt_bias: Floats, lower_bound: float | None = None) -> Floats:
    """The logarithm of the decay."""
    rate, x = np.exp(a_log), raw + dt_bias
    return -rate * softplus(x) if lower_bound is None else lower_bound * sigmoid(rate * x)


def advance(state: Floats, k: Floats, decay: Floats, v: Floats, beta: Floats) -> Floats:
    """One token. ``k`` and ``decay`` are ``[heads, key]``, ``v`` is ``[heads, value]`` and ``beta`` ``[heads, 1]``."""
    state = state * decay[:, None, :]
    prediction = state @ k[:, :, None]  # from the decayed state
    state += beta[:, :, None] * (v[:, :, None] - prediction) * k[:, None, :]
    return state


@dataclass(frozen=True)
class Tokens:
    """`q`, and the arguments of `advance`, each with a leading axis of tokens."""

    q: Floats
    updates: tuple[Floats, Floats, Floats, Floats]

    @classmethod
    def of(cls, q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats) -> "Tokens":
        """As `delta_rule` takes them, but ``log_decay`` is ``[T, heads, 1 or key]``."""
        q, k = (np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
        return cls(q, (k, np.broadcast_to(np.exp(log_decay), k.shape), v, beta[..., None]))

    def step(self, t: int, state: Floats) -> tuple[Floats, Floats]:
        """The state after token `t`, and its result."""
        state = advance(state, *(x[t] for x in self.updates))
        return state, (state @ self.q[t, :, :, None])[..., 0]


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
        return enumerate(map(range, self.offsets[:-1].clip(0, tokens), self.offsets[1:].clip(0, tokens)))

    def checkpoint(self, i: int, t: int) -> list[int]:
        """The slot, if any, that keeps the state of sequence `i` after its token `t`."""
        return [self.checkpoints[i, 1]] if self.checkpoints is not None and self.checkpoints[i, 0] == t else []


def steps(tokens: Tokens, batch: Batch, pool: Floats) -> tuple[Floats, Floats]:
    """The results and the new pool, which holds each sequence's last state, or with ``[N, n]`` slots its snapshots."""
    y, new = np.zeros_like(tokens.updates[2]), pool.copy()
    for i, span in batch.sequences(len(y)):
        slots, column = np.atleast_1d(batch.slots[i]), 0 if batch.accepted is None else int(batch.accepted[i]) - 1
        if not (0 <= column < len(slots) and 0 <= slots[column] < len(pool)):
            continue
        state = pool[slots[column]]
        for t, token in enumerate(span):
            state, y[token] = tokens.step(token, state)
            _store(new, batch.checkpoint(i, t), state)
            if batch.slots.ndim == 2:
                _store(new, slots[t : t + 1].tolist(), state)
            elif token == span[-1]:
                new[slots[0]] = state
    return y, new


def replay(tokens: Tokens, batch: Batch, pool: Floats, drafts: Floats) -> tuple[Floats, Floats, Floats]:
    """The results, the pool with the accepted drafts applied, and the drafts with the new tokens in their place.

    ``drafts`` is ``[slots, heads, n, 2 * key + value + 1]``, and an entry is the arguments of `advance` side by side.
    """
    y, new, logged = np.zeros_like(tokens.updates[2]), pool.copy(), drafts.copy()
    (value, key), room = pool.shape[2:], drafts.shape[2]
    for i, span in batch.sequences(len(y)):
        if not 0 <= (slot := batch.slots[i]) < len(pool):
            continue
        state = pool[slot]
        for t in range(0 if batch.accepted is None else min(batch.accepted[i], room)):
            state = advance(state, *np.split(drafts[slot, :, t], [key, 2 * key, 2 * key + value], axis=-1))
        new[slot] = state
        for t, token in enumerate(span):
            state, y[token] = tokens.step(token, state)
            _store(new, batch.checkpoint(i, t), state)
            if t < room:
                logged[slot, :, t] = np.concatenate([x[token] for x in tokens.updates], axis=-1)
    return y, new, logged


def _store(pool: Floats, slots: list[int], state: Floats) -> None:
    pool[[slot for slot in slots if 0 <= slot < len(pool)]] = state
