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
    """The op's only output and then its states. `arrays` stay as they are.

    Each array keeps its strides and alignment, and gets an allocation of its own, for guard pages and memcheck. The
    output and the scratch start as NaN, and the output's rows lie `gap` elements apart.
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

    views = [put(array) for array in arrays]
    (shape, dtype), (scratch_shape, _) = op.plan(views, integers)
    wide = np.full((*shape[:-1], shape[-1] + gap), np.nan, dtype_named(dtype))
    y = _core.View.from_address(put(wide).address, shape, dtype, device.index, wide.strides)
    scratch = put(np.full(scratch_shape, 0xFF, np.uint8))
    device.synchronize()
    op.run(views, integers, [y, scratch], None, device.stream_handle)
    device.synchronize()
    wide = get(y, wide)
    assert np.isnan(wide[..., shape[-1] :].astype(np.float32)).all()
    return wide[..., : shape[-1]], *(get(views[i], arrays[i]) for i in range(len(arrays) - op.states, len(arrays)))


def check_rows(y, expected, tolerance, axes=1):
    """One wrong row among thousands would hardly show in the whole. A row is the last `axes` axes."""
    assert error(y, expected) < tolerance
    rows = np.shape(expected)[:-axes]
    wrong, right = (np.linalg.norm(x.reshape(*rows, -1), axis=-1) for x in (y.astype(float) - expected, expected))
    assert (wrong <= 3 * tolerance * right).all()
