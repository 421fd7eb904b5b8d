"""Elementwise functions."""

import numpy as np

from nybble.reference.types import Floats


@np.errstate(over="ignore")  # an infinite exponential gives the right limit
def sigmoid(x: Floats) -> Floats:
    y: Floats = 1 / (1 + np.exp(-x))
    return y


@np.errstate(over="ignore")
def silu(x: Floats) -> Floats:
    y: Floats = x / (1 + np.exp(-x))
    return y


def softplus(x: Floats) -> Floats:
    y: Floats = np.logaddexp(x, 0)
    return y


def swiglu(h: Floats, order: str = "gate_up", limit: float = np.inf) -> Floats:
    """The columns of `h` are a run of the gate and an equal run of up in turn, or for "up_gate" the reverse."""
    width = h.shape[-1] // 2
    run = {"interleaved": 1, "interleaved_8": 8}.get(order, max(width, 1))
    pairs = h.reshape(*h.shape[:-1], width // run, 2, run)
    gate, up = pairs[..., int(order == "up_gate"), :], pairs[..., int(order != "up_gate"), :]
    if limit < np.inf:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    return (silu(gate) * up).reshape(*h.shape[:-1], width)
