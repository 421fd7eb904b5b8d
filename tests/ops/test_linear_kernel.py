"""The kernels of `linear` against float64 matmuls: every format, tile and split, on each tier, emulated and real."""

from functools import partial
from itertools import product as combinations

import ml_dtypes
import numpy as np
import pytest
import torch

import nybble
from nybble.dispatch.choices import with_choice
from nybble.ops.linear import arguments, packed_arguments
from support import kernels
from support.experts import expected_rounding, expected_swiglu, random_packed
from support.frameworks import BF16, error, gate_rows_first, normal, product, swiglu
from support.kernels import HOST, both_dtypes, run_kernels
from support.tiers import REAL
from support.weights import E4M3, FORMATS, k_multiple, random_weight

TOLERANCE = 5e-3
DTYPES = [BF16, np.dtype(np.float16), np.dtype(np.float32)]  # in the op's order
check_rows = partial(kernels.check_rows, tolerance=TOLERANCE)

# tests/emulator/linear.cpp has a layout for each of these.
EMULATED = ["bf16", "nvfp4", "mxfp4", "fp8-block", "gptq-act-order", "Q8_0", "Q2_K", "Q6_K", "IQ4_XS", "IQ3_S", "IQ1_M"]
TIERS_AND_FORMATS = [
    *combinations(["emulated-90", "emulated-80"], EMULATED),
    *(pytest.param(*pair, marks=pytest.mark.gpu) for pair in combinations(REAL, FORMATS)),
]


def linear(
    device,
    x,
    w,
    bias=None,
    *,
    activation=None,
    order="gate_up",
    input_format=None,
    out_dtype=None,
    choice=(0, 0),
    gap=0,
):
    dtype = DTYPES.index(np.dtype(out_dtype or x.dtype))
    arrays, integers = arguments(x, w, bias, activation, input_format, dtype, order)
    return run_kernels(device, "linear", arrays, with_choice(integers, choice), gap=gap)[0]


def tiles(device):
    return range(1, device.kernels.linear_tiles + 1)


def columns(name, at_least):
    """A K that fills no whole number of blocks, if the format allows one."""
    return -(-at_least // k_multiple(name)) * k_multiple(name)


@both_dtypes
@pytest.mark.parametrize(("tier", "name"), TIERS_AND_FORMATS, indirect=["tier"])
def test_every_format(tier, name, dtype):
    emulated = tier.tier == "emulated"
    n, k = (77, columns(name, 333)) if emulated else (301, columns(name, 1225))
    w, values = random_weight(name, n, k)
    x = normal(9 if emulated else 4096, k, dtype=dtype)
    expected = product(x, values)
    for m in [9] if emulated else [1, 2, 8, 9, 16, 17, 33, 64, 65, 128, 129, 700, 4096]:
        check_rows(linear(tier, x[:m], w), expected[:m])
    for tile in tiles(tier)[-1:] if emulated else tiles(tier):
        check_rows(linear(tier, x[:270], w, choice=(tile, 0)), expected[:270])


@pytest.mark.parametrize("splits", [1, 2, 3, 8])
def test_every_tile_and_split(tier, splits):
    (w, values), x, bias = random_weight("nvfp4", 72, 1200), normal(19, 1200), normal(72, seed=1)
    for tile in tiles(tier):
        y = linear(tier, x, w, bias, choice=(tile, splits))
        check_rows(y, product(x, values) + bias.astype(float))
        assert y.tobytes() == linear(tier, x, w, bias, choice=(tile, splits)).tobytes()


@pytest.mark.parametrize("name", ["bf16", "int4"])  # the widest tile is turned for the second
@pytest.mark.parametrize(
    ("n", "options"),
    [
        (264, {}),
        (264, {"gap": 8}),
        (264, {"gap": 3}),
        (261, {}),
        (264, {"out_dtype": np.float32}),
        (264, {"out_dtype": np.float16}),
        (272, {"activation": "swiglu"}),
        (270, {"activation": "swiglu"}),
    ],
    ids=lambda value: str(value).replace(" ", ""),
)
def test_every_epilogue(tier, name, n, options):
    (w, values), x, bias = random_weight(name, n, 192), normal(270, 192), normal(n, dtype=np.float32, seed=1)
    h = product(x, values) + bias
    for tile, m in [(1, 3), (tiles(tier)[-2], 70), (tiles(tier)[-1], 270)]:
        y = linear(tier, x[:m], w, bias, choice=(tile, 2), **options)
        check_rows(y, (swiglu(h) if "activation" in options else h)[:m])


@pytest.mark.parametrize(("name", "n"), [("bf16", 16), ("bf16", 272), ("int4", 272), ("gptq-act-order", 80)])
def test_eight_rows_of_the_gate_and_of_up_in_turn(tier, name, n):
    (w, values), x, bias = random_weight(name, n, 256), normal(70, 256), normal(n, dtype=np.float32, seed=1)
    h, options = product(x, values)[:, gate_rows_first(n)], {"activation": "swiglu", "order": "interleaved_8"}
    for tile in tiles(tier):
        m = 70 if tile == tiles(tier)[-1] else 9
        check_rows(
            linear(tier, x[:m], w, bias, choice=(tile, 1 + tile % 2), **options),
            swiglu(h + bias[gate_rows_first(n)])[:m],
        )
    check_rows(linear(tier, x, w, choice=(tiles(tier)[-1], 0), **options), swiglu(h))


def test_rounded_input_with_eight_rows_in_turn(fp4_tier):
    (w, values), x, bias = random_weight("nvfp4", 144, 256), normal(70, 256), normal(144, seed=1)
    h = (expected_rounding(x, "nvfp4") @ values.T + bias.astype(float))[:, gate_rows_first(144)]
    options = {"activation": "swiglu", "order": "interleaved_8", "input_format": "nvfp4"}
    for m in 3, 70:
        check_rows(linear(fp4_tier, x[:m], w, bias, **options), swiglu(h[:m]))


@pytest.mark.parametrize("spare", [3, -3])
def test_about_one_block_for_each_multiprocessor(any_gpu, spare):
    (w, values), x = random_weight("int4", 64 * (any_gpu.multiprocessors - spare), 512), normal(3, 512)
    check_rows(linear(any_gpu, x, w, choice=(1, 1)), product(x, values))


@pytest.mark.parametrize(
    "options",
    [{}, {"gap": 8}, {"out_dtype": np.float32}, {"activation": "swiglu"}],
    ids=lambda value: str(value).replace(" ", ""),
)
@pytest.mark.parametrize("name", ["nvfp4", "gptq-act-order"])
def test_a_few_tokens_past_whole_waves(any_gpu, name, options):
    """On Hopper they get a launch of their own, for which every array of tokens starts further on."""
    n, k = 32 * any_gpu.multiprocessors, 2048
    (w, values), x, bias = random_weight(name, n, k), normal(1024 + 7, k), normal(n, dtype=np.float32, seed=1)
    h = product(x, values) + bias
    check_rows(linear(any_gpu, x, w, bias, **options), swiglu(h) if "activation" in options else h)


def test_a_few_tokens_past_whole_waves_in_scaled_fp16_with_eight_rows_in_turn(any_gpu):
    n, k, m = 32 * any_gpu.multiprocessors, 2048, 1024 + 7
    (w, values), x = random_weight("nvfp4", n, k), (normal(m, k) * 2.0 ** (np.arange(m)[:, None] % 24)).astype(BF16)
    y = linear(any_gpu, x, w, activation="swiglu", order="interleaved_8", input_format="fp16")
    check_rows(y, expected_swiglu(product(x, values), "interleaved_8"))


def test_a_few_tokens_past_whole_waves_keep_their_gates_and_scales(any_gpu):
    n, k, m = 32 * any_gpu.multiprocessors, 2048, 1024 + 7
    (gate, gate_values), (up, up_values) = random_weight("nvfp4", n, k), random_weight("Q4_K", n, k)
    unscaled = (100 * normal(m, k, dtype=np.float32)).clip(-448, 448).astype(E4M3).astype(np.float32)
    unscaled[:, 5], scales = 448, 2.0 ** np.random.default_rng(0).integers(-8, -4, (m, 1))
    h = product(unscaled, np.concatenate([gate_values, up_values])) * scales
    y = linear(any_gpu, (unscaled * scales).astype(BF16), [gate, up], activation="swiglu", input_format="fp8")
    check_rows(y, swiglu(h))


@pytest.mark.parametrize("gap", [0, 1])
def test_a_block_does_one_job_after_another(tier, gap):
    n, m = (520, 520) if tier.tier == "emulated" else (2056, 4400)  # more than 16 tiles of tokens on a GPU
    (w, values), x = random_weight("nvfp4", n, 256), normal(m, 256)
    check_rows(linear(tier, x, w, choice=(tiles(tier)[-1], 0), gap=gap), product(x, values))


@pytest.mark.parametrize(
    ("name", "n", "k"),
    [
        ("nvfp4", 1, 16),
        ("nvfp4", 8, 2880),
        ("bf16", 1, 1),
        ("bf16", 72, 7),
        ("int4", 72, 192),
        ("awq", 8, 128),
        ("awq", 16, 10944),
        ("gptq", 9, 7392),
        ("fp8", 130, 96),
    ],
)
def test_awkward_sizes(tier, name, n, k):
    (w, values), x = random_weight(name, n, k), normal(40, k)
    for m in (31, 40):
        assert error(linear(tier, x[:m], w), product(x[:m], values)) < TOLERANCE


@both_dtypes
@pytest.mark.parametrize("name", ["fp8", "fp8-block", "int4", "awq", "mxfp4", "nvfp4"])
def test_fp8_input(tier, name, dtype):
    (w, values), bias, rng = random_weight(name, 136, 352), normal(136, seed=1), np.random.default_rng(0)
    # Peaks that make the scales powers of two, so that the oracle rounds exactly as the kernel must.
    unscaled = (100 * normal(130, 352, dtype=np.float32)).clip(-448, 448).astype(BF16).astype(np.float32)
    unscaled[:, 5], scales = 448, 2.0 ** rng.integers(-8, -4, (130, 1))
    x, h = (unscaled * scales).astype(dtype), product(unscaled.astype(E4M3), values) * scales + bias.astype(float)
    for m, tile, gap in [(3, 0, 0), (130, 0, 0), (130, tiles(tier)[-1], 0), (70, tiles(tier)[-1], 1)]:
        check_rows(linear(tier, x[:m], w, bias, input_format="fp8", choice=(tile, 0), gap=gap), h[:m])


@both_dtypes
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("names", [["nvfp4"], ["nvfp4", "gptq-act-order"], ["fp8-block"]], ids="+".join)
def test_block_scaled_input(fp4_tier, names, format, dtype):
    weights, values = zip(*(random_weight(name, 72, 400) for name in names), strict=True)
    x, bias = normal(70, 400).astype(np.float32).astype(dtype), normal(72 * len(names), seed=1)
    h = expected_rounding(x, format) @ np.concatenate(values).T + bias.astype(float)
    assert error(h, product(x, np.concatenate(values)) + bias.astype(float)) > 2 * TOLERANCE
    for device, tile in [(HOST, 0), *((fp4_tier, tile) for tile in tiles(fp4_tier))]:
        check_rows(linear(device, x, list(weights), bias, input_format=format, choice=(tile, 0)), h)
    check_rows(linear(fp4_tier, x[:3], list(weights), bias, input_format=format, activation="swiglu"), swiglu(h[:3]))


@pytest.mark.parametrize(
    ("format", "layout"),
    [("nvfp4", "rows"), ("nvfp4", "128x4"), ("mxfp8", "rows"), ("mxfp8", "128x4"), ("fp8", "rows")],
)
@pytest.mark.parametrize("name", ["nvfp4", "gptq-act-order"])
def test_packed_input(fp4_tier, name, format, layout):
    (w, values), bias = random_weight(name, 40, 400), normal(40, seed=1)
    for device, m in combinations([HOST, fp4_tier], [1, 131]):
        x, x_values = random_packed(format, m, 400, layout)
        (y,) = run_kernels(device, "packed_linear", *packed_arguments(x, w, bias, None, None, "float32", None))
        check_rows(y, x_values @ values.T + bias.astype(float))


@pytest.mark.parametrize("format", ["int8", "q8_1"])
def test_integer_input(anywhere, format):
    """An outlier in each block makes the rounding of the others coarse enough to see."""
    (w, values), x = random_weight("int4", 40, 416), normal(9, 416, dtype=np.float16)
    x[:, ::32] = 40
    x[:, 1::32], values = -40, values.astype(float)
    h = expected_rounding(x, format) @ values.T
    assert error(h, x.astype(float) @ values.T) > 6e-3
    assert error(linear(anywhere, x, w, input_format=format), h) < 1e-3
    packed, x_values = random_packed(format, 9, 416, "rows")
    (y,) = run_kernels(anywhere, "packed_linear", *packed_arguments(packed, w, None, None, None, "float32", None))
    check_rows(y, x_values @ values.T)


@both_dtypes
@pytest.mark.parametrize("first", range(0, len(FORMATS), 4), ids=lambda first: FORMATS[first])
def test_mixed_types_in_one_launch(tier, first, dtype):
    names = [name for name in (FORMATS * 2)[first : first + 4] if "act-order" not in name]
    k = 1280 if any(k_multiple(name) > 64 for name in names) else 1216
    weights, values = zip(*(random_weight(name, 3 + 7 * i, k) for i, name in enumerate(names)), strict=True)
    x, bias = normal(8, k, dtype=dtype), normal(sum(map(len, values)), seed=1)
    y = linear(tier, x, list(weights), bias, gap=3)
    check_rows(y, product(x, np.concatenate(values)) + bias.astype(float))
    assert linear(tier, x[5:6], list(weights), bias).tobytes() == y[5].tobytes()


def test_gate_and_up_of_different_formats(tier):
    (gate, gate_values), (up, up_values) = random_weight("Q6_K", 45, 256), random_weight("IQ1_M", 45, 256, seed=1)
    x = normal(12, 256, dtype=np.float16)
    h = product(x, np.concatenate([gate_values, up_values]))
    check_rows(linear(tier, x, [gate, up], activation="swiglu"), swiglu(h))


def test_a_sum_beyond_fp16_is_scaled_before_it_is_narrowed(tier):
    scales = np.full((8, 4), 448, E4M3).view(np.uint8)
    w = nybble.Weight.from_nvfp4(np.full((8, 32), 0x77, np.uint8), scales, np.array(1e-4, np.float32))
    for tile in tiles(tier):
        y = linear(tier, np.ones((2, 64), np.float16), w, choice=(tile, 0))
        np.testing.assert_allclose(y, 64 * 6 * 448e-4, rtol=1e-3)


@both_dtypes
@pytest.mark.parametrize("exponent", [-60, -20, 20, 60])
def test_scales_beyond_the_range_of_fp16(tier, dtype, exponent):
    codes = np.random.default_rng(0).integers(0, 256, (16, 64), np.uint8)
    levels = np.stack([codes & 15, codes >> 4], -1).reshape(16, 128).view(ml_dtypes.float4_e2m1fn).astype(float)
    w, x = nybble.Weight.from_mxfp4(codes, np.full((16, 4), 127 + exponent, np.uint8)), normal(3, 128, dtype=dtype)
    check_rows(linear(tier, x, w, out_dtype=np.float32), product(x, levels * 2.0**exponent))


def test_nan_stays_in_its_row(tier):
    (w, values), x = random_weight("fp8", 24, 200), normal(70, 200)
    x[1, 199] = np.nan
    for tile, input_format in combinations(tiles(tier), [None, "fp8"]):
        y = linear(tier, x, w, input_format=input_format, choice=(tile, 0)).astype(np.float32)
        assert np.isnan(y[1]).all()
        assert error(np.delete(y, 1, 0), product(np.delete(x, 1, 0), values)) < (5e-2 if input_format else TOLERANCE)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(61700, 64, 34816), (61700, 64, 34808), (61700, 34816, 64), (3, 70000, 32768), (200, 70000, 32768)],
    ids=["x", "staged-x", "y", "weight", "weight-wide"],
)
def test_offsets_beyond_32_bits(gpu, m, n, k):
    if gpu.memory()[0] < 14e9:
        pytest.skip("needs 14 GB of free GPU memory")
    dtype = torch.bfloat16 if gpu.kernels.has_bf16 else torch.float16
    x, matrix = (torch.randn(rows, k, dtype=dtype, device="cuda") for rows in (m, n))
    w = nybble.quantize(matrix, "fp8")
    corner = nybble.linear(x, w)[-40:, -40:].double().cpu()
    values = matrix[-40:].double()
    scales = values.abs().amax(1, keepdim=True) / 448
    expected = x[-40:].double() @ ((values / scales).to(torch.float8_e4m3fn).double() * scales).T
    del x, matrix, w
    torch.cuda.empty_cache()
    assert error(corner, expected.cpu()) < TOLERANCE
