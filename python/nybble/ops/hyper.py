"""Hyper-connections: several residual streams around each block."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer, number, show
from nybble.collectives import Communicator
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import DTYPES, checked, dtype_code, float_bits, float_from, given
from nybble.frameworks import Array
from nybble.frameworks.numpy import dtype_name
from nybble.ops.operands import append_weight, read_weights
from nybble.reference import hyper as reference
from nybble.reference.rounding import rounded
from nybble.weights import Weight

_LARGEST, _MOST_ITERATIONS = 1e30, 1000
# So many of hyper_mix's integers come before those of the weights, which are each (layout, N, K, has order).
_OPTIONS, _PER_WEIGHT = 2, 4


def hyper_mix(
    residual: Array,
    norm_weight: Array,
    down: Weight | Array | Sequence[Weight | Array],
    up: Weight | Array,
    *,
    y: Array | None = None,
    logits: Array | None = None,
    eps: float = 1e-6,
    communicator: Communicator | None = None,
    sum_over: Communicator | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array | None, Array]:
    """Mix gated residual streams into the input of a block, and return ``(x, logits, residual)``.

    With ``X[i] = rms(residual[i]) * (1 + norm_weight[i])`` and ``G = sigmoid(up @ silu(down @ X / n))``, ``x [M, D]``
    is the mean of ``G[i] * X[i]`` over the streams. The float32 ``logits [M, n]`` are ``inject @ X``, or None without
    injection rows.

    Args:
        residual: ``[M, n, D]`` in bfloat16 or float16, or on the CPU also float32, with n at most 8. It is not written.
        norm_weight: ``[n * D]``, or ``[D]`` for all streams.
        down: An ``[r, n * D]`` weight, one of ``[r + n, n * D]`` with the injection rows last, or a ``(down, inject)``
            pair.
        up: An ``[n * D, r]`` weight. On the CPU, weights may also be float32 arrays.
        y, logits: The previous block's result ``[M, D]`` and its logits. Stream i then first gains
            ``2 * sigmoid(logits[i] / n) * y``, and the returned residual is a new array. Otherwise it is the argument.
        eps: Added to the mean square of each stream.
        communicator: Its ranks share the r rows of ``down``, and the same columns of ``up``. Each passes its slices,
            all the injection rows, and the same arrays, and all get the whole result. It takes no ``stream``.
        sum_over: Each of its ranks has a term of ``y``, contiguous, as a row-parallel projection leaves it. For a few
            tokens they are summed by the kernel that adds ``y`` to the streams. It takes no ``stream`` either.
        out, stream: As for `linear`. ``out`` receives ``x``.
    """
    arrays, integers = hyper_mix_arguments(residual, norm_weight, down, up, y=y, logits=logits, eps=eps)
    for name, ranks in ("communicator", communicator), ("sum_over", sum_over):
        if ranks is not None and not isinstance(ranks, Communicator):
            raise TypeError(f"hyper_mix: {name} is {show(ranks)}, but must be a Communicator or None")
        if ranks is not None and stream is not None:
            raise ValueError("hyper_mix: stream= does not go with a communicator; make the stream the current one")
    if sum_over is not None and y is not None:
        if communicator is None and (message := sum_over._fused_message(residual)):
            x, logits, updated = sum_over._run("all_reduce_hyper_mix", arrays, integers, out, None, *message)
            return x, logits if _injection_rows(integers) else None, updated
        arrays[2] = sum_over.all_reduce(y)
    if communicator is None:
        x, logits, updated = call("hyper_mix", arrays, integers, out=out, stream=stream)
    else:
        gates, logits, updated, normed = call("hyper_gates", arrays, integers)
        (x,) = call("mix_streams", [normed, communicator.all_reduce(gates)], (), out=out)
    return x, logits if _injection_rows(integers) else None, residual if y is None else updated


def mhc(
    residual: Array,
    weight: Array,
    base: Array,
    scale: Array,
    norm_weight: Array,
    *,
    y: Array | None = None,
    post: Array | None = None,
    comb: Array | None = None,
    iterations: int = 20,
    sinkhorn_eps: float = 1e-6,
    rms_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    post_scale: float = 2.0,
    out_dtype: Any = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array, Array, Array]:
    """Mix manifold-constrained streams into the input of a block, and return ``(x, post, comb, residual)``.

    ``weight @ rms(all streams)`` has three parts, each times its ``scale`` and plus its ``base``. They give
    ``pre = sigmoid(.) + sinkhorn_eps``, float32 ``post [M, n] = post_scale * sigmoid(.)``, and float32
    ``comb [M, n, n] = sinkhorn(.)``. Then ``x [M, D]`` is ``rms(sum of pre[i] * residual[i]) * norm_weight``.

    Args:
        residual: ``[M, n, D]`` in bfloat16 or float16, or on the CPU also float32, with n at most 8. It is not written.
        weight, base, scale, norm_weight: Arrays of any float type: ``[2 * n + n * n, n * D]``, ``[2 * n + n * n]``,
            ``[3]`` and ``[D]``.
        y, post, comb: The previous block's result ``[M, D]``, and what its call returned. Stream j then first becomes
            ``post[j] * y + sum of comb[i, j] * residual[i]``, and the returned residual is a new array. Otherwise it is
            the argument.
        iterations: Of Sinkhorn's normalization, from 1 to 1000.
        sinkhorn_eps: Added to ``pre``, and in Sinkhorn's normalization to the softmax and to each sum.
        rms_eps, norm_eps: Added to the mean square of all streams, and to that of their mixture.
        out_dtype, out, stream: As for `linear`. The first two are those of ``x``.
    """
    arrays, integers = mhc_arguments(
        *(residual, weight, base, scale, norm_weight),
        y=y,
        post=post,
        comb=comb,
        iterations=iterations,
        sinkhorn_eps=sinkhorn_eps,
        rms_eps=rms_eps,
        norm_eps=norm_eps,
        post_scale=post_scale,
        out_dtype=out_dtype,
        out=out,
    )
    x, post, comb, updated = call("mhc", arrays, integers, out=out, stream=stream)
    return x, post, comb, residual if y is None else updated


def hyper_mix_arguments(
    residual: Array,
    norm_weight: Array,
    down: object,
    up: object,
    *,
    y: Array | None = None,
    logits: Array | None = None,
    eps: object = 1e-6,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    arrays = checked("hyper_mix", residual=residual, norm_weight=norm_weight)
    arrays += _together("hyper_mix", y=y, logits=logits)
    integers: tuple[int, ...] = (*_bits("hyper_mix", eps=eps), 0 if y is None else 1)
    if not isinstance(down, (list, tuple)):
        weights = {"down": down, "up": up}
    elif len(down) == 2:
        weights = {"down[0]": down[0], "down[1]": down[1], "up": up}
    else:
        raise ValueError(f"hyper_mix: down has {len(down)} items, but must be one Weight or a (down, inject) pair")
    for name, w in weights.items():
        integers = append_weight(f"hyper_mix: {name}", w, arrays, integers)
    return arrays, integers


def mhc_arguments(
    residual: Array,
    weight: Array,
    base: Array,
    scale: Array,
    norm_weight: Array,
    *,
    y: Array | None = None,
    post: Array | None = None,
    comb: Array | None = None,
    iterations: object = 20,
    sinkhorn_eps: object = 1e-6,
    rms_eps: object = 1e-6,
    norm_eps: object = 1e-6,
    post_scale: object = 2.0,
    out_dtype: Any = None,
    out: Array | None = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    arrays = checked("mhc", residual=residual, weight=weight, base=base, scale=scale, norm_weight=norm_weight)
    return arrays + _together("mhc", y=y, post=post, comb=comb), (
        0 if y is None else 1,
        integer("mhc: iterations", iterations, 1, _MOST_ITERATIONS),
        *_bits("mhc", sinkhorn_eps=sinkhorn_eps, rms_eps=rms_eps, norm_eps=norm_eps, post_scale=post_scale),
        dtype_code("mhc", out_dtype, out, residual),
    )


def _together(op: str, **arrays: Array | None) -> list[Array]:
    present = given(op, **arrays)
    if 0 < len(present) < len(arrays):
        missing = next(name for name, array in arrays.items() if array is None)
        raise ValueError(f"{op}: {missing} is None, but {' and '.join(arrays)} must be given together")
    return present


def _bits(op: str, **numbers: object) -> list[int]:
    return [float_bits(number(f"{op}: {name}", value, 0, _LARGEST)) for name, value in numbers.items()]


def _injection_rows(integers: Sequence[int]) -> int:
    return sum(integers[_OPTIONS + 1 : -_PER_WEIGHT : _PER_WEIGHT]) - integers[2 - _PER_WEIGHT]


def _hyper_mix(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    gates, logits, residual, normed = _hyper_gates(arrays, integers)
    return reference.mix_streams(normed, gates), logits, residual


def _mix_streams(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    return (reference.mix_streams(*(array.astype(np.float32) for array in arrays)),)


def _hyper_gates(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    eps, has_y = integers[:_OPTIONS]
    rest, dtype = iter(arrays), dtype_name(arrays[0])
    residual, norm_weight, *block = (array.astype(np.float32) for array in islice(rest, 2 + 2 * has_y))
    *down, up = (weight.values() for weight in read_weights(rest, integers[_OPTIONS:]))
    if has_y:
        residual = rounded(reference.inject(residual, *block), dtype)
    gates, logits, normed = reference.hyper_gates(
        residual, norm_weight, np.concatenate(down), up, eps=float_from(eps), dtype=dtype
    )
    return gates, logits, residual if has_y else np.empty(0), normed


def _mhc(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    residual, weight, base, scale, norm_weight, *block = (array.astype(np.float32) for array in arrays)
    eps, rms_eps, norm_eps, post_scale = map(float_from, integers[2:-1])
    if block:
        residual = reference.recombine(residual, *block)
    results = reference.mhc(
        *(residual, weight, base, scale, norm_weight),
        iterations=integers[1],
        eps=eps,
        rms_eps=rms_eps,
        norm_eps=norm_eps,
        post_scale=post_scale,
        dtype=dtype_name(arrays[0]),
    )
    return *results, residual if block else np.empty(0)


def _hyper_mix_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str | None]]:
    residual = shapes[0]
    logits = (*residual[:1], max(_injection_rows(integers), 0))
    return [(residual[::2], None), (logits, "float32"), (residual if integers[1] else (0,), None)]


def _hyper_gates_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str | None]]:
    return [(shapes[0], "float32"), *_hyper_mix_sizes(shapes, integers)[1:], (shapes[0], None)]


def _mhc_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str | None]]:
    residual = shapes[0]
    post, comb = residual[:2], (*residual[:2], *residual[1:2])
    x = residual[::2], DTYPES[integers[-1]]
    return [x, (post, "float32"), (comb, "float32"), (residual if integers[0] else (0,), None)]


TRAITS["hyper_mix"] = Traits(sizes=_hyper_mix_sizes, reference=_hyper_mix)
TRAITS["hyper_gates"] = Traits(sizes=_hyper_gates_sizes, reference=_hyper_gates)
TRAITS["mix_streams"] = Traits(sizes=lambda shapes, _: [(shapes[0][::2], None)], reference=_mix_streams)
TRAITS["mhc"] = Traits(sizes=_mhc_sizes, reference=_mhc)
