"""What a plan's pointers refer to."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.engine.cuda.records import kernel, round_up
from nybble.models.description import Architecture, Attention, DeltaNet, Experts, Mlp, Tensor
from nybble.weights.packing import layouts

Read = Callable[[Tensor], NDArray[np.float32]]


@dataclass(frozen=True, eq=False)
class Table:
    """A small array that the host derives from the checkpoint, such as a norm's scales."""

    make: Callable[[Read], NDArray[Any]]


@dataclass(frozen=True)
class Storage:
    """How a tensor lies on the GPU. Tensors that agree in this can follow each other in one matrix."""

    layout: int  # of cuda/formats/layouts.h
    blocks: int  # in a tile
    order: bytes = field(default=b"", repr=False)  # int32: the true column of each stored one, if they are not in order

    @classmethod
    def dense(cls, tensor: Tensor, has_bf16: bool = True) -> "Storage":
        return cls(0 if has_bf16 else 1, -(-tensor.shape[-1] // kernel.COLUMN_MULTIPLE))

    @property
    def has_factors(self) -> bool:
        """All but bf16 do. In fp16 they undo the powers of two that make the rows fit."""
        return self.layout != 0

    @property
    def block_bytes(self) -> int:
        return layouts()[self.layout].block_bytes

    @property
    def columns(self) -> int:
        return self.blocks * layouts()[self.layout].columns

    @property
    def input_columns(self) -> int:
        """The room that its input takes in shared memory. With an order of columns, the input is held twice."""
        return round_up(self.columns, kernel.CHUNK_COLUMNS) * (2 if self.order else 1)

    @property
    def tile_bytes(self) -> int:
        return self.blocks * self.block_bytes


@dataclass(frozen=True)
class Group:
    """Tensors that multiply one input. Each starts a new tile of the result."""

    parts: tuple[Tensor, ...]
    gated: bool = False  # the first gates the second, or the first half of the only one gates the other


@dataclass
class Matrix:
    """As much of a group as one phase takes, or a stack of such. Uploading fills in the addresses and the gain."""

    parts: tuple[Tensor, ...]
    storage: Storage
    interleaved: bool = False  # gate and up tiles alternate, instead of following each other
    data: int = 0
    factors: int = 0
    order: int = 0
    gain: float = 1.0

    @property
    def experts(self) -> int:
        """0 for a plain matrix."""
        return self.parts[0].shape[0] if len(self.parts[0].shape) == 3 else 0

    @property
    def tiles(self) -> int:
        return sum(map(tiled_rows, self.parts)) // int(kernel.TILE_ROWS)

    @property
    def columns(self) -> int:
        return self.parts[0].shape[-1]


Matrices = Mapping[Group, list[Matrix]]


def tiled_rows(tensor: Tensor) -> int:
    return round_up(tensor.shape[-2], kernel.TILE_ROWS)


def input_group(module: Attention | DeltaNet | Mlp | Experts) -> Group:
    if isinstance(module, Experts):
        return Group(module.gate_up, gated=True)
    if isinstance(module, Attention):
        return Group((module.query, module.key, module.value))
    if isinstance(module, DeltaNet):
        return Group((module.qkv, module.gate, module.decay, module.beta))
    return Group((module.gate, module.up), gated=True)


def router_group(experts: Experts) -> Group:
    return Group((experts.router, experts.shared_gate) if experts.shared_gate else (experts.router,))


def _mlp_groups(mlp: Mlp | Experts) -> list[Group]:
    groups = [input_group(mlp), Group((mlp.down,))]
    if isinstance(mlp, Experts):
        groups += [router_group(mlp), *(_mlp_groups(mlp.shared) if mlp.shared else [])]
    return groups


def groups_by_layer(architecture: Architecture) -> Iterator[list[Group]]:
    """The embedding and the head count as layers."""
    for tensor in dict.fromkeys((architecture.embedding, architecture.head)):
        yield [Group((tensor,))]
    for layer in architecture.layers:
        yield [input_group(layer.mixer), Group((layer.mixer.output,)), *_mlp_groups(layer.mlp)]


def split(group: Group, storage: Callable[[Tensor], Storage]) -> list[Matrix]:
    """One matrix, unless the parts' layouts differ."""
    runs = [(tuple(parts), kind) for kind, parts in groupby(group.parts, storage)]
    if len(group.parts[0].shape) == 3 and (len(runs) > 1 or runs[0][1].order):
        fault = f"and {group.parts[1].name} differ in format" if len(runs) > 1 else "has its own order of columns"
        raise ValueError(f"tensor {group.parts[0].name} {fault}, which a model's experts cannot on a GPU")
    return [Matrix(parts, kind, group.gated and len(runs) == 1) for parts, kind in runs]
