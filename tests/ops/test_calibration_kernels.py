"""Calibration's kernels, at sizes that cross their tiles and blocks."""

import numpy as np
import pytest

from nybble.dispatch import call
from nybble.ops.calibration import FORMATS
from support import cases_calibration as cases
from support.cases_calibration import floats
from support.frameworks import BF16, error
from support.kernels import check_rows, on_real_tiers, run_kernels
from support.quantizing import extreme_matrices

LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "backwards": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "gaps": lambda x: x.repeat(2, axis=1)[:, ::2],
}


def check(device, name, case, layout="rows"):
    arrays = [LAYOUTS[layout](x) if x.ndim == 2 else x for x in case.arrays]
    (y,) = run_kernels(device, name, arrays, case.integers)
    check_rows(y, case.expected, case.tolerance)


@pytest.mark.parametrize("operation", range(4))
def test_elementwise(anywhere, operation):
    check(anywhere, "elementwise", cases.elementwise(operation, 7, 300), "columns")


@pytest.mark.parametrize("dtype", range(3))
def test_a_copy_converts_and_leaves_gaps_alone(tier, dtype):
    x = np.broadcast_to(floats(9, 1), (9, 70))
    (y,) = run_kernels(tier, "elementwise", [x], (4, dtype), gap=3)
    np.testing.assert_array_equal(y, x.astype((BF16, np.float16, np.float32)[dtype]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (130, 37, 257), (3, 8200, 5)], ids=str)
def test_matmul(anywhere, sizes, layout):
    check(anywhere, "matmul", cases.matmul(*sizes), layout)


def test_matmul_of_float16_and_of_nothing(anywhere):
    a = floats(20, 33).astype(np.float16)
    check_rows(run_kernels(anywhere, "matmul", [a, a.T], ())[0], a.astype(float) @ a.T, 1e-6)
    np.testing.assert_array_equal(run_kernels(anywhere, "matmul", [a[:0].T, a[:0]], ())[0], np.zeros((33, 33)))


@pytest.mark.parametrize("size", [1, 64, 65, 270])
def test_cholesky(anywhere, size):
    check(anywhere, "cholesky", cases.cholesky(size), "columns")


@pytest.mark.parametrize("pivot", [0, -1, np.nan])
def test_a_matrix_that_is_not_positive_definite_shows_on_the_diagonal(anywhere, pivot):
    h = np.diag(np.float32([*[1] * 69, pivot]))
    assert not (run_kernels(anywhere, "cholesky", [h], ())[0].diagonal() > 0).all()


@pytest.mark.parametrize("sizes", [(1, 1), (64, 64), (200, 131)], ids=str)
def test_cholesky_solve(anywhere, sizes):
    check(anywhere, "cholesky_solve", cases.cholesky_solve(*sizes), "gaps")


@pytest.mark.parametrize("format", FORMATS)
def test_round_columns(anywhere, format):
    """A near tie may fall either way, and then changes what follows it in that output."""
    case = cases.round_columns(format, 150, 70)
    (levels,) = run_kernels(anywhere, "round_columns", case.arrays, case.integers)
    assert (levels == case.expected).all(axis=0).mean() > 0.9
    assert np.isin(levels, cases.LEVELS[format]).all()


@pytest.mark.parametrize("format", FORMATS)
def test_without_a_factor_levels_are_the_nearest(anywhere, format):
    x = floats(40, 50) * np.exp(3 * floats(40, 50, seed=1))
    (levels,) = run_kernels(anywhere, "round_columns", [x, np.full_like(x, 0.25)], (FORMATS.index(format), 0))
    np.testing.assert_array_equal(levels, cases.nearest(format, 4 * x.astype(float)))


@pytest.mark.parametrize("format", FORMATS)
def test_the_search_finds_the_scales_of_the_reference(tier, format):
    extremes = extreme_matrices(np.float32, 6 * 448 if format == "nvfp4" else 2.0**126)[::7].reshape(-1, 64).T
    weights, importance = np.hstack([300 * floats(64, 300), extremes]), np.exp(floats(64, 1, seed=1))
    arguments = [weights, importance], (FORMATS.index(format), 16)
    (scales,), (expected,) = run_kernels(tier, "search_scales", *arguments), call("search_scales", *arguments)
    assert np.isclose(scales, expected, rtol=1e-6, atol=0)[:, :300].mean() > 0.995

    def loss(scales):
        """Extreme weights have many ties."""
        steps = scales.astype(float).repeat(16, axis=0)
        misses = cases.nearest(format, weights / steps) * steps - weights
        return np.sqrt((importance * np.square(misses)).reshape(4, 16, -1).sum(1))

    assert (loss(scales) <= 1.001 * loss(expected) + 1e-6 * np.abs(weights).max(0)).all()


@pytest.mark.parametrize("layout", ["rows", "gaps"])
def test_expert_glu(anywhere, layout):
    check(anywhere, "expert_glu", cases.expert_glu(9, 43), layout)


@on_real_tiers
def test_at_the_width_of_a_real_model(tier):
    check(tier, "matmul", cases.matmul(1000, 24576, 1100), "columns")
    case = cases.cholesky(3584)
    (factor,) = run_kernels(tier, "cholesky", case.arrays, ())
    assert error(factor.astype(float) @ factor.T, case.arrays[0]) < 1e-6
