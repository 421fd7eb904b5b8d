"""The kernel choices that `tune` has measured or loaded. Every adapter asks here just before it launches."""

from collections.abc import Sequence
from math import prod

Problem = tuple[int, ...]
Choice = tuple[int, int]
"""A tile and a number of splits. Zeros leave them to the heuristic."""

TUNED: dict[Problem, Choice] = {}


def problem(tokens: int, integers: Sequence[int]) -> Problem:
    """What a choice for `linear` depends on: the rows of x up to a power of two, swiglu, its format, the weights."""
    return 1 << (tokens - 1).bit_length(), *integers[1:3], *integers[6:]


def with_choice(integers: Sequence[int], choice: Choice) -> Sequence[int]:
    return *integers[:4], *choice, *integers[6:]


def tuned(name: str, shape: Sequence[int], integers: Sequence[int]) -> Sequence[int]:
    """The integers of a call with its tuned choice, unless it has made one. `shape` is that of its first array."""
    if name != "linear" or integers[4] or integers[5]:
        return integers
    return with_choice(integers, TUNED.get(problem(prod(shape[:-1]), integers), (0, 0)))
