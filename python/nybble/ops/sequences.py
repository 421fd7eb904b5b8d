"""What the ops over sequences of tokens share: the checks of their arguments, and their options as integers."""

import struct
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import number, show
from nybble.frameworks import Array
from nybble.ops.dispatch import route_of
from nybble.reference.types import Floats

_DEFAULT_SCALE = -1
_LARGEST_SCALE = 1e30


def checked(op: str, **arrays: Array) -> list[Array]:
    """The arrays, once an error has had the chance to name whatever is not one."""
    for name, array in arrays.items():
        route_of(array, f"{op}: {name}")
    return list(arrays.values())


def flag(name: str, value: object) -> int:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} is {show(value)}, but must be True or False")
    return 1 if value else 0


def scale_bits(op: str, scale: object) -> int:
    if scale is None:
        return _DEFAULT_SCALE
    value, torch = number(f"{op}: scale", scale, 0, _LARGEST_SCALE), sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        # Dynamo makes a symbol of a float that has changed between calls, and a symbol has no bits.
        value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    bits: int = struct.unpack("I", struct.pack("f", value))[0]
    return bits


def scale_from(bits: int, dim: int) -> float:
    return float(dim**-0.5 if bits == _DEFAULT_SCALE else np.uint32(bits).view(np.float32))


def as_batch(array: NDArray[Any], rank: int) -> Floats:
    """A float32 copy with a batch axis, of an array that has `rank` other axes."""
    return (array[None] if array.ndim == rank else array).astype(np.float32)
