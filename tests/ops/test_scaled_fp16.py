"""`linear(input_format="fp16")`, which takes bfloat16 of any size on every tier, Turing's and Volta's included."""

import numpy as np
import pytest

import nybble
from nybble.dispatch.choices import with_choice
from nybble.dispatch.options import DTYPES
from nybble.ops.linear import arguments
from support.experts import F16, F32, expected_swiglu, scattered
from support.frameworks import BF16, normal, product
from support.kernels import HOST, check_rows, run_kernels
from support.tiers import REAL
from support.weights import random_weight

TOLERANCE = 5e-3
SIZES = np.c_[[1, 7e4, 1e9, 1e-9, 0, 1e30, 1e-19]]
on_all_tiers = pytest.mark.parametrize(
    "tier",
    ["emulated-90", "emulated-80", "emulated-70", *(pytest.param(name, marks=pytest.mark.gpu) for name in REAL)],
    indirect=True,
)


def linear(device, x, w, bias=None, *, activation=None, order="gate_up", out_dtype="bfloat16", tile=0):
    arrays, integers = arguments(x, w, bias, activation, "fp16", DTYPES.index(out_dtype), order)
    return run_kernels(device, "linear", arrays, with_choice(integers, (tile, 0)), casts=False)[0]


def rows_of_all_sizes(tokens, columns):
    return (normal(tokens, columns) * np.resize(SIZES, (tokens, 1))).astype(BF16)


@on_all_tiers
@pytest.mark.parametrize("name", ["bf16", "nvfp4", "gptq-act-order"])
def test_rows_far_beyond_the_range_of_fp16(tier, name):
    (w, values), x = random_weight(name, 40, 256), rows_of_all_sizes(21, 256)
    for device, tile in [(HOST, 0), *((tier, tile) for tile in range(1, tier.kernels.linear_tiles + 1))]:
        y = linear(device, x, w, tile=tile, out_dtype="float32" if tile % 2 else "bfloat16")
        check_rows(y, product(x, values), TOLERANCE)


@on_all_tiers
def test_the_bias_and_swiglu_come_after_the_scale(tier):
    (w, values), (up, up_values) = random_weight("nvfp4", 32, 144), random_weight("bf16", 32, 144, seed=1)
    x, bias = scattered(rows_of_all_sizes(5, 144)), normal(64, seed=1)
    h = product(x, np.concatenate([values, up_values])) + bias.astype(float)
    for device in HOST, tier:
        check_rows(linear(device, x, [w, up], bias), h, TOLERANCE)
        check_rows(linear(device, x, [w, up], bias, activation="swiglu"), expected_swiglu(h), TOLERANCE)
        y = linear(device, x, w, bias[:32], activation="swiglu", order="interleaved_8")
        check_rows(y, expected_swiglu(h[:, :32], "interleaved_8"), TOLERANCE)


@on_all_tiers
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_no_bit_of_the_input_is_lost(tier, dtype):
    """Scaled to a peak near 2^15, a bfloat16 that is 2^28 times smaller is still exact in float16."""
    x = normal(3, 64, dtype=F32) * np.float32([[2**100], [1], [2**-40]] if dtype == BF16 else [[2**13], [1], [2**-16]])
    x, identity = x.astype(dtype), nybble.Weight.from_dense(np.eye(64, dtype=BF16))
    x[1] = np.resize([255, -255 * 2.0**-28] if dtype == BF16 else [65504, -(2.0**-12)], 64)
    for device in HOST, tier:
        np.testing.assert_array_equal(linear(device, x, identity, out_dtype="float32"), x.astype(F32))


@on_all_tiers
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_stays_in_its_row(tier, value):
    (w, values), x = random_weight("nvfp4", 24, 64), rows_of_all_sizes(3, 64)
    x[1, 63] = value
    for device in HOST, tier:
        y = linear(device, x, w).astype(F32)
        assert not np.isfinite(y[1]).any()
        check_rows(y[::2], product(x[::2], values), TOLERANCE)
