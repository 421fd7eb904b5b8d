"""The ops that a layer ran, which can be run again one by one, and what its matrices were multiplied by."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.dispatch.adapters.numpy import Call, observing
from nybble.layers import Linear
from nybble.reference.types import Floats


class Op(NamedTuple):
    """A call reads and writes the same arrays each time, whatever they hold by then."""

    call: Call
    linears: list[Linear]  # whose weights it takes: one for `linear`, two for `moe`, and otherwise none
    first_input: Floats | None  # if there are any, a copy of x from when the op was recorded

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return _arguments(self.call)[1]

    def hidden(self, x: Floats) -> dict[int, Floats]:
        """Of a `moe` with the input `x`: what each expert's second matrix multiplies, for its tokens in order.

        The op's own reference computes this, so that activations and biases are stated only there.
        """
        reference, arrays, integers = _arguments(self.call)
        down, seen = self.linears[-1].weight, dict[int, Floats]()
        reference([x, *(_Probe(down.shape, seen) if _is(array, down) else array for array in arrays[1:])], integers)
        return seen


def record(forward: Callable[[], object], linears: Sequence[Linear]) -> list[Op]:
    ops = []

    def note(call: Call) -> None:
        arrays = _arguments(call)[1]
        used = [linear for array in arrays for linear in linears if _is(array, linear.weight)]
        ops.append(Op(call, used, arrays[0].copy() if used else None))

    with observing(note):
        forward()
    return ops


def _arguments(call: Call) -> tuple[Callable[..., object], list[NDArray[Any]], Sequence[int]]:
    """The reference, arrays and integers of a call. One that runs natively has them in other places, and no weights."""
    assert isinstance(call, partial)
    return call.args[1:] if callable(call.args[1]) else (call, [], ())


def _is(array: NDArray[Any], weight: Floats) -> bool:
    return array.shape == weight.shape and np.may_share_memory(array, weight)


class _Probe:
    """Stands in for a stack of matrices, and keeps the x of each ``x @ stack[expert].T``."""

    __array_ufunc__ = None  # so that NumPy leaves the product to this class

    def __init__(self, shape: tuple[int, ...], seen: dict[int, Floats], expert: int = -1) -> None:
        self._shape, self._seen, self._expert = shape, seen, expert

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, expert: int) -> "_Probe":
        return _Probe(self._shape, self._seen, expert)

    @property
    def T(self) -> "_Probe":
        return self

    def __rmatmul__(self, x: Floats) -> Floats:
        self._seen[self._expert] = x
        return np.zeros((len(x), self._shape[1]), np.float32)
