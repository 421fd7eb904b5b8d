"""Mixtures of experts, in float32."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.reference import activations
from nybble.reference.rounding import round_input, round_output, rounded
from nybble.reference.types import Floats

Indices = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Stack:
    """`[E, N, K]` weights. `matrix(e)` makes those of one expert, and is called only for experts that have rows."""

    experts: int
    rows: int
    matrix: Callable[[int], Floats]


def expert_scores(logits: Floats, scoring: str) -> Floats:
    if scoring != "softmax":
        return activations.sigmoid(logits) if scoring == "sigmoid" else np.sqrt(activations.softplus(logits))
    scores = np.exp(logits - np.fmax.reduce(logits, axis=-1, keepdims=True))
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores


def best_experts(
    logits: Floats, scores: Floats, top_k: int, bias: Floats | None = None, groups: int = 1, top_groups: int = 1
) -> Indices:
    """Of each row, best first. Without a bias the logits rank them, since scores saturate."""
    keys = logits if bias is None else scores + bias
    ids = np.argsort(-keys, axis=-1, kind="stable")  # NaN sorts last
    if groups > 1:
        eligible = _in_best_groups(scores if bias is None else keys, groups, top_groups)
        ids = np.take_along_axis(ids, np.argsort(~np.take_along_axis(eligible, ids, -1), kind="stable"), -1)
    return ids[..., :top_k]


def hashed_experts(table: Indices, tokens: Indices, experts: int) -> Indices:
    """What is out of range gives -1."""
    ids = table.take(tokens, axis=0, mode="clip")
    return np.where(((tokens >= 0) & (tokens < len(table)))[:, None] & (ids >= 0) & (ids < experts), ids, -1)


def expert_weights(scores: Floats, ids: Indices, renormalize: bool, scales: Floats | None = None) -> Floats:
    weights = np.where(ids < 0, 0, np.take_along_axis(scores, ids, axis=-1))
    if renormalize:
        total = weights.sum(axis=-1, keepdims=True)
        weights = np.divide(weights, total, out=np.zeros_like(weights), where=total != 0)
    return weights if scales is None else weights * scales[ids]


def _in_best_groups(scores: Floats, groups: int, top_groups: int) -> NDArray[np.bool_]:
    """For each expert. A group scores as its best two together."""
    size = scores.shape[1] // groups
    best_two = np.sort(np.fmax(scores, -np.inf).reshape(len(scores), groups, size))[..., -2:]
    places = np.argsort(-best_two.sum(axis=-1), kind="stable").argsort()
    return np.repeat(places < top_groups, size, axis=-1)


def moe_sort(ids: Indices, experts: int) -> tuple[Indices, Indices, Indices]:
    """Where each expert's rows start, the token of each row, and the row of each id. What is out of range gets -1."""
    keys = np.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    order = np.argsort(keys, kind="stable")
    offsets = np.searchsorted(keys[order], np.arange(experts + 1))
    order = order[: offsets[-1]]
    sources, positions = np.full((2, ids.size), -1)
    sources[: len(order)], positions[order] = order // ids.shape[1], np.arange(len(order))
    return offsets, sources, positions.reshape(ids.shape)


def moe_combine(y: Floats, positions: Indices, weights: Floats) -> Floats:
    out = np.zeros((len(positions), y.shape[1]), np.float32)
    for rows, weight in zip(positions.T, weights.T, strict=True):
        valid = (rows >= 0) & (rows < len(y))
        out[valid] += weight[valid, None] * y[rows[valid]]
    return out


def sigmoid_gate(y: Floats, x: Floats, w: Floats | None = None) -> Floats:
    logits = x if w is None else x @ w.ravel()
    return y * activations.sigmoid(logits.reshape(len(y), 1))


def grouped_linear(x: Floats, w: Stack, offsets: Indices, gather: Indices | None = None) -> Floats:
    if gather is not None:
        valid = (gather >= 0) & (gather < len(x))
        x, ungathered = np.zeros((len(gather), x.shape[1]), np.float32), x
        x[valid] = ungathered[gather[valid]]
    y = np.zeros((len(x), w.rows), np.float32)
    for expert, rows in _runs(offsets.clip(0, len(x))):
        y[rows] = x[rows] @ w.matrix(expert).T
    return y


def moe(
    x: Floats,
    ids: Indices,
    weights: Floats,
    gate_up: Stack,
    down: Stack,
    *,
    dtype: str = "float32",
    activation: str = "swiglu",
    biases: Sequence[Floats] = (),
    order: str = "gate_up",
    limit: float = np.inf,
    input_format: str | None = None,
    input_scales: tuple[Floats | None, Floats | None] = (None, None),
    packed_scales: Floats | None = None,
    expert_fp8: bool = False,
) -> Floats:
    """Each GEMM's result is rounded to `dtype`. With `packed_scales`, which are one or one for each row, `x` holds
    the values of `input_format` already. `biases` are those of the gate and of up."""

    def as_input(rows: Floats, scales: Floats | None, expert: int) -> tuple[Floats, Floats]:
        return round_input(rows, input_format, None if scales is None else _each(scales, down.experts)[expert])

    offsets, sources, positions = moe_sort(ids, down.experts)
    y = np.zeros((offsets[-1], down.rows), np.float32)
    for expert, rows in _runs(offsets):
        tokens = sources[rows]
        if packed_scales is None:
            values, scale = as_input(x[tokens], input_scales[0], expert)
        else:
            values, scale = x[tokens], _each(packed_scales, len(x))[tokens]
        both = values @ gate_up.matrix(expert).T * scale
        h = rounded(activations.glu(both, activation, order, limit, [bias[expert] for bias in biases]), dtype)
        values, scale = as_input(h, input_scales[1], expert)
        y[rows] = rounded(values @ down.matrix(expert).T * scale, dtype)
    return moe_combine(round_output(y) if expert_fp8 else y, positions, weights)


def _each(scales: Floats, count: int) -> Floats:
    return np.broadcast_to(scales.reshape(-1, 1), (count, 1))


def _runs(offsets: Indices) -> Iterator[tuple[int, slice]]:
    """The experts that have rows, with those rows."""
    for expert in np.flatnonzero(np.diff(offsets) > 0):
        yield int(expert), slice(offsets[expert], offsets[expert + 1])
