"""Rotary positions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.layers.parameters import Vector


class LongRope(NamedTuple):
    """A sequence that outgrows its `short` length changes to other frequencies, at all of its positions."""

    short: int
    longest: int
    frequencies: tuple[float, ...]


@dataclass(unsafe_hash=True)
class Rotary:
    """Dimension ``i`` of a head turns with ``i + len(frequencies)``. Without any frequencies, nothing turns (NoPE)."""

    frequencies: tuple[float, ...] = ()  # radians per position
    scale: float = 1.0  # of the dimensions that turn
    temperature: tuple[float, int] | None = None  # as for `qk_norm_rope_cache`
    long: LongRope | None = None

    def __post_init__(self) -> None:
        frequencies, scale, long = self.frequencies, self.scale, self.long
        self.angles = Vector(lambda _: _table(frequencies, scale, long) if long else np.array(frequencies, np.float32))

    @property
    def remaining_scale(self) -> float:
        """What `angles` does not include."""
        return 1.0 if self.long else self.scale


def _table(frequencies: tuple[float, ...], scale: float, long: LongRope) -> NDArray[np.float32]:
    """Cosines and sines for a short sequence, and after those for a long one, whose positions the engine shifts."""
    angles = np.concatenate([np.outer(range(long.short), frequencies), np.outer(range(long.longest), long.frequencies)])
    return np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32) * np.float32(scale)
