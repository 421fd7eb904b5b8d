"""Matrices on a GPU that take NumPy's operators, so that calibration is written once for both devices."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from nybble.frameworks import Array
from nybble.ops import calibration as ops
from nybble.ops.gather import gather_rows
from nybble.runtime.arena import Arena
from nybble.runtime.arrays import DeviceArray

if TYPE_CHECKING:
    from nybble.runtime.driver import Device

Matrix: TypeAlias = Any
"""A NumPy array or a `GpuMatrix`."""


def apply(op: Callable[..., Any], first: Matrix, *rest: object) -> Matrix:
    """Calls an op on the device of its first argument."""
    return first.workspace.apply(op, first, *rest) if isinstance(first, GpuMatrix) else op(first, *rest)


def bare(matrix: Matrix) -> Array:
    """As the layers and ops take it."""
    return matrix.array if isinstance(matrix, GpuMatrix) else matrix


class Workspace:
    """The memory of some matrices. All work on them goes to the device's stream, and only a download waits for it."""

    def __init__(self, device: "Device") -> None:
        self.device, self.arena = device, Arena(device, "calibrating")

    def empty(self, shape: Sequence[int], dtype: str) -> DeviceArray:
        return self.arena.empty(shape, dtype)

    def put(self, array: NDArray[Any]) -> DeviceArray:
        copy = self.empty(array.shape, array.dtype.name)
        self.device.upload(copy.address, array)
        return copy

    def apply(self, op: Callable[..., Any], *arguments: object) -> Matrix:
        """NumPy arrays are uploaded first."""
        with self.arena.serving():
            result = op(
                *(self._array_of(each) if isinstance(each, GpuMatrix | np.ndarray) else each for each in arguments)
            )
        return GpuMatrix(result, self) if isinstance(result, DeviceArray) else result

    def broadcast(self, operands: Sequence[Any]) -> list[DeviceArray]:
        """Those on the host, which are numbers or vectors, become float32."""
        arrays = [x.array if isinstance(x, GpuMatrix) else self.put(np.array(x, np.float32, ndmin=2)) for x in operands]
        return [array.broadcast_to(np.broadcast_shapes(*(each.shape for each in arrays))) for array in arrays]

    def _array_of(self, x: Matrix) -> DeviceArray:
        return x.array if isinstance(x, GpuMatrix) else self.put(x)


class GpuMatrix(NDArrayOperatorsMixin):
    """It has ``+ - * / @``, whose results are float32; slices; arrays of indices along one axis; `np.concatenate`; and
    `np.fill_diagonal`. `np.asarray` downloads it. NumPy's other functions raise `TypeError`, and so never do.

    With more than two axes it can only be copied.
    """

    def __init__(self, array: DeviceArray, workspace: Workspace) -> None:
        self.array, self.workspace, self.shape, self.dtype = array, workspace, array.shape, array.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> "GpuMatrix":
        return GpuMatrix(self.array.swapaxes(0, 1), self.workspace)

    def __getitem__(self, key: Any) -> Matrix:
        if isinstance(key, np.ndarray):
            return apply(gather_rows, self, key)
        if isinstance(key, tuple) and isinstance(key[1], np.ndarray):
            return self[key[0]].T[key[1]].T
        return GpuMatrix(self.array[key], self.workspace)

    def __setitem__(self, rows: slice, values: Matrix) -> None:
        target = self.array[rows]
        if len(target.shape) == 2:
            self.workspace.apply(ops.copy, values, target)
            return
        for i in range(target.shape[1]):  # `values` may repeat along this axis, and so have no view as a matrix
            self.workspace.apply(ops.copy, *(x[:, i].reshape(len(x), -1) for x in (values.array, target)))

    def fill(self, value: Literal[0]) -> None:
        """Of a contiguous one."""
        self.workspace.device.zero(self.array.address, self.array.nbytes)

    def copy(self) -> "GpuMatrix":
        result = GpuMatrix(self.workspace.empty(self.shape, self.dtype.name), self.workspace)
        result[:] = self
        return result

    def diagonal(self) -> NDArray[Any]:
        """On the host."""
        return np.asarray(self._diagonal())[:, 0]

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        result = np.empty(self.shape, self.dtype)
        if result.size:
            source = self if self.array.strides == result.strides else self.copy()
            self.workspace.device.download(result, source.array.address)
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, order: str = "C") -> Any:
        if method != "__call__" or order != "C" or ufunc not in (np.matmul, *ops.OPERATIONS):
            return NotImplemented
        if ufunc is np.matmul:
            result = self.workspace.apply(ops.matmul, *inputs)
        else:
            result = self.workspace.apply(ops.elementwise, *self.workspace.broadcast(inputs), ufunc)
        if out is None:
            return result
        out[0][:] = result
        return out[0]

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], given: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        if function is np.fill_diagonal and not options:
            self._diagonal()[:] = given[1].astype(np.float32)[:, None]
            return None
        if function is not np.concatenate or options or len(given) > 1:
            return NotImplemented
        ends = list(accumulate(map(len, given[0]), initial=0))
        whole = GpuMatrix(self.workspace.empty((ends[-1], self.shape[1]), self.dtype.name), self.workspace)
        for (start, end), part in zip(pairwise(ends), given[0], strict=True):
            whole[start:end] = part
        return whole

    def _diagonal(self) -> "GpuMatrix":
        """As a column."""
        array, strides = self.array, (sum(self.array.strides), self.dtype.itemsize)
        view = DeviceArray(array.address, (len(self), 1), self.dtype.name, array.device, array.owner, strides)
        return GpuMatrix(view, self.workspace)
