"""The two recurrences of Gated DeltaNet. Each returns its new state and leaves the old one as it was."""

import numpy as np

from nybble.reference.types import Floats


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
    q, k = (np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    y = np.empty_like(v)
    for t in range(len(v)):
        state = state * np.exp(log_decay[t, :, None, None])
        prediction = state @ k[t, :, :, None]  # from the decayed state
        state += beta[t, :, None, None] * (v[t, :, :, None] - prediction) * k[t, :, None, :]
        y[t] = (state @ q[t, :, :, None])[..., 0]
    return y, state
