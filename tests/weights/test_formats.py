"""Every stored format, against gguf, ml_dtypes and the arithmetic of its definition."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nybble
from nybble import Weight, _core
from nybble.dispatch import call
from support.exports import assert_values
from support.weights import (
    BF16,
    E2M1,
    E4M3,
    FORMATS,
    GGUF_FORMATS,
    NEWEST_GGUF,
    k_multiple,
    layout_of,
    random_stored,
    random_weight,
    to_words,
)

EVERY_PAIR = np.arange(256, dtype=np.uint8)
PAIR_VALUES = np.stack([EVERY_PAIR & 15, EVERY_PAIR >> 4], -1).view(E2M1).astype(np.float32).ravel()
FINITE_E4M3 = EVERY_PAIR[EVERY_PAIR & 0x7F != 0x7F]


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(n=st.integers(1, 140), k=st.integers(1, 800), seed=st.integers(0, 2**32))
def test_values_at_any_shape(name, n, k, seed):
    weight, values = random_weight(name, n, k + -k % k_multiple(name), seed)
    assert weight.format == name.partition("-")[0]
    assert_values(weight, values)


@pytest.mark.parametrize("name", FORMATS)
def test_awkward_sizes(name):
    for n, k in [(1, 1), (8, 96), (72, 192), (1, 2880), (9, 7392), (3, 10944)]:
        assert_values(*random_weight(name, n, k + -k % k_multiple(name)))


@pytest.mark.parametrize("name", FORMATS)
def test_the_decoding_that_fp16_products_use(name):
    weight, values = random_weight(name, 40, 1024)
    (decoded,) = call("dequantize", weight._native, [*weight._integers, 1])
    np.testing.assert_allclose(decoded, values, rtol=2**-22, atol=0)


def test_the_formats_reach_every_layout_and_every_type_that_gguf_decodes():
    layouts = [layout.name for layout in _core.layouts()]
    assert {layout_of(name) for name in FORMATS} == set(layouts)
    for name in FORMATS:
        assert layouts[random_weight(name, 1, 256)[0]._meta.layout] == layout_of(name)

    def is_decoded(kind):
        try:
            gguf.quants.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            return False
        return True

    assert {kind.name for kind in gguf.GGMLQuantizationType if is_decoded(kind)} == {
        *(name for name in GGUF_FORMATS if name not in NEWEST_GGUF),
        "F32",
        "F16",
        "BF16",
    }


@pytest.mark.parametrize("name", FORMATS)
def test_memory_is_at_most_a_quarter_above_the_stored_size(name):
    stored = random_stored(name, 128, 2048)
    size = sum(value.nbytes for value in stored.arguments.values() if isinstance(value, np.ndarray))
    weight = stored.weight()
    assert weight.nbytes == sum(array.nbytes for array in weight._arrays)
    assert weight.nbytes <= 1.25 * size


@pytest.mark.parametrize("name", FORMATS)
def test_stacks(name):
    parts = [random_stored(name, 13, 512, seed) for seed in range(3)]
    if "g_idx" in parts[0].arguments:  # a stack has one order of columns
        parts = [parts[0]] * 3
    arguments = {
        key: np.stack([part.arguments[key] for part in parts]) if isinstance(value, np.ndarray) else value
        for key, value in parts[0].arguments.items()
    }
    assert_values(parts[0].importer(**arguments), np.stack([part.values for part in parts]))


@pytest.mark.parametrize("name", FORMATS)
def test_inputs_may_be_strided_and_are_neither_changed_nor_kept(name):
    stored = random_stored(name, 13, 256)
    arrays = {key: value for key, value in stored.arguments.items() if isinstance(value, np.ndarray) and value.ndim}
    strided = {key: np.flip(np.flip(value).repeat(2, -1).copy("F"))[..., ::2] for key, value in arrays.items()}
    for given_arrays in (strided, {key: value.copy() for key, value in arrays.items()}):
        weight = stored.importer(**stored.arguments | given_arrays)
        for key, array in given_arrays.items():
            assert array.tobytes() == arrays[key].tobytes()
            array[...] = 0
        assert_values(weight, stored.values)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ2_0", "MXFP4"])
def test_blocks_from_the_gguf_encoder_at_an_odd_address(name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = gguf.quants.quantize(np.random.default_rng(0).standard_normal((5, 512), np.float32), kind).view(np.uint8)
    shifted = np.frombuffer(b"\0" + blocks.tobytes(), np.uint8, offset=1).reshape(blocks.shape)
    assert_values(Weight.from_gguf(shifted, kind), gguf.quants.dequantize(blocks, kind))


@pytest.mark.parametrize("name", [name for name in GGUF_FORMATS if name not in ("MXFP4", *NEWEST_GGUF)])
def test_gguf_blocks_of_any_bytes_that_mean_finite_values(name):
    """Scales are then subnormal, huge, zero and negative too."""
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(1).integers(0, 256, (2000, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(invalid="ignore"):
        values = gguf.quants.dequantize(blocks, kind)
    finite = np.isfinite(values).all(axis=1)
    weight = Weight.from_gguf(blocks[finite], name)
    assert_values(weight, values[finite])
    assert np.array_equal(gguf.quants.dequantize(weight.export()["blocks"], kind), values[finite])


def test_every_e2m1_code_under_every_e4m3_scale():
    scales = FINITE_E4M3.view(E4M3)[:, None]
    weight = Weight.from_nvfp4(np.tile(EVERY_PAIR, (len(scales), 1)), scales.repeat(32, 1), 1.0)
    assert_values(weight, PAIR_VALUES * scales.astype(np.float32))


def test_every_code_under_every_e8m0_scale():
    """Byte 0 is 2 ** -127, not zero. The largest bytes are left out, since their products pass float32's range."""
    exponents = np.arange(247, dtype=np.uint8)[:, None]
    powers = 2.0 ** (exponents - 127.0)
    weight = Weight.from_mxfp4(np.tile(EVERY_PAIR, (247, 1)), exponents.repeat(16, 1).view(ml_dtypes.float8_e8m0fnu))
    assert_values(weight, PAIR_VALUES * powers)
    codes = np.resize(FINITE_E4M3, 256).view(E4M3)
    assert_values(Weight.from_mxfp8(np.tile(codes, (247, 1)), exponents.repeat(8, 1)), codes.astype(float) * powers)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_every_16_bit_number_as_a_value_and_as_a_scale(dtype):
    numbers = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 256)
    numbers = np.where(np.isfinite(numbers.astype(np.float32)), numbers, dtype(0))
    assert nybble.dequantize(Weight.from_dense(numbers)).tobytes() == numbers.astype(np.float32).tobytes()
    weight = Weight.from_integers(to_words(np.full((256, 256 * 32), 9), 4), numbers, bits=4)
    assert_values(weight, numbers.astype(np.float32).repeat(32, 1))
    assert weight.export()["scales"].tobytes() == numbers.tobytes()


def swizzled(scales):
    rows, columns = (size + -size % tile for size, tile in zip(scales.shape, (128, 4), strict=True))
    r, c = np.indices(scales.shape)
    buffer = np.zeros(rows * columns, np.uint8)
    buffer[(r // 128 * (columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    return buffer


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize(("n", "k"), [(1, 32), (128, 128), (130, 352), (256, 512)])
def test_tiled_scales(name, n, k):
    stored = random_stored(name, n, k)
    tiles = swizzled(stored.arguments["scales"])
    weight = stored.importer(**stored.arguments | {"scales": tiles, "scale_layout": "128x4"})
    assert_values(weight, stored.values)
    assert weight.export(scale_layout="128x4")["scales"].tobytes() == tiles.tobytes()
    stack = Weight.concat([weight, weight], axis=-3).export(scale_layout="128x4")
    assert stack["scales"].tobytes() == 2 * tiles.tobytes()
    assert_values(Weight.from_export(stack), np.stack([stored.values] * 2))


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1, 1), (3, 5), (3, 5, 1)])
def test_a_global_scale_for_all_for_each_matrix_or_for_each_row(shape):
    scale = np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)
    spread = scale.reshape(shape + (1,) * (3 - len(shape))) * np.ones((3, 5, 1), np.float32)
    pairs, units = np.tile(EVERY_PAIR, (3, 5, 1)), np.ones((3, 5, 32), E4M3)
    assert_values(Weight.from_nvfp4(pairs, units, scale), PAIR_VALUES * spread)
    assert_values(Weight.from_fp8(units, scale), spread.repeat(32, -1))


@pytest.mark.parametrize("kind", [int, float, np.int64, np.float16, np.float64, BF16])
def test_a_global_scale_of_any_kind_of_number(kind):
    assert_values(Weight.from_nvfp4(EVERY_PAIR[None], np.ones((1, 32), E4M3), kind(3)), 3 * PAIR_VALUES[None])


@pytest.mark.parametrize("block_size", [None, (128, 128), (1, 128), (64, 256), (1000, 384)])
def test_fp8_blocks_with_partial_edges(block_size):
    rng, (height, width) = np.random.default_rng(0), block_size or (128, 128)
    codes = rng.choice(FINITE_E4M3, (576, 400)).view(E4M3)
    scales = rng.uniform(1, 2, (-(-576 // height), -(-400 // width))).astype(np.float32)
    expected = codes.astype(np.float32) * np.kron(scales, np.ones((height, width), np.float32))[:576, :400]
    weight = Weight.from_fp8(codes, scales, block_size=block_size)
    assert_values(weight, expected)
    assert_values(Weight.from_export(weight.export()), expected)


def test_awq_nibble_order():
    word = np.array([[0x76543210]], np.int32)
    weight = Weight.from_awq(word, np.zeros_like(word), np.ones((1, 8), np.float16))
    assert nybble.dequantize(weight).ravel().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_a_gptq_v1_zero_point_of_zero_borrows_from_its_neighbor():
    qzeros = np.array([[0x88888880 - 0x11111111]], np.int32)
    weight = Weight.from_gptq(np.zeros((1, 8), np.int32), qzeros, np.ones((1, 8), np.float16))
    assert nybble.dequantize(weight)[:, 0].tolist() == [0] + [-8] * 7


@pytest.mark.parametrize("g_idx", [np.zeros(256, np.int32), np.arange(256) // 128, None])
def test_a_g_idx_that_is_zero_sorted_or_absent(g_idx):
    stored = random_stored("gptq", 16, 256)
    weight = Weight.from_gptq(**stored.arguments | {"g_idx": g_idx, "group_size": None})
    assert_values(weight, stored.values)
    assert "g_idx" not in weight.export()


def test_gptq_with_one_group_and_act_order():
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 16, (8, 256)), rng.uniform(1, 2, (1, 8)).astype(np.float16)
    weight = Weight.from_gptq(to_words(codes, 4).T, None, scales, np.zeros(256, np.int32), group_size=-1)
    assert_values(weight, (codes - 8.0) * scales.T)
