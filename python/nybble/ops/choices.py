"""The kernel choices that `tune` has measured or loaded. Every route asks here just before it launches."""

from collections.abc import Sequence
from math import prod

Problem = tuple[str, int, tuple[int, ...]]
"""An op's name, its number of rows rounded up to a power of two, and its integers with every choice left open."""

TUNED: dict[Problem, tuple[int, ...]] = {}


def problem(name: str, shape: Sequence[int], integers: Sequence[int]) -> Problem:
    """`shape` is that of the op's first array."""
    return name, 1 << (prod(shape[:-1]) - 1).bit_length(), tuple(integers)


def tuned(name: str, shape: Sequence[int], integers: Sequence[int]) -> Sequence[int]:
    return TUNED.get(problem(name, shape, integers), integers)
