"""Matrix multiplication by a Weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import show
from nybble.dispatch import adapter_of, call
from nybble.dispatch.declared import TRAITS, Algebra, Shape, Traits
from nybble.dispatch.options import DTYPES, choice, dtype_code, float_from
from nybble.frameworks import Array
from nybble.ops.activations import limit_bits
from nybble.ops.operands import INTEGERS, append_weight, read_weights
from nybble.ops.packed import Activations, native_input
from nybble.reference import linear as reference
from nybble.reference.activations import GELU, glu
from nybble.reference.rounding import round_input, unpack_input
from nybble.reference.types import Floats
from nybble.weights import Weight

# The op's integers are (out dtype, gating, input format, has bias, tile, splits), and then the weights' own. Those of
# packed_linear start with two more: (packing, has a global scale). The gating is 0, or 1 + a place in _GATINGS, with
# the bits of any limit from bit 32 on.
_OPTIONS = 6
_ACTIVATIONS, _ORDERS = ("swiglu", "geglu"), ("gate_up", "interleaved_8")
_GATINGS = [(activation, order) for activation in _ACTIVATIONS for order in _ORDERS]
_INPUT_FORMATS = (None, "fp8", "mxfp8", "nvfp4", "fp16", "int8", "q8_1")  # tuning files have these numbers


def linear(
    x: Array | Activations,
    w: Weight | Array | Sequence[Weight | Array],
    bias: Array | None = None,
    *,
    activation: str | None = None,
    order: str = "gate_up",
    limit: float | None = None,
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
            with the rows of all. On the CPU a float32 array will do, which saves dequantizing at every call.
        bias: ``[N]``.
        activation: ``"swiglu"`` gives ``silu(first half) * second half``, and so ``N / 2`` columns. ``"geglu"`` has
            GELU's approximation by tanh in place of SiLU. They take one weight, or a ``(gate, up)`` pair.
        order: With an activation, "interleaved_8" says that the rows of ``w`` are 8 of the gate and 8 of up in turn.
        limit: With "swiglu", first clamps the gate from above, and up on both sides.
        input_format: "fp8", "mxfp8", "nvfp4", "int8" or "q8_1" first rounds ``x``: "fp8" and "int8" with each row's
            peak at the top level, and the others as `quantize_activations` does. "fp16" scales each row by a power of
            two into the range of float16, which lets Turing and Volta take bfloat16.
        out_dtype: bfloat16, float16 or float32, by name or as a dtype. By default that of ``out``, or else of ``x``.
        out: ``[..., N]`` destination, which may have gaps between its rows. By default a new array like ``x``.
        stream: The CUDA stream to run on, with ``out``. By default the current one of the framework of ``x``.
    """
    if isinstance(x, Activations):
        arrays, integers = packed_arguments(x, w, bias, activation, input_format, out_dtype, out, order, limit)
        return call("packed_linear", arrays, integers, out=out, stream=stream)[0]
    adapter = adapter_of(x, "linear: x")
    dtype = dtype_code("linear", out_dtype, out, x, adapter)
    arrays, integers = arguments(x, w, bias, activation, input_format, dtype, order, limit)
    return adapter.run("linear", arrays, integers, out, stream)[0]


def arguments(
    x: Array,
    w: object,
    bias: Array | None,
    activation: object,
    input_format: object,
    dtype: int,
    order: object = "gate_up",
    limit: object = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op, with the choice of kernel left open."""
    gating = 0 if activation is None else 2 * choice("linear: activation", activation, (None, *_ACTIVATIONS)) - 1
    if not isinstance(order, str) or order != "gate_up":
        gating += choice("linear: order", order, _ORDERS)
        if not activation:
            raise ValueError(f"linear: order is {show(order)}, but that needs the activation 'swiglu' or 'geglu'")
    if limit is not None:
        if activation != "swiglu":
            raise ValueError(f"linear: limit is {show(limit)}, but that needs the activation 'swiglu'")
        gating |= limit_bits("linear: limit", limit) << 32
    format = 0 if input_format is None else choice("linear: input_format", input_format, _INPUT_FORMATS)
    arrays = [x] if bias is None else [x, bias]
    integers: tuple[int, ...] = (dtype, gating, format, len(arrays) - 1, 0, 0)
    if isinstance(w, (list, tuple)) and not w:
        raise TypeError("linear: w is empty, but must be a Weight or a list of them")
    for weight in w if isinstance(w, (list, tuple)) else (w,):
        integers = append_weight("linear: w", weight, arrays, integers)
    return arrays, integers


def packed_arguments(
    x: Activations,
    w: object,
    bias: Array | None,
    activation: object,
    input_format: object,
    out_dtype: Any,
    out: Any,
    order: object = "gate_up",
    limit: object = None,
) -> tuple[list[Array], tuple[int, ...]]:
    packed, _, packing = native_input("linear", x, input_format)
    dtype = dtype_code("linear", out_dtype, out, packed[0])
    arrays, integers = arguments(None, w, bias, activation, x.format, dtype, order, limit)
    return packed + arrays[1:], (packing, len(packed) - 2, *integers)


def _gating(integers: Sequence[int]) -> tuple[str, str, float]:
    """The activation, the order and the limit."""
    limit, gating = divmod(integers[1], 1 << 32)
    return *_GATINGS[gating - 1], float_from(limit) if limit else np.inf


def _dequantized(arrays: list[Array], integers: Sequence[int]) -> list[Array]:
    return [weight.values() for weight in read_weights(iter(arrays[1 + integers[3] :]), integers[_OPTIONS:])]


def _product(
    x: Floats, scale: Floats | None, arrays: list[NDArray[Any]], integers: Sequence[int]
) -> tuple[NDArray[Any]]:
    h = reference.linear(
        x, scale, _dequantized(arrays, integers), arrays[1].astype(np.float32) if integers[3] else None
    )
    return (glu(h, *_gating(integers)) if integers[1] else h,)


def _reference(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    x, format = arrays[0].astype(np.float32, copy=False), _INPUT_FORMATS[integers[2]]
    if len(arrays) == x.ndim == 2 and not format:  # one float32 matrix and no bias, as most models on the CPU have
        h = reference.linear(x, None, arrays[1:], None)
        return (glu(h, *_gating(integers)) if integers[1] else h,)
    return _product(*round_input(x, format), arrays, integers) if format else _product(x, None, arrays, integers)


def _packed_reference(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    packing, has_global, *rest = integers
    global_scale = arrays[2] if has_global else None
    x, scale = unpack_input(str(_INPUT_FORMATS[rest[2]]), arrays[0], arrays[1], global_scale, tiled=packing == 2)
    return _product(x, scale.reshape(-1, 1), arrays[1 + has_global :], rest)


def _packed_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    dtype, gating = integers[2:4]
    return [((*shapes[0][:1], sum(integers[_OPTIONS + 3 :: INTEGERS]) // (2 if gating else 1)), DTYPES[dtype])]


def _gradient(algebra: Algebra, arrays: list[Array], integers: Sequence[int], dy: Array) -> Array:
    """Rounding the input counts as the identity. The weights are dense for the length of this call."""
    dtype = arrays[0].dtype
    if integers[1]:
        (h,) = call("linear", arrays, (DTYPES.index("float32"), 0, *integers[2:]))
        activation, order, limit = _gating(integers)
        run = dy.shape[-1] if order == "gate_up" else 8  # of the gate's rows, and then as many of up
        runs = (*dy.shape[:-1], dy.shape[-1] // run)
        dy, pairs = dy.reshape(*runs, run), h.reshape(*runs, 2 * run)
        gate, up = pairs[..., :run], pairs[..., run:]
        d_gate = d_up = dy
        if limit < np.inf:
            d_gate, d_up = dy * (gate <= limit), dy * (abs(up) <= limit)
            gate, up = gate.clip(None, limit), up.clip(-limit, limit)
        a, b = GELU if activation == "geglu" else (1, 0)  # both functions are x * sigmoid(a x + b x^3)
        s = algebra.sigmoid(gate * (a + b * gate * gate))
        slope = s * (1 + gate * (a + 3 * b * gate * gate) * (1 - s))
        dy = algebra.concatenate([d_gate * up * slope, d_up * gate * s], -1).reshape(h.shape)
    matrices = [algebra.cast(matrix, dtype) for matrix in _dequantized(arrays, integers)]
    return algebra.cast(dy, dtype) @ (matrices[0] if len(matrices) == 1 else algebra.concatenate(matrices, 0))


TRAITS["linear"] = Traits(rowwise=True, reference=_reference, gradient=_gradient)
TRAITS["packed_linear"] = Traits(sizes=_packed_sizes, reference=_packed_reference)
