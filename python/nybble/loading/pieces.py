"""A large tensor is read and loaded a piece at a time, so the host needs little memory whatever the model's size."""

from collections.abc import Callable, Iterator
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from nybble import frameworks
from nybble.frameworks import Array
from nybble.layers.parameters import TILE_ROWS, Tensor
from nybble.weights import Weight
from nybble.weights.fields import take

Value = Array | Weight
"""An array of floats, or a matrix or a stack of them in a low-bit format."""

_MOST_PARAMETERS = 1 << 26  # in a piece, unless one expert has more


class Form(NamedTuple):
    """What values of one shape must share to take each other's place on a GPU, and the pieces of one tensor."""

    name: str = "an array of floats"
    layout: object = None

    @classmethod
    def of(cls, value: "Value | Pieces") -> "Form":
        if not isinstance(value := sample(value), Weight):
            return cls()
        meta, blocks = value._meta, frameworks.shape(value._arrays[0])[-2]
        order = frameworks.to_numpy(value._arrays[2]).tobytes() if meta.ordered else b""
        return cls(f"a Weight in {value.format}", (meta.kind, meta.layout, blocks, order))

    def beside(self, other: "Form") -> str:
        return f"{self.name} with other groups or another order" if self.name == other.name else self.name


class Pieces:
    """Stands for the value of a tensor. `read` gives a run of its rows or experts, of which a piece has `step`."""

    def __init__(self, tensor: Tensor, read: Callable[[range], Value], step: int) -> None:
        self.tensor, self.read, self.step = tensor, read, step

    @staticmethod
    def step_for(tensor: Tensor) -> int:
        multiple = TILE_ROWS if len(tensor.shape) == 2 else 1
        return max(_MOST_PARAMETERS // prod(tensor.shape[1:]) // multiple, 1) * multiple

    @cached_property
    def first(self) -> Value:
        return self.read(range(min(self.step, self.tensor.shape[0])))

    def __iter__(self) -> Iterator[tuple[int, Value]]:
        """Each piece, after where it starts."""
        yield 0, self.first
        form = Form.of(self.first)
        for start in range(self.step, self.tensor.shape[0], self.step):
            piece = self.read(range(start, min(start + self.step, self.tensor.shape[0])))
            if (other := Form.of(piece)) != form:
                cause = f"expert {start} is {other.name}, but expert 0 is {form.beside(other)}"
                raise ValueError(f"the tensors {self.tensor.name} cannot be stacked: {cause}")
            yield start, piece


def pieces_of(value: Value | Pieces) -> Iterator[tuple[int, Value]]:
    return iter(value if isinstance(value, Pieces) else [(0, value)])


def sample(value: Value | Pieces) -> Value:
    return value.first if isinstance(value, Pieces) else value


def whole(value: Value | Pieces) -> Value:
    return value.read(range(value.tensor.shape[0])) if isinstance(value, Pieces) else value


def share_of(tensor: Tensor, read: Callable[[Tensor], Value | Pieces]) -> Value | Pieces:
    """The value of a rank's tensor, given a `read` of whole ones. Of pieces, only those with its rows are read."""
    if (cut := tensor.source) is None:
        return read(tensor)
    if not cut.runs:
        return np.zeros(tensor.shape, np.float32)
    value, indices = share_of(cut.whole, read), np.concatenate([np.arange(run.start, run.stop) for run in cut.runs])
    if not isinstance(value, Pieces):
        return _taken(value, cut.axis, indices)

    def piece(rows: range) -> Value:
        if cut.axis:
            return _taken(value.read(rows), cut.axis, indices)
        own = indices[rows.start : rows.stop]
        return _taken(value.read(range(own[0], own[-1] + 1)), 0, own - own[0])

    return Pieces(tensor, piece, value.step)


def _taken(value: Value, axis: int, indices: Array) -> Value:
    if len(indices) == value.shape[axis]:
        return value
    return value._take(axis, indices) if isinstance(value, Weight) else take(frameworks.to_numpy(value), indices, axis)
