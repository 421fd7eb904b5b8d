"""Runs an op's kernels on a device of the `tier` fixture, real or emulated, with no framework in between."""

import ctypes
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from nybble import _core
from nybble.dispatch import call
from nybble.dispatch.declared import OPS
from nybble.runtime.dtypes import dtype_named
from support.frameworks import BF16, error
from support.tiers import REAL

PRODUCTS = {
    "linear",
    "grouped_linear",
    "head_linear",
    "moe",
    "attention",
    "paged_attention",
    "mla_attention",
    "sparse_attention",
    "delta_rule",
    "head_topk",
    "select_keys",
    "hyper_mix",
    "hyper_gates",
}
_POISONS = {"int32": -99, "int8": -128, "uint8": 0xFF}

both_dtypes = pytest.mark.parametrize("dtype", [BF16, np.dtype(np.float16)], ids=str)
on_real_tiers = pytest.mark.parametrize(
    "tier", [pytest.param(name, marks=pytest.mark.gpu) for name in REAL], indirect=True
)


HOST = SimpleNamespace(tier="host")
"""Stands in for a device of the `tier` fixture, so that the tests of an op's kernels also test its reference."""


def run_kernels(device, name, arrays, integers, *, gap=0, casts=True):
    """The op's outputs and then its states. `arrays` stay as they are.

    Each array keeps its strides and alignment, and gets an allocation of its own, for guard pages and memcheck. States
    that interleave share one, and their gaps must not change. The outputs and the scratch start as NaN, or as no valid
    index, and an output's rows lie `gap` elements apart. Unless `casts` is false, a tier without bf16 gets its products
    in fp16.
    """
    if casts and name in PRODUCTS and device is not HOST and not device.kernels.has_bf16 and arrays[0].dtype == BF16:
        return _run_in_fp16(device, name, arrays, integers, gap)
    op, buffers = OPS[name], []
    inputs, states = arrays[: len(arrays) - op.states], arrays[len(arrays) - op.states :]
    if device is HOST:
        return call(name, [*inputs, *(state.copy() for state in states)], integers)

    def put(*group):
        """The views of arrays that share an allocation, and a function that fetches them."""
        low, high = _bounds(group)
        buffers.append(device.allocate(low % 16 + high - low, "a test"))
        start, before = buffers[-1].address + low % 16, np.frombuffer(ctypes.string_at(low, high - low), np.uint8)
        device.upload(start, before)

        def within(memory, array):
            return np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - low, array.strides)

        def get():
            after, expected = np.empty_like(before), before.copy()
            if not after.size:
                return [array.copy() for array in group]
            device.download(after, start)
            for array in group:
                within(expected, array)[...] = within(after, array)
            assert after.tobytes() == expected.tobytes()
            return [within(after, array).copy() for array in group]

        addresses = (start + array.ctypes.data - low for array in group)
        return [view(at, array.shape, array) for at, array in zip(addresses, group, strict=True)], get

    def view(address, shape, like):
        return _core.View.from_address(address, shape, like.dtype.name, device.index, like.strides)

    def poisoned(shape, dtype):
        wider = (*shape[:-1], shape[-1] + gap) if shape else ()
        return np.full(wider, _POISONS.get(dtype, np.nan), dtype_named(dtype))

    interleave = len(states) > 1 and np.may_share_memory(*states[:2])
    kept = [put(*states)] if interleave else [put(state) for state in states]
    views = [put(array)[0][0] for array in inputs] + [each for group, _ in kept for each in group]
    planned = op.plan(views, integers)
    shapes, wides = [shape for shape, _ in planned], [poisoned(*output) for output in planned[: op.outputs]]
    made = [put(wide) for wide in wides]
    results = [view(whole.address, shape, wide) for ([whole], _), shape, wide in zip(made, shapes, wides, strict=False)]
    scratch = [put(np.full(shape, 0xFF, np.uint8))[0][0] for shape in shapes[op.outputs :]]
    device.synchronize()
    op.run(views, integers, results + scratch, None, device.stream_handle)
    device.synchronize()
    outputs = []
    for (_, get), shape, wide in zip(made, shapes, wides, strict=False):
        (output,) = get()
        if shape:
            output, gaps = np.split(output, shape[-1:], axis=-1)
            assert gaps.tobytes() == wide[..., shape[-1] :].tobytes()
        outputs.append(output)
    return *outputs, *(state for _, get in kept for state in get())


def _run_in_fp16(device, name, arrays, integers, gap):
    """Does what the tiers without bf16 tell their users to, and keeps each array's strides and alignment."""

    def cast(array):
        low, high = _bounds([array])
        memory = np.zeros(high - low + 32, np.uint8)
        start = (low - memory.ctypes.data) % 16
        twin = np.ndarray(array.shape, np.float16, memory, start + array.ctypes.data - low, array.strides)
        twin[...] = array.astype(np.float32)
        return twin

    results = run_kernels(device, name, [cast(x) if x.dtype == BF16 else x for x in arrays], integers, gap=gap)
    planned = OPS[name].plan(
        [_core.View.from_address(0, x.shape, x.dtype.name, 0, x.strides) for x in arrays], integers
    )
    was_bf16 = [dtype == "bfloat16" for _, dtype in planned[: OPS[name].outputs]] + [False] * OPS[name].states
    return tuple(y.astype(np.float32).astype(BF16) if back else y for y, back in zip(results, was_bf16, strict=True))


def _bounds(arrays):
    lows, highs = zip(
        *(byte_bounds(array) if array.size else (array.ctypes.data,) * 2 for array in arrays), strict=True
    )
    return min(lows), max(highs)


def check_rows(y, expected, tolerance, axes=1):
    """One wrong row among thousands would hardly show in the whole. A row is the last `axes` axes."""
    assert error(y, expected) < tolerance
    rows = np.shape(expected)[:-axes]
    wrong, right = (np.linalg.norm(x.reshape(*rows, -1), axis=-1) for x in (y.astype(float) - expected, expected))
    assert (wrong <= 3 * tolerance * right).all()


def check_rounded_once(y, expected, slack=0):
    """Each element is the nearest of its dtype, but for float32's own errors and `slack`, for sums that cancel."""
    assert y.shape == expected.shape
    info = ml_dtypes.finfo(y.dtype)
    bound = (float(info.eps) / 2 + 2e-5) * np.abs(expected) + max(float(info.smallest_subnormal), 1e-30) + slack
    assert (np.abs(y.astype(float) - expected) <= bound).all()
