"""The product with a Weight."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import show
from nybble.frameworks import Array
from nybble.ops.declared import TRAITS, Algebra, Shape, Traits
from nybble.ops.dispatch import call, route_of
from nybble.ops.options import DTYPES, choice, dtype_code
from nybble.ops.packed import FORMATS, INPUT_FORMATS, Activations, native_input
from nybble.reference import linear as reference
from nybble.reference.rounding import round_input, unpack_input
from nybble.reference.types import Floats
from nybble.weights import Weight

# The op's integers are (out dtype, swiglu, input format, has bias, tile, splits), and then four for each weight.
# Those of packed_linear start with two more: (packing, has a global scale).
_OPTIONS, _PER_WEIGHT = 6, 4


def linear(
    x: Array | Activations,
    w: Weight | Sequence[Weight],
    bias: Array | None = None,
    *,
    activation: str | None = None,
    input_format: str | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Compute ``x @ w.T + bias`` while the weight stays packed. Sums are float32.

    Args:
        x: ``[..., K]`` in bfloat16 or float16, or on the CPU also float32, with any strides. Or ``[M, K]``
            `Activations`, which give bfloat16 by default.
        w: An ``[N, K]`` weight in the framework and on the device of ``x``. Several, of any formats, count as one
            with the rows of all.
        bias: ``[N]``.
        activation: ``"swiglu"`` gives ``silu(first half) * second half``, and so ``N / 2`` columns. It takes one
            weight, or a ``(gate, up)`` pair.
        input_format: "fp8", "mxfp8" or "nvfp4" first rounds ``x``, with a scale for each row: for "fp8" its peak /
            448, and for the others as `quantize_activations` does.
        out_dtype: bfloat16, float16 or float32, by name or as a dtype. By default that of ``out``, or else of ``x``.
        out: ``[..., N]`` destination, which may have gaps between its rows. By default a new array like ``x``.
        stream: The CUDA stream to run on, with ``out``. By default the current one of the framework of ``x``.
    """
    if isinstance(x, Activations):
        arrays, integers = packed_arguments(x, w, bias, activation, input_format, out_dtype, out)
        return call("packed_linear", arrays, integers, out=out, stream=stream)[0]
    route = route_of(x, "linear: x")
    dtype = dtype_code("linear", out_dtype, out, x, route)
    arrays, integers = arguments(x, w, bias, activation, input_format, dtype)
    return route.run("linear", arrays, integers, out, stream)[0]


def arguments(
    x: Array, w: object, bias: Array | None, activation: object, input_format: object, dtype: int
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op, with the choice of kernel left open."""
    if activation is not None and activation != "swiglu":
        raise ValueError(f"linear: activation is {show(activation)}, but must be None or 'swiglu'")
    format = 0 if input_format is None else choice("linear: input_format", input_format, INPUT_FORMATS)
    arrays = [x] if bias is None else [x, bias]
    integers: tuple[int, ...] = (dtype, 1 if activation else 0, format, len(arrays) - 1, 0, 0)
    for weight in w if isinstance(w, (list, tuple)) and w else (w,):
        if not isinstance(weight, Weight):
            raise TypeError(
                f"linear: w is {_describe(weight)}, but must be a Weight or a list of them; make one with "
                "nybble.quantize or Weight.from_dense"
            )
        arrays.extend(weight._native)
        integers += weight._integers
    return arrays, integers


def packed_arguments(
    x: Activations, w: object, bias: Array | None, activation: object, input_format: object, out_dtype: Any, out: Any
) -> tuple[list[Array], tuple[int, ...]]:
    packed, _, packing = native_input("linear", x, input_format)
    dtype = dtype_code("linear", out_dtype, out, packed[0])
    arrays, integers = arguments(None, w, bias, activation, x.format, dtype)
    return packed + arrays[1:], (packing, len(packed) - 2, *integers)


def _describe(value: object) -> str:
    return "empty" if isinstance(value, (list, tuple)) and not value else f"a {type(value).__name__}"


def _dequantized(arrays: list[Array], integers: Sequence[int], convert: Callable[[Array], Array]) -> list[Array]:
    matrices, first = [], 1 + integers[3]
    for at in range(_OPTIONS, len(integers), _PER_WEIGHT):
        weight = integers[at : at + _PER_WEIGHT]
        last = first + 2 + weight[-1]  # data, factors and perhaps an order
        matrices.append(convert(call("dequantize", arrays[first:last], (*weight, 0))[0]))
        first = last
    return matrices


def _product(x: Floats, scale: Floats, arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    bias = arrays[1].astype(np.float32) if integers[3] else None
    return (reference.linear(x, scale, _dequantized(arrays, integers, np.asarray), bias, swiglu=bool(integers[1])),)


def _reference(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    return _product(*round_input(arrays[0].astype(np.float32), INPUT_FORMATS[integers[2]]), arrays, integers)


def _packed_reference(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    packing, has_global, *rest = integers
    global_scale = arrays[2] if has_global else None
    x, scale = unpack_input(FORMATS[rest[2] - 1], arrays[0], arrays[1], global_scale, tiled=packing == 2)
    return _product(x, scale.reshape(-1, 1), arrays[1 + has_global :], rest)


def _packed_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    dtype, swiglu = integers[2:4]
    return [((*shapes[0][:1], sum(integers[_OPTIONS + 3 :: _PER_WEIGHT]) // (1 + swiglu)), DTYPES[dtype])]


def _gradient(algebra: Algebra, arrays: list[Array], integers: Sequence[int], dy: Array) -> Array:
    """Rounding the input counts as the identity. The weights are dense for the length of this call."""
    dtype = arrays[0].dtype
    if integers[1]:
        (h,) = call("linear", arrays, (DTYPES.index("float32"), 0, *integers[2:]))
        gate, up = h[..., : dy.shape[-1]], h[..., dy.shape[-1] :]
        s = algebra.sigmoid(gate)
        dy = algebra.concatenate([dy * up * s * (1 + gate * (1 - s)), dy * gate * s], -1)
    matrices = _dequantized(arrays, integers, lambda matrix: algebra.cast(matrix, dtype))
    return algebra.cast(dy, dtype) @ (matrices[0] if len(matrices) == 1 else algebra.concatenate(matrices, 0))


TRAITS["linear"] = Traits(rowwise=True, reference=_reference, gradient=_gradient)
TRAITS["packed_linear"] = Traits(sizes=_packed_sizes, reference=_packed_reference)
