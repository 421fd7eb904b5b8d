"""How the parts of a `Linear` lie on a GPU. One copy serves the ops and the megakernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from nybble.layers import Linear, Tensor
from nybble.layers.parameters import TILE_ROWS
from nybble.weights.packing import layouts

BF16, FP16 = 0, 1  # the dense layouts of cuda/formats/layouts.h


@dataclass(frozen=True)
class Storage:
    """How a tensor lies on the GPU. Tensors that agree in this can follow each other in one matrix."""

    layout: int  # of cuda/formats/layouts.h
    blocks: int  # in a tile
    order: bytes = field(default=b"", repr=False)  # int32: the true column of each stored one, if they are not in order

    @classmethod
    def dense(cls, tensor: Tensor, has_bf16: bool = True) -> "Storage":
        layout = BF16 if has_bf16 else FP16
        return cls(layout, -(-tensor.shape[-1] // layouts()[layout].columns))

    @property
    def block_bytes(self) -> int:
        return layouts()[self.layout].block_bytes

    @property
    def columns(self) -> int:
        return self.blocks * layouts()[self.layout].columns

    @property
    def tile_bytes(self) -> int:
        return self.blocks * self.block_bytes


@dataclass
class Matrix:
    """The parts of a `Linear` that become one `Weight`. Uploading fills in the addresses and the gain."""

    parts: tuple[Tensor, ...]
    storage: Storage
    interleaved: bool = False  # gate and up tiles alternate, instead of following each other
    data: int = 0
    factors: int = 0
    order: int = 0
    gain: float = 1.0  # the least of its rows'

    @property
    def experts(self) -> int:
        """0 for a plain matrix."""
        return self.parts[0].shape[0] if len(self.parts[0].shape) == 3 else 0

    @cached_property
    def tiles(self) -> int:
        return sum(part.padded_rows for part in self.parts) // TILE_ROWS

    @property
    def columns(self) -> int:
        return self.parts[0].shape[-1]


Matrices = Mapping[Linear, list[Matrix]]


def split(linear: Linear, storage: Callable[[Tensor], Storage]) -> list[Matrix]:
    """One matrix, unless the parts' layouts differ.

    A gate and its up rows are interleaved, so that one block of the megakernel has both. Experts cannot be padded for
    that, since `moe` takes their width from the shape, and nor can the halves of one tensor.
    """
    first, count = linear.parts[0], len(linear.parts)
    needs_padding = first.shape[-2] * count % (2 * TILE_ROWS) and (len(first.shape) == 3 or count == 1)
    if linear.gated and (needs_padding or linear.order == "interleaved"):
        return [Matrix((part,), storage(part)) for part in linear.parts]
    runs = [(tuple(parts), kind) for kind, parts in groupby(linear.parts, storage)]
    return [Matrix(parts, kind, linear.gated and len(runs) == 1) for parts, kind in runs]
