"""Caches in pages: filling them, and attending to them."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer, number, show
from nybble.dispatch import adapter_of, call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import checked, eps_bits, float_bits, float_from, given, offset_bits
from nybble.frameworks import Array
from nybble.frameworks.numpy import dtype_name
from nybble.ops.activations import cap_bits
from nybble.ops.sequences import scale_bits, scale_from
from nybble.reference import paged as reference
from nybble.reference.activations import sigmoid
from nybble.reference.attention import Scoring
from nybble.reference.norms import rms_norm
from nybble.reference.rounding import rounded

_LARGEST_PAGE, _MOST_HEADS = 2**20, 2**15
_LARGEST_FACTOR, _LONGEST = 1e6, 2**30
_OWN_HEADS = 0


def qk_norm_rope_cache(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    rotary: Array,
    slots: Array,
    key_cache: Array,
    value_cache: Array,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    rotary_scale: float = 1.0,
    query_temperature: tuple[float, int] | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array, Array]:
    """Normalize and rotate queries and keys, store keys and values, and return ``(q, key_cache, value_cache)``.

    Args:
        q: ``[T, heads, dim]`` in bfloat16 or float16, or on the CPU also float32. On a GPU ``dim`` is at most 512.
        k, v: ``[T, kv_heads, dim]``, of the same dtype.
        positions: int32 or int64 ``[T]``, rows of ``rotary``. One out of range gives a zero query and stores nothing.
        rotary: ``[P, R]`` of any float type, R/2 cosines and then R/2 sines. Dimension ``i < R/2`` turns with
            ``i + R/2``, and those from R on stay. Or ``[R/2]`` frequencies, in radians per position, which serve
            the positions from 0 to ``2**31 - 2``.
        slots: int32 or int64 ``[T]``. A token goes to row ``slot % B`` of page ``slot // B``, if there is one. It
            may leave out the last tokens, which are then not stored.
        key_cache, value_cache: ``[pages, B, kv_heads, dim]``, of the dtype of ``q`` and with a contiguous last axis.
            They are updated in place, except in JAX.
        q_weight, k_weight: ``[dim]``. Heads that have a weight first go through `rms_norm`, with ``eps`` and
            ``offset``.
        rotary_scale: Multiplies the dimensions that turn, as YaRN and LongRoPE do.
        query_temperature: ``(beta, period)`` multiplies a query by ``1 + beta * ln(1 + position // period)``.
        out, stream: As for `linear`. ``out`` takes the new queries.
    """
    options: dict[str, Any] = {"q_weight": q_weight, "k_weight": k_weight, "eps": eps, "offset": offset}
    options = {**options, "rotary_scale": rotary_scale, "query_temperature": query_temperature}
    arrays, integers = rope_cache_arguments(q, k, v, positions, rotary, slots, key_cache, value_cache, **options)
    q, key_cache, value_cache = call("qk_norm_rope_cache", arrays, integers, out=out, stream=stream)
    return q, key_cache, value_cache


def rope_cache_arguments(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    rotary: Array,
    slots: Array,
    key_cache: Array,
    value_cache: Array,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: object = 1e-6,
    offset: object = 0.0,
    rotary_scale: object = 1.0,
    query_temperature: object = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    op = "qk_norm_rope_cache"
    arrays = checked(op, q=q, k=k, v=v, positions=positions, rotary=rotary, slots=slots)
    for_q, for_k = given(op, q_weight=q_weight), given(op, k_weight=k_weight)
    caches = checked(op, key_cache=key_cache, value_cache=value_cache)
    temperature = (0.0, 1) if query_temperature is None else query_temperature
    if not isinstance(temperature, (list, tuple)) or len(temperature) != 2:
        raise TypeError(f"{op}: query_temperature is {show(temperature)}, but must be a pair (beta, period)")
    return arrays + for_q + for_k + caches, (
        *(eps_bits(op, eps), offset_bits(op, offset), len(for_q), len(for_k)),
        float_bits(number(f"{op}: rotary_scale", rotary_scale, 0, _LARGEST_FACTOR)),
        float_bits(number(f"{op}: query_temperature[0]", temperature[0], 0, _LARGEST_FACTOR)),
        integer(f"{op}: query_temperature[1]", temperature[1], 1, _LONGEST),
    )


def paged_attention(
    q: Array,
    key_cache: Array,
    value_cache: Array,
    page_table: Array,
    lengths: Array,
    *,
    offsets: Array | None = None,
    scale: float | None = None,
    gate: Array | None = None,
    window: int | None = None,
    sinks: Array | None = None,
    soft_cap: float | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Compute causal `attention` for N requests whose keys and values lie in pages, with the shape and dtype of ``q``.

    A request's queries are the last of its cached tokens. A query that sees no key, or is of no request, gives zeros.
    Index arrays are int32 or int64.

    Args:
        q: ``[T, heads, dim]`` in bfloat16 or float16, or on the CPU also float32. On a GPU ``dim`` is a multiple of 8,
            and at most 512.
        key_cache, value_cache: ``[pages, B, kv_heads, dim]``, of the same dtype. The last axis is contiguous, and on a
            GPU aligned to 16 bytes.
        page_table: ``[N, P]``, each request's pages in order. The keys of a page out of range are left out.
        lengths: ``[N]``, each request's cached tokens, its queries included. They are clamped to from 0 to ``P * B``.
        offsets: ``[N + 1]``, never decreasing. Request ``n`` has the queries from ``offsets[n]`` up to
            ``offsets[n + 1]``. By default each has ``T / N``.
        scale: By default ``dim ** -0.5``.
        gate: Like ``q``. The rounded result is multiplied by its sigmoid.
        window: A query sees only so many keys, of which its own is the last. Pages that no query sees are never read.
        sinks: ``[heads]`` of any float type. Each is a further score in its head's softmax, whose value is zero.
        soft_cap: Turns each scaled score, but not the sink, into ``soft_cap * tanh(score / soft_cap)``.
        out, stream: As for `linear`.
    """
    options = {"offsets": offsets, "scale": scale, "gate": gate, "window": window, "sinks": sinks, "soft_cap": soft_cap}
    arrays, integers = attention_arguments(q, key_cache, value_cache, page_table, lengths, **options)
    return call("paged_attention", arrays, integers, out=out, stream=stream)[0]


def attention_arguments(
    q: Array,
    key_cache: Array,
    value_cache: Array,
    page_table: Array,
    lengths: Array,
    *,
    offsets: Array | None = None,
    scale: object = None,
    gate: Array | None = None,
    window: object = None,
    sinks: Array | None = None,
    soft_cap: object = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    op = "paged_attention"
    arrays = checked(op, q=q, key_cache=key_cache, value_cache=value_cache, page_table=page_table, lengths=lengths)
    ragged, gated, sunk = given(op, offsets=offsets), given(op, gate=gate), given(op, sinks=sinks)
    return arrays + ragged + gated + sunk, (
        *(scale_bits(op, scale), len(ragged), len(gated), len(sunk)),
        0 if window is None else integer(f"{op}: window", window, 1, _LONGEST),
        0 if soft_cap is None else cap_bits(f"{op}: soft_cap", soft_cap),
    )


def mla_cache_insert(
    q: Array,
    kv: Array,
    positions: Array,
    rotary: Array,
    slots: Array,
    cache: Array,
    *,
    page_size: int | None = None,
    heads: int | None = None,
    eps: float | None = 1e-6,
    kv_weight: Array | None = None,
    kv_eps: float = 1e-6,
    rotary_scale: float = 1.0,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array]:
    """Normalize and rotate queries and latents, store the latents, and return ``(q, cache)``.

    Adjacent pairs of the last R dimensions turn, of both. All sizes are multiples of 8, and at most 1024.

    Args:
        q: ``[T, H, d]`` in bfloat16 or float16, or on the CPU and without FP8 also float32.
        kv: ``[T, dim]``, of the same dtype.
        positions, rotary, slots, rotary_scale: As for `qk_norm_rope_cache`. Negative frequencies turn back.
        cache: ``[pages, B, dim]`` of the dtype of ``q``, or for FP8 uint8 ``[pages, bytes]``. Its last axis is
            contiguous, and it is updated in place except in JAX. FP8 stores the first ``n = dim - R`` values as E4M3,
            with a power of two for each 64. A page holds each token's n codes and R 16-bit values, and then each
            token's E8M0 scales, padded with zeros to a multiple of 8.
        page_size: The tokens of a page, which FP8 needs.
        heads: Pads the result with heads of zeros, to ``[T, heads, d]``.
        eps: Of the queries' `rms_norm`, which has no weight. None leaves it out.
        kv_weight, kv_eps: As many of a latent's first values as the weight has go through `rms_norm`, before they turn.
        out, stream: As for `linear`. ``out`` takes the new queries.
    """
    options: dict[str, Any] = {"page_size": page_size, "heads": heads, "eps": eps, "rotary_scale": rotary_scale}
    native = latent_arguments(q, kv, positions, rotary, slots, cache, kv_weight=kv_weight, kv_eps=kv_eps, **options)
    q, cache = call("mla_cache_insert", *native, out=out, stream=stream)
    return q, cache


def latent_arguments(
    q: Array,
    kv: Array,
    positions: Array,
    rotary: Array,
    slots: Array,
    cache: Array,
    *,
    page_size: object = None,
    heads: object = None,
    eps: object = 1e-6,
    kv_weight: Array | None = None,
    kv_eps: object = 1e-6,
    rotary_scale: object = 1.0,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    op = "mla_cache_insert"
    arrays, weight = (
        checked(op, q=q, kv=kv, positions=positions, rotary=rotary, slots=slots),
        given(op, kv_weight=kv_weight),
    )
    if adapter_of(q, op).dtype_name(q) == "float32" and adapter_of(cache, f"{op}: cache").dtype_name(cache) == "uint8":
        raise TypeError(
            f"{op}: q is float32, but must be bfloat16 or float16, since the cache holds values of its dtype"
        )
    return arrays + weight + checked(op, cache=cache), (
        0 if page_size is None else integer(f"{op}: page_size", page_size, 1, _LARGEST_PAGE),
        _OWN_HEADS if heads is None else integer(f"{op}: heads", heads, 1, _MOST_HEADS),
        *((0, 0) if eps is None else (1, eps_bits(op, eps))),
        len(weight),
        float_bits(number(f"{op}: kv_eps", kv_eps, 0, _LARGEST_FACTOR)),
        float_bits(number(f"{op}: rotary_scale", rotary_scale, 0, _LARGEST_FACTOR)),
    )


def _normalized(heads: NDArray[Any], weight: NDArray[Any], eps: float, offset: float) -> NDArray[Any]:
    x, weight = heads.astype(np.float32, copy=False), weight.astype(np.float32, copy=False)
    return rounded(rms_norm(x, weight, eps=eps, offset=offset), dtype_name(heads))


def _rope_cache(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    eps, offset = map(float_from, integers[:2])
    rest = iter(arrays)
    q, k, v, positions, rotary, slots = islice(rest, 6)
    angles, known = reference.look_up(rotary, positions)
    q = _normalized(q, next(rest), eps, offset) if integers[2] else q
    k = _normalized(k, next(rest), eps, offset) if integers[3] else k
    both = np.concatenate([q, k], axis=1, dtype=np.float32)
    rotary_scale, temperature = map(float_from, integers[4:6])
    both = reference.turn_halves(both, angles if rotary_scale == 1 else angles * np.float32(rotary_scale))
    if temperature:
        both[:, : q.shape[1]] *= 1 + temperature * np.log1p(positions.clip(0) // integers[6])[:, None, None]
    if not known.all():
        both[~known], slots = 0, np.where(known[: len(slots)], slots, -1)
    caches = list(rest)
    reference.store(caches, slots, [both[:, q.shape[1] :], v])
    return both[:, : q.shape[1]], *caches


def _paged_attention(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    scale, *present, window, cap = integers
    rest = iter(arrays)
    q, keys, values, table, lengths = islice(rest, 5)
    offsets, gate, sinks = (next(rest) if has else None for has in present)
    if offsets is None:
        offsets = np.arange(len(table) + 1) * (len(q) // max(len(table), 1))
    scoring = Scoring(scale_from(scale, q.shape[-1]), float_from(cap), None if sinks is None else sinks.astype("f"))
    y = reference.attention(q.astype(np.float32, copy=False), keys, values, table, lengths, offsets, scoring, window)
    return (y if gate is None else rounded(y, dtype_name(q)) * sigmoid(gate.astype(np.float32)),)


def _latent_insert(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    q, kv, positions, rotary, slots, *weights, cache = arrays
    page_size, heads, norms_queries, eps, _, kv_eps, rotary_scale = integers
    angles, known = reference.look_up(rotary, positions)
    angles *= np.float32(float_from(rotary_scale))
    x, latents = q.astype(np.float32), kv.astype(np.float32)
    y = np.zeros((len(q), heads or q.shape[1], q.shape[2]), np.float32)
    y[known, : q.shape[1]] = reference.turn_pairs(rms_norm(x, eps=float_from(eps)) if norms_queries else x, angles)[
        known
    ]
    for weight in weights:
        normed = latents[:, : len(weight)]
        normed[:] = rounded(rms_norm(normed, weight.astype(np.float32), eps=float_from(kv_eps)), dtype_name(kv))
    latents = reference.turn_pairs(latents[:, None], angles)[: len(slots), 0].astype(kv.dtype)
    slots = np.where(known[: len(slots)], slots, -1)
    if cache.dtype == np.uint8:
        reference.store_latents(cache, page_size, slots, latents, angles.shape[-1])
    else:
        reference.store([cache], slots, [latents])
    return y, cache


def _latent_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, None]]:
    return [((*shapes[0][:1], integers[1], *shapes[0][2:]) if integers[1] else shapes[0], None)]


TRAITS["qk_norm_rope_cache"] = Traits(like=0, reference=_rope_cache)
TRAITS["paged_attention"] = Traits(like=0, reference=_paged_attention)
TRAITS["mla_cache_insert"] = Traits(sizes=_latent_sizes, reference=_latent_insert)
