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


def _rms_norm(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    eps, offset, has_weight, activation, _ = integers
    x, *others = [array.astype(np.float32, copy=False) for array in arrays]
    if not x.size:
        return (x,)
    y = reference.rms_norm(x, others[0] if has_weight else None, eps=float_from(eps), offset=float_from(offset))
    return (y * (silu, sigmoid)[activation - 1](others[-1]) if activation else y,)


def _add_rms_norm(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    x, *others, residual = arrays
    np.add(residual, x, out=residual, dtype=np.float32, casting="unsafe")
    return *_rms_norm([residual, *others], integers), residual


def _sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [(shapes[0], DTYPES[integers[-1]])]


TRAITS["rms_norm"] = Traits(sizes=_sizes, reference=_rms_norm)
TRAITS["add_rms_norm"] = Traits(sizes=_sizes, reference=_add_rms_norm)
