"""Softmax attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Traits
from nybble.dispatch.options import checked, flag, given
from nybble.frameworks import Array
from nybble.ops.sequences import as_batch, scale_bits, scale_from
from nybble.reference import attention as reference
from nybble.reference.activations import sigmoid


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = True,
    gate: Array | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Compute ``softmax(scale * q @ k.T) @ v`` for each head, with the shape and dtype of ``q``.

    All arrays may have a leading batch axis, and any strides. They share one dtype: bfloat16 or float16, or on the CPU
    also float32.

    Args:
        q: ``[T, heads, dim]``. On a GPU ``dim`` is at most 256.
        k, v: ``[S, kv_heads, dim]``. Query head ``h`` reads head ``h // (heads // kv_heads)``.
        scale: By default ``dim ** -0.5``.
        causal: The queries are the last T of the S tokens, and each sees the keys up to its own. One that sees no key
            gives zeros.
        gate: Like ``q``. The result is multiplied by its sigmoid.
        out: The destination, which may have gaps between its rows. By default a new array like ``q``.
        stream: The CUDA stream to run on, with ``out``. By default the current one of the framework of ``q``.
    """
    return call("attention", *arguments(q, k, v, scale=scale, causal=causal, gate=gate), out=out, stream=stream)[0]


def arguments(
    q: Array, k: Array, v: Array, *, scale: object = None, causal: object = True, gate: Array | None = None
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    arrays = checked("attention", q=q, k=k, v=v) + given("attention", gate=gate)
    return arrays, (scale_bits("attention", scale), flag("attention: causal", causal))


def _reference(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    q, k, v, *gate = (as_batch(array, 3) for array in arrays)
    y, scale = np.empty_like(q), scale_from(integers[0], q.shape[-1])
    for i in range(len(q)):
        y[i] = reference.attention(q[i], k[i], v[i], scale=scale, causal=bool(integers[1]))
    return ((y * sigmoid(gate[0]) if gate else y).reshape(arrays[0].shape),)


TRAITS["attention"] = Traits(like=0, reference=_reference)
