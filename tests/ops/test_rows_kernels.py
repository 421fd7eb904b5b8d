"""The kernels of `rms_norm`, `swiglu` and `quantize_activations`, on each tier, emulated and real."""

import ml_dtypes
import numpy as np
import pytest

from support.experts import BAD_SCALES, E4M3_VALUES, F16, F32, scattered
from support.frameworks import BF16, normal
from support.kernels import HOST, both_dtypes
from support.rows import (
    QUANTIZINGS,
    check_fused,
    check_norm,
    check_quantize,
    check_swiglu,
    float_fields,
    quantize,
    swiglu,
    varied,
)
from support.sequences import LAYOUTS

each_quantizing = pytest.mark.parametrize("quantizing", QUANTIZINGS.values(), ids=QUANTIZINGS)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize(
    "shape", [(3, 1), (77,), (5, 7, 128), (2, 2, 3, 24), (3, 1000), (2, 5120), (1, 20003)], ids=str
)
def test_norm(tier, shape, dtype):
    x, weight = varied(*shape, dtype=dtype), normal(shape[-1], dtype=dtype, seed=1)
    check_norm(tier, x, weight)
    check_norm(
        tier, x, weight, offset=1.0, gate=normal(*shape, dtype=dtype, seed=2), residual=normal(*shape, dtype=dtype)
    )


@both_dtypes
def test_each_form_of_the_norm(tier, dtype):
    x, weight, gate = varied(3, 264, dtype=dtype), normal(264, dtype=F32, seed=1), varied(3, 264, dtype=dtype, seed=2)
    check_norm(tier, x, eps=0.5)
    check_norm(tier, x, weight.astype(F16), offset=-0.25, eps=0)
    check_norm(tier, x, gate=gate)
    check_norm(tier, x, weight, gate=gate, gate_activation="sigmoid")
    for other in BF16, F16, F32:
        check_norm(tier, x, weight.astype(BF16), residual=normal(3, 264, dtype=other, seed=3))
    check_norm(tier, x.astype(F32), residual=gate)
    for options in {}, {"gate": gate}:
        check_norm(tier, x, weight, offset=1.0, residual=normal(3, 264, dtype=F32, seed=3), **options)
    check_norm(tier, x[:, :24], residual=normal(3, 24, dtype=F32, seed=3))  # several rows to a warp


@pytest.mark.parametrize("out_dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_a_norm_is_rounded_once_to_out_dtype(tier, dtype, out_dtype):
    for columns, gap in (264, 0), (77, 3):
        x, weight = varied(3, columns, dtype=dtype), normal(columns, seed=1)
        check_norm(tier, x, weight, out_dtype=out_dtype, gap=gap)
        check_norm(tier, x, weight, gate=x[::-1], residual=normal(3, columns, dtype=dtype), out_dtype=out_dtype)


@both_dtypes
def test_norms_of_large_small_and_zero_rows(tier, dtype):
    x = (normal(4, 136, dtype=F32).clip(-3, 3) * np.float32([[2e4], [1e-3], [1e-6], [0]])).astype(dtype)
    check_norm(tier, x, normal(136, seed=1), gate=np.resize(np.float32([-200, 0, 30, 1000]), x.shape).astype(dtype))


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), scattered], ids=[*LAYOUTS, "scattered"])
def test_strided_rows(tier, layout):
    x, gate, residual = (normal(3, 2, 80, seed=seed) for seed in range(3))
    x, gate, weights = layout(x), layout(gate), scattered(normal(3, 2, dtype=F32, seed=3))
    residual = LAYOUTS["unaligned" if layout is scattered else "aligned-slice"](residual)
    check_norm(tier, x, scattered(normal(80, seed=4)), gate=gate, residual=residual, gap=3)
    check_swiglu(tier, x, gate, row_weights=weights, gap=8)
    check_swiglu(tier, x, order="interleaved", gap=1)
    check_fused(tier, x, quantizing={"format": "fp8", "group_size": 16}, counts=scattered(np.int32([2, 0, 1])))
    check_quantize(tier, x, format="nvfp4")


@both_dtypes
@pytest.mark.parametrize("shape", [(2,), (3, 154), (2, 2, 3, 48), (37, 16), (2, 7168), (1, 20006)], ids=str)
def test_swiglu(tier, shape, dtype):
    x = varied(*shape, dtype=dtype)
    check_swiglu(tier, x)
    check_swiglu(tier, x, order="up_gate", limit=1.5)
    check_swiglu(tier, x, order="interleaved", row_weights=normal(*shape[:-1], dtype=F32, seed=1))
    check_swiglu(tier, *np.split(x, 2, -1), limit=10, row_weights=normal(*shape[:-1], seed=1))


def test_up_may_be_of_another_dtype(tier):
    check_swiglu(tier, normal(3, 40), normal(3, 40, dtype=F16, seed=1))
    check_fused(tier, normal(3, 40, dtype=F16), normal(3, 40, dtype=F32, seed=1), quantizing={"format": "mxfp8"})


@both_dtypes
def test_the_clamp_is_exact(tier, dtype):
    values = np.float32([65504, 10, 10.01, 9.99, 0])
    gate, up = (x.astype(dtype) for x in np.meshgrid(*[np.concatenate([values, -values])] * 2))
    y, ten = check_swiglu(tier, gate, up, limit=10), dtype.type(10)
    assert y.tobytes() == swiglu(tier, np.where(gate > ten, ten, gate), up.clip(-ten, ten).astype(dtype)).tobytes()


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_rows_past_their_count_are_zeros(tier, index):
    x, weights = normal(6, 3, 80), normal(6, 3, dtype=F32, seed=1)
    counts = np.array([3, 0, 1, -1, np.iinfo(index).max, np.iinfo(index).min + 2], index)
    unread = np.arange(3) >= counts[:, None]
    x[unread], weights[unread] = np.nan, np.nan
    check_swiglu(tier, x, counts=counts, row_weights=weights)


@both_dtypes
@each_quantizing
def test_quantize(tier, quantizing, dtype):
    x = varied(5, 672, dtype=dtype)
    x[1], x[2, 128:384], x[3] = 0, 0, x[3].astype(F32) / 2**14
    check_quantize(tier, x, **quantizing)
    check_quantize(tier, varied(2, 3, 32 if quantizing["format"] == "q8_1" else 150, dtype=dtype), **quantizing)


@both_dtypes
@each_quantizing
def test_fused_equals_two_steps(tier, quantizing, dtype):
    x, counts = varied(3, 2, 2 * 160, dtype=dtype), np.int32([1, 0, 2])
    x[0, 1] = x[1] = np.nan
    check_fused(tier, x, quantizing=quantizing, limit=10, counts=counts, row_weights=normal(3, 2, dtype=F32, seed=1))


@pytest.mark.parametrize("order", ["up_gate", "interleaved", None])
def test_fused_in_each_order(tier, order):
    x = varied(3, 2 * 77, dtype=BF16)
    arrays, options = (np.split(x, 2, -1), {}) if order is None else ([x], {"order": order})
    check_fused(tier, *arrays, quantizing={"format": "int8"}, **options)


@pytest.mark.parametrize("format", ["fp8", "int8", "nvfp4"])
def test_a_lone_row_that_is_long(tier, format):
    x = varied(2 * 20002, dtype=BF16)
    x[20000::20002] = 30
    check_fused(tier, x, quantizing={"format": format})


@pytest.mark.parametrize("group_size", [8, 16, 32, 256])
def test_sizes_of_groups(tier, group_size):
    x = varied(3, 1283, dtype=BF16)
    check_quantize(tier, x, format="fp8", group_size=group_size, power_of_two=True, scale_limit=0.01)
    check_quantize(tier, x, format="int8", group_size=group_size, scale_layout="exponents")


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_tiles_of_scales_for_more_than_128_rows(tier, format):
    check_quantize(tier, varied(2, 130, 144, dtype=BF16), format=format, scale_layout="128x4")


def test_ties_and_saturation(tier):
    def both_signs(levels, *beyond):
        values = np.concatenate([levels, (levels[1:] + levels[:-1]) / 2, beyond])
        return np.stack([values, -values]).astype(F16)

    one = np.float32([1])
    check_quantize(tier, both_signs(E4M3_VALUES[:127], 449, 480, 65504, np.inf), format="fp8", scale=one)
    check_quantize(tier, both_signs(np.arange(128.0), 127.5, 128, 300, np.inf), format="int8", scale=one)
    check_quantize(tier, both_signs(np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6]), 6), format="nvfp4", scale=one)
    check_quantize(tier, np.float32([[3000] * 16, [1e-3] * 16]).astype(F16), format="nvfp4", scale=one)
    check_quantize(tier, both_signs(np.arange(16.0), 127), format="q8_1")
    peaks = np.float16([[448], [448.25], [447.75], [896], [7 / 2**20]]).repeat(8, 1)
    check_quantize(tier, peaks, format="mxfp8")
    check_quantize(tier, peaks, format="fp8", power_of_two=True)


def test_the_fields_of_q8_1_saturate(tier):
    x = np.float32([[3000], [-3000], [1e7], [3e38]]).repeat(32, 1).astype(BF16)
    for device in tier, HOST:
        (fields,) = float_fields(check_quantize(device, x, format="q8_1"))
        assert fields[:, 1].tolist() == [65504, -65504, 65504, 65504]
        assert fields[2:, 0].tolist() == [65504, 65504]


@both_dtypes
@each_quantizing
def test_finite_inputs_give_finite_fields(tier, quantizing, dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = np.float32([info.max, float(info.max) ** 0.75, 3000, info.tiny, info.smallest_subnormal, 0])
    signs = np.float32([[1] * 64, [-1] * 64, [1] * 16 + [-1] * 16 + [1, 0] * 16])
    x = (sizes[:, None, None] * signs).reshape(-1, 64).astype(dtype)
    weights = np.resize(np.float32([0, 2]), len(x))
    for device in tier, HOST:
        fused = [swiglu(device, x, x, row_weights=each, **quantizing) for each in (None, weights)]
        for result in quantize(device, x, **quantizing), *fused:
            assert all(np.isfinite(field).all() for field in float_fields(result))


@pytest.mark.parametrize("format", ["fp8", "int8", "nvfp4"])
def test_a_bad_scale_counts_as_one(tier, format):
    for scale in BAD_SCALES:
        check_quantize(tier, varied(2, 48, dtype=BF16), format=format, scale=np.array(scale))


@pytest.mark.parametrize("format", ["fp8", "int8", "q8_1", "mxfp8", "nvfp4"])
def test_nan_stays_in_its_row(tier, format):
    x = varied(3, 64, dtype=BF16)
    clean = check_quantize(tier, x, format=format)
    x[1, 5] = np.nan
    for ours, expected in zip(quantize(tier, x, format=format)._arrays, clean._arrays, strict=True):
        assert ours is None or ours[::2].tobytes() == expected[::2].tobytes()


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64)], ids=str)
def test_no_rows(tier, shape):
    x = np.zeros(shape, BF16)
    check_norm(tier, x, normal(64), residual=x.copy())
    check_swiglu(tier, x)
    for quantizing in QUANTIZINGS.values():
        check_quantize(tier, x, **quantizing)
