"""Activation functions, and the quantizing of activations, which can share a pass with SwiGLU."""

from collections.abc import Sequence
from itertools import islice
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer, number, show
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import checked, choice, flag, float_bits, float_from, given
from nybble.frameworks import Array
from nybble.frameworks.numpy import dtype_name
from nybble.ops.packed import FORMATS, SCALE_LAYOUTS, codes_of
from nybble.ops.packed import Activations as Activations
from nybble.reference import activations, encoding, rounding
from nybble.reference.types import Floats

ORDERS = ("gate_up", "up_gate", "interleaved")
NO_LIMIT = float_bits(inf)
_LARGEST_LIMIT = 1e30
_SEPARATE, _UNPAIRED = 3, 4  # the pairings after the orders
_SWIGLU_OPTIONS = 4
_NO_SWIGLU = (_UNPAIRED, NO_LIMIT, 0, 0)
_FIXED_GROUPS = {"mxfp8": 32, "nvfp4": 16}

Arguments = tuple[list[Array], tuple[int, ...]]


def swiglu(
    x: Array,
    up: Array | None = None,
    *,
    order: str = "gate_up",
    limit: float | None = None,
    row_weights: Array | None = None,
    counts: Array | None = None,
    format: str | None = None,
    scale: Array | None = None,
    group_size: int | None = None,
    power_of_two: bool = False,
    scale_limit: float | None = None,
    scale_layout: str = "rows",
    out: Array | None = None,
    stream: Any = None,
) -> Array | Activations:
    """Compute ``silu(gate) * up`` in float32, as ``[..., H]`` in the dtype of ``x``.

    Args:
        x: ``[..., 2 * H]`` in bfloat16 or float16, or on the CPU also float32. With ``up`` it is the gate alone.
        up: Of the shape of ``x``.
        order: That of the columns of a lone ``x``: "gate_up", "up_gate", or "interleaved" with the gate's even.
        limit: First cap the gate at this number, and clip up to within it of zero.
        row_weights: ``[...]`` of any float type, which multiply the rows before they are rounded.
        counts: int32 or int64 ``[E]``, for an ``x`` of ``[E, T, ...]``. Rows from ``counts[e]`` on are not read, and
            give zeros.
        format, scale, group_size, power_of_two, scale_limit, scale_layout: With a format the result is the
            `Activations` that `quantize_activations` would make of it.
        out, stream: As for `linear`, without a format.
    """
    gated = swiglu_arguments(x, up, order=order, limit=limit, row_weights=row_weights, counts=counts)
    if format is None:
        if used := _used(scale, group_size, power_of_two, scale_limit, scale_layout):
            raise ValueError(f"swiglu: {used[0]} is given, but needs a format")
        return call("swiglu", *gated, out=out, stream=stream)[0]
    if out is not None or stream is not None:
        raise ValueError("swiglu: with a format the result is several new arrays; leave out out= and stream=")
    arguments = _with_format("swiglu", gated, format, scale, group_size, power_of_two, scale_limit, scale_layout)
    return as_record(format, scale_layout, *call("quantize_activations", *arguments))


def geglu(
    x: Array, up: Array | None = None, *, order: str = "gate_up", out: Array | None = None, stream: Any = None
) -> Array:
    """Compute ``gelu(gate) * up``, with GELU's approximation by tanh. The arguments are those of `swiglu`."""
    return call("geglu", *swiglu_arguments(x, up, order=order, op="geglu"), out=out, stream=stream)[0]


def soft_cap(x: Array, cap: float, *, out: Array | None = None, stream: Any = None) -> Array:
    """Compute ``cap * tanh(x / cap)`` in float32, with the shape and dtype of ``x``, to within ``cap * 1e-6``.

    Args:
        x: ``[..., D]`` in bfloat16, float16 or float32.
        cap: From 1e-6 to 1,000.
        out, stream: As for `linear`.
    """
    return call("soft_cap", checked("soft_cap", x=x), [cap_bits("soft_cap: cap", cap)], out=out, stream=stream)[0]


def quantize_activations(
    x: Array,
    format: str,
    *,
    scale: Array | None = None,
    group_size: int | None = None,
    power_of_two: bool = False,
    scale_limit: float | None = None,
    scale_layout: str = "rows",
) -> Activations:
    """Round activations to a low-bit format. By default a scale puts the peak of its values at the largest code.

    Args:
        x: ``[..., K]`` in bfloat16 or float16, or on the CPU also float32.
        format: "fp8" or "int8", with a scale for each row. "mxfp8", or "nvfp4" for an even K, as `moe` rounds. Or
            "q8_1", for a K that is a multiple of 32.
        scale: float32 ``[]`` or ``[1]``: the one scale of "fp8" or "int8", or the global one of "nvfp4". A value that
            is not within 2^-100 and 2^100 counts as 1.
        group_size: For "fp8" and "int8", the columns that share a scale: a power of two from 8 to 256.
        power_of_two: For "fp8" and "int8", raise each scale to one.
        scale_limit: For "fp8" and "int8", first cap each scale at this number.
        scale_layout: "rows", or for "mxfp8" and "nvfp4" also "128x4". With a ``group_size`` also "columns", which is
            ``[..., G, T]``, or "exponents": int32 ``[..., ceil(G / 4), T]`` of four powers of two as E8M0, the first
            in the lowest byte.
    """
    op = "quantize_activations"
    plain = checked(op, x=x), _NO_SWIGLU
    arguments = _with_format(op, plain, format, scale, group_size, power_of_two, scale_limit, scale_layout)
    return as_record(format, scale_layout, *call(op, *arguments))


def swiglu_arguments(
    x: Array,
    up: Array | None = None,
    *,
    order: object = "gate_up",
    limit: object = None,
    row_weights: Array | None = None,
    counts: Array | None = None,
    op: str = "swiglu",
) -> Arguments:
    """The arrays and integers of the native op."""
    arrays = checked(op, x=x) + given(op, up=up, row_weights=row_weights, counts=counts)
    pairing = choice(f"{op}: order", order, ORDERS)
    if pairing and up is not None:
        raise ValueError(f"{op}: order is {show(order)}, but with up, x is the gate alone; leave it out")
    flags = 0 if row_weights is None else 1, 0 if counts is None else 1
    return arrays, (pairing if up is None else _SEPARATE, limit_bits(f"{op}: limit", limit), *flags)


def limit_bits(name: str, limit: object) -> int:
    return NO_LIMIT if limit is None else float_bits(number(name, limit, 0, _LARGEST_LIMIT, above=True))


def cap_bits(name: str, cap: object) -> int:
    """The kernels' tanh has a fixed absolute error, which the cap multiplies."""
    return float_bits(number(name, cap, 1e-6, 1e3))


def as_record(format: str, scale_layout: str, codes: Array, scales: Array, global_scales: Array) -> Activations:
    return Activations(format, codes, scales, global_scales if format == "nvfp4" else None, scale_layout)


def _used(scale: object, group_size: object, power_of_two: object, scale_limit: object, layout: object) -> list[str]:
    """The options of quantizing that are not at their defaults."""
    options = {
        "scale": scale is not None,
        "group_size": group_size is not None,
        "power_of_two": power_of_two is not False,
        "scale_limit": scale_limit is not None,
        "scale_layout": not (isinstance(layout, str) and layout == "rows"),
    }
    return [name for name, is_used in options.items() if is_used]


def _with_format(
    op: str,
    rows: Arguments,
    format: object,
    scale: Array | None,
    group_size: object,
    power_of_two: object,
    scale_limit: object,
    scale_layout: object,
) -> Arguments:
    """The arrays and integers of the native op that quantizes `rows`."""
    format_code, layout = codes_of(op, format, scale_layout)
    group = 0 if group_size is None else integer(f"{op}: group_size", group_size, 8, 256)
    if group & (group - 1):
        raise ValueError(f"{op}: group_size is {group}, but must be a power of two")
    powers, static = flag(f"{op}: power_of_two", power_of_two), given(op, scale=scale)
    if static and format in ("mxfp8", "q8_1"):
        raise ValueError(f"{op}: scale is given, but {format!r} takes none; leave it out")
    if (static or format not in ("fp8", "int8")) and (
        used := _used(None, group_size, bool(powers), scale_limit, "rows")
    ):
        raise ValueError(f"{op}: {used[0]} is given, but is only for 'fp8' and 'int8' without a scale; leave it out")
    if scale_layout in ("columns", "exponents") and not group:
        raise ValueError(f"{op}: scale_layout is {scale_layout!r}, but that needs a group_size")
    powers, cap = 1 if scale_layout == "exponents" else powers, limit_bits(f"{op}: scale_limit", scale_limit)
    return rows[0] + static, (*rows[1], format_code, len(static), group, powers, cap, layout)


def _rows(arrays: list[NDArray[Any]], integers: Sequence[int], *, saturates: bool = False) -> Floats:
    """What is rounded or quantized, as a matrix. If it `saturates`, a SwiGLU stays within the range of its type."""
    pairing, limit, has_weights, has_counts = integers[:_SWIGLU_OPTIONS]
    rest = iter(arrays)
    x = np.concatenate([part.astype(np.float32) for part in islice(rest, 2 if pairing == _SEPARATE else 1)], -1)
    h = np.ascontiguousarray(x).reshape(prod(x.shape[:-1]), x.shape[-1])
    if pairing != _UNPAIRED:
        h = activations.swiglu(h, ORDERS[pairing % _SEPARATE], float_from(limit))
    if has_weights:
        h = (rounding.saturated(h, "float32") if saturates else h) * next(rest).astype(np.float32).reshape(-1, 1)
    if saturates and pairing != _UNPAIRED:
        h = rounding.saturated(h, dtype_name(arrays[0]))
    if has_counts:
        h[(np.arange(x.shape[1]) >= next(rest)[:, None]).ravel()] = 0
    return rounding.rounded(h, dtype_name(arrays[0]))


def _swiglu(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    return (_rows(arrays, integers).reshape(_swiglu_sizes([arrays[0].shape], integers)[0][0]),)


def _geglu(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    h = np.concatenate([part.astype(np.float32) for part in arrays], -1)
    return (activations.glu(h, "geglu", ORDERS[integers[0] % _SEPARATE]),)


def _soft_cap(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    return (activations.soft_cap(arrays[0].astype(np.float32, copy=False), float_from(integers[0])),)


def _quantize(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    code, has_scale, group, powers, limit, layout_code = integers[_SWIGLU_OPTIONS:]
    x, format, layout = _rows(arrays, integers, saturates=True), FORMATS[code], SCALE_LAYOUTS[layout_code]
    static = rounding.usable(arrays[-1].reshape(1)) if has_scale else None
    scales: NDArray[Any] = np.empty(0, np.float32)
    global_scales = scales
    if format == "q8_1":
        codes = encoding.encode_q8_1(x)
    elif format == "mxfp8":
        codes, scales = encoding.encode_mxfp8(x)
    elif format == "nvfp4":
        global_scales = rounding.own_scales(x, format) if static is None else static
        codes, scales = encoding.encode_nvfp4(x, global_scales)
    elif static is None:
        options: dict[str, Any] = {"power_of_two": bool(powers), "limit": float_from(limit)}
        codes, scales = encoding.encode_scaled(x, format, group or x.shape[1], **options)
    else:
        codes, scales = encoding.encode_static(x, format, static), static
    if layout == "exponents":
        scales = encoding.exponents(scales, 4).view(np.int32)
    if layout != "rows":
        scales = scales.reshape(*arrays[0].shape[:-1], scales.shape[1])
        scales = encoding.in_tiles(scales) if layout == "128x4" else scales.swapaxes(-1, -2)
    sizes = _quantized_sizes([arrays[0].shape], integers)
    return tuple(array.reshape(shape) for array, (shape, _) in zip((codes, scales, global_scales), sizes, strict=True))


def _swiglu_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, None]]:
    return [((*shapes[0][:-1], prod(shapes[0][-1:]) // (2 if integers[0] < _SEPARATE else 1)), None)]


def _quantized_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    code, has_scale, group, _, _, layout_code = integers[_SWIGLU_OPTIONS:]
    format, layout, rows = FORMATS[code], SCALE_LAYOUTS[layout_code], shapes[0][:-1]
    k = _swiglu_sizes(shapes, integers)[0][0][-1]
    each, none = ((1,) if has_scale else rows, "float32"), ((0,), "float32")
    if format == "q8_1":
        return [((*rows, k // 32 * 36), "uint8"), none, none]
    codes = (*rows, k // 2 if format == "nvfp4" else k), "int8" if format == "int8" else "uint8"
    if not (group := _FIXED_GROUPS.get(format, group)):
        return [codes, each, none]
    groups, tokens = (k + group - 1) // group, prod(rows[-1:])
    scales = {
        "rows": ((*rows, groups), "uint8" if format in _FIXED_GROUPS else "float32"),
        "128x4": ((*rows[:-1], (tokens + 127) // 128 * 128, (groups + 3) // 4 * 4), "uint8"),
        "columns": ((*rows[:-1], groups, tokens), "float32"),
        "exponents": ((*rows[:-1], (groups + 3) // 4, tokens), "int32"),
    }
    return [codes, scales[layout], each if format == "nvfp4" else none]


TRAITS["swiglu"] = Traits(sizes=_swiglu_sizes, reference=_swiglu)
TRAITS["geglu"] = Traits(sizes=_swiglu_sizes, reference=_geglu)
TRAITS["soft_cap"] = Traits(like=0, reference=_soft_cap)
TRAITS["quantize_activations"] = Traits(sizes=_quantized_sizes, reference=_quantize)
