"""The quantizers, against ml_dtypes' rounding and each format's rule for its scales."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nybble
from support.errors import refused
from support.exports import assert_values, stored_bytes
from support.models import SMOL
from support.quantizing import extreme_matrices
from support.weights import BF16, E2M1, E4M3, QUANTIZED, hard_matrix

GROUPS = {"nvfp4": 16, "fp4": 32, "mxfp4": 32, "mxfp8": 32, "fp8": -1, "int4": 128, "int8": 128}
MULTIPLES = {"nvfp4": 16, "fp4": 2, "mxfp4": 32, "mxfp8": 32}
LARGEST = {E2M1: 6, E4M3: 448}
E8M0 = ml_dtypes.float8_e8m0fnu


def rounded(x, dtype):
    return np.clip(x, -LARGEST[dtype], LARGEST[dtype]).astype(dtype).astype(np.float32)


def candidates(matrix, format, group, nvfp4_steps=range(-2, 7)):
    """The matrix as [choices of scale, N, groups, columns], after rounding with each scale that the format may take."""
    n, k = matrix.shape
    x = np.pad(matrix.astype(np.float32), [(0, 0), (0, -k % group)]).reshape(n, -1, group)
    peaks = np.abs(x).max(axis=-1, keepdims=True)
    if format == "nvfp4":
        outer = peaks.max() / np.float32(6 * 448)
        middle = rounded(peaks / outer / np.float32(6), E4M3).astype(E4M3).view(np.uint8).astype(int)
        codes = np.stack([np.clip(middle + step, 1, 126) for step in nvfp4_steps])
        scales = codes.astype(np.uint8).view(E4M3).astype(np.float32)
        return x, rounded(x / outer / scales, E2M1) * scales * outer
    if format in ("mxfp4", "mxfp8"):
        element = E2M1 if format == "mxfp4" else E4M3
        above = np.exp2(np.ceil(np.log2(peaks.astype(float) / LARGEST[element]))).astype(np.float32)
        scales = np.stack([above, above / 2])
        return x, rounded(x / scales, element) * scales
    is_searched = np.minimum(group, k - np.arange(0, k, group))[:, None] <= 128
    if format == "fp4":
        levels = np.where(is_searched, np.arange(4, 7.5, 0.5, np.float32)[:, None, None, None], 6)
        scales = np.maximum((peaks / levels).astype(np.float16).astype(np.float32), 2**-24)
        return x, rounded(x / scales, E2M1) * scales
    if format == "fp8":
        scales = peaks / np.float32(448)
        return x, rounded(x / scales, E4M3)[None] * scales
    half = 2 ** (int(format[3]) - 1)
    plain, extremes = peaks / np.float32(half - 0.5), np.take_along_axis(x, np.abs(x).argmax(-1, keepdims=True), -1)
    levels = np.arange(7, 9.75, 0.25, np.float32) if format == "int4" else []
    scales = np.stack([plain, *(np.where(is_searched, extremes / -level, plain) for level in levels)])
    scales = scales.astype(BF16).astype(np.float32)
    return x, np.clip(np.rint(x / scales), -half, half - 1) * scales


def check(matrix, format, group_size=None):
    """Each group is one of the candidates, and none of those has a smaller error."""
    group = group_size or GROUPS[format]
    x, options = candidates(matrix, format, group if group > 0 else matrix.shape[1])
    weight = nybble.quantize(matrix, format, group_size=group_size)
    assert (weight.format, weight.shape) == (format, matrix.shape)
    values = nybble.dequantize(weight)
    grouped = np.pad(values, [(0, 0), (0, x[0].size - matrix.shape[1])]).reshape(x.shape)
    assert (options == grouped).all(axis=-1).any(axis=0).all()
    errors = np.square(options.astype(float) - x).sum(axis=-1)
    assert (np.square(grouped.astype(float) - x).sum(axis=-1) <= errors.min(axis=0) * (1 + 1e-4)).all()
    assert_values(nybble.Weight.from_export(weight.export()), values)


def normal(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


@pytest.mark.parametrize("format", QUANTIZED)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(n=st.integers(1, 40), k=st.integers(1, 600), dtype=st.sampled_from([BF16, np.float16, np.float32]))
def test_any_shape_and_dtype(format, n, k, dtype):
    k += -k % MULTIPLES.get(format, 1)
    check((normal((n, k), n * k) * np.exp(2 * normal((n, 1), k))).astype(dtype), format)


@pytest.mark.parametrize("format", ["fp4", "int4", "int8"])
@pytest.mark.parametrize("group_size", [32, 96, 256, 1024, -1])
def test_group_sizes(format, group_size):
    check(normal((9, 600)), format, group_size)
    assert nybble.quantize(normal((9, 600)), format, group_size=group_size).export()["group_size"] == group_size


def test_ties_go_to_even_codes():
    def values(format, *row):
        """In a group that is too long for its scale to be searched."""
        matrix = np.float32([[*row, *[0] * (256 - len(row))]])
        return nybble.dequantize(nybble.quantize(matrix, format, group_size=-1))[0, : len(row)].tolist()

    ties = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -2.5, -5
    assert values("fp4", 6, *ties) == [6, 0, 1, 1, 2, 2, 4, 4, 0, -1, -2, -4]
    assert values("int4", 7.5, -7.5, 0.5, 1.5, 2.5, -0.5, -1.5) == [7, -8, 0, 2, 2, 0, -2]


def test_the_nvfp4_search_on_a_real_model():
    tensors, errors = nybble.open_checkpoint(SMOL), []
    for matrix in (tensors[name] for name in tensors if name.endswith("_proj.weight")):
        x, plain = candidates(matrix, "nvfp4", 16, nvfp4_steps=[0])
        searched = nybble.dequantize(nybble.quantize(matrix, "nvfp4")).reshape(x.shape)
        errors.append([np.square(values - x).sum(dtype=float) for values in (searched, plain)])
    searched, plain = np.transpose(errors)
    gain, gains = 1 - searched.sum() / plain.sum(), 1 - searched / plain
    print(f"{len(gains)} matrices: squared error down {gain:.1%}, each by {gains.min():.1%} to {gains.max():.1%}")
    assert gain > 0.25
    assert gains.min() > 0


@pytest.mark.parametrize("format", QUANTIZED)
def test_each_matrix_of_a_stack_is_quantized_on_its_own(format):
    stack = normal((3, 10, 160)) * np.float32([1e-3, 1, 50])[:, None, None]
    alone = [nybble.quantize(matrix, format) for matrix in stack]
    assert stored_bytes(nybble.quantize(stack, format)) == stored_bytes(nybble.Weight.concat(alone, axis=-3))


@pytest.mark.parametrize("format", QUANTIZED)
def test_strides_and_byte_order_do_not_matter(format):
    matrix = normal((64, 192))
    for view in (matrix.T, matrix[::-3, ::2], np.broadcast_to(matrix[0], (5, 192)), matrix.astype(">f4")):
        plain = np.array(view, np.float32, order="C")
        assert stored_bytes(nybble.quantize(view, format)) == stored_bytes(nybble.quantize(plain, format))


@pytest.mark.parametrize("format", QUANTIZED)
def test_zeros_outliers_and_subnormals_stay_finite(format):
    matrix = hard_matrix(24, 256)
    weight = nybble.quantize(matrix, format)
    values = nybble.dequantize(weight)
    assert not values[matrix == 0].any()
    assert (np.abs(values - matrix) <= np.abs(matrix) + 2.0**-140).all()  # never worse than rounding to zero
    assert_values(nybble.Weight.from_export(weight.export()), values)
    assert not nybble.dequantize(nybble.quantize(np.zeros((3, 64), np.float32), format)).any()


@pytest.mark.parametrize("format", QUANTIZED)
def test_very_small_and_very_large_matrices(format):
    for size in (1e-4, 6 * 65504) if format == "fp4" else (1e-30, 2.0**126):
        matrix = normal((8, 128))
        matrix = matrix / np.abs(matrix).max() * np.float32(size)
        error = nybble.dequantize(nybble.quantize(matrix, format)).astype(float) - matrix
        assert np.linalg.norm(error) < 0.15 * np.linalg.norm(matrix.astype(float))
    with refused(f"matrix reaches .* {format} holds at most"):
        nybble.quantize(matrix * np.float32(1.01), format)


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_no_finite_matrix_gives_a_field_that_is_not_finite(format, dtype):
    stack = extreme_matrices(dtype, 6 * 65504 if format == "fp4" else 2.0**126)
    weight = nybble.quantize(stack, format)
    export = weight.export()
    types = {"nvfp4": {"scales": E4M3}, "mxfp4": {"scales": E8M0}, "mxfp8": {"scales": E8M0, "codes": E4M3}}
    types = (types | {"fp8": {"codes": E4M3}}).get(format, {})
    fields = [array.view(types.get(name, array.dtype)) for name, array in export.items() if hasattr(array, "dtype")]
    for field in (*fields, weight._arrays[1], nybble.dequantize(weight)):
        assert np.isfinite(field.astype(np.float32)).all()


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_nan_and_infinity_are_refused(format, dtype):
    for bad in (np.nan, np.inf, -np.inf):
        stack = normal((2, 9, 64), dtype=dtype)
        stack[1, 8, 63] = bad
        with refused(r"matrix holds NaN or infinity in the row at \[1, 8\]"):
            nybble.quantize(stack, format)


@pytest.mark.parametrize(
    ("matrix", "format", "group_size", "kind", "message"),
    [
        ([[1.0]], "fp8", None, TypeError, "matrix is a list"),
        (np.ones((2, 32)), "fp8", None, TypeError, "matrix is float64"),
        (np.ones((2, 32), np.int8), "int8", None, TypeError, "matrix is int8"),
        (normal(32), "fp8", None, ValueError, r"matrix has shape \(32,\)"),
        (normal((0, 32)), "fp8", None, ValueError, r"matrix has shape \(0, 32\)"),
        (normal((1, 1, 1, 32)), "fp8", None, ValueError, "matrix has shape"),
        (normal((2, 24)), "nvfp4", None, ValueError, "K = 24, but nvfp4 needs a multiple of 16"),
        (normal((2, 48)), "mxfp8", None, ValueError, "K = 48, but mxfp8 needs a multiple of 32"),
        (normal((2, 3)), "fp4", None, ValueError, "K = 3, but fp4 needs a multiple of 2"),
        (normal((2, 32)), "Q4_K", None, ValueError, "format is 'Q4_K', but must be nvfp4, "),
        (normal((2, 32)), None, None, ValueError, "format is None"),
        (normal((2, 32)), "nvfp4", 32, ValueError, "group_size is 32, but nvfp4 always has 16"),
        (normal((2, 32)), "fp8", 128, ValueError, "group_size is 128, but fp8 always has -1"),
        (normal((2, 32)), "int4", 16, ValueError, "group_size is 16, but must be a multiple of 32"),
        (normal((2, 32)), "int4", 0, ValueError, "group_size is 0"),
        (normal((2, 32)), "int4", 32.0, TypeError, "group_size is 32.0"),
    ],
)
def test_bad_arguments(matrix, format, group_size, kind, message):
    with refused(message, kind):
        nybble.quantize(matrix, format, group_size=group_size)
