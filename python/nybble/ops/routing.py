"""What surrounds the experts' GEMMs: choosing experts, sorting by them, and summing their results."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import DTYPES, checked, choice, dtype_code, flag, given
from nybble.frameworks import Array
from nybble.reference import moe as reference

_MOST_EXPERTS = 2**20
_SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")


def route(
    logits: Array,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Array | None = None,
    scales: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    table: Array | None = None,
    tokens: Array | None = None,
) -> tuple[Array, Array]:
    """Choose each token's experts, and return ``(ids, weights)``: int32 and float32 ``[M, top_k]``.

    The best expert comes first. Ties go to the lower id, and NaN ranks lowest.

    Args:
        logits: ``[M, E]`` in bfloat16, float16 or float32.
        top_k: From 1 to E, and on a GPU at most 32.
        scoring: "softmax" over all experts, "sigmoid" or "sqrt_softplus". The weights are the chosen experts' scores.
        renormalize: Divide the weights by their sum, unless it is zero.
        bias: ``[E]``. Experts are then ranked by ``score + bias``. The weights do not include it.
        scales: ``[E]``, which multiply the experts' final weights.
        groups, top_groups: The experts form so many equal runs, on a GPU at most 32, and only those of the best
            ``top_groups`` can be chosen. A group is ranked by the sum of its best two ``score + bias``.
        table, tokens: Hash routing, with int32 or int64 ``[V, top_k]`` and ``[M]``. The ids are ``table[tokens]``,
            whatever their scores. A token or an id out of range gives the id -1 and the weight 0.
    """
    options = {"bias": bias, "scales": scales, "groups": groups, "top_groups": top_groups}
    options = {**options, "table": table, "tokens": tokens}
    ids, weights = call("route", *route_arguments(logits, top_k, scoring=scoring, renormalize=renormalize, **options))
    return ids, weights


def route_arguments(
    logits: Array,
    top_k: object,
    *,
    scoring: object = "softmax",
    renormalize: object = True,
    bias: Array | None = None,
    scales: Array | None = None,
    groups: object = 1,
    top_groups: object = 1,
    table: Array | None = None,
    tokens: Array | None = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    if (table is None) != (tokens is None):
        raise ValueError("route: table and tokens must be given together")
    if table is not None and (bias is not None or groups != 1):
        raise ValueError("route: a table chooses the experts, so it takes neither a bias nor groups")
    return checked("route", logits=logits) + given("route", bias=bias, scales=scales, table=table, tokens=tokens), (
        integer("route: top_k", top_k, 1, _MOST_EXPERTS),
        choice("route: scoring", scoring, _SCORINGS),
        flag("route: renormalize", renormalize),
        *(0 if bias is None else 1, 0 if scales is None else 1),
        integer("route: groups", groups, 1, _MOST_EXPERTS),
        integer("route: top_groups", top_groups, 1, _MOST_EXPERTS),
        0 if table is None else 1,
    )


def moe_sort(topk_ids: Array, experts: int) -> tuple[Array, Array, Array]:
    """Give each id a row, so that an expert's rows are together and in the order of their tokens.

    Args:
        topk_ids: int32 or int64 ``[M, k]``. Ids out of range get no row.
        experts: Their number, E.

    Returns:
        ``(offsets, sources, positions)``, all int32. Expert ``e`` has the rows from ``offsets[e]`` up to
        ``offsets[e + 1]``. ``sources`` ``[M * k]`` is the token of each row, and ``positions`` ``[M, k]`` the row of
        each id. Both are -1 where there is none.
    """
    integers = [integer("moe_sort: experts", experts, 1, _MOST_EXPERTS)]
    offsets, sources, positions = call("moe_sort", checked("moe_sort", topk_ids=topk_ids), integers)
    return offsets, sources, positions


def moe_combine(
    y: Array,
    positions: Array,
    topk_weights: Array,
    *,
    out_dtype: Any = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Compute ``out[t] = sum(topk_weights[t, j] * y[positions[t, j]])`` in float32, in the order of ``j``.

    Args:
        y: ``[R, D]`` in bfloat16, float16 or float32.
        positions: ``[M, k]``, as from `moe_sort`. One that is out of range adds nothing, whatever its weight.
        topk_weights: ``[M, k]`` in bfloat16, float16 or float32.
        out_dtype, out, stream: As for `linear`. The result is ``[M, D]``.
    """
    arrays = checked("moe_combine", y=y, positions=positions, topk_weights=topk_weights)
    return call("moe_combine", arrays, [dtype_code("moe_combine", out_dtype, out, y)], out=out, stream=stream)[0]


def sigmoid_gate(
    y: Array,
    x: Array,
    w: Array | None = None,
    *,
    addend: Array | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Compute ``y * sigmoid(x @ w) + addend``, the gate of a shared expert, with the shape and dtype of ``y``.

    Each array is bfloat16, float16 or float32.

    Args:
        y: ``[M, D]``.
        x: ``[M, K]``. Without ``w`` it holds the logits themselves, as ``[M]`` or ``[M, 1]``.
        w: An array, ``[K]`` or ``[1, K]``.
        addend: ``[M, D]``, such as the sum of the routed experts.
        out, stream: As for `linear`.
    """
    arrays = checked("sigmoid_gate", y=y, x=x) + given("sigmoid_gate", w=w, addend=addend)
    return call("sigmoid_gate", arrays, (int(w is not None),), out=out, stream=stream)[0]


def _route(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    top_k, scoring, renormalize, *present, groups, top_groups, has_table = integers
    rest = (array.astype(np.float32) for array in arrays)
    logits, (bias, scales) = next(rest), (next(rest) if has else None for has in present)
    scores = reference.expert_scores(logits, _SCORINGS[scoring])
    if has_table:
        ids = reference.hashed_experts(arrays[-2], arrays[-1], logits.shape[1])
    else:
        ids = reference.best_experts(logits, scores, top_k, bias, groups, top_groups)
    return ids, reference.expert_weights(scores, ids, bool(renormalize), scales)


def _moe_sort(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    return reference.moe_sort(arrays[0], integers[0])


def _moe_combine(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    y, positions, weights = arrays
    return (reference.moe_combine(y.astype(np.float32), positions, weights.astype(np.float32)),)


def _sigmoid_gate(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    floats, gating = [array.astype(np.float32) for array in arrays], 2 + integers[0]
    return (sum(floats[gating:], reference.sigmoid_gate(*floats[:gating])),)


def _route_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [((*shapes[0][:1], integers[0]), dtype) for dtype in ("int32", "float32")]


def _sort_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [(shape, "int32") for shape in ((integers[0] + 1,), (prod(shapes[0]),), shapes[0])]


def _combine_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [((*shapes[1][:1], *shapes[0][1:]), DTYPES[integers[0]])]


TRAITS["route"] = Traits(sizes=_route_sizes, reference=_route)
TRAITS["moe_sort"] = Traits(sizes=_sort_sizes, reference=_moe_sort)
TRAITS["moe_combine"] = Traits(sizes=_combine_sizes, reference=_moe_combine)
TRAITS["sigmoid_gate"] = Traits(like=0, reference=_sigmoid_gate)
