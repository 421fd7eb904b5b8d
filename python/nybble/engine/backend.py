"""What `Model` and `Context` ask of a device. Arguments arrive here already checked."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Advance = Callable[[int], None]
"""Told the bytes of each value, as it arrived, once that has been loaded."""


class NonFiniteLogitsError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("the model produced NaN or infinite logits; check its weights, and reset the context")


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None  # below the size of the vocabulary
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0  # in [0, 2^64)


class Sequence(Protocol):
    """One sequence's caches and last logits."""

    tokens: list[int]
    """Exactly what the caches hold, also after an interrupted call."""

    def append(self, tokens: list[int], all_logits: bool) -> NDArray[np.float32]:
        """Run one or more tokens and return new logits, ``[V]`` or ``[T, V]``, finite or not."""

    def decode(self, n: int, sampling: Sampling, stop_tokens: frozenset[int]) -> Generator[int, None, None]:
        """Sample from the last logits and append, ``n >= 1`` times or until a stop token has been appended.

        A GPU runs ahead of the reader: after an early ``close``, `tokens` may hold more than was yielded.
        Raises `NonFiniteLogitsError` rather than sample from such logits.
        """

    def reset(self) -> None: ...

    def copy(self, capacity: int | None = None) -> "Sequence":
        """An independent twin, with this capacity or by default the same. It is never below ``len(tokens)``."""


class Backend(Protocol):
    """A model's weights on one device."""

    device: str  # "cpu" or "cuda:N"
    blocks: int | None  # the decode kernel's grid; None on the CPU
    max_blocks: int | None

    def sequence(self, capacity: int) -> Sequence: ...
