"""Runs an op's kernels on a device of the `tier` fixture, real or emulated, with no framework in between."""

import ctypes

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from nybble import _core
from nybble.frameworks.numpy import dtype_named
from nybble.ops.declared import OPS
from support.frameworks import BF16, error

both_dtypes = pytest.mark.parametrize("dtype", [BF16, np.dtype(np.float16)], ids=str)
on_real_tiers = pytest.mark.parametrize(
    "tier", [pytest.param(name, marks=pytest.mark.gpu) for name in ("sm_90a", "sm_80")], indirect=True
)


def run_kernels(device, name, arrays, integers, *, gap=0):
    """The op's outputs and then its states. `arrays` stay as they are.

    Each array keeps its strides and alignment, and gets an allocation of its own, for guard pages and memcheck. The
    outputs and the scratch start as NaN, or as no valid index, and an output's rows lie `gap` elements apart.
    """
    op, buffers = OPS[name], []

    def put(array):
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        buffers.append(device.allocate(low % 16 + high - low, "a test"))
        start = buffers[-1].address + low % 16
        device.upload(start, np.frombuffer(ctypes.string_at(low, high - low), np.uint8))
        address = start + array.ctypes.data - low
        return _core.View.from_address(address, array.shape, array.dtype.name, device.index, array.strides)

    def get(view, like):
        array = np.empty(like.shape, like.dtype)
        if array.size:
            device.download(array, view.address)
        return array

    def poisoned(shape, dtype):
        return np.full((*shape[:-1], shape[-1] + gap), -99 if dtype == "int32" else np.nan, dtype_named(dtype))

    views = [put(array) for array in arrays]
    planned = op.plan(views, integers)
    wides = [poisoned(*output) for output in planned[: op.outputs]]
    results = [
        _core.View.from_address(put(wide).address, shape, dtype, device.index, wide.strides)
        for wide, (shape, dtype) in zip(wides, planned, strict=False)
    ]
    scratch = [put(np.full(shape, 0xFF, np.uint8)) for shape, _ in planned[op.outputs :]]
    device.synchronize()
    op.run(views, integers, results + scratch, None, device.stream_handle)
    device.synchronize()
    outputs = []
    for result, wide in zip(results, wides, strict=True):
        output, gaps = np.split(get(result, wide), result.shape[-1:], axis=-1)
        assert gaps.tobytes() == wide[..., result.shape[-1] :].tobytes()
        outputs.append(output)
    return *outputs, *(get(views[i], arrays[i]) for i in range(len(arrays) - op.states, len(arrays)))


def check_rows(y, expected, tolerance, axes=1):
    """One wrong row among thousands would hardly show in the whole. A row is the last `axes` axes."""
    assert error(y, expected) < tolerance
    rows = np.shape(expected)[:-axes]
    wrong, right = (np.linalg.norm(x.reshape(*rows, -1), axis=-1) for x in (y.astype(float) - expected, expected))
    assert (wrong <= 3 * tolerance * right).all()
