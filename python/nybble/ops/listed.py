"""Attention in which each query has a list of keys of its own: MLA, and sparse attention."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer, show
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import checked, float_from, given
from nybble.frameworks import Array
from nybble.frameworks.numpy import dtype_name
from nybble.ops.sequences import scale_bits, scale_from
from nybble.reference import listed as reference
from nybble.reference.activations import sigmoid
from nybble.reference.attention import Scoring
from nybble.reference.rounding import rounded

_LARGEST = 2**30


def mla_attention(
    q: Array,
    cache: Array,
    page_table: Array,
    lengths: Array,
    *,
    scale: float,
    q_rope: Array | None = None,
    value_dim: int | None = None,
    offsets: Array | None = None,
    window: int | None = None,
    sinks: Array | None = None,
    extra_cache: Array | None = None,
    extra_slots: Array | None = None,
    page_size: int | None = None,
    rotary_dim: int | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Compute `paged_attention` over latents, which are both key and value to all heads, as ``[T, heads, value_dim]``.

    Args:
        q: ``[T, heads, d]`` in bfloat16 or float16, or on the CPU also float32.
        cache: ``[pages, B, dim]`` of the same dtype, or the uint8 cache of `mla_cache_insert`. On a GPU ``dim`` is a
            multiple of 8, and at most 576.
        page_table, lengths, offsets, window, sinks: As for `paged_attention`.
        scale: Of the scores. It follows from the model's heads before their keys were absorbed into the queries.
        q_rope: ``[T, heads, dim - d]``, the rest of each query.
        value_dim: So many first dimensions of a latent are its value. By default d, and on a GPU at most 512.
        extra_cache, extra_slots: A second cache, and ``[T, K]`` of its slots. Each query also sees its own, but for
            those out of range.
        page_size, rotary_dim: B and R of a uint8 cache.
        out, stream: As for `linear`.
    """
    options: dict[str, Any] = {"q_rope": q_rope, "offsets": offsets, "sinks": sinks, "scale": scale, "window": window}
    options = {**options, "extra_cache": extra_cache, "extra_slots": extra_slots, "value_dim": value_dim}
    arrays, integers = mla_arguments(
        q, cache, page_table, lengths, page_size=page_size, rotary_dim=rotary_dim, **options
    )
    return call("mla_attention", arrays, integers, out=out, stream=stream)[0]


def mla_arguments(
    q: Array,
    cache: Array,
    page_table: Array,
    lengths: Array,
    *,
    scale: object,
    q_rope: Array | None = None,
    value_dim: object = None,
    offsets: Array | None = None,
    window: object = None,
    sinks: Array | None = None,
    extra_cache: Array | None = None,
    extra_slots: Array | None = None,
    page_size: object = None,
    rotary_dim: object = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    op = "mla_attention"
    arrays = checked(op, q=q, cache=cache, page_table=page_table, lengths=lengths)
    rope, ragged, sunk = given(op, q_rope=q_rope), given(op, offsets=offsets), given(op, sinks=sinks)
    extra = given(op, extra_cache=extra_cache, extra_slots=extra_slots)
    if len(extra) == 1:
        raise ValueError(f"{op}: extra_cache and extra_slots must be given together")
    if (page_size is None) != (rotary_dim is None):
        raise ValueError(f"{op}: page_size and rotary_dim must be given together")
    if scale is None:
        raise TypeError(f"{op}: scale is {show(scale)}, but must be a number")
    return arrays + rope + ragged + sunk + extra, (
        *(len(rope), len(ragged), len(sunk), len(extra) // 2, scale_bits(op, scale)),
        0 if value_dim is None else integer(f"{op}: value_dim", value_dim, 1, _LARGEST),
        0 if window is None else integer(f"{op}: window", window, 1, _LARGEST),
        0 if page_size is None else integer(f"{op}: page_size", page_size, 1, _LARGEST),
        0 if rotary_dim is None else integer(f"{op}: rotary_dim", rotary_dim, 0, _LARGEST),
    )


def sparse_attention(
    q: Array,
    key_cache: Array,
    value_cache: Array,
    slots: Array,
    *,
    scale: float | None = None,
    gate: Array | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Attend from each token to its own slots of a paged cache, and return an array like ``q``.

    Args:
        q: ``[T, heads, dim]`` in bfloat16 or float16, or on the CPU also float32. On a GPU ``dim`` is a multiple of 8,
            and at most 256.
        key_cache, value_cache: As for `paged_attention`. For latents pass the same object as both, which is then read
            once, and may be 512 wide.
        slots: int32 or int64 ``[T, K]``, in any order. Those out of range are left out, and cost nothing at the end of
            a row. A token without any gives zeros.
        scale, gate: As for `paged_attention`.
        out, stream: As for `linear`.
    """
    arrays, integers = sparse_arguments(q, key_cache, value_cache, slots, scale=scale, gate=gate)
    return call("sparse_attention", arrays, integers, out=out, stream=stream)[0]


def sparse_arguments(
    q: Array, key_cache: Array, value_cache: Array, slots: Array, *, scale: object = None, gate: Array | None = None
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    op = "sparse_attention"
    arrays, gated = checked(op, q=q, key_cache=key_cache, slots=slots), given(op, gate=gate)
    values = [] if value_cache is key_cache else checked(op, value_cache=value_cache)
    return arrays + values + gated, (len(values), len(gated), scale_bits(op, scale))


def _mla(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    *present, scale, value_dim, window, page_size, rotated = integers
    rest = iter(arrays)
    q, cache, table, lengths = islice(rest, 4)
    rope, offsets, sinks, extra_cache = (next(rest) if has else None for has in present)
    whole = np.concatenate([q] if rope is None else [q, rope], axis=-1, dtype=np.float32)

    def pages(latents: NDArray[Any]) -> reference.Pages:
        if latents.dtype == np.uint8:
            return reference.fp8_pages(latents, page_size, whole.shape[2], rotated, q.dtype)
        return reference.plain_pages(latents[:, :, None])

    if offsets is None:
        offsets = np.arange(len(table) + 1) * (len(q) // max(len(table), 1))
    scoring = Scoring(float_from(scale), sinks=None if sinks is None else sinks.astype(np.float32))
    extra = None if extra_cache is None else (pages(extra_cache), next(rest))
    value_dim = value_dim or q.shape[2]
    return (reference.mla_attention(whole, pages(cache), table, lengths, offsets, scoring, value_dim, window, extra),)


def _sparse(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    (q, keys, slots, *rest), (has_values, has_gate, scale) = arrays, integers
    caches = reference.plain_pages(keys), reference.plain_pages(rest[0] if has_values else keys)
    y = reference.sparse_attention(q.astype(np.float32), *caches, slots, Scoring(scale_from(scale, q.shape[-1])))
    return (rounded(y, dtype_name(q)) * sigmoid(rest[-1].astype(np.float32)) if has_gate else y,)


def _mla_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, None]]:
    return [((*shapes[0][:2], integers[5]) if integers[5] else shapes[0], None)]


TRAITS["mla_attention"] = Traits(sizes=_mla_sizes, reference=_mla)
TRAITS["sparse_attention"] = Traits(like=0, reference=_sparse)
