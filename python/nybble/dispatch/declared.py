"""The ops that the native module declares, and what Python adds to a declaration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from nybble import _core
from nybble.frameworks import Array

OPS = {op.name: op for op in _core.ops()}
STATES = {name: op.states for name, op in OPS.items() if op.states}  # plain numbers, which torch.compile can read

Shape = tuple[int, ...]


class Algebra(Protocol):
    """What a gradient needs of a framework, beyond the operators of its arrays."""

    def cast(self, x: Array, dtype: Any) -> Array: ...
    def concatenate(self, arrays: list[Array], axis: int) -> Array: ...
    def sigmoid(self, x: Array) -> Array: ...


Gradient = Callable[[Algebra, list[Array], Sequence[int], Array], Array]
"""(algebra, arrays, integers, the output's gradient) -> the first array's gradient"""


@dataclass(frozen=True)
class Traits:
    """
    Attributes:
        rowwise: Whether all but the last dimension of the first array are batch dimensions, which the outputs share.
        like: The array whose shape and dtype the only output has, if there is one.
        sizes: (shapes, integers) -> the outputs' shapes and dtypes, for other ops whose sizes torch may leave as
            symbols. A dtype of None is that of the first array. It checks nothing.
        reference: (arrays, integers) -> outputs and then new states, of any float type. It runs on the host, where the
            op has no native run. It may update a state in place, and then returns that same array.
        check: (arrays, integers), which raises for values that the op would misread. It runs on the host only.
        gradient: With respect to the first array. No op has any other.
    """

    rowwise: bool = False
    like: int | None = None
    sizes: Callable[[list[Shape], Sequence[int]], Sequence[tuple[Shape, str | None]]] | None = None
    reference: Callable[[list[NDArray[Any]], Sequence[int]], tuple[NDArray[Any], ...]] | None = None
    check: Callable[[list[NDArray[Any]], Sequence[int]], None] | None = None
    gradient: Gradient | None = None


TRAITS = dict.fromkeys(OPS, Traits())


def plan_outputs(
    name: str, described: list[tuple[tuple[int, ...], str]], integers: Sequence[int], device: int | None
) -> list[tuple[tuple[int, ...], str]]:
    """The shapes and dtypes of the results, scratch included, for contiguous arrays of these shapes and dtypes."""
    return OPS[name].plan([_core.View.from_address(0, *array, device) for array in described], integers)


def find_gradient(name: str, wanted: Sequence[bool]) -> Gradient:
    """`wanted` says of each array whether its gradient was asked for."""
    if (gradient := TRAITS[name].gradient) is None:
        raise TypeError(f"{name} has no gradient; detach its inputs, or stop their gradients")
    if any(wanted[1:]):
        raise TypeError(
            f"{name} has a gradient only with respect to x; freeze the weight and the bias, or add a trained bias to "
            "the result yourself"
        )
    return gradient
