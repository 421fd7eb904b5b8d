"""Puts a plan's operands on the GPU."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble import _core, frameworks
from nybble.engine.backend import Advance
from nybble.engine.cuda.limits import ring_slots
from nybble.engine.cuda.operands import Group, Matrices, Matrix, Storage, Table, groups_by_layer, split, tiled_rows
from nybble.engine.cuda.records import kernel, round_up
from nybble.engine.values import Value
from nybble.frameworks import Array, dlpack
from nybble.frameworks.numpy import dtype_named
from nybble.models.description import Architecture, Tensor
from nybble.runtime.driver import Buffer, Device
from nybble.weights import Weight, dequantize

_ALIGNMENT = 256  # the gaps are zeros, so a vector load may run past the end of a table
_STAGING_BYTES = 32 << 20
_TILE_FACTOR_BYTES = 8 * kernel.TILE_ROWS


class _Run(NamedTuple):
    """Some rows of a tensor, and the first of their tiles in a matrix."""

    expert: int
    first_row: int
    rows: int
    tile: int


class Uploader:
    def __init__(self, arrays: Mapping[str, Value], device: Device, advance: Advance) -> None:
        self.buffers: list[Buffer] = []
        self._arrays, self._device, self._advance = arrays, device, advance
        self._staging = device.allocate(_STAGING_BYTES, "loading the weights")

    def matrices(self, architecture: Architecture) -> Matrices:
        """A layer's size is known only once it has been read, and the driver rounds each allocation up to 2 MB. So
        there is one for each layer."""
        placed: dict[Group, list[Matrix]] = {}
        for groups in groups_by_layer(architecture):
            values = {part: self._arrays[part.name] for group in groups for part in group.parts}
            embedding = values.get(architecture.embedding)
            if isinstance(embedding, Weight) and embedding._meta.ordered:  # a row is looked up by its true columns
                values[architecture.embedding] = dequantize(embedding)
            with self._device.current():
                placed |= self._layer(groups, values)
        return placed

    def tables(self, tables: list[Table]) -> dict[Table, int]:
        def read(tensor: Tensor) -> NDArray[np.float32]:
            return frameworks.to_numpy(self._arrays[tensor.name]).astype(np.float32)

        arrays = [table.make(read) for table in tables]
        addresses = self._allocate([array.nbytes for array in arrays])
        for address, array in zip(addresses, arrays, strict=True):
            self._device.upload(address, array)
        self._device.synchronize()
        return dict(zip(tables, addresses, strict=True))

    def _allocate(self, sizes: list[int]) -> list[int]:
        ends = np.cumsum([0, *(round_up(size, _ALIGNMENT) for size in sizes)]).tolist()
        self.buffers.append(memory := self._device.allocate(ends[-1], "the weights"))
        self._device.zero(memory)
        return [memory.address + start if size else 0 for start, size in zip(ends[:-1], sizes, strict=True)]

    def _layer(self, groups: list[Group], values: dict[Tensor, Value]) -> dict[Group, list[Matrix]]:
        has_bf16 = self._device.kernels.has_bf16
        placed = {group: split(group, lambda part: _storage(part, values[part], has_bf16)) for group in groups}
        matrices = [matrix for run in placed.values() for matrix in run]
        ring_slots(
            2 * max(matrix.storage.input_columns for matrix in matrices), self._device.shared_memory
        )  # or raises
        addresses = self._allocate([size for matrix in matrices for size in _sizes(matrix)])
        for i, matrix in enumerate(matrices):
            matrix.data, matrix.factors, matrix.order = addresses[3 * i : 3 * i + 3]
            self._fill(matrix, values)
        return placed

    def _fill(self, matrix: Matrix, values: dict[Tensor, Value]) -> None:
        step, gains = 2 if matrix.interleaved else 1, []
        for part, runs in zip(matrix.parts, _runs(matrix), strict=True):
            if isinstance(value := values[part], Weight):
                factors = frameworks.to_numpy(value._arrays[1])
                self._copy(value._arrays[0], runs, matrix.data, matrix.storage.tile_bytes, step)
                self._copy(factors, runs, matrix.factors, _TILE_FACTOR_BYTES, step)
                gains.append(2.0 ** int(np.frexp(factors[..., 1].min())[1] - 1))  # without the Weight's mark
                self._advance(value.nbytes)
            else:
                self._pack(value, runs, matrix, step)
        matrix.gain = min(gains, default=1.0)
        if matrix.order:
            self._device.upload(matrix.order, np.frombuffer(matrix.storage.order, np.int32))

    def _copy(self, array: Array, runs: list[_Run], target: int, tile_bytes: int, step: int) -> None:
        on_host = frameworks.cuda_device(array) != self._device.index
        source = np.ascontiguousarray(frameworks.to_numpy(array)) if on_host else self._view(array)
        address = source.ctypes.data if isinstance(source, np.ndarray) else source.address
        for run in runs:  # they follow each other in the source
            tiles, place = -(-run.rows // kernel.TILE_ROWS), target + run.tile * tile_bytes
            self._device.copy_rows(place, step * tile_bytes, address, tile_bytes, tiles, from_host=on_host)
            address += tiles * tile_bytes
        self._device.synchronize()  # while the source still holds its memory

    def _pack(self, array: Array, runs: list[_Run], matrix: Matrix, step: int) -> None:
        """Rounds and rearranges floats on the GPU."""
        device = self._device
        if frameworks.cuda_device(array) != device.index:
            stack = frameworks.to_numpy(array)
            for run in runs:
                rows = (stack[run.expert] if stack.ndim == 3 else stack)[run.first_row :][: run.rows]
                self._pack_from_host(rows, matrix, run.tile, step)
            return
        view = self._view(array)
        size = dtype_named(view.dtype).itemsize
        strides = [stride * size for stride in view.strides]
        for run in runs:
            address = view.address + run.expert * strides[0] + run.first_row * strides[-2]
            rows = _core.View.from_address(address, (run.rows, view.shape[-1]), view.dtype, device.index, strides[-2:])
            self._pack_view(rows, matrix, run.tile, step)
        device.synchronize()
        self._advance(prod(view.shape) * size)

    def _pack_from_host(self, array: NDArray[Any], matrix: Matrix, first_tile: int, step: int) -> None:
        device, tiles = self._device, _STAGING_BYTES // (kernel.TILE_ROWS * array[0].nbytes)
        for tile in range(0, -(-len(array) // kernel.TILE_ROWS), tiles):
            piece = array[tile * kernel.TILE_ROWS : (tile + tiles) * kernel.TILE_ROWS]
            device.upload(self._staging.address, piece)
            view = _core.View.from_address(self._staging.address, piece.shape, piece.dtype.name, device.index)
            self._pack_view(view, matrix, first_tile + tile * step, step)
            self._advance(piece.nbytes)

    def _pack_view(self, rows: _core.View, matrix: Matrix, tile: int, step: int) -> None:
        target, factors = matrix.data + tile * matrix.storage.tile_bytes, matrix.factors + tile * _TILE_FACTOR_BYTES
        self._device.kernels.pack(rows, target, factors, step, self._device.stream)

    def _view(self, array: Array) -> _core.View:
        """Naming our stream makes it wait for the framework's. torch exports nothing that is part of a graph."""
        return dlpack.view(array.detach() if hasattr(array, "detach") else array, self._device.stream_handle)


def _storage(tensor: Tensor, value: Value, has_bf16: bool) -> Storage:
    if not isinstance(value, Weight):
        return Storage.dense(tensor, has_bf16)
    order = frameworks.to_numpy(value._arrays[2]).tobytes() if value._meta.ordered else b""
    return Storage(value._meta.layout, frameworks.shape(value._arrays[0])[-2], order)


def _runs(matrix: Matrix) -> Iterator[list[_Run]]:
    """For each part."""
    tile, halves = 0, 2 if matrix.interleaved and len(matrix.parts) == 1 else 1
    for part in matrix.parts:
        rows, places = part.shape[-2] // halves, product(range(matrix.experts or 1), range(halves))
        yield [_Run(expert, half * rows, rows, expert * matrix.tiles + tile + half) for expert, half in places]
        tile += 1 if matrix.interleaved else tiled_rows(part) // kernel.TILE_ROWS


def _sizes(matrix: Matrix) -> tuple[int, int, int]:
    """Of its data, its factors and its order."""
    storage, tiles = matrix.storage, matrix.tiles * (matrix.experts or 1)
    factors = tiles * _TILE_FACTOR_BYTES if storage.has_factors else 0
    margin = kernel.SLOT_BYTES if matrix.experts else 0  # a down projection is read in whole chunks
    return tiles * storage.tile_bytes + margin, factors, len(storage.order)
