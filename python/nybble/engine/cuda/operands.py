"""What a plan's pointers refer to, before it has an address."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.engine.cuda.records import kernel, round_up
from nybble.models.description import Tensor

Read = Callable[[Tensor], NDArray[np.float32]]


@dataclass(frozen=True)
class Matrix:
    """Tensors of one width that one product multiplies by, in the layout of cuda/formats/dense.h."""

    parts: tuple[Tensor, ...]
    interleaved: bool = False  # the parts' rows alternate, instead of following each other

    @property
    def rows(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def columns(self) -> int:
        return self.parts[0].shape[1]

    @property
    def tiles(self) -> int:
        return -(-self.rows // int(kernel.TILE_ROWS))

    @property
    def tile_bytes(self) -> int:
        return int(kernel.TILE_ROWS) * round_up(self.columns, kernel.COLUMN_MULTIPLE) * 2

    @property
    def nbytes(self) -> int:
        return self.tiles * self.tile_bytes


@dataclass(frozen=True, eq=False)
class Table:
    """A small array that the host derives from the checkpoint, such as a norm's scales."""

    make: Callable[[Read], NDArray[Any]]
