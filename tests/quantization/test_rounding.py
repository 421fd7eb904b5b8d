"""Grids and GPTQ, against casts, the native quantizer and the algorithm as its paper states it."""

import ml_dtypes
import numpy as np
import pytest

import nybble
from nybble.checkpoint.compressed import Scheme
from nybble.quantization import gptq
from nybble.quantization.gptq import Moments, round_in_place, round_to_nearest
from nybble.quantization.grids import Grid
from nybble.quantization.matrices import GpuMatrix, Workspace
from nybble.reference import grids
from nybble.runtime import driver
from support.quantizing import FORMATS, extreme_matrices

COLUMNS = 320  # more than one block


def grid_of(format, columns=COLUMNS):
    return Grid(Scheme.fit(format, [columns]))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def inputs(tokens, seed=1):
    """Correlated, and of very different sizes."""
    mixing = normal(COLUMNS, COLUMNS, seed=2) / np.arange(1, COLUMNS + 1, dtype=np.float32)[:, None]
    return normal(tokens, COLUMNS, seed=seed) @ mixing * np.exp(normal(COLUMNS, seed=3))


@pytest.fixture
def put(where):
    """Gives a copy of a matrix on each device in turn."""
    if where == "cpu":
        return np.copy
    workspace = Workspace(driver.Device.get(0))
    return lambda matrix: GpuMatrix(workspace.put(matrix), workspace)


def nearest(matrix, grid, put=np.copy):
    round_to_nearest(rounded := put(matrix), grid)
    return np.asarray(rounded)


def calibrated(matrix, grid, original, quantized=None, put=np.copy):
    left = put(matrix)
    packed = round_in_place(left, grid, Moments.of(put(original), put(original if quantized is None else quantized)))
    stored = nybble.dequantize(nybble.Weight.from_export(grid.export(packed, matrix.shape[1])))
    np.testing.assert_allclose(np.asarray(left), stored, rtol=1e-6)
    return stored


@pytest.mark.parametrize(("format", "dtype"), [("mxfp4", ml_dtypes.float4_e2m1fn), ("fp8", ml_dtypes.float8_e4m3fn)])
def test_levels_are_those_of_a_cast(format, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    every, top = every[np.isfinite(every)], float(ml_dtypes.finfo(dtype).max)
    expected = every.clip(-top, top).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(grids.nearest(format, every), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_the_search_is_no_worse_than_the_native_quantizer(format, put):
    matrix, grid = normal(300, COLUMNS), grid_of(format)
    native = nybble.dequantize(nybble.quantize(matrix, format, group_size=grid.group_size or -1))
    ratio = np.square(nearest(matrix, grid, put) - matrix).sum() / np.square(native - matrix).sum()
    assert 0.7 < ratio < 1.001


@pytest.mark.parametrize("format", FORMATS)
def test_extreme_weights_stay_finite(format, put):
    grid, x = grid_of(format, 64), normal(100, 64)
    for matrix in extreme_matrices(np.float32, 2.0**126)[[0, 1, 24, 30, 150, -2, -1]]:
        bound = 0.51 * np.abs(matrix).max() + 1e-37
        assert (np.abs(nearest(matrix, grid, put) - matrix) <= bound).all()
        assert np.isfinite(calibrated(matrix, grid, x, put=put)).all()


def test_it_is_gptq(put):
    """Algorithm 1 of the paper, in float64, given the same damping and scales."""
    matrix, grid, x = normal(24, COLUMNS), grid_of("int4"), inputs(1000)
    moments, actual = Moments.of(put(x), put(x)), put(matrix)
    scales = round_in_place(actual, grid, moments).scales.astype(float).repeat(64, axis=1)
    hessian = np.asarray(gptq._damped(moments)[0], float)
    order = np.argsort(-hessian.diagonal())
    w, upper = matrix[:, order].astype(float), np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    for j, scale in enumerate(scales[:, order].T):
        error = w[:, j] - np.rint(w[:, j] / scale).clip(-8, 7) * scale
        w[:, j:] -= np.outer(error / upper[j, j], upper[j, j:])
    assert np.isclose(np.asarray(actual)[:, order], w, atol=1e-6).mean() > 0.99  # a near tie may fall either way


@pytest.mark.parametrize("format", FORMATS)
def test_outputs_on_other_inputs_err_less(format):
    matrix, grid, unseen = normal(40, COLUMNS), grid_of(format), inputs(500, seed=9)
    results = calibrated(matrix, grid, inputs(2000)), nearest(matrix, grid)
    after, before = (np.square(unseen @ (result - matrix).T).sum() for result in results)
    assert after < before / 4


def test_a_matrix_makes_up_for_errors_in_its_inputs(put):
    matrix, grid, x = normal(40, COLUMNS), grid_of("int8"), normal(8000, COLUMNS, seed=1)
    damped = 1 + gptq._LEAST_DAMPING + gptq._DAMPING * COLUMNS / len(x) + 0.01
    expected = matrix * (1 + gptq._CORRECTION / damped)  # for inputs that have shrunk by half
    np.testing.assert_allclose(calibrated(matrix, grid, x, x / 2, put), expected, atol=0.08)


def test_slices_of_rows_give_the_same(monkeypatch, put):
    matrix, grid, x = normal(40, COLUMNS), grid_of("nvfp4"), inputs(500)
    whole = calibrated(matrix, grid, x), nearest(matrix, grid)
    monkeypatch.setattr(gptq, "_WEIGHTS_AT_ONCE", 7 * COLUMNS)
    assert np.isclose(calibrated(matrix, grid, x, put=put), whole[0], 1e-6, 0).mean() > 0.99
    np.testing.assert_array_equal(nearest(matrix, grid, put), whole[1])


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
@pytest.mark.parametrize("kind", ["none", "zeros", "one", "repeated", "dead columns", "huge column"])
def test_degenerate_inputs_do_no_harm(format, kind, put):
    matrix, grid, x = normal(40, COLUMNS), grid_of(format), normal(2000, COLUMNS, seed=1)
    x = {
        "none": x[:0],
        "zeros": 0 * x,
        "one": x[:1],
        "repeated": x[:1].repeat(5000, axis=0),
        "dead columns": x * (np.arange(COLUMNS) % 2 == 0),
        "huge column": x * np.where(np.arange(COLUMNS) == 5, 1e12, 1).astype(np.float32),
    }[kind]
    after, before = (np.linalg.norm(m - matrix) for m in (calibrated(matrix, grid, x, put=put), nearest(matrix, grid)))
    assert after < before * (1.001 if kind in ("none", "zeros") else 1.5)


@pytest.mark.parametrize(
    ("gram", "cause"), [([[1, 9], [9, 1]], "are singular"), ([[1, np.inf], [np.inf, 1]], "overflow")]
)
def test_moments_that_no_inputs_could_have_are_an_error(put, gram, cause):
    moments = Moments(put(np.float32(gram)), put(np.zeros((2, 2), np.float32)), 1e6)
    with pytest.raises(gptq.UnfitInputsError, match=cause):
        round_in_place(put(normal(3, 2)), grid_of("int4", 2), moments)
