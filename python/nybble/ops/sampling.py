"""From a hidden state to a token: the best logits of a head, rankings, and the draw."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer, number, show
from nybble.frameworks import Array, is_array
from nybble.ops.declared import TRAITS, Shape, Traits
from nybble.ops.dispatch import call
from nybble.ops.options import checked, float_bits, float_from, given
from nybble.reference import ranking, sampling
from nybble.reference.types import Floats
from nybble.weights import Weight

Arguments = tuple[list[Array], tuple[int, ...]]

_MOST_RANKED, _HOTTEST = 512, 1e6
_PER_ROW = -1  # in place of a float's bits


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
    x: Array, w: Weight, ids: Array, *, first_id: int = 0, out: Array | None = None, stream: Any = None
) -> Array:
    """Compute ``y[t, c] = x[t] @ w[ids[t, c] - first_id]`` in float32, without rounding the weight.

    Args:
        x, w, first_id: As for `head_topk`.
        ids: int32 or int64 ``[M, C]``, or ``[C]`` for all rows. An id that has no row in ``w`` gives 0.
        out, stream: As for `linear`. The result is float32 ``[M, C]``.
    """
    return call("indexed_logits", *indexed_arguments(x, w, ids, first_id=first_id), out=out, stream=stream)[0]


def sample(
    logits: Array,
    *,
    top_k: int,
    top_p: Array | float = 1.0,
    temperature: Array | float = 1.0,
    ids: Array | None = None,
    noise: Array | None = None,
    noise_index: Array | None = None,
    seed: int | None = None,
    positions: Array | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array, Array]:
    """Draw a token for each row, and return ``(tokens, ids, probabilities)``.

    ``tokens`` is int32 ``[M]``, and -1 where none can be drawn. ``ids`` and the float32 ``probabilities`` are
    ``[M, top_k]``: the candidates as `topk` ranks them, and the distribution that the token was drawn from. The draw
    needs either ``noise``, or ``seed`` and ``positions``.

    Args:
        logits: ``[M, V]`` in bfloat16, float16 or float32. Minus infinity masks a token. A row with NaN or plus
            infinity gets the token -1.
        top_k: From 1 to 512.
        top_p: Above 0 and at most 1, or floats ``[M]``. A candidate stays if it is the first, or if those before it
            have less mass than this.
        temperature: Divides the logits: up to 1e6, or floats ``[M]``. Unless it is above 0, the first candidate wins.
        ids: As for `topk`.
        noise: Exp(1) floats, ``[M, n]`` or ``[n]``. The winner has the largest probability over its noise.
        noise_index: int32 or int64 ``[M, V]``: the column of ``noise`` for each logit, by default its own. One that is
            out of range scores 0.
        seed: From 0 to ``2**64 - 1``. The noise is then that of `Context.decode`, a hash of seed, position and id.
        positions: int32 or int64 ``[M]``: how many tokens come before the one that is drawn.
        out, stream: As for `linear`. ``out`` takes the tokens.
    """
    arguments = sample_arguments(
        logits,
        top_k=top_k,
        top_p=top_p,
        temperature=temperature,
        ids=ids,
        noise=noise,
        noise_index=noise_index,
        seed=seed,
        positions=positions,
    )
    tokens, best_ids, probabilities = call("sample", *arguments, out=out, stream=stream)
    return tokens, best_ids, probabilities


def topk_arguments(values: Array, k: object, *, ids: Array | None = None) -> Arguments:
    """The arrays and integers of the native op, here and below."""
    return checked("topk", values=values) + given("topk", ids=ids), (integer("topk: k", k, 1, _MOST_RANKED),)


def head_arguments(x: Array, w: Weight, k: object, *, vocab_size: object = None, first_id: object = 0) -> Arguments:
    rows = head_rows("head_topk: w", w)
    return [*checked("head_topk", x=x), *w._native], (
        integer("head_topk: k", k, 1, _MOST_RANKED),
        rows if vocab_size is None else integer("head_topk: vocab_size", vocab_size, 1, rows),
        shard_start("head_topk", first_id, rows),
        *w._integers,
    )


def indexed_arguments(x: Array, w: Weight, ids: Array, *, first_id: object = 0) -> Arguments:
    start = shard_start("indexed_logits", first_id, head_rows("indexed_logits: w", w))
    return [*checked("indexed_logits", x=x, ids=ids), *w._native], (start, *w._integers)


def sample_arguments(
    logits: Array,
    *,
    top_k: object,
    top_p: Any = 1.0,
    temperature: Any = 1.0,
    ids: Array | None = None,
    noise: Array | None = None,
    noise_index: Array | None = None,
    seed: object = None,
    positions: Array | None = None,
) -> Arguments:
    if (noise is None) == (seed is None):
        came = "neither noise nor seed" if noise is None else "both noise and seed"
        raise ValueError(f"sample: got {came}, but needs exactly one of them")
    if (seed is None) != (positions is None):
        came = "positions without a seed" if seed is None else "a seed without positions"
        raise ValueError(f"sample: got {came}, but they go together")
    if noise is None and noise_index is not None:
        raise ValueError("sample: got noise_index with a seed, but it needs noise")
    key = 0 if seed is None else integer("sample: seed", seed, 0, 2**64 - 1)
    arrays, bits = checked("sample", logits=logits) + given("sample", ids=ids), [_PER_ROW, _PER_ROW]
    if _is_number("top_p", top_p):
        bits[0] = float_bits(number("sample: top_p", top_p, 0, 1, above=True))
    else:
        arrays.append(top_p)
    if _is_number("temperature", temperature):
        bits[1] = float_bits(number("sample: temperature", temperature, 0, _HOTTEST)) if temperature > 0 else 0
    else:
        arrays.append(temperature)
    return arrays + given("sample", noise=noise, noise_index=noise_index, positions=positions), (
        integer("sample: top_k", top_k, 1, _MOST_RANKED),
        int(ids is not None),
        *bits,
        int(noise is not None),
        int(noise_index is not None),
        key % 2**32,
        key // 2**32,
    )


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


def _is_number(name: str, value: object) -> bool:
    if isinstance(value, Real) and not isinstance(value, bool):
        return True
    if not is_array(value):
        raise TypeError(f"sample: {name} is {show(value)}, but must be a number or an array of floats")
    return False


def _matrix(arrays: list[NDArray[Any]], integers: Sequence[int]) -> Floats:
    return np.asarray(call("dequantize", arrays, (*integers, 0))[0])


def _topk(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    values, *ids = arrays
    return ranking.topk(values.astype(np.float32), ids[0] if ids else np.arange(values.shape[1]), integers[0])[:2]


def _head_topk(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    k, vocab_size, first_id, *weight = integers
    return ranking.head_topk(arrays[0].astype(np.float32), _matrix(arrays[1:], weight)[:vocab_size], k, first_id)


def _indexed_logits(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    x, ids, *weight = arrays
    return (ranking.indexed_logits(x.astype(np.float32), _matrix(weight, integers[1:]), ids, integers[0]),)


def _sample(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    top_k, has_ids, top_p, temperature, has_noise, has_noise_index, low, high = integers
    logits, rest = arrays[0].astype(np.float32), iter(arrays[1:])
    ids = next(rest) if has_ids else np.arange(logits.shape[1])
    settings = [
        next(rest).astype(np.float32)[:, None] if bits == _PER_ROW else np.full((1, 1), float_from(bits), np.float32)
        for bits in (top_p, temperature)
    ]
    ids, columns, probabilities = sampling.shortlist(logits, ids, top_k, *settings)
    if has_noise:
        table = next(rest).astype(np.float32)
        noise = ranking.take(table, ranking.take(next(rest), columns, -1) if has_noise_index else columns, np.inf)
    else:
        noise = sampling.seeded_noise(high << 32 | low, next(rest), ids)
    return sampling.race(ids, probabilities, noise), ids, probabilities


def _ranking_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [((*shapes[0][:1], integers[0]), dtype) for dtype in ("float32", "int32")]


def _indexed_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [((*shapes[0][:1], *shapes[1][-1:]), "float32")]


def _sample_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [(shapes[0][:1], "int32"), *reversed(_ranking_sizes(shapes, integers))]


TRAITS["topk"] = Traits(sizes=_ranking_sizes, reference=_topk)
TRAITS["head_topk"] = Traits(sizes=_ranking_sizes, reference=_head_topk)
TRAITS["indexed_logits"] = Traits(sizes=_indexed_sizes, reference=_indexed_logits)
TRAITS["sample"] = Traits(sizes=_sample_sizes, reference=_sample)
