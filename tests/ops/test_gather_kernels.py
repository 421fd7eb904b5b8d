"""The kernels of `gather_rows`, on each tier, emulated and real."""

import numpy as np
import pytest

import nybble
from nybble.ops import gather
from support.cases_sampling import BAD_IDS, integers
from support.experts import F16, F32, scattered
from support.frameworks import BF16, normal
from support.kernels import check_rounded_once
from support.rows import expected_gather, run_on
from support.sequences import LAYOUTS
from support.weights import FORMATS, k_multiple, random_weight

each_dtype = pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)


def check_gather(device, table, ids, values=None, *, gap=0, **options):
    """`values` are those of a table that is a weight."""
    y = run_on(device, gather, nybble.gather_rows, table, ids, gap=gap, **options)
    assert y.dtype == options.get("out_dtype", table.dtype if values is None else F32)
    expected = expected_gather(table if values is None else values, ids, options.get("scale", 1))
    check_rounded_once(y, expected)
    return y, expected


@each_dtype
@pytest.mark.parametrize(("tokens", "columns"), [(1, 1), (70, 7), (5, 264), (2, 2051)])
def test_rows_of_an_array_are_copied_exactly(tier, tokens, columns, dtype):
    y, expected = check_gather(tier, normal(9, columns, dtype=dtype), integers(0, 9, tokens), gap=columns % 2)
    np.testing.assert_array_equal(y.astype(float), expected)


@each_dtype
def test_scaled_rows_are_rounded_once(tier, dtype):
    (w, values), ids = random_weight("nvfp4", 9, 48), integers(0, 9, 5)
    check_gather(tier, w, ids, values, scale=48**0.5, out_dtype=dtype, gap=3)
    for other in BF16, F16, F32:
        check_gather(tier, normal(9, 48, dtype=other), ids, scale=-(48**0.5), out_dtype=dtype)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(tier, name):
    w, values = random_weight(name, 21, 150 + -150 % k_multiple(name))
    y, expected = check_gather(tier, w, np.int32([20, 0, 7, 8, 7]), values)
    np.testing.assert_allclose(y, expected, rtol=2e-7, atol=2e-7 * np.abs(expected).max())


def test_ids_out_of_range_give_zeros(tier):
    table, ids = normal(9, 40), np.array([8, 9, 15, *BAD_IDS, 1])
    table[0] = np.nan  # which such an id must not read
    check_gather(tier, table, ids)
    check_gather(tier, nybble.Weight.from_dense(normal(9, 40)), ids, normal(9, 40))
    check_gather(tier, table[:0], ids)


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), scattered], ids=[*LAYOUTS, "scattered"])
def test_strided_tables_and_ids(tier, layout):
    check_gather(tier, layout(normal(9, 40)), scattered(integers(0, 9, 6)), gap=8)


def test_nothing_to_gather(tier):
    (w, values), ids = random_weight("nvfp4", 9, 48), integers(0, 9, 5)
    check_gather(tier, w, ids[:0], values)
    check_gather(tier, values, ids[:0])
    check_gather(tier, values[:, :0], ids)
