"""Values whose bits are scattered over a block of bytes. One description serves both reading and writing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nybble.weights.fields import Host


class Piece(NamedTuple):
    """`width` bits of each value, from its bit `to` up. They lie within one byte, at these bits of the block."""

    addresses: Host
    width: int
    to: int


def bits(addresses: ArrayLike, width: int, to: int = 0) -> list[Piece]:
    """A run of bits of each value, which may cross bytes. Several values may share an address."""
    starts = np.ravel(addresses)
    first = min(width, 8 - int((starts % 8).max()))
    return [Piece(starts, first, to), *(bits(starts + first, width - first, to + first) if first < width else ())]


def _same(values: Host) -> Host:
    return values


@dataclass(frozen=True)
class Field:
    dtype: str
    pieces: list[Piece]
    after_reading: Callable[[Host], Host] = _same
    before_writing: Callable[[Host], Host] = _same

    def read(self, blocks: Host) -> Host:
        """[blocks, values], from uint8 [blocks, bytes]."""
        values = np.zeros((len(blocks), len(self.pieces[0].addresses)), self.dtype)
        for addresses, width, to in self.pieces:
            piece = blocks.take(addresses // 8, axis=1)
            if width < 8:
                piece = piece >> (addresses % 8).astype(np.uint8) & (1 << width) - 1
            values |= piece.astype(self.dtype, copy=False) << to
        return self.after_reading(values)

    def write(self, blocks: Host, values: Host) -> None:
        """Into blocks that began as zeros."""
        values = self.before_writing(values)
        for addresses, width, to in self.pieces:
            piece = (values >> to & (1 << width) - 1).astype(np.uint8)
            for shift in np.unique(addresses % 8).tolist():  # so that one assignment has one value for each byte
                chosen = addresses % 8 == shift
                blocks[:, addresses[chosen] // 8] |= piece[:, chosen] << shift
