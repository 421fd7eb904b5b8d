"""A GEMM for each head."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import checked
from nybble.frameworks import Array


def head_linear(x: Array, w: Array, *, out: Array | None = None, stream: Any = None) -> Array:
    """Compute ``y[t, h] = w[h] @ x[t, h]``, which is ``[T, H, N]``, as MLA does on both sides of its attention.

    Args:
        x: ``[T, H, K]`` in bfloat16 or float16, or on the CPU also float32.
        w: ``[H, N, K]``, of the same dtype. On a GPU, K is a multiple of 8, and the rows of both arrays are contiguous
            and aligned to 16 bytes.
        out, stream: As for `linear`.
    """
    return call("head_linear", checked("head_linear", x=x, w=w), (), out=out, stream=stream)[0]


def _reference(arrays: list[NDArray[Any]], _: Sequence[int]) -> tuple[NDArray[Any]]:
    x, w = (array.astype(np.float32, copy=False) for array in arrays)
    return ((x.swapaxes(0, 1) @ w.mT).swapaxes(0, 1),)


def _sizes(shapes: list[Shape], _: Sequence[int]) -> list[tuple[Shape, None]]:
    return [((*shapes[0][:2], *shapes[1][1:2]), None)]


TRAITS["head_linear"] = Traits(sizes=_sizes, reference=_reference)
