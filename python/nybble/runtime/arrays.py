"""Arrays on a GPU that belong to no framework."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from types import EllipsisType

from nybble import _core
from nybble.runtime.dtypes import dtype_named

CUDA = 2  # DLPack's number for the device type

Index = int | slice | EllipsisType | None


class DeviceArray:
    """An array on a GPU, for callers who have no framework to hold one. It exports itself through DLPack.

    Indexing with integers and slices, `reshape`, `swapaxes` and `broadcast_to` give views, as in NumPy.
    """

    def __init__(
        self,
        address: int,
        shape: Sequence[int],
        dtype: str,
        device: int,
        owner: object,
        strides: Sequence[int] | None = None,
    ) -> None:
        """`owner` keeps the memory alive. `strides` count bytes, and by default the array is contiguous."""
        self.address, self.shape, self.device, self.owner = address, tuple(shape), device, owner
        self.dtype, self._dtype_name = dtype_named(dtype), dtype
        self.strides = tuple(_packed(self.shape, self.dtype.itemsize) if strides is None else strides)

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: str, device: int, purpose: str = "an array") -> "DeviceArray":
        from nybble.runtime.driver import Device

        memory = Device.get(device).allocate(prod(shape) * dtype_named(dtype).itemsize, purpose)
        return cls(memory.address, shape, dtype, device, memory)

    @classmethod
    def of(cls, view: _core.View) -> "DeviceArray":
        assert view.device is not None
        strides = [stride * dtype_named(view.dtype).itemsize for stride in view.strides]
        return cls(view.address, view.shape, view.dtype, view.device, view, strides)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @cached_property
    def view(self) -> _core.View:
        """Valid for as long as this array lives."""
        return _core.View.from_address(self.address, self.shape, self._dtype_name, self.device, self.strides)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "DeviceArray":
        if type(key) is slice and key.step is None and self.shape:  # as the engine does in every step
            rows = range(self.shape[0])[key]
            offset = rows.start * self.strides[0] if rows else 0
            return self._with(self.address + offset, (len(rows), *self.shape[1:]), self.strides)
        indices = list(key) if isinstance(key, tuple) else [key]
        if not all(isinstance(index, Index) and not isinstance(index, bool) for index in indices):
            raise TypeError("a DeviceArray takes only integers, slices, None and ... as indices; use gather_rows")
        if (rest := len(self.shape) - sum(isinstance(index, int | slice) for index in indices)) < 0:
            raise IndexError(f"too many indices for an array of shape {list(self.shape)}")
        address, shape, strides = self.address, [], []
        axes = zip(self.shape, self.strides, strict=True)
        for index in indices if ... in indices else [*indices, ...]:
            if index is None:
                shape.append(1)
                strides.append(0)
                continue
            for own in [slice(None)] * rest if index is ... else [index]:
                size, stride = next(axes)
                taken = range(size)[own]  # which raises IndexError for an integer out of range
                if isinstance(taken, int):
                    address += taken * stride
                else:
                    address += taken.start * stride if taken else 0
                    shape.append(len(taken))
                    strides.append(taken.step * stride)
            rest = 0 if index is ... else rest
        return self._with(address, shape, strides)

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        shape, strides = list(self.shape), list(self.strides)
        for values in (shape, strides):
            values[first], values[second] = values[second], values[first]
        return self._with(self.address, shape, strides)

    def broadcast_to(self, shape: Sequence[int]) -> "DeviceArray":
        """Repeats axes of size 1."""
        if len(shape) != len(self.shape) or any(
            old not in (1, new) for old, new in zip(self.shape, shape, strict=True)
        ):
            raise ValueError(f"cannot broadcast an array of shape {list(self.shape)} to {list(shape)}")
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._with(self.address, shape, strides)

    def reshape(self, *sizes: int) -> "DeviceArray":
        """One size may be -1. Raises `ValueError` where NumPy would have to copy."""
        count, known = prod(self.shape), prod(size for size in sizes if size != -1)
        shape = [count // max(known, 1) if size == -1 else size for size in sizes]
        if prod(shape) != count or min(shape, default=0) < 0 or sizes.count(-1) > 1:
            raise ValueError(f"cannot reshape an array of shape {list(self.shape)} to {list(sizes)}")
        if not count:
            return self._with(self.address, shape, None)
        # From the last axis on, each new one takes its elements from a run of evenly spaced ones.
        old = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        strides, run, step = [], 1, self.dtype.itemsize
        for size in reversed(shape):
            while run % size:
                more, stride = old.pop()
                if run > 1 and stride != run * step:
                    raise ValueError(f"an array with strides {list(self.strides)} has no view of shape {shape}")
                run, step = run * more, step if run > 1 else stride
            strides.append(step)
            run, step = run // size, step * size
        return self._with(self.address, shape, strides[::-1])

    def __dlpack__(self, *, dl_device: object = None, copy: bool | None = None, **_: object) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array exports only its own memory; copy it in the framework that imports it")
        return self.view.to_capsule(self.owner)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.device

    def __repr__(self) -> str:
        return f"<{self._dtype_name}{list(self.shape)} on cuda:{self.device}>"

    def _with(self, address: int, shape: Sequence[int], strides: Sequence[int] | None) -> "DeviceArray":
        return DeviceArray(address, shape, self._dtype_name, self.device, self.owner, strides)


def _packed(shape: tuple[int, ...], itemsize: int) -> list[int]:
    return [prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
