"""Grouped GEMMs with stacks of experts."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import show
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import DTYPES, checked, choice, dtype_code, float_from, given
from nybble.frameworks import Array
from nybble.frameworks.numpy import dtype_name
from nybble.ops.activations import NO_LIMIT, ORDERS, limit_bits
from nybble.ops.operands import INTEGERS, append_weight, read_weights
from nybble.ops.packed import FORMATS, INPUT_FORMATS, Activations, native_input
from nybble.reference import activations, rounding
from nybble.reference import moe as reference
from nybble.weights import Weight

_MOE_OPTIONS, _GROUPED_OPTIONS = 13, 5  # so many integers come before those of the weights
_ORDERS = (*ORDERS, "interleaved_8")
ACTIVATIONS = ("swiglu", "geglu", "swiglu_oai")


def moe(
    x: Array | Activations,
    topk_ids: Array,
    topk_weights: Array,
    gate_up: Weight | Array | Sequence[Weight | Array],
    down: Weight | Array,
    *,
    activation: str = "swiglu",
    biases: Sequence[Array] | None = None,
    addend: Array | None = None,
    order: str = "gate_up",
    limit: float | None = None,
    input_format: str | None = None,
    input_scales: Sequence[Array | None] | None = None,
    expert_format: str | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Run each token through its experts, and sum their results with its weights.

    An expert computes ``down @ (silu(gate @ x) * (up @ x))``. Sums are float32, and each GEMM's result is rounded to
    the dtype of ``x``, which for `Activations` is bfloat16.

    Args:
        x: ``[M, D]`` in bfloat16 or float16, or on the CPU also float32, with any strides. Or `Activations`.
        topk_ids: int32 or int64 ``[M, k]``, on a GPU with k at most 32. An id out of range adds nothing.
        topk_weights: ``[M, k]`` in bfloat16, float16 or float32.
        gate_up: An ``[E, 2 * I, D]`` weight, or a ``(gate, up)`` pair of any formats, each ``[E, I, D]``.
        down: An ``[E, D, I]`` weight. On the CPU float32 arrays will do for both, as in `linear`.
        activation: "swiglu"; "geglu", with GELU's approximation by tanh in place of SiLU; or gpt-oss's "swiglu_oai",
            which is ``gate * sigmoid(1.702 * gate) * (up + 1)``.
        biases: Of the gate, of up and of down: ``[E, I]`` twice and ``[E, D]``, of any float type and with any strides.
        addend: ``[M, D]``, such as a shared expert's result. It and down's biases are added to the rounded sum.
        order: That of the rows of a single ``gate_up``: "gate_up", "up_gate", "interleaved" with the gate's even,
            or "interleaved_8" with 8 of the gate and 8 of up in turn.
        limit: Before the activation, cap the gate at this number, and clip up to within it of zero.
        input_format: "fp8", "mxfp8", "nvfp4", "int8" or "q8_1" first rounds each GEMM's input. `Activations` imply
            their own.
        input_scales: For "fp8" and "nvfp4", the multipliers of the first and of the second GEMM's rounded input.
            Each is float32 ``[]``, ``[1]`` or ``[E]``, or None to give each row its own. A value that is not within
            2^-100 and 2^100 counts as 1.
        expert_format: "fp8" keeps the experts' results as E4M3, with a scale for every 128 columns, until the sum.
        out_dtype, out, stream: As for `linear`. The result is ``[M, D]``.
    """
    arrays, integers = moe_arguments(
        x,
        topk_ids,
        topk_weights,
        gate_up,
        down,
        activation=activation,
        biases=biases,
        addend=addend,
        order=order,
        limit=limit,
        input_format=input_format,
        input_scales=input_scales,
        expert_format=expert_format,
        out_dtype=out_dtype,
        out=out,
    )
    return call("moe", arrays, integers, out=out, stream=stream)[0]


def moe_arguments(
    x: Array | Activations,
    topk_ids: Array,
    topk_weights: Array,
    gate_up: object,
    down: object,
    *,
    activation: object = "swiglu",
    biases: object = None,
    addend: Array | None = None,
    order: object = "gate_up",
    limit: object = None,
    input_format: object = None,
    input_scales: object = None,
    expert_format: object = None,
    out_dtype: Any = None,
    out: Array | None = None,
    path: int = 0,
    chunk: int = 0,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op. `path` 1 forces the direct kernels and 2 the sorted ones, and `chunk`
    the number of tokens in a pass."""
    format = choice("moe: input_format", input_format, INPUT_FORMATS)
    for_x, for_h = _input_scales(input_scales)
    packing = 0
    packed: list[Array] = []
    if isinstance(x, Activations):
        (codes, *packed), format, packing = native_input("moe", x, input_format)
        if for_x:
            raise ValueError("moe: input_scales[0] is given, but Activations carry their own scales; make it None")
        x, packed, for_x = codes, packed[:1], packed[1:]
    if (for_x or for_h) and (name := INPUT_FORMATS[format]) not in ("fp8", "int8", "nvfp4"):
        raise ValueError(
            f"moe: input_scales is given, but needs the input_format 'fp8', 'int8' or 'nvfp4', not {name!r}"
        )
    arrays = [*checked("moe", x=x, topk_ids=topk_ids, topk_weights=topk_weights), *packed, *for_x, *for_h]
    arrays += _biases(biases) + given("moe", addend=addend)
    first = _gated("moe: gate_up", gate_up)
    integers = (
        dtype_code("moe", out_dtype, out, x),
        *_swiglu_options("moe", order, limit, len(first)),
        *(format, packing, len(for_x), len(for_h), choice("moe: expert_format", expert_format, (None, "fp8"))),
        *(path, chunk, choice("moe: activation", activation, ACTIVATIONS)),
        *(0 if biases is None else 1, 0 if addend is None else 1),
    )
    return _with_weights(arrays, integers, {**first, "moe: down": down})


def grouped_linear(
    x: Array,
    w: Weight | Array | Sequence[Weight | Array],
    offsets: Array,
    *,
    gather: Array | None = None,
    activation: str | None = None,
    order: str = "gate_up",
    limit: float | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Compute ``y[r] = w[e] @ x[gather[r]]`` for the rows ``offsets[e] <= r < offsets[e + 1]`` of each expert.

    Args:
        x: ``[T, K]`` in bfloat16 or float16, or on the CPU also float32, with any strides.
        w: An ``[E, N, K]`` weight, or with "swiglu" also a ``(gate, up)`` pair.
        offsets: int32 ``[E + 1]``, never decreasing, as from `moe_sort`. Rows of no expert are zeros.
        gather: int32 ``[R]``. An index out of range reads zeros. By default the R = T rows of ``x`` are taken in turn.
        activation: "swiglu" gives ``silu(gate) * up``, and so ``N / 2`` columns for a single weight.
        order, limit: With "swiglu", as for `moe`.
        out_dtype, out, stream: As for `linear`. The result has R rows.
    """
    arrays, integers = grouped_arguments(
        x, w, offsets, gather=gather, activation=activation, order=order, limit=limit, out_dtype=out_dtype, out=out
    )
    return call("grouped_linear", arrays, integers, out=out, stream=stream)[0]


def grouped_arguments(
    x: Array,
    w: object,
    offsets: Array,
    *,
    gather: Array | None = None,
    activation: object = None,
    order: object = "gate_up",
    limit: object = None,
    out_dtype: Any = None,
    out: Array | None = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    op = "grouped_linear"
    arrays = checked(op, x=x, offsets=offsets) + given(op, gather=gather)
    swiglu, weights = choice(f"{op}: activation", activation, (None, "swiglu")), _gated(f"{op}: w", w)
    options = _swiglu_options(op, order, limit, len(weights))
    if not swiglu and (len(weights) > 1 or options != (0, NO_LIMIT)):
        raise ValueError(f"{op}: activation is None, but must be 'swiglu' for an order, a limit or a pair of weights")
    return _with_weights(arrays, (dtype_code(op, out_dtype, out, x), swiglu, *options, len(arrays) - 2), weights)


def _input_scales(scales: object) -> tuple[list[Array], list[Array]]:
    if scales is None:
        return [], []
    if not isinstance(scales, (list, tuple)) or len(scales) != 2:
        raise TypeError(f"moe: input_scales is {show(scales)}, but must be a pair, each an array or None")
    return given("moe", **{"input_scales[0]": scales[0]}), given("moe", **{"input_scales[1]": scales[1]})


def _biases(biases: object) -> list[Array]:
    if biases is None:
        return []
    if not isinstance(biases, (list, tuple)) or len(biases) != 3:
        raise TypeError(f"moe: biases is {show(biases)}, but must be three arrays: of the gate, of up and of down")
    return checked("moe", **{f"biases[{i}]": bias for i, bias in enumerate(biases)})


def _gated(name: str, w: object) -> dict[str, object]:
    """The weights, by the names that an error gives them."""
    if not isinstance(w, (list, tuple)):
        return {name: w}
    if len(w) != 2:
        raise ValueError(f"{name} has {len(w)} items, but must be one Weight or a (gate, up) pair")
    return {f"{name}[0]": w[0], f"{name}[1]": w[1]}


def _swiglu_options(op: str, order: object, limit: object, weights: int) -> tuple[int, int]:
    code = choice(f"{op}: order", order, _ORDERS)
    if code and weights > 1:
        raise ValueError(f"{op}: order is {show(order)}, but a pair of weights is always (gate, up); leave it out")
    return code, limit_bits(f"{op}: limit", limit)


def _with_weights(
    arrays: list[Array], integers: tuple[int, ...], weights: dict[str, object]
) -> tuple[list[Array], tuple[int, ...]]:
    for name, weight in weights.items():
        integers = append_weight(name, weight, arrays, integers)
    return arrays, integers


def _stacks(arrays: Iterator[NDArray[Any]], integers: Sequence[int]) -> list[reference.Stack]:
    return [reference.Stack(len(w.arrays[0]), w.integers[1], w.values) for w in read_weights(arrays, integers)]


def _joined(stacks: list[reference.Stack]) -> reference.Stack:
    if len(stacks) == 1:
        return stacks[0]
    gate, up = stacks
    return reference.Stack(gate.experts, 2 * gate.rows, lambda e: np.concatenate([gate.matrix(e), up.matrix(e)]))


def _moe(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    _, order, limit, format, packing, has_x_scale, has_h_scale, expert_fp8 = integers[:8]
    rest = iter(arrays)
    x, ids, weights = islice(rest, 3)
    scales, for_x, for_h = (next(rest) if has else None for has in (packing, has_x_scale, has_h_scale))
    activation, has_biases, has_addend = integers[10:_MOE_OPTIONS]
    biases = [bias.astype(np.float32, copy=False) for bias in islice(rest, 3 * has_biases)]
    addends = [addend.astype(np.float32) for addend in islice(rest, has_addend)]
    *gate_up, down = _stacks(rest, integers[_MOE_OPTIONS:])
    if scales is None:
        dtype, x = dtype_name(x), x.astype(np.float32)
    else:
        dtype, (x, scales) = (
            "bfloat16",
            rounding.unpack_input(FORMATS[format - 1], x, scales, for_x, tiled=packing == 2),
        )
    y = reference.moe(
        x,
        ids,
        weights.astype(np.float32),
        _joined(gate_up),
        down,
        dtype=dtype,
        activation=ACTIVATIONS[activation],
        biases=biases[:2],
        order=_ORDERS[order],
        limit=float_from(limit),
        input_format=INPUT_FORMATS[format],
        input_scales=(for_x, for_h),
        packed_scales=scales,
        expert_fp8=bool(expert_fp8),
    )
    addends += [reference.moe_combine(bias, ids, weights.astype(np.float32)) for bias in biases[2:]]
    return (sum(addends, rounding.rounded(y, DTYPES[integers[0]])) if addends else y,)


def _grouped_linear(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    _, swiglu, order, limit, has_gather = integers[:_GROUPED_OPTIONS]
    rest = iter(arrays)
    x, offsets, *gather = islice(rest, 2 + has_gather)
    w = _joined(_stacks(rest, integers[_GROUPED_OPTIONS:]))
    y = reference.grouped_linear(x.astype(np.float32), w, offsets, *gather)
    return (activations.swiglu(y, _ORDERS[order], float_from(limit)) if swiglu else y,)


def _moe_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [((*shapes[0][:1], integers[1 - INTEGERS]), DTYPES[integers[0]])]


def _grouped_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    dtype, swiglu, _, _, has_gather = integers[:_GROUPED_OPTIONS]
    columns = sum(integers[_GROUPED_OPTIONS + 1 :: INTEGERS]) // (1 + swiglu)
    return [((*shapes[2 if has_gather else 0][:1], columns), DTYPES[dtype])]


TRAITS["moe"] = Traits(sizes=_moe_sizes, reference=_moe)
TRAITS["grouped_linear"] = Traits(sizes=_grouped_sizes, reference=_grouped_linear)
