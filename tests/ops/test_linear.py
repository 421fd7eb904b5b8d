"""The arguments of `linear`, in every framework. test_linear_kernel.py has the formats, tiles and sizes."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
import torch

import nybble
from support.errors import refused
from support.experts import random_packed
from support.frameworks import (
    ALL,
    BF16,
    GPU,
    SLICEABLE,
    WRITABLE,
    NumPy,
    Torch,
    error,
    gate_rows_first,
    in_each,
    normal,
    product,
    swiglu,
)
from support.weights import random_weight

N, K = 48, 256
TOLERANCE = 5e-3


def weight(framework, name="nvfp4", n=N, k=K, seed=0):
    w, values = random_weight(name, n, k, seed)
    return framework.weight(w), values


@in_each(ALL)
@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_the_result_has_the_batch_shape_and_dtype_of_x(framework, dtype):
    w, values = weight(framework)
    for batch in [(), (3,), (2, 1, 5)]:
        x = normal(*batch, K, dtype=dtype)
        y = framework.get(framework.linear(framework.put(x), w))
        assert y.dtype == dtype
        assert error(y, product(x, values)) < TOLERANCE


@in_each(ALL)
@pytest.mark.parametrize("batch", [(0,), (2, 0)])
def test_no_rows(framework, batch):
    x, w = framework.put(normal(*batch, K)), weight(framework)[0]
    for options, n in [({}, N), ({"activation": "swiglu", "input_format": "fp8"}, N // 2)]:
        assert framework.get(framework.linear(x, w, **options)).shape == (*batch, n)


@in_each(ALL)
def test_bias_of_any_float_type(framework):
    x, (w, values) = normal(3, K), weight(framework)
    for dtype in (BF16, np.float16, np.float32):
        bias = normal(N, dtype=dtype, seed=1)
        y = framework.get(framework.linear(framework.put(x), w, framework.put(bias)))
        assert error(y, product(x, values) + bias.astype(np.float64)) < TOLERANCE


@in_each(ALL)
def test_float32_output_is_not_rounded_to_16_bits(framework):
    x, (w, values) = normal(3, K), weight(framework, "bf16")
    y = framework.get(framework.linear(framework.put(x), w, out_dtype="float32"))
    assert y.dtype == np.float32
    assert error(y, product(x, values)) < 1e-5


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16"), torch.float16])
def test_out_dtype_in_any_spelling(dtype):
    assert nybble.linear(normal(K), weight(NumPy())[0], out_dtype=dtype).dtype == np.float16


@in_each(ALL)
@pytest.mark.parametrize(
    ("parts", "activation"),
    [
        ([("nvfp4", 8), ("Q4_K", 19), ("gptq-act-order", 24)], None),
        ([("int4", 48)], "swiglu"),
        ([("int4", 10)], "swiglu"),
        ([("Q4_K", 21), ("Q6_K", 21)], "swiglu"),
    ],
    ids=["mixed", "gated", "gated-odd", "gated-pair"],
)
def test_lists_of_weights_and_swiglu(framework, parts, activation):
    weights, matrices = zip(*(weight(framework, *part, seed=i) for i, part in enumerate(parts)), strict=True)
    values = np.concatenate(matrices)
    x, bias = normal(7, K), normal(len(values), dtype=np.float32, seed=1)
    y = framework.linear(framework.put(x), weights, framework.put(bias), activation=activation)
    h = product(x, values) + bias
    assert error(framework.get(y), swiglu(h) if activation else h) < 2 * TOLERANCE


@in_each(ALL)
def test_eight_rows_of_the_gate_and_of_up_in_turn(framework):
    x, bias, (w, values) = normal(2, 3, K), normal(N, dtype=np.float32, seed=1), weight(framework)
    options = {"activation": "swiglu", "order": "interleaved_8"}
    y = framework.linear(framework.put(x), w, framework.put(bias), **options)
    assert error(framework.get(y), swiglu((product(x, values) + bias)[..., gate_rows_first(N)])) < TOLERANCE
    for gated in ([w, w], weight(framework, n=24)[0]):
        with refused("this order needs one weight, with a multiple of 16 rows"):
            framework.linear(framework.put(x), gated, **options)


@in_each(["numpy", "torch", "jax", "dlpack"])
def test_float32_arrays_serve_as_weights_on_the_host(framework):
    x, matrix, (w, values) = (
        normal(3, K, dtype=np.float32),
        normal(N, K, dtype=np.float32, seed=1) / 16,
        weight(framework),
    )
    given, plain = framework.put_all([x, matrix])
    assert error(framework.get(nybble.linear(given, plain)), product(x, matrix)) < 1e-6
    y = nybble.linear(given, [plain, w], activation="swiglu")
    assert error(framework.get(y), swiglu(product(x, np.concatenate([matrix, values])))) < 1e-6


@pytest.mark.parametrize("rows", [1, 2, 8, 9, 64, 65])
@pytest.mark.parametrize("shape", [(301, 500), (3, 70_000)])
def test_a_few_rows_by_a_large_array(rows, shape):
    x, matrix = normal(rows, shape[1], dtype=np.float32), normal(*shape, dtype=np.float32, seed=1)
    assert error(nybble.linear(x, matrix), product(x, matrix)) < 1e-5


def test_an_array_as_the_weight_may_have_any_strides_and_packed_input():
    matrix, (x, x_values) = normal(K, N, dtype=np.float32).T[::-1], random_packed("nvfp4", 3, K, "rows")
    assert error(nybble.linear(x, matrix, out_dtype="float32"), x_values @ matrix.T) < 1e-6


@in_each(GPU)
def test_an_array_is_no_weight_on_a_gpu(framework):
    with refused("must be a float32 matrix on the CPU; else make a Weight", TypeError):
        framework.linear(*framework.put_all([normal(3, K), normal(N, K, dtype=np.float32)]))


@in_each(ALL)
def test_fp16_input_takes_rows_of_any_size(framework):
    x, (w, values) = (normal(3, K) * np.c_[[1e12, 1, 1e-12]]).astype(BF16), weight(framework)
    y = framework.get(framework.linear(framework.put(x), w, input_format="fp16"))
    assert y.dtype == BF16
    assert max(map(error, y, product(x, values))) < TOLERANCE


@in_each(ALL)
def test_fp8_input_rounds_each_row_by_its_own_scale(framework):
    # Peaks that make the scales powers of two, so that no value is near a tie in one implementation only.
    scales, (w, values) = np.array([[2.0**-12], [2.0**-7], [0.0], [2.0**-3]]), weight(framework, "fp8")
    unscaled = (100 * normal(4, K, dtype=np.float32)).clip(-448, 448).astype(BF16).astype(np.float32)
    unscaled[:, 5] = 448
    x = (unscaled * scales).astype(BF16)
    y = framework.get(framework.linear(framework.put(x), w, input_format="fp8", out_dtype="float32"))
    expected = product(unscaled.astype(ml_dtypes.float8_e4m3fn), values) * scales
    assert all(error(y[row], expected[row]) < TOLERANCE < error(y[row], product(x[row], values)) for row in (0, 1, 3))
    assert not y[2].any()


@in_each(SLICEABLE)
@pytest.mark.parametrize(
    ("shape", "cut"),
    [
        ((6, 2 * K), lambda a: a[:, :K]),
        ((6, K + 3), lambda a: a[:, 1 : K + 1]),
        ((6, 2 * K), lambda a: a[::2, ::2]),
        ((K, 6), lambda a: a.T),
        ((3, 5, K), lambda a: a.swapaxes(0, 1)[1:]),
    ],
    ids=["gaps", "unaligned", "stepped", "transposed", "swapped"],
)
def test_x_and_bias_with_any_strides(framework, shape, cut):
    x, bias, (w, values) = normal(*shape), normal(2 * N, seed=1), weight(framework)
    y = framework.linear(cut(framework.put(x)), w, framework.put(bias)[1::2])
    assert error(framework.get(y), product(cut(x), values) + bias[1::2].astype(np.float64)) < TOLERANCE


@in_each(["numpy", "cupy"])
def test_x_reversed(framework):
    x, (w, values) = normal(3, K), weight(framework)
    y = framework.linear(framework.put(x)[::-1, ::-1], w)
    assert error(framework.get(y), product(x[::-1, ::-1], values)) < TOLERANCE


@in_each(["torch", "torch-gpu"])
def test_x_broadcast(framework):
    x, (w, values) = normal(1, K), weight(framework)
    y = framework.linear(framework.put(x).expand(3, K), w)
    assert error(framework.get(y), product(x, values).repeat(3, 0)) < TOLERANCE


def test_numpy_x_byte_swapped_or_misaligned():
    x, (w, values) = normal(3, K, dtype=np.float32), weight(NumPy())
    for other in (x.astype(">f4"), np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)):
        assert error(nybble.linear(other, w), product(x, values)) < 1e-6


@in_each(WRITABLE)
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_out_is_filled_and_returned(framework, dtype):
    x, (w, values), out = normal(3, K), weight(framework), framework.poisoned(3, N, dtype=dtype)
    assert framework.linear(framework.put(x), w, out=out) is out
    assert error(framework.get(out), product(x, values)) < TOLERANCE


@in_each(SLICEABLE)
def test_out_with_gaps_between_its_rows(framework):
    x, (w, values), wide = normal(3, K), weight(framework), framework.poisoned(3, N + 5)
    framework.linear(framework.put(x), w, out=wide[:, 1 : N + 1])
    result = framework.get(wide).astype(np.float32)
    assert error(result[:, 1 : N + 1], product(x, values)) < TOLERANCE
    assert np.isnan(np.delete(result, np.s_[1 : N + 1], axis=1)).all()


@in_each(["torch", "torch-gpu"])
def test_bare_capsules_are_not_consumed(framework):
    x, (w, values), out = normal(3, K), weight(framework), framework.poisoned(3, N)
    capsules = [torch.utils.dlpack.to_dlpack(tensor) for tensor in (framework.put(x), out)]
    nybble.linear(capsules[0], w, out=capsules[1], stream=0 if framework.on_gpu else None)
    assert error(framework.get(torch.from_dlpack(capsules[1])), product(x, values)) < TOLERANCE
    with refused("not an unused one", TypeError):
        nybble.linear(capsules[1], w)


@in_each(ALL)
def test_quantize_where_the_matrix_is(framework):
    matrix, x = normal(N, K, seed=1), normal(3, K)
    w = nybble.quantize(framework.put(matrix), "int8")
    values = framework.get(nybble.dequantize(w))
    assert error(values, matrix) < 1e-2
    assert error(framework.get(framework.linear(framework.put(x), w)), product(x, values)) < TOLERANCE


@in_each(ALL)
def test_bad_arrays(framework):
    put, (w, _) = framework.put, weight(framework)
    x = put(normal(3, K))
    with refused(rf"x has shape \[3, 255\].* needs \[..., {K}\]"):
        framework.linear(put(normal(3, K - 1)), w)
    with refused(r"x has shape \[\]"):
        framework.linear(put(np.ones((), np.float16)), w)
    with refused("x is int32, but must be bfloat16", TypeError):
        framework.linear(put(np.ones((3, K), np.int32)), w)
    with refused(rf"bias has shape \[1, {N}\], but needs \[{N}\]"):
        framework.linear(x, w, put(normal(1, N)))
    with refused("bias is int32", TypeError):
        framework.linear(x, w, put(np.ones(N, np.int32)))
    with refused(r"needs \[..., 128\]"):
        framework.linear(x, [w, weight(framework, k=128)[0]])
    with refused("must be one matrix"):
        framework.linear(x, framework.weight(nybble.quantize(normal(2, N, K), "int4")))
    for gated in ([weight(framework, n=7)[0]], [w, weight(framework, n=8)[0]], [w, w, w]):
        with refused("swiglu needs"):
            framework.linear(x, gated, activation="swiglu")


@in_each(WRITABLE)
def test_bad_out(framework):
    x, (w, _) = framework.put(normal(3, K)), weight(framework, n=K)
    with refused(rf"out has shape \[4, {K}\], but needs \[3, {K}\]"):
        framework.linear(x, w, out=framework.poisoned(4, K))
    with refused("out is bfloat16, but must be float32", TypeError):
        framework.linear(x, w, out=framework.poisoned(3, K), out_dtype="float32")
    with refused("out is int32", TypeError):
        framework.linear(x, w, out=framework.put(np.zeros((3, K), np.int32)))
    with refused("out overlaps an input"):
        framework.linear(x, w, out=x)


@in_each(SLICEABLE)
def test_bad_views_as_out(framework):
    memory, (w, _) = framework.put(normal(6, K)), weight(framework, n=K)
    with refused("out overlaps an input"):
        framework.linear(memory[:3], w, out=memory[2:5])
    with refused("contiguous along its rows"):
        framework.linear(memory[:3], w, out=framework.poisoned(K, 3).T)


def test_read_only_out():
    out = np.broadcast_to(np.zeros(N, BF16), (1, N))
    with refused("out is read-only"):
        nybble.linear(normal(1, K), weight(NumPy())[0], out=out)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": [1.0] * K}, TypeError, "x: got a list"),
        ({"w": np.ones((N, K))}, TypeError, "w is a ndarray.*nybble.quantize"),
        ({"w": []}, TypeError, "w is empty"),
        ({"bias": 1.0}, TypeError, "got a float"),
        ({"out": [0]}, TypeError, "out: got a list"),
        ({"activation": "gelu"}, ValueError, "activation is 'gelu'"),
        ({"input_format": "int4"}, ValueError, "must be None, 'fp8', 'mxfp8', 'nvfp4', 'fp16', 'int8' or 'q8_1'"),
        ({"limit": 3}, ValueError, "needs the activation 'swiglu'"),
        ({"order": "interleaved_8"}, ValueError, "that needs the activation 'swiglu'"),
        ({"order": "up_gate", "activation": "swiglu"}, ValueError, "must be 'gate_up' or 'interleaved_8'"),
        ({"order": np.ones(2)}, ValueError, "order is array"),
        ({"w": np.ones(K, np.float32)}, TypeError, "w is a ndarray.*float32 matrix"),
        ({"w": np.ones((N, K), np.float16)}, TypeError, "w is a ndarray.*float32 matrix"),
        ({"w": np.ones((0, K), np.float32)}, TypeError, "must be a float32 matrix"),
        ({"w": np.ones((2, N, K), np.float32)}, ValueError, "must be one matrix"),
        ({"w": np.ones((N, K + 1), np.float32)}, ValueError, "x has shape"),
        ({"x": random_packed("fp8", 1, K, "rows")[0], "input_format": "fp16"}, ValueError, "input_format is 'fp16'"),
        ({"input_format": "int3"}, ValueError, "input_format is 'int3'"),
        ({"out_dtype": np.float64}, TypeError, "out_dtype is .*float64"),
        ({"stream": 0}, ValueError, "the arrays are on the CPU"),
    ],
)
def test_bad_values(change, kind, message):
    with refused(message, kind):
        nybble.linear(**{"x": normal(1, K), "w": weight(NumPy())[0], **change})


@in_each(["torch", "jax", "torch-gpu", "cupy", "jax-gpu"])
def test_arrays_of_two_frameworks(framework):
    x, (w, _) = normal(3, K), weight(NumPy())
    with refused(r"is of NumPy; convert it, a Weight with w.to\(x\)", TypeError):
        nybble.linear(framework.put(x), w)
    with refused("the first array is of NumPy, but out is of", TypeError):
        nybble.linear(x, w, out=framework.poisoned(3, N))


@in_each(["torch-gpu"])
def test_arrays_on_two_devices(framework):
    x, host = normal(3, K), Torch("cpu")
    for first, second in [(framework, host), (host, framework)]:
        with refused("arrays are on both .*cuda:0"):
            nybble.linear(first.put(x), weight(second)[0])
        with refused("arrays are on both .*cuda:0"):
            nybble.linear(first.put(x), weight(first)[0], out=second.poisoned(3, N))


@in_each(GPU)
def test_float32_x_is_refused_on_a_gpu(framework):
    with refused("x is float32.*cast it first", TypeError):
        framework.linear(framework.put(normal(3, K, dtype=np.float32)), weight(framework)[0])


@in_each(SLICEABLE)
def test_many_dimensions_that_cannot_be_merged(framework):
    x, (w, values) = normal(*[3] * 6, K), weight(framework)
    y = framework.linear(framework.put(x)[(slice(2),) * 6], w)
    assert error(framework.get(y), product(x[(slice(2),) * 6], values)) < TOLERANCE
    with refused("more than 12 dimensions"):
        framework.linear(framework.put(normal(*[1] * 12, K)), w)


def test_memory_of_another_kind_of_device_is_never_read():
    capsule = normal(8, K, dtype=np.float32).__dlpack__()
    pointer = ctypes.pythonapi["PyCapsule_GetPointer"]
    pointer.argtypes, pointer.restype = [ctypes.py_object, ctypes.c_char_p], ctypes.c_void_p
    ctypes.c_int.from_address(pointer(capsule, b"dltensor") + 8).value = 10  # ROCm
    for use in (lambda: nybble.quantize(capsule, "int8"), lambda: nybble.linear(capsule, weight(NumPy())[0])):
        with refused("neither the CPU nor a CUDA device"):
            use()
