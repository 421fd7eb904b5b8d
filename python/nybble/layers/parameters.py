"""What a layer declares of its weights. Loading puts the values into the `Linear`s and `Vector`s."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.frameworks import Array
from nybble.ops.heads import head_linear
from nybble.ops.linear import linear
from nybble.weights import Weight

EACH = ".*."
"""In the name of a stack whose matrices are stored one by one, where each has its number."""

TILE_ROWS = 8  # a Weight's rows lie in tiles of so many


class Cut(NamedTuple):
    """Runs along an axis of a tensor. Without any, it is zeros of that tensor's shape."""

    whole: "Tensor"
    axis: int
    runs: tuple[range, ...]


@dataclass(frozen=True)
class Tensor:
    """A tensor that the checkpoint must hold. Matrices are ``[outputs, inputs]`` once they have been read."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False  # as an array of floats, but not as a Weight, it is stored with its inputs first
    runs: tuple[int, ...] = ()  # its stored rows repeat in runs of these lengths; reading puts each kind together
    source: Cut | None = None  # of a rank's share, whose own name the checkpoint does not have
    integers: bool = False  # it is a table of ids

    def cut(self, axis: int, runs: tuple[range, ...]) -> "Tensor":
        """These ascending runs of an axis, joined."""
        axis, size = axis % len(self.shape), sum(map(len, runs))
        if size == self.shape[axis]:
            return self
        index = ", ".join([":"] * axis + ["+".join(f"{run.start}:{run.stop}" for run in runs)])
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return Tensor(f"{self.name}[{index}]", shape, source=Cut(self, axis, runs))

    def stored_rows(self) -> NDArray[np.intp]:
        """With `runs`, where each row is stored."""
        periods = np.arange(self.shape[-2]).reshape(-1, sum(self.runs))
        return np.concatenate([kind.ravel() for kind in np.split(periods, np.cumsum(self.runs[:-1]), axis=1)])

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

    @classmethod
    def of(cls, tensor: Tensor) -> "Vector":
        return cls(lambda read: read(tensor))


class HeadLinear(Vector):
    """A matrix for each head, ``[heads, outputs, inputs]``. Whatever its tensors' format, it has the activations'."""

    def __init__(self, make: Callable[[Read], NDArray[np.float32]]) -> None:
        super().__init__(lambda read: np.ascontiguousarray(make(read)))

    def __call__(self, x: Array) -> Array:
        return head_linear(x, self.array)


class Linear:
    """Matrices that multiply the same input, and so are joined into one GEMM. Or stacks of experts, for `moe`.

    Attributes:
        activation: Of the two parts, or the two halves of the only one, that are a gate and up.
        limit: The activation's clamp.
        offsets: Where each part's outputs start, if there is no activation. Parts are padded to whole tiles.
        starts: Where each of the `widths` starts. They divide the rows of all parts, by default as the parts do.
        weights: One, unless the parts' formats differ. On the CPU they are float32 arrays.
        order: Of the gate's and up's rows within a weight. Loading may turn "gate_up" into "interleaved_8".
        needs_fp16: The GPU's tensor cores take no bfloat16.
    """

    weights: list[Weight | Array]
    needs_fp16 = False

    def __init__(
        self,
        *parts: Tensor,
        activation: str | None = None,
        order: str = "gate_up",
        widths: Sequence[int] = (),
        limit: float | None = None,
    ) -> None:
        self.parts, self.activation, self.order, self.limit = parts, activation, order, limit
        self.offsets = list(accumulate((part.padded_rows for part in parts), initial=0))
        rows = [part.shape[-2] for part in parts]
        self.widths, ends = list(widths or rows), list(accumulate(rows))
        self.starts = [
            start + sum(part.padded_rows - part.shape[-2] for part in parts[: bisect_right(ends, start)])
            for start in accumulate(self.widths[:-1], initial=0)
        ]

    @property
    def gated(self) -> bool:
        return self.activation is not None

    @property
    def weight(self) -> Any:
        """As `linear` and `moe` take it."""
        return self.weights[0] if len(self.weights) == 1 else self.weights

    def __call__(self, x: Array, out_dtype: str | None = None, bias: Vector | None = None) -> Array:
        return linear(
            *(x, self.weight, bias and bias.array),
            activation=self.activation,
            order=self.order,
            limit=self.limit,
            input_format="fp16" if self.needs_fp16 and x.dtype != np.float16 else None,
            out_dtype=out_dtype,
        )

    def only(self, rows: Sequence[range]) -> "Linear":
        """For calling: some rows of its one matrix, as views. Each range starts at the first row of a tile."""
        part, (whole,) = copy.copy(self), self.weights
        part.weights = [
            _rows(whole, each) if isinstance(whole, Weight) else whole[each.start : each.stop] for each in rows
        ]
        return part

    def unpadded(self) -> "Linear":
        """For calling: without the padding after the last of several parts."""
        part, (*first, last) = copy.copy(self), self.weights
        if len(self.parts) > 1 and not self.gated:
            count = last.shape[0] - self.parts[-1].padded_rows + self.parts[-1].shape[0]
            part.weights = [*first, _rows(last, range(count)) if isinstance(last, Weight) else last[:count]]
        return part

    def split(self, y: Array) -> list[Array]:
        """The columns of a result, for each of the `widths`."""
        return [y[:, start : start + width] for start, width in zip(self.starts, self.widths, strict=True)]

    def joined(self, *biases: Tensor | None) -> Vector | None:
        """The bias of the result, from that of each part."""
        padding = [part.padded_rows - part.shape[-2] if len(self.parts) > 1 else 0 for part in self.parts]
        pairs = [(bias, (0, extra)) for bias, extra in zip(biases, padding, strict=False) if bias]
        return Vector(lambda read: np.concatenate([np.pad(read(bias), gap) for bias, gap in pairs])) if pairs else None


def _rows(weight: Weight, rows: range) -> Weight:
    (data, factors, *order), first, end = weight._arrays, rows.start // TILE_ROWS, -(-rows.stop // TILE_ROWS)
    views = data[first:end], factors[first * TILE_ROWS : end * TILE_ROWS]
    return Weight._assemble(weight._meta._replace(shape=(len(rows), weight.shape[1])), (*views, *order))
