"""The weights among the arguments of `linear` and `moe`.

On the CPU these ops dequantize a `Weight` at every call. So there they also take the float32 array that `dequantize`
gives, and multiply by it as it is.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from nybble import frameworks
from nybble.dispatch import adapter_of, call
from nybble.frameworks import Array
from nybble.weights import Weight

INTEGERS = 4  # of each weight: its layout, N, K, and whether it has an order of columns
_PLAIN = -1  # in place of a layout; kPlainArray of cpp/ops/weight.h


def append_weight(name: str, w: object, arrays: list[Array], integers: tuple[int, ...]) -> tuple[int, ...]:
    """Adds a weight to an op's arrays, and returns the op's integers with its own."""
    if isinstance(w, Weight):
        arrays.extend(w._native)
        return integers + w._integers
    is_array = isinstance(w, np.ndarray) or frameworks.is_array(w)
    if not is_array or adapter_of(w, name).dtype_name(w) != "float32" or len(shape := frameworks.shape(w)) < 2:
        raise TypeError(
            f"{name} is a {type(w).__name__}, but must be a Weight, or on the CPU a float32 matrix; make one with "
            "nybble.quantize or Weight.from_dense"
        )
    arrays.append(w)
    return *integers, _PLAIN, *shape[-2:], 0


class Operand(NamedTuple):
    arrays: list[Array]
    integers: Sequence[int]

    def values(self, expert: int | None = None) -> Any:
        """In float32: the whole weight, or one matrix of a stack."""
        arrays = self.arrays if expert is None else [array[expert] for array in self.arrays[:2]] + self.arrays[2:]
        return arrays[0] if self.integers[0] == _PLAIN else call("dequantize", arrays, (*self.integers, 0))[0]


def read_weights(arrays: Iterator[Array], integers: Sequence[int]) -> list[Operand]:
    """The inverse of `append_weight`, for all weights of a call."""
    each = [integers[at : at + INTEGERS] for at in range(0, len(integers), INTEGERS)]
    return [Operand(list(islice(arrays, 1 if own[0] == _PLAIN else 2 + own[-1])), own) for own in each]
