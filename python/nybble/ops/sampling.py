"""The best logits of a head, and rankings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import checked, given
from nybble.frameworks import Array
from nybble.reference import ranking
from nybble.reference.types import Floats
from nybble.weights import Weight

Arguments = tuple[list[Array], tuple[int, ...]]

MOST_RANKED = 512


def topk(
    values: Array, k: int, *, ids: Array | None = None, out: Array | None = None, stream: Any = None
) -> tuple[Array, Array]:
    """Rank each row, and return its best ``(values, ids)``: float32 and int32 ``[M, k]``.

    The largest comes first, and ties go to the lower id. NaN ranks lowest, and comes out as minus infinity. Places
    that no entry fills hold minus infinity and -1.

    Args:
        values: ``[M, V]`` in bfloat16, float16 or float32.
        k: From 1 to 512.
        ids: int32 or int64 ``[M, V]`` or ``[V]``, by default the columns. An entry is dropped unless its id is from 0
            to ``2**31 - 2``.
        out, stream: As for `linear`. ``out`` takes the values.
    """
    best, best_ids = call("topk", *topk_arguments(values, k, ids=ids), out=out, stream=stream)
    return best, best_ids


def head_topk(
    x: Array,
    w: Weight,
    k: int,
    *,
    vocab_size: int | None = None,
    first_id: int = 0,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array]:
    """Compute ``topk(x @ w.T, k)`` without storing the logits.

    The values are as exact as those of `indexed_logits`. A GPU finds the candidates at the precision of `linear`, so of
    two logits that are closer than that, either may get the last place.

    Args:
        x: ``[M, K]`` in bfloat16 or float16, or on the CPU also float32.
        w: A ``[V, K]`` weight of any format.
        k: From 1 to 512.
        vocab_size: Only so many of the first rows count. By default all do.
        first_id: The id of the first row, if ``w`` is a shard.
        out, stream: As for `topk`.
    """
    arguments = head_arguments(x, w, k, vocab_size=vocab_size, first_id=first_id)
    values, ids = call("head_topk", *arguments, out=out, stream=stream)
    return values, ids


def indexed_logits(
    x: Array, w: Weight | Array, ids: Array, *, first_id: int = 0, out: Array | None = None, stream: Any = None
) -> Array:
    """Compute ``y[t, c] = x[t] @ w[ids[t, c] - first_id]`` in float32, without rounding the weight.

    Args:
        x, first_id: As for `head_topk`.
        w: ``[V, K]``: a `Weight`, or an array of floats, whose rows are faster to pick.
        ids: int32 or int64 ``[M, C]``, or ``[C]`` for all rows. An id that has no row in ``w`` gives 0.
        out, stream: As for `linear`. The result is float32 ``[M, C]``.
    """
    return call("indexed_logits", *indexed_arguments(x, w, ids, first_id=first_id), out=out, stream=stream)[0]


def topk_arguments(values: Array, k: object, *, ids: Array | None = None) -> Arguments:
    """The arrays and integers of the native op, here and below."""
    return checked("topk", values=values) + given("topk", ids=ids), (integer("topk: k", k, 1, MOST_RANKED),)


def head_arguments(x: Array, w: Weight, k: object, *, vocab_size: object = None, first_id: object = 0) -> Arguments:
    rows = head_rows("head_topk: w", w)
    return [*checked("head_topk", x=x), *w._native], (
        integer("head_topk: k", k, 1, MOST_RANKED),
        rows if vocab_size is None else integer("head_topk: vocab_size", vocab_size, 1, rows),
        shard_start("head_topk", first_id, rows),
        *w._integers,
    )


def indexed_arguments(x: Array, w: Weight | Array, ids: Array, *, first_id: object = 0) -> Arguments:
    if not isinstance(w, Weight):
        return checked("indexed_logits", x=x, ids=ids, w=w), (shard_start("indexed_logits", first_id, 0), 1)
    start = shard_start("indexed_logits", first_id, head_rows("indexed_logits: w", w))
    return [*checked("indexed_logits", x=x, ids=ids), *w._native], (start, 0, *w._integers)


def head_rows(name: str, w: object) -> int:
    if not isinstance(w, Weight):
        raise TypeError(
            f"{name} is a {type(w).__name__}, but must be a Weight; make one with nybble.quantize or Weight.from_dense"
        )
    if len(w.shape) != 2:
        raise ValueError(f"{name} has shape {w.shape}, but needs [V, K]")
    return w.shape[0]


def shard_start(op: str, first_id: object, rows: int) -> int:
    return integer(f"{op}: first_id", first_id, 0, ranking.ID_LIMIT - rows)


def _matrix(arrays: list[NDArray[Any]], integers: Sequence[int]) -> Floats:
    return np.asarray(call("dequantize", arrays, (*integers, 0))[0])


def _topk(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    values, *ids = arrays
    return ranking.topk(values.astype(np.float32), ids[0] if ids else np.arange(values.shape[1]), integers[0])[:2]


def _head_topk(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    k, vocab_size, first_id, *weight = integers
    return ranking.head_topk(arrays[0].astype(np.float32), _matrix(arrays[1:], weight)[:vocab_size], k, first_id)


def _indexed_logits(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    (x, ids, *weight), (first_id, is_array, *sizes) = arrays, integers
    matrix = weight[0] if is_array else _matrix(weight, sizes)
    return (ranking.indexed_logits(x.astype(np.float32), matrix, ids, first_id),)


def _ranking_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [((*shapes[0][:1], integers[0]), dtype) for dtype in ("float32", "int32")]


def _indexed_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [((*shapes[0][:1], *shapes[1][-1:]), "float32")]


TRAITS["topk"] = Traits(sizes=_ranking_sizes, reference=_topk)
TRAITS["head_topk"] = Traits(sizes=_ranking_sizes, reference=_head_topk)
TRAITS["indexed_logits"] = Traits(sizes=_indexed_sizes, reference=_indexed_logits)
