"""A GPU quantizes and dequantizes to the same bits as the CPU."""

import pickle

import numpy as np
import pytest

import nybble
from nybble import Weight, frameworks
from support import conversions
from support.errors import refused
from support.exports import assert_values, stored_bytes
from support.tiers import REAL
from support.weights import BF16, FORMATS, QUANTIZED, hard_matrix, k_multiple, random_weight

pytestmark = pytest.mark.gpu
on_each_tier = pytest.mark.parametrize("gpu", REAL, indirect=True)
HOST = np.empty(0)


def to_torch(array):
    return conversions.to_torch(array, "cuda")


def to_cupy(array):
    return pytest.importorskip("cupy").asarray(array)


def to_jax(array):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    return jax.device_put(array)


def to_dlpack(array):
    return conversions.Producer(array, "cuda")


def assert_same(on_gpu, on_cpu):
    """Also what no export shows: the padding, and each row's factors."""
    for array, expected in zip(on_gpu._arrays, on_cpu._arrays, strict=True):
        assert frameworks.cuda_device(array) is not None
        assert frameworks.to_numpy(array).tobytes() == expected.tobytes()
    values = nybble.dequantize(on_gpu)
    assert frameworks.cuda_device(values) is not None
    np.testing.assert_array_equal(frameworks.to_numpy(values), nybble.dequantize(on_cpu), strict=True)


@on_each_tier
@pytest.mark.parametrize("name", FORMATS)
def test_dequantize(gpu, name):
    x = to_torch(np.zeros(1, np.float32))
    weight, values = random_weight(name, 37, 600 + -600 % k_multiple(name))
    assert_values(weight.to(x), values)
    for host in (weight, Weight.concat([weight.slice(0, 0, 9), weight.slice(0, 9, 18)], axis=-3)):
        assert_same(host.to(x), host)


@on_each_tier
@pytest.mark.parametrize("format", QUANTIZED)
def test_quantize(gpu, format):
    for dtype in (BF16, np.float16, np.float32):
        stack = np.stack([hard_matrix(37, 608, seed) for seed in range(2)]).astype(dtype)
        stack[1, 2] = 1  # without the outlier, NVFP4's global scale is another
        on_gpu = to_torch(stack)
        for matrix, host in [(on_gpu, stack), (on_gpu[1, 1::2, 32::2], stack[1, 1::2, 32::2])]:
            assert_same(nybble.quantize(matrix, format), nybble.quantize(host, format))


@pytest.mark.parametrize("format", ["fp4", "int4", "int8"])
def test_group_sizes(any_gpu, format):
    matrix = hard_matrix(13, 602)
    for size in (32, 96, 256, -1):
        assert_same(*(nybble.quantize(x, format, group_size=size) for x in (to_torch(matrix), matrix)))


def test_nan_and_infinity_are_refused(any_gpu):
    for bad in (np.nan, np.inf):
        matrix = hard_matrix(200, 64)
        matrix[199, 63] = bad
        with refused(r"NaN or infinity in the row at \[199\]"):
            nybble.quantize(to_torch(matrix), "nvfp4")


@pytest.mark.parametrize("convert", [to_torch, to_cupy, to_jax, to_dlpack])
def test_each_framework(any_gpu, monkeypatch, convert):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    matrix = hard_matrix(16, 256).astype(np.float16)
    weight, expected = nybble.quantize(convert(matrix), "nvfp4"), nybble.quantize(matrix, "nvfp4")
    assert_same(weight, expected)
    assert_same(Weight.from_export(weight.export()), expected)
    assert_same(Weight.concat([weight.slice(0, 0, 5), weight.slice(0, 5, 16)]), expected)
    assert stored_bytes(pickle.loads(pickle.dumps(weight))) == stored_bytes(weight.to(HOST)) == stored_bytes(expected)


def test_a_parameter_leaves_no_gradient_behind(any_gpu):
    import torch

    weight = nybble.quantize(torch.nn.Parameter(to_torch(hard_matrix(8, 64))), "int8")
    assert not any(array.requires_grad for array in weight._arrays)


def test_offsets_beyond_32_bits(any_gpu):
    import torch

    experts, n, k = 512, 2304, 4096
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    rows = torch.randn(experts + n, k, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    weight = nybble.quantize(rows.as_strided((experts, n, k), (k, k, 1)), "int4")  # expert e begins at row e
    assert weight.nbytes > 2**31
    last = nybble.dequantize(weight)[-1, -8:].cpu().numpy()
    del weight
    torch.cuda.empty_cache()
    np.testing.assert_array_equal(last, nybble.dequantize(nybble.quantize(rows[-9:-1].cpu().numpy(), "int4")))
