"""Normalization over the last axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import show
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import (
    DTYPES,
    checked,
    choice,
    dtype_code,
    eps_bits,
    float_from,
    given,
    offset_bits,
)
from nybble.frameworks import Array
from nybble.reference import norms as reference
from nybble.reference.activations import sigmoid, silu
from nybble.reference.types import Floats


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    gate: Array | None = None,
    gate_activation: str = "silu",
    residual: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Compute ``x / sqrt(mean(x * x) + eps) * (offset + weight)`` in float32, with the shape of ``x``.

    Each array is bfloat16, float16 or float32.

    Args:
        x: ``[..., D]``.
        weight: ``[D]``. By default nothing multiplies the normalized values.
        offset: 1 for models that store their weights less one.
        gate: Of the shape of ``x``. The result is multiplied by its ``gate_activation``, "silu" or "sigmoid".
        residual: Of the shape of ``x``, in evenly spaced, contiguous rows. ``x`` is added to it, in place except in
            JAX, and the sum is normalized as it was stored. The result is then ``(y, residual)``.
        out_dtype, out, stream: As for `linear`.
    """
    name, arrays, integers = rms_norm_arguments(
        x,
        weight,
        eps=eps,
        offset=offset,
        gate=gate,
        gate_activation=gate_activation,
        residual=residual,
        out_dtype=out_dtype,
        out=out,
    )
    results = call(name, arrays, integers, out=out, stream=stream)
    return results[0] if residual is None else results


def rms_norm_arguments(
    x: Array,
    weight: Array | None = None,
    *,
    eps: object = 1e-6,
    offset: object = 0.0,
    gate: Array | None = None,
    gate_activation: object = "silu",
    residual: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
) -> tuple[str, list[Array], tuple[int, ...]]:
    """The name, the arrays and the integers of the native op."""
    arrays = checked("rms_norm", x=x) + given("rms_norm", weight=weight, gate=gate, residual=residual)
    activation = 1 + choice("rms_norm: gate_activation", gate_activation, ("silu", "sigmoid"))
    integers = eps_bits("rms_norm", eps), offset_bits("rms_norm", offset), 0 if weight is None else 1
    if offset and weight is None:
        raise ValueError(f"rms_norm: offset is {show(offset)}, but there is no weight to add it to; leave it out")
    options = *integers, 0 if gate is None else activation, dtype_code("rms_norm", out_dtype, out, x)
    return "rms_norm" if residual is None else "add_rms_norm", arrays, options


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: Any = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Compute ``(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`` in float32, with the shape of ``x``.

    Args:
        x: ``[..., D]`` in bfloat16, float16 or float32.
        weight, bias: ``[D]``, of any of those dtypes.
        out_dtype, out, stream: As for `linear`.
    """
    op = "layer_norm"
    arrays = checked(op, x=x) + given(op, weight=weight, bias=bias)
    present = 0 if weight is None else 1, 0 if bias is None else 1
    return call(op, arrays, (eps_bits(op, eps), *present, dtype_code(op, out_dtype, out, x)), out=out, stream=stream)[0]


def sandwich_norm(
    x: Array | None,
    residual: Array,
    *,
    post_weight: Array | None = None,
    scale: Array | None = None,
    weight: Array | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    out_dtype: Any = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array]:
    """Add a branch to the residual stream with an `rms_norm` before the sum, after it, or both; in one pass.

    It computes ``residual = (residual + rms_norm(x, post_weight)) * scale`` and ``y = rms_norm(residual, weight)``,
    and returns ``(y, residual)``. A norm whose weight is None is left out. Each array is bfloat16, float16 or float32.

    Args:
        x: Of the shape of ``residual``. None adds nothing.
        residual: ``[..., D]`` in evenly spaced, contiguous rows. It is updated in place, except in JAX.
        post_weight, weight: ``[D]``.
        scale: ``[1]``.
        eps, offset: Of both norms.
        out_dtype, out, stream: As for `linear`. By default y has the dtype of ``x``, or without one of ``residual``.
    """
    options = {"post_weight": post_weight, "scale": scale, "weight": weight, "eps": eps, "offset": offset}
    arrays, integers = sandwich_arguments(x, residual, **options, out_dtype=out_dtype, out=out)
    y, residual = call("sandwich_norm", arrays, integers, out=out, stream=stream)
    return y, residual


def sandwich_arguments(
    x: Array | None,
    residual: Array,
    *,
    post_weight: Array | None = None,
    scale: Array | None = None,
    weight: Array | None = None,
    eps: object = 1e-6,
    offset: object = 0.0,
    out_dtype: Any = None,
    out: Array | None = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    op, optional = "sandwich_norm", {"x": x, "post_weight": post_weight, "scale": scale, "weight": weight}
    arrays = given(op, **optional) + checked(op, residual=residual)
    present = [0 if array is None else 1 for array in optional.values()]
    dtype = dtype_code(op, out_dtype, out, residual if x is None else x)
    return arrays, (eps_bits(op, eps), offset_bits(op, offset), *present, dtype)


def _rms_norm(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    eps, offset, has_weight, activation, _ = integers
    x, *others = [array.astype(np.float32, copy=False) for array in arrays]
    if not x.size:
        return (x,)
    y = reference.rms_norm(x, others[0] if has_weight else None, eps=float_from(eps), offset=float_from(offset))
    return (y * (silu, sigmoid)[activation - 1](others[-1]) if activation else y,)


def _layer_norm(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    eps, has_weight, has_bias, _ = integers
    x, *others = [array.astype(np.float32, copy=False) for array in arrays]
    if not x.size:
        return (x,)
    y = reference.rms_norm(x - x.mean(axis=-1, keepdims=True), others[0] if has_weight else None, eps=float_from(eps))
    return (y + others[-1] if has_bias else y,)


def _add_rms_norm(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    x, *others, residual = arrays
    np.add(residual, x, out=residual, dtype=np.float32, casting="unsafe")
    return *_rms_norm([residual, *others], integers), residual


def _sandwich_norm(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    (eps, offset), rest, residual = map(float_from, integers[:2]), iter(arrays), arrays[-1]
    x, post_weight, scale, weight = (next(rest).astype(np.float32) if has else None for has in integers[2:6])

    def normalized(rows: Floats, weight: Floats | None) -> Floats:
        return rows if weight is None or not rows.size else reference.rms_norm(rows, weight, eps=eps, offset=offset)

    total = residual.astype(np.float32) + (0 if x is None else normalized(x, post_weight))
    residual[...] = total if scale is None else total * scale
    return normalized(residual.astype(np.float32), weight), residual


def _sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [(shapes[0], DTYPES[integers[-1]])]


def _sandwich_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return _sizes(shapes[-1:], integers)


TRAITS["rms_norm"] = Traits(sizes=_sizes, reference=_rms_norm)
TRAITS["layer_norm"] = Traits(sizes=_sizes, reference=_layer_norm)
TRAITS["add_rms_norm"] = Traits(sizes=_sizes, reference=_add_rms_norm)
TRAITS["sandwich_norm"] = Traits(sizes=_sandwich_sizes, reference=_sandwich_norm)
