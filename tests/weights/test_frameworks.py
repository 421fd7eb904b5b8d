"""Weights from the host arrays of each framework."""

import pickle

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import nybble
from nybble import Weight
from support.conversions import Producer, to_torch
from support.errors import refused
from support.exports import assert_values, stored_bytes
from support.weights import BF16, E4M3, FORMATS, GGUF_FORMATS, QUANTIZED, hard_matrix, random_stored, random_weight


def to_jax(array):
    return jax.device_put(array, jax.devices("cpu")[0])


# Each framework's way from NumPy, and the class of the arrays that come back.
FRAMEWORKS = {"torch": (to_torch, torch.Tensor), "jax": (to_jax, jax.Array), "dlpack": (Producer, np.ndarray)}
SAMPLE = [*(name for name in FORMATS if name not in GGUF_FORMATS), "Q4_K", "IQ2_XS"]


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_weight_stays_in_the_framework_that_it_came_from(framework, name):
    convert, cls = framework
    stored = random_stored(name, 9, 256)
    arrays = {key: convert(value) for key, value in stored.arguments.items() if isinstance(value, np.ndarray)}
    weight = stored.importer(**stored.arguments | arrays)
    assert_values(weight, stored.values)
    rejoined = Weight.concat([weight.slice(0, 0, 4), stored.weight().slice(0, 4, 9)])
    for other in (weight, rejoined, Weight.from_export(weight.export()), pickle.loads(pickle.dumps(weight))):
        assert isinstance(nybble.dequantize(other), cls)
        assert all(isinstance(other.export()[key], cls) for key in arrays)
        assert stored_bytes(other) == stored_bytes(stored.weight())


def test_codes_and_scales_in_their_own_dtypes(framework):
    convert, _ = framework
    _, given, values = random_stored("mxfp8", 9, 64)
    exponents = given["scales"].view(ml_dtypes.float8_e8m0fnu)
    assert_values(Weight.from_mxfp8(convert(given["codes"].view(E4M3)), convert(exponents)), values)


def test_torchs_packed_fp4():
    _, given, values = random_stored("nvfp4", 9, 64)
    codes, scales = to_torch(given["codes"]).view(torch.float4_e2m1fn_x2), to_torch(given["scales"].view(E4M3))
    assert_values(Weight.from_nvfp4(codes, scales, float(given["global_scale"])), values)


@pytest.mark.parametrize("format", QUANTIZED)
def test_every_framework_quantizes_alike(framework, format):
    convert, cls = framework
    matrix = hard_matrix(9, 256).astype(BF16)
    weight = nybble.quantize(convert(matrix), format)
    assert isinstance(nybble.dequantize(weight), cls)
    assert stored_bytes(weight) == stored_bytes(nybble.quantize(matrix, format))


def test_a_parameter_leaves_no_gradient_behind():
    parameter = torch.nn.Parameter(to_torch(hard_matrix(9, 64)))
    for weight in (nybble.quantize(parameter, "int8"), Weight.from_dense(parameter)):
        assert not nybble.dequantize(weight).requires_grad


def test_moving_between_frameworks():
    weight, values = random_weight("gptq-act-order", 9, 256)
    nbytes, zero = weight.nbytes, np.zeros(1, np.float32)
    for x, cls in [(to_torch(zero), torch.Tensor), (to_jax(zero), jax.Array), (zero, np.ndarray)]:
        weight = weight.to(x)
        assert weight.to(x) is weight
        assert isinstance(nybble.dequantize(weight), cls)
        assert weight.nbytes == nbytes
        assert_values(weight, values)


FROM_A_MATRIX = [Weight.from_dense, lambda matrix: nybble.quantize(matrix, "int4")]
FROM_A_WEIGHT = [
    Weight.export,
    pickle.dumps,
    lambda w: w.slice(0, 0, 4),
    lambda w: Weight.concat([w, w]),
    lambda w: w.to(np.empty(0)),
]


@pytest.mark.parametrize("use", FROM_A_MATRIX)
def test_a_matrix_without_values_is_refused(use):
    with refused("matrix is traced by JAX", TypeError):
        jax.jit(use)(to_jax(hard_matrix(9, 64)))
    with refused("matrix is on the meta device"):
        use(torch.empty(9, 64, device="meta"))


@pytest.mark.parametrize("use", FROM_A_WEIGHT)
def test_a_weight_without_values_is_refused(use):
    weight, _ = random_weight("int4", 9, 64)
    with refused("the weight is traced by JAX", TypeError):
        jax.jit(use)(weight)
    with refused("the weight is on the meta device"):
        use(weight.to(torch.empty(0, device="meta")))


def test_moving_to_a_traced_array():
    (host, values), x = random_weight("int4", 9, 64), to_jax(np.zeros(1, np.float32))
    weight = host.to(x)
    np.testing.assert_array_equal(jax.jit(lambda x: nybble.dequantize(weight.to(x)))(x), values)
    with refused("move the weight to JAX outside jit", TypeError):
        jax.jit(host.to)(x)
