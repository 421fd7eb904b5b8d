"""Gives a model's layers their weights on a GPU."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from nybble import frameworks
from nybble.dispatch import call
from nybble.frameworks import Array, dlpack
from nybble.layers import Architecture, HeadLinear, Linear, Tensor, Vector, find
from nybble.layers.parameters import TILE_ROWS
from nybble.loading.matrices import BF16, Matrices, Matrix, Storage, split
from nybble.loading.pieces import Pieces, pieces_of, sample
from nybble.loading.values import Advance, Value, read_floats
from nybble.runtime.arena import Arena
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Device
from nybble.runtime.dtypes import dtype_named
from nybble.weights import Weight, dequantize, marks
from nybble.weights.fields import Kind
from nybble.weights.packing import Meta, layouts

_ALIGNMENT = 256  # the gaps are zeros, so a vector load may run past the end of an array
_STAGING_BYTES, _VECTOR_BYTES = 32 << 20, 128 << 20
_TILE_FACTOR_BYTES = 8 * TILE_ROWS
_STACK_MARGIN = 8192  # the megakernel reads an expert's down projection in whole ring slots


class _Run(NamedTuple):
    """Some rows of a tensor, and the first of their tiles in a matrix."""

    expert: int
    first_row: int
    rows: int
    tile: int


class Uploader:
    def __init__(self, arrays: Mapping[str, Value], device: Device, advance: Advance) -> None:
        self._arrays, self._device, self._advance = arrays, device, advance
        self._arena = Arena(device, "loading the weights")
        self._ones: dict[int, DeviceArray] = {}

    def matrices(self, architecture: Architecture, earlier: Matrices | None = None) -> Matrices:
        """Loads every `Linear`, and returns where its matrices lie. Those of an `earlier` call are overwritten.

        A layer's size is known only once it has been read, and the driver rounds each allocation up to 2 MB. So there
        is one allocation for each layer, and one for each matrix outside them.
        """
        placed: dict[Linear, list[Matrix]] = {}
        alone = dict.fromkeys(part for part in vars(architecture).values() if isinstance(part, Linear))
        for layer in filter(None, (*alone, *architecture.layers, architecture.mtp_among(self._arrays))):
            linears = find(Linear, layer)
            values = {part: self._arrays[part.name] for linear in linears for part in linear.parts}
            embedding = values.get(architecture.embedding)
            if isinstance(embedding, Weight) and embedding._meta.ordered:  # the megakernel needs its true columns
                values[architecture.embedding] = dequantize(embedding)
            placed |= self._upload(linears, values, earlier)
        return placed

    def linears(self, linears: list[Linear], earlier: Matrices | None = None) -> Matrices:
        """Likewise for some of a model's, in one allocation."""
        values = {part: self._arrays[part.name] for linear in linears for part in linear.parts}
        return self._upload(linears, values, earlier)

    def vectors(self, vectors: Iterable[Vector]) -> None:
        """Many share an allocation, but the host holds only some at a time: those for each head add up to gigabytes."""
        arrays, size = dict[Vector, Array](), 0
        for vector in dict.fromkeys(vectors):
            if size > _VECTOR_BYTES:
                self._place(arrays)
                arrays, size = {}, 0
            arrays[vector] = self._made(vector)
            size += arrays[vector].nbytes
        self._place(arrays)

    def _place(self, arrays: Mapping[Vector, Array]) -> None:
        places = self._allocate([array.nbytes for array in arrays.values()])
        for (vector, array), place in zip(arrays.items(), places, strict=True):
            self._device.upload(place.address, array)
            vector.array = _viewed(place, array.shape, array.dtype.name)
        self._device.synchronize()

    def overwrite_vectors(self, vectors: Iterable[Vector]) -> None:
        for vector in dict.fromkeys(vectors):
            with suppress(KeyError):  # it is of an MTP head that the update leaves as it is
                self._device.upload(vector.array.address, self._made(vector))
        self._device.synchronize()

    def _made(self, vector: Vector) -> Array:
        array = vector.make(partial(read_floats, self._arrays))
        if isinstance(vector, HeadLinear):
            return array.astype(dtype_named("bfloat16" if self._device.kernels.has_bf16 else "float16"))
        return array

    def _allocate(self, sizes: list[int]) -> list[DeviceArray]:
        starts = list(accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0))
        memory = self._device.allocate(starts[-1], "the weights")
        self._device.zero(memory.address, memory.nbytes)
        whole = DeviceArray(memory.address, (memory.nbytes,), "uint8", self._device.index, memory)
        return [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]

    def _upload(self, linears: list[Linear], values: dict[Tensor, Value], earlier: Matrices | None) -> Matrices:
        with self._device.current():
            try:
                return self._refill(linears, values, earlier) if earlier else self._layer(linears, values)
            finally:
                self._device.synchronize()  # while the values still hold their memory

    def _layer(self, linears: list[Linear], values: dict[Tensor, Value]) -> dict[Linear, list[Matrix]]:
        has_bf16 = self._device.kernels.has_bf16
        placed = {linear: split(linear, lambda part: _storage(part, values[part], has_bf16)) for linear in linears}
        places = iter(self._allocate([size for run in placed.values() for matrix in run for size in _sizes(matrix)]))
        for linear, matrices in placed.items():
            linear.weights, linear.needs_fp16 = [], not has_bf16
            linear.order = "interleaved_8" if matrices[0].interleaved else linear.order
            for matrix in matrices:
                data, factors, order = next(places), next(places), next(places)
                matrix.data, matrix.factors = data.address, factors.address
                matrix.order = order.address if matrix.storage.order else 0
                self._fill(matrix, values)
                linear.weights.append(_weight(linear, matrix, sample(values[matrix.parts[0]]), data, factors, order))
        return placed

    def _refill(self, linears: list[Linear], values: dict[Tensor, Value], earlier: Matrices) -> Matrices:
        for linear in linears:
            for matrix in earlier[linear]:
                has_bf16 = self._device.kernels.has_bf16
                assert all(_storage(part, values[part], has_bf16) == matrix.storage for part in matrix.parts)
                self._fill(matrix, values)
        return {linear: earlier[linear] for linear in linears}

    def _fill(self, matrix: Matrix, values: dict[Tensor, Value]) -> None:
        gains = []
        for part, runs in zip(matrix.parts, _runs(matrix), strict=True):
            is_whole = not isinstance(values[part], Pieces)
            for start, value in pieces_of(values[part]):
                own = runs if is_whole else _within(matrix, runs, range(start, start + value.shape[0]))
                if isinstance(value, Weight):
                    factors = frameworks.to_numpy(value._arrays[1])
                    self._copy(matrix, own, value._arrays[0], factors)
                    gains.append(marks.least_gain(factors))
                    self._advance()
                else:
                    self._round(matrix, own, value)
                if not is_whole:
                    self._device.synchronize()  # before the piece gives up its memory
        matrix.gain = min(gains, default=1.0)
        if matrix.order:
            self._device.upload(matrix.order, np.frombuffer(matrix.storage.order, np.int32))

    def _copy(self, matrix: Matrix, runs: list[_Run], data: Array | None, factors: Array) -> None:
        """The runs follow each other in the source. `data` is None if it is in place."""
        step = 2 if matrix.interleaved else 1
        for array, target, size in (
            (data, matrix.data, matrix.storage.tile_bytes),
            (factors, matrix.factors, _TILE_FACTOR_BYTES),
        ):
            if array is None:
                continue
            on_host = not self._holds(array)
            source = np.ascontiguousarray(frameworks.to_numpy(array)) if on_host else self._borrowed(array)
            address = source.ctypes.data if isinstance(source, np.ndarray) else source.address
            for run in runs:
                tiles = -(-run.rows // TILE_ROWS)
                self._device.copy_rows(target + run.tile * size, step * size, address, size, tiles, from_host=on_host)
                address += tiles * size

    def _round(self, matrix: Matrix, runs: list[_Run], array: Array) -> None:
        """Floats are rounded to 16 bits on the GPU, so many rows at a time that this takes little memory."""
        on_host = not self._holds(array)
        stack = frameworks.to_numpy(array) if on_host else self._borrowed(array)
        most_rows = max(_STAGING_BYTES // (TILE_ROWS * matrix.columns * stack.dtype.itemsize), 1) * TILE_ROWS
        for run in runs:
            rows = stack[run.expert] if matrix.experts else stack
            for first in range(0, run.rows, most_rows):
                start, count = run.first_row + first, min(most_rows, run.rows - first)
                chunk = rows if count == len(rows) else rows[start : start + count]
                tile = run.tile + first // TILE_ROWS * (2 if matrix.interleaved else 1)
                out = None if matrix.interleaved else self._tiles(matrix, tile, -(-count // TILE_ROWS))
                with self._arena.serving():
                    data, factors = self._tiled(
                        chunk if isinstance(chunk, DeviceArray) else self._put(chunk), matrix.storage.layout, out
                    )
                self._copy(matrix, [_Run(0, 0, count, tile)], data if out is None else None, factors)
                self._advance()

    def _tiles(self, matrix: Matrix, first: int, count: int) -> DeviceArray:
        storage = matrix.storage
        shape = count, storage.blocks, storage.block_bytes
        return DeviceArray(matrix.data + first * storage.tile_bytes, shape, "uint8", self._device.index, None)

    def _tiled(self, rows: DeviceArray, layout: int, out: DeviceArray | None) -> tuple[Array, ...]:
        """For fp16, a power of two brings each row's peak into [2^14, 2^15), so that no bf16 is too large or small."""
        if layout == BF16:
            multipliers = self._ones.get(len(rows)) or self._put(np.ones(len(rows), np.float32))
            self._ones[len(rows)] = multipliers
        else:
            self._device.download(peaks := np.empty(len(rows), np.float32), call("row_peaks", [rows], [])[0].address)
            multipliers = self._put(np.ldexp(np.float32(1), np.maximum(np.frexp(peaks)[1] - 15, -60)))
        return call("quantize", [rows, multipliers], [layout, 0], out=out)

    def _holds(self, array: Array) -> bool:
        return (array.device if isinstance(array, DeviceArray) else frameworks.cuda_device(array)) == self._device.index

    def _put(self, array: Array) -> DeviceArray:
        copy = self._arena.empty(array.shape, array.dtype.name)
        self._device.upload(copy.address, array)
        return copy

    def _borrowed(self, array: Array) -> DeviceArray:
        """Naming our stream makes it wait for the framework's. torch exports nothing that is part of a graph."""
        if isinstance(array, DeviceArray):
            return array
        view = dlpack.view(array.detach() if hasattr(array, "detach") else array, self._device.stream_handle)
        return DeviceArray.of(view)


def _storage(tensor: Tensor, value: Value, has_bf16: bool) -> Storage:
    if not isinstance(value := sample(value), Weight):
        return Storage.dense(tensor, has_bf16)
    order = frameworks.to_numpy(value._arrays[2]).tobytes() if value._meta.ordered else b""
    return Storage(value._meta.layout, frameworks.shape(value._arrays[0])[-2], order)


def _weight(
    linear: Linear, matrix: Matrix, first: Value, data: DeviceArray, factors: DeviceArray, order: DeviceArray
) -> Weight:
    """Where parts follow each other or are interleaved, their padding counts as rows."""
    storage, stack = matrix.storage, (matrix.experts,) if matrix.experts else ()
    is_padded = matrix.interleaved or (len(linear.parts) > 1 and not linear.gated)
    rows = matrix.tiles * TILE_ROWS if is_padded else matrix.parts[0].shape[-2]
    name = layouts()[storage.layout].name
    kind = first._meta.kind if isinstance(first, Weight) else Kind(name, name)
    arrays = [
        _viewed(data, (*stack, matrix.tiles, storage.blocks, storage.block_bytes), "uint8"),
        _viewed(factors, (*stack, matrix.tiles * TILE_ROWS, 2), "float32"),
        *([_viewed(order, (storage.columns,), "int32")] if storage.order else []),
    ]
    return Weight._assemble(Meta(kind, (*stack, rows, matrix.columns), storage.layout, bool(storage.order)), arrays)


def _viewed(memory: DeviceArray, shape: tuple[int, ...], dtype: str) -> DeviceArray:
    return DeviceArray(memory.address, shape, dtype, memory.device, memory.owner)


def _runs(matrix: Matrix) -> Iterator[list[_Run]]:
    """For each part."""
    tile, halves = 0, 2 if matrix.interleaved and len(matrix.parts) == 1 else 1
    for part in matrix.parts:
        rows, places = part.shape[-2] // halves, product(range(matrix.experts or 1), range(halves))
        yield [_Run(expert, half * rows, rows, expert * matrix.tiles + tile + half) for expert, half in places]
        tile += 1 if matrix.interleaved else part.padded_rows // TILE_ROWS


def _within(matrix: Matrix, runs: list[_Run], piece: range) -> list[_Run]:
    """What a piece has of the runs, with its own numbers for its experts or rows."""
    if matrix.experts:
        return [run._replace(expert=run.expert - piece.start) for run in runs if run.expert in piece]
    own, step = [], 2 if matrix.interleaved else 1
    for run in runs:
        if rows := range(max(run.first_row, piece.start), min(run.first_row + run.rows, piece.stop)):
            tile = run.tile + (rows.start - run.first_row) // TILE_ROWS * step
            own.append(_Run(0, rows.start - piece.start, len(rows), tile))
    return own


def _sizes(matrix: Matrix) -> tuple[int, int, int]:
    """Of its data, its factors and its order."""
    tiles, margin = matrix.tiles * (matrix.experts or 1), _STACK_MARGIN if matrix.experts else 0
    return tiles * matrix.storage.tile_bytes + margin, tiles * _TILE_FACTOR_BYTES, len(matrix.storage.order)
