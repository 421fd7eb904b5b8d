import ml_dtypes
import numpy as np
import pytest
import torch

from nybble import frameworks
from support.errors import refused

VALUES = [[1, 2, 3], [4, 6, 8]]
DTYPES = ["bfloat16", "float16", "float32", "int32", "uint8", "float8_e4m3fn"]


class Foreign:
    """An array of a framework that nybble has never heard of."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


class Legacy(Foreign):
    """The same, from before DLPack 1.0."""

    def __init__(self, tensor):
        super().__init__(tensor)
        self.__dlpack__ = lambda stream=None: tensor.__dlpack__()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wrap", [torch.Tensor.detach, Foreign, Legacy])
def test_host_arrays_are_shared(wrap, dtype):
    tensor = torch.tensor(VALUES).to(getattr(torch, dtype)).T
    x = wrap(tensor)
    array = frameworks.to_numpy(x)
    assert (frameworks.dtype_name(x), frameworks.shape(x), frameworks.cuda_device(x)) == (dtype, (3, 2), None)
    assert array.dtype.name == dtype
    assert array.T.astype(int).tolist() == VALUES
    assert array.ctypes.data == tensor.data_ptr()


@pytest.mark.parametrize("dtype", DTYPES)
def test_like_makes_a_new_tensor(dtype):
    array = np.array(VALUES).astype(getattr(ml_dtypes, dtype, dtype))
    tensor = frameworks.like(array, torch.zeros(1))
    array[:] = 0
    assert tensor.dtype == getattr(torch, dtype)
    assert tensor.float().tolist() == VALUES


@pytest.mark.parametrize("x", [np.zeros(1), [1], 1, Foreign(torch.zeros(1))])
def test_like_is_numpy_for_everything_else(x):
    array = np.array(VALUES)
    result = frameworks.like(array, x)
    assert result.tolist() == VALUES
    assert not np.shares_memory(result, array)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_parameters_that_need_gradients(dtype):
    assert frameworks.to_numpy(torch.nn.Parameter(torch.tensor(VALUES, dtype=dtype))).astype(int).tolist() == VALUES


def test_big_endian_arrays_become_native():
    array = frameworks.to_numpy(np.array(VALUES, ">f4"))
    assert array.dtype == np.float32
    assert array.tolist() == VALUES


def test_other_objects_are_refused():
    with refused("got a list", TypeError):
        frameworks.to_numpy(VALUES)
