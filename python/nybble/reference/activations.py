"""Elementwise functions."""

from collections.abc import Sequence

import numpy as np

from nybble.reference.types import Floats

GELU = 1.5957691, 0.07135482  # 2 sqrt(2 / pi), and that times 0.044715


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


def gelu(x: Floats) -> Floats:
    """In its usual approximation by tanh, since (1 + tanh(z)) / 2 is sigmoid(2 z)."""
    z: Floats = x * (np.square(x) * np.float32(GELU[1]) + np.float32(GELU[0]))
    y: Floats = x * sigmoid(z)
    return y


def soft_cap(x: Floats, cap: float) -> Floats:
    y: Floats = cap * np.tanh(x / cap)
    return y


def swiglu(h: Floats, order: str = "gate_up", limit: float = np.inf) -> Floats:
    return glu(h, "swiglu", order, limit)


def glu(
    h: Floats, activation: str, order: str = "gate_up", limit: float = np.inf, biases: Sequence[Floats] = ()
) -> Floats:
    """The columns of `h` are a run of the gate and an equal run of up in turn, or for "up_gate" the reverse."""
    width = h.shape[-1] // 2
    run = {"interleaved": 1, "interleaved_8": 8}.get(order, max(width, 1))
    pairs = h.reshape(*h.shape[:-1], width // run, 2, run)
    gate, up = pairs[..., int(order == "up_gate"), :], pairs[..., int(order != "up_gate"), :]
    if biases:
        gate, up = gate + biases[0].reshape(-1, run), up + biases[1].reshape(-1, run)
    if limit < np.inf:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    if activation == "swiglu_oai":
        y = gate * sigmoid(1.702 * gate) * (up + 1)
    else:
        y = (gelu if activation == "geglu" else silu)(gate) * up
    return y.reshape(*h.shape[:-1], width)
