"""The ops that calibration adds. They are not public. Arrays are matrices with any strides, and results are float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Traits
from nybble.dispatch.options import DTYPES, float_from
from nybble.frameworks import Array
from nybble.ops.activations import limit_bits
from nybble.ops.moe import ACTIVATIONS
from nybble.reference import activations, gptq, grids
from nybble.reference.grids import FORMATS

OPERATIONS = (np.add, np.subtract, np.multiply, np.divide)
_COPY, _FLOAT32 = len(OPERATIONS), DTYPES.index("float32")

_Arrays = list[NDArray[Any]]


def elementwise(a: Array, b: Array, operation: np.ufunc) -> Array:
    """Of floats of any type, and of one shape."""
    return call("elementwise", [a, b], [OPERATIONS.index(operation), _FLOAT32])[0]


def copy(source: Array, out: Array) -> None:
    """Between floats of any types. The rows of `out` are contiguous."""
    call("elementwise", [source], [_COPY, DTYPES.index(out.dtype.name)], out=out)


def matmul(a: Array, b: Array) -> Array:
    """Of floats of any type, with float32 products."""
    return call("matmul", [a, b], [])[0]


def row_peaks(x: Array) -> Array:
    """The largest magnitude in each row of floats of any type, or infinity for a NaN."""
    return call("row_peaks", [x], [])[0]


def cholesky(h: Array) -> Array:
    """The lower factor. Unless `h` is positive definite, its diagonal is not all positive."""
    return call("cholesky", [h], [])[0]


def cholesky_solve(b: Array, factor: Array) -> Array:
    return call("cholesky_solve", [b, factor], [])[0]


def search_scales(weights: Array, importance: Array, format: str, group_size: int) -> Array:
    """The ``[K / group_size, N]`` scales of ``[K, N]`` weights, whose errors count by a ``[K, 1]`` importance."""
    return call("search_scales", [weights, importance], [FORMATS.index(format), group_size])[0]


def round_columns(weights: Array, scales: Array, format: str, factor: Array | None = None) -> Array:
    """The levels of ``[K, N]`` weights, each with its scale: GPTQ's, or without a factor the nearest."""
    factors = [] if factor is None else [factor]
    return call("round_columns", [weights, scales, *factors], [FORMATS.index(format), len(factors)])[0]


def expert_glu(gate: Array, up: Array, activation: str, limit: float | None, *biased: Array) -> Array:
    """The activation of `moe`. `biased` is nothing, or each row's expert and the biases of the gate and of up."""
    integers = ACTIVATIONS.index(activation), limit_bits("limit", limit), int(bool(biased))
    return call("expert_glu", [gate, up, *biased], integers)[0]


def _elementwise(arrays: _Arrays, integers: Sequence[int]) -> tuple[NDArray[Any]]:
    floats = [array.astype(np.float32) for array in arrays]
    return (floats[0] if integers[0] == _COPY else OPERATIONS[integers[0]](*floats),)


def _round_columns(arrays: _Arrays, integers: Sequence[int]) -> tuple[NDArray[Any]]:
    format, (weights, scales, *factor) = FORMATS[integers[0]], arrays
    if factor:
        return (gptq.round_columns(format, weights, scales, *factor),)
    return (grids.nearest(format, np.divide(weights, scales)),)


def _expert_glu(arrays: _Arrays, integers: Sequence[int]) -> tuple[NDArray[Any]]:
    gate, up, *biased = arrays
    if biased:
        gate, up = gate + biased[1][biased[0]], up + biased[2][biased[0]]
    return (activations.glu(np.hstack([gate, up]), ACTIVATIONS[integers[0]], limit=float_from(integers[1])),)


TRAITS["elementwise"] = Traits(reference=_elementwise)
TRAITS["matmul"] = Traits(reference=lambda x, _: (x[0].astype(np.float32) @ x[1].astype(np.float32),))
TRAITS["cholesky"] = Traits(reference=lambda x, _: (gptq.cholesky(*x),))
TRAITS["cholesky_solve"] = Traits(reference=lambda x, _: (gptq.cholesky_solve(*x),))
TRAITS["search_scales"] = Traits(reference=lambda x, i: (grids.search_scales(FORMATS[i[0]], x[0], x[1], i[1]),))
TRAITS["round_columns"] = Traits(reference=_round_columns)
TRAITS["expert_glu"] = Traits(reference=_expert_glu)
