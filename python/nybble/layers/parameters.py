"""What a layer declares of its weights. Loading puts the values into the `Linear`s and `Vector`s."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.frameworks import Array
from nybble.ops.linear import linear
from nybble.weights import Weight

EACH = ".*."
"""In the name of a stack whose matrices are stored one by one, where each has its number."""

TILE_ROWS = 8  # a Weight's rows lie in tiles of so many


@dataclass(frozen=True)
class Tensor:
    """A tensor that the checkpoint must hold. Matrices are ``[outputs, inputs]``."""

    name: str
    shape: tuple[int, ...]

    @property
    def padded_rows(self) -> int:
        return -(-self.shape[-2] // TILE_ROWS) * TILE_ROWS

    def stored(self) -> list["Tensor"]:
        """The tensor itself, or the matrices that it is gathered from."""
        if EACH not in self.name:
            return [self]
        return [Tensor(self.name.replace(EACH, f".{i}."), self.shape[1:]) for i in range(self.shape[0])]


Read = Callable[[Tensor], NDArray[np.float32]]


class Vector:
    """A small array that the host makes from the checkpoint's tensors, such as a norm's scales."""

    array: Array

    def __init__(self, make: Callable[[Read], NDArray[Any]]) -> None:
        self.make = make


class Linear:
    """Matrices that multiply the same input, and so are joined into one GEMM. Or stacks of experts, for `moe`.

    Attributes:
        gated: The result is the SwiGLU of two parts, or of the two halves of the only one.
        offsets: Where each part's outputs start, if it is not gated. Parts are padded to whole tiles.
        weights: One, unless the parts' formats differ. On the CPU they are float32 arrays.
        order: Of the gate's and up's rows within a weight.
        needs_fp16: The GPU's tensor cores take no bfloat16.
    """

    weights: list[Weight | Array]
    order = "gate_up"
    needs_fp16 = False

    def __init__(self, *parts: Tensor, gated: bool = False) -> None:
        self.parts, self.gated = parts, gated
        self.offsets = list(accumulate((part.padded_rows for part in parts), initial=0))

    @property
    def weight(self) -> Any:
        """As `linear` and `moe` take it."""
        return self.weights[0] if len(self.weights) == 1 else self.weights

    def __call__(self, x: Array, out_dtype: str | None = None) -> Array:
        input_format = "fp16" if self.needs_fp16 and x.dtype != np.float16 else None
        activation = "swiglu" if self.gated else None
        return linear(
            x, self.weight, activation=activation, order=self.order, input_format=input_format, out_dtype=out_dtype
        )

    def split(self, y: Array) -> list[Array]:
        """Each part's columns of a result."""
        return [y[:, start : start + part.shape[0]] for start, part in zip(self.offsets, self.parts, strict=False)]
