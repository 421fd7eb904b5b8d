"""The native op `quantize` for the layouts of 16-bit floats, on the host and on each tier, emulated and real."""

import numpy as np
import pytest

from nybble import Weight, _core
from nybble.dispatch import call
from nybble.weights.marks import marked
from support.experts import F16, F32, scattered
from support.frameworks import BF16, normal
from support.kernels import HOST, run_kernels

LAYOUTS = [layout.name for layout in _core.layouts()]
each_layout = pytest.mark.parametrize(("layout", "dtype"), [("bf16", BF16), ("fp16", F16)], ids=["bf16", "fp16"])


def quantize(device, matrix, multipliers, layout):
    return run_kernels(device, "quantize", [matrix, multipliers], (LAYOUTS.index(layout), matrix.shape[-1]))


def in_cores(matrix):
    """The bytes of 8 x 8 cores that run along the columns and then down, padded with zeros to 64 columns."""
    stack = np.pad(
        matrix.reshape(-1, *matrix.shape[-2:]).view(np.uint16),
        [(0, 0), (0, -matrix.shape[-2] % 8), (0, -matrix.shape[-1] % 64)],
    )
    return stack.reshape(-1, 8, stack.shape[2] // 8, 8).swapaxes(1, 2).tobytes()


@each_layout
@pytest.mark.parametrize("shape", [(1, 1), (8, 64), (13, 77), (3, 5, 130)], ids=str)
@pytest.mark.parametrize("source", [BF16, F16, F32], ids=str)
def test_rows_are_divided_by_their_multipliers_and_rounded(tier, source, shape, layout, dtype):
    matrix = normal(*shape, dtype=source)
    multipliers = np.exp(4 * normal(*shape[:-1], dtype=F32, seed=1).clip(-2, 2))
    rounded = (matrix.astype(F32) / multipliers[..., None]).astype(dtype)
    on_host = quantize(HOST, matrix, multipliers, layout)
    assert on_host[0].tobytes() == in_cores(rounded)
    values = call("dequantize", on_host, (LAYOUTS.index(layout), *shape[-2:], 0, 0))[0]
    np.testing.assert_array_equal(values, rounded.astype(F32) * multipliers[..., None])
    results = quantize(tier, scattered(matrix), multipliers, layout)
    assert [x.tobytes() for x in results] == [x.tobytes() for x in on_host]


@each_layout
def test_ties_subnormals_and_overflow(tier, layout, dtype):
    halves = np.arange(0, 0x7C00 if dtype == F16 else 0x7F80, 37, np.uint16)
    ties = (halves.view(dtype).astype(float) + (halves + 1).view(dtype).astype(float)) / 2
    matrix = np.float32([[*ties, 65519, 65520, 1e-45, 3.4e38, 0], [*-ties, -65519, -65520, -1e-45, -3.4e38, -0.0]])
    with np.errstate(over="ignore"):
        expected = in_cores(matrix.astype(dtype))
    for device in HOST, tier:
        assert quantize(device, matrix, np.ones(2, F32), layout)[0].tobytes() == expected


@each_layout
def test_multipliers_of_one_give_the_arrays_of_from_dense(tier, layout, dtype):
    matrix = normal(2, 13, 77, dtype=dtype)
    (data, factors), w = quantize(tier, matrix, np.ones((2, 13), F32), layout), Weight.from_dense(matrix)
    for result, expected in zip([data, marked(factors, w._meta.mark)], w._arrays, strict=True):
        assert (result.shape, result.tobytes()) == (expected.shape, expected.tobytes())
