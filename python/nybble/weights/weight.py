"""The `Weight` class."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from nybble import frameworks
from nybble._checks import integer, show
from nybble.dispatch import call
from nybble.frameworks import Array, is_traced
from nybble.frameworks.pytrees import Read
from nybble.weights import cutting, dense, exports, fp8, gguf, integers, marks, minifloats
from nybble.weights.arguments import check_has_values
from nybble.weights.fields import Fields, Host
from nybble.weights.packing import Meta, pack, unpack

_PICKLE_VERSION = 1


class Weight:
    """An immutable ``[N, K]`` matrix, or an ``[E, N, K]`` stack of them, that stays in its low-bit format.

    `nybble.quantize`, `nybble.open_checkpoint` and the ``from_`` methods make one. Those methods lose nothing. They
    take arrays of any framework, with a leading axis on each for a stack, and put the Weight where the first one is.
    """

    __slots__ = ("__weakref__", "_arrays", "_integers", "_meta", "_native")
    _meta: Meta
    _arrays: tuple[Array, ...]
    _native: tuple[Array, ...]  # with _integers, what an op takes: cpp/ops/weight.h
    _integers: tuple[int, ...]

    def __init__(self) -> None:
        raise TypeError("a Weight comes from nybble.quantize, nybble.open_checkpoint or a Weight.from_ method")

    @classmethod
    def _assemble(cls, meta: Meta, arrays: Iterable[Array]) -> "Weight":
        """Looks at no array, since JAX rebuilds pytrees around tracers and placeholders."""
        self = object.__new__(cls)
        self._meta, self._integers = meta, meta.integers
        self._arrays = tuple(arrays)
        self._native = self._arrays[:3]
        return self

    @classmethod
    def _from_fields(cls, fields: Fields, place: Array) -> "Weight":
        return cls._assemble(*pack(fields)).to(place)

    def _check(self, read: Read) -> None:
        """Refuses arrays that were saved from another kind of Weight, and then put into the tree of this one."""
        data, factors = self._arrays[:2]
        tiles = tuple(data.shape[:-2])
        dtypes = frameworks.dtype_name(data), frameworks.dtype_name(factors)
        if dtypes != ("uint8", "float32") or not tiles or tuple(factors.shape) != (*tiles[:-1], 8 * tiles[-1], 2):
            return  # any function may be mapped over a tree, and it is for the ops to refuse what this one made

        def read_tile(tile: int) -> Host:
            return read(data, tuple(map(int, np.unravel_index(tile, tiles))))

        if not marks.fits(read(factors, ()), read_tile, self._meta.layout, self._meta.mark):
            raise ValueError(
                f"these leaves come from another kind of Weight than {cutting.describe(self._meta.kind)} of shape "
                f"{self.shape}; restore them into one with the format, options and shape that they were saved from"
            )

    def _on_host(self) -> list[Host]:
        check_has_values("the weight", self._arrays[0])
        arrays = [frameworks.to_numpy(array) for array in self._arrays]
        self._assemble(self._meta, arrays)._check(np.ndarray.__getitem__)  # they may have been filled in place
        return arrays

    def _fields(self) -> Fields:
        return unpack(self._meta, self._on_host())

    def _take(self, axis: int, indices: Host) -> "Weight":
        if packed := cutting.taken_packed(self._meta, self._on_host(), axis, indices):
            return self._assemble(*packed).to(self._arrays[0])
        return self._from_fields(cutting.taken(self._fields(), axis, indices), self._arrays[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """``(N, K)`` or ``(E, N, K)``: outputs before inputs, whatever the stored format's order."""
        return self._meta.shape

    @property
    def format(self) -> str:
        """The stored format, such as "nvfp4", "awq" or "bf16". GGUF's types are in capitals, such as "Q4_K"."""
        return self._meta.kind.format

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        data, *words = (prod(frameworks.shape(array)) for array in self._arrays)
        return int(data + 4 * sum(words))

    def to(self, x: Array) -> "Weight":
        """The same weight in the framework and on the device of the array `x`."""
        if not frameworks.is_array(x):
            raise TypeError(f"x is {show(x)}, but must be an array in the framework and on the device to move to")
        data = self._arrays[0]
        if is_traced(x):  # it has no device yet: XLA places it together with the weight
            if frameworks.kind(data) != "jax":
                raise TypeError("x is traced by JAX; move the weight to JAX outside jit, and pass it as an argument")
            return self
        if isinstance(x, type(data)) and getattr(x, "device", None) == getattr(data, "device", None):
            return self
        return self._assemble(self._meta, [frameworks.like(array, x) for array in self._on_host()])

    def export(self, *, scale_layout: str = "rows") -> dict[str, Any]:
        """The weight as its format is stored: "format", "shape", and the arguments of the format's ``from_`` method.

        Arrays are where the weight is, with FP4, FP8 and E8M0 data as uint8. The other values are fit for JSON.

        Args:
            scale_layout: "rows", or for "nvfp4", "mxfp4" and "mxfp8" the "128x4" tiles of block-scaled tensor cores.
        """
        return {
            name: frameworks.like(np.array(value, order="C"), self._arrays[0]) if frameworks.is_array(value) else value
            for name, value in exports.write(self._fields(), scale_layout).items()
        }

    def slice(self, axis: int, start: int, stop: int) -> "Weight":
        """An exact copy of ``start:stop`` along an axis. Only outside GGUF must columns be cut between groups."""
        return self._from_fields(cutting.sliced(self._fields(), axis, start, stop), self._arrays[0])

    @classmethod
    def concat(cls, weights: Sequence["Weight"], axis: int = -2) -> "Weight":
        """Join weights of one format exactly, even if their global scales differ. The result is where the first is.

        Args:
            weights: With the same options, such as the group size, and the same ``g_idx`` if they have one.
            axis: -2 joins rows. -3 joins stacks, and takes a matrix for a stack of one.
        """
        if not isinstance(weights, Sequence) or not all(isinstance(weight, Weight) for weight in weights):
            raise TypeError(f"weights is {show(weights)}, but must be a list of Weights")
        if not weights:
            raise ValueError("weights is empty, but must hold at least one Weight")
        place = weights[0]._arrays[0]
        if integer("axis", axis, -3, 2) == -3:
            return cls._assemble(*cutting.stacked([(weight._meta, weight._on_host()) for weight in weights])).to(place)
        return cls._from_fields(cutting.joined([weight._fields() for weight in weights], axis), place)

    @classmethod
    def from_export(cls, export: Mapping[str, Any]) -> "Weight":
        """The inverse of `export`."""
        fields = exports.read(export)
        return cls._from_fields(fields, next(filter(frameworks.is_array, export.values())))

    @classmethod
    def from_dense(cls, matrix: Array) -> "Weight":
        """An unquantized ``[N, K]`` matrix of bfloat16, float16 or float32."""
        return cls._from_fields(dense.read(matrix), matrix)

    @classmethod
    def from_gguf(cls, blocks: Array, type: object, *, scale: Array | float | None = None) -> "Weight":
        """A tensor of a GGUF file.

        Args:
            blocks: uint8 ``[N, bytes per row]``.
            type: A name such as "Q4_K", or a ``gguf.GGMLQuantizationType``.
            scale: Multiplies the values, as NVFP4's ``.scale`` tensor does: one number, or one per matrix or row.
        """
        return cls._from_fields(gguf.read(blocks, type, scale), blocks)

    @classmethod
    def from_nvfp4(
        cls, codes: Array, scales: Array, global_scale: Array | float, *, scale_layout: str = "rows"
    ) -> "Weight":
        """``e2m1(code) * scale * global_scale``, with a scale for every 16 columns.

        Args:
            codes: uint8 ``[N, K/2]``, the even column in the low nibble.
            scales: E4M3, or its bytes: ``[N, K/16]`` for "rows", and any shape of the padded size for "128x4".
            global_scale: One number, or one per matrix or row. It multiplies, as ModelOpt's ``weight_scale_2`` does;
                pass the reciprocal of compressed-tensors' ``weight_global_scale``.
            scale_layout: "rows", as in checkpoints, or "128x4".
        """
        return cls._from_fields(minifloats.read_nvfp4(codes, scales, global_scale, scale_layout), codes)

    @classmethod
    def from_fp4(cls, codes: Array, scales: Array, *, group_size: int | None = None) -> "Weight":
        """``e2m1(code) * scale``.

        Args:
            codes: uint8 ``[N, K/2]``, the even column in the low nibble.
            scales: float16 ``[N, groups]``.
            group_size: A multiple of 16, or -1 for whole rows. Needed only if the shapes leave a doubt.
        """
        return cls._from_fields(minifloats.read_fp4(codes, scales, group_size), codes)

    @classmethod
    def from_mxfp4(cls, codes: Array, scales: Array, *, scale_layout: str = "rows") -> "Weight":
        """``e2m1(code) * 2 ** (scale - 127)``.

        Args:
            codes: uint8 ``[N, K/2]`` or ``[N, K/32, 16]``, the even column in the low nibble.
            scales: E8M0, or its bytes: ``[N, K/32]``.
            scale_layout: As for `from_nvfp4`.
        """
        return cls._from_fields(minifloats.read_mxfp4(codes, scales, scale_layout), codes)

    @classmethod
    def from_mxfp8(cls, codes: Array, scales: Array, *, scale_layout: str = "rows") -> "Weight":
        """As `from_mxfp4`, but `codes` is ``[N, K]`` of E4M3, or its bytes."""
        return cls._from_fields(minifloats.read_mxfp8(codes, scales, scale_layout), codes)

    @classmethod
    def from_fp8(cls, codes: Array, scales: Array | float, *, block_size: tuple[int, int] | None = None) -> "Weight":
        """``e4m3(code) * scale``.

        Args:
            codes: E4M3, or its bytes: ``[N, K]``.
            scales: Floats or E8M0: one number, or one per matrix, row or block. ``weight_scale_inv`` goes in as it is.
            block_size: (rows, columns), the columns a multiple of 128. Needed for blocks other than 128 x 128.
        """
        return cls._from_fields(fp8.read(codes, scales, block_size), codes)

    @classmethod
    def from_awq(cls, qweight: Array, qzeros: Array, scales: Array, *, group_size: int | None = None) -> "Weight":
        """4-bit AWQ, in its "gemm" layout.

        Args:
            qweight: int32 ``[K, N/8]``.
            qzeros: int32 ``[groups, N/8]``.
            scales: Floats, ``[groups, N]``.
            group_size: A multiple of 32, or -1 for whole rows. Needed only if the shapes leave a doubt.
        """
        return cls._from_fields(integers.read_awq(qweight, qzeros, scales, group_size), qweight)

    @classmethod
    def from_gptq(
        cls,
        qweight: Array,
        qzeros: Array | None,
        scales: Array,
        g_idx: Array | None = None,
        *,
        bits: int = 4,
        group_size: int | None = None,
        version: int = 1,
    ) -> "Weight":
        """GPTQ, with or without act-order.

        Args:
            qweight: int32 ``[K * bits/32, N]``.
            qzeros: int32 ``[groups, N * bits/32]``, or None if symmetric.
            scales: Floats, ``[groups, N]``.
            g_idx: ``[K]``, the group of each column. None or all zeros means that groups are runs of columns.
            bits: 4 or 8.
            group_size: As for `from_awq`.
            version: 1 for the checkpoint format "gptq", which stores zero points less one; 2 for "gptq_v2".
        """
        return cls._from_fields(integers.read_gptq(qweight, qzeros, scales, g_idx, bits, group_size, version), qweight)

    @classmethod
    def from_integers(
        cls,
        packed: Array,
        scales: Array,
        zero_points: Array | None = None,
        g_idx: Array | None = None,
        *,
        bits: int,
        group_size: int | None = None,
        columns: int | None = None,
    ) -> "Weight":
        """The "pack-quantized" integers of compressed-tensors, which are the formats "int4" and "int8".

        Args:
            packed: int32 ``[N, K * bits/32]``.
            scales: Floats, ``[N, groups]``.
            zero_points: int32 ``[N * bits/32, groups]``, or None if symmetric. With 4 bits and float16 scales also
                float16 ``[N, groups]``, as HQQ makes them.
            g_idx: As for `from_gptq`.
            bits: 4 or 8.
            group_size: As for `from_awq`.
            columns: K, if a row does not fill its last word.
        """
        fields = integers.read_packed(
            packed, scales, zero_points, g_idx, bits=bits, group_size=group_size, columns=columns
        )
        return cls._from_fields(fields, packed)

    def __repr__(self) -> str:
        return f"Weight(format={self.format!r}, shape={self.shape})"

    def __copy__(self) -> "Weight":
        return self._assemble(self._meta, self._arrays)

    def __deepcopy__(self, memo: object) -> "Weight":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        shape = frameworks.shape(self._arrays[0])
        if len(shape) > len(self.shape) + 1 and shape[0]:  # stacked as a pytree, which gave each array a leading axis
            parts = zip(*self._on_host(), strict=True)
            return _unpickle_stack, ([self._assemble(self._meta, part).to(self._arrays[0]) for part in parts],)
        # Without a framework, nothing could bring an array back to its GPU.
        weight = self.to(np.empty(0)) if frameworks.kind(self._arrays[0]) == "dlpack" else self
        return _unpickle, (_PICKLE_VERSION, weight.export())


def _unpickle(version: int, export: Mapping[str, Any]) -> Weight:
    """Saved pickles name this function and its module, so neither may move."""
    if version != _PICKLE_VERSION:
        raise ValueError(f"the pickled Weight has version {show(version)}, but this nybble reads {_PICKLE_VERSION}")
    return Weight.from_export(export)


def _unpickle_stack(weights: Sequence[Weight]) -> Weight:
    """As for `_unpickle`. Each of the weights was pickled with its version."""
    arrays = map(np.stack, zip(*(weight._on_host() for weight in weights), strict=True))
    return Weight._assemble(weights[0]._meta, arrays).to(weights[0]._arrays[0])


def dequantize(weight: Weight) -> Array:
    """The values of a weight, as a float32 array of its shape, in its framework and on its device."""
    if not isinstance(weight, Weight):
        raise TypeError(f"weight is a {type(weight).__name__}, but must be a nybble.Weight")
    return call("dequantize", list(weight._native), [*weight._integers, 0])[0]


frameworks.register_weight(Weight)
