"""What the ops over sequences of tokens share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import number
from nybble.ops.options import float_bits, float_from
from nybble.reference.types import Floats

_DEFAULT_SCALE = -1
_LARGEST_SCALE = 1e30


def scale_bits(op: str, scale: object) -> int:
    return _DEFAULT_SCALE if scale is None else float_bits(number(f"{op}: scale", scale, 0, _LARGEST_SCALE))


def scale_from(bits: int, dim: int) -> float:
    return float(dim**-0.5) if bits == _DEFAULT_SCALE else float_from(bits)


def as_batch(array: NDArray[Any], rank: int) -> Floats:
    """A float32 copy with a batch axis, of an array that has `rank` other axes."""
    return (array[None] if array.ndim == rank else array).astype(np.float32)
