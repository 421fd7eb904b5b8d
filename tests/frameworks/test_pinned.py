import gc
import os
import weakref
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import nybble
from nybble import _core
from nybble.runtime import driver
from support.errors import refused
from support.frameworks import BF16, cuda, in_each, normal


@pytest.mark.parametrize("device", ["auto", "cpu"])
@pytest.mark.parametrize("shape", [(), 5, (2, 3), [4, 0]])
@pytest.mark.parametrize(
    ("dtype", "expected"), [("i4", np.int32), (bool, bool), *((name, BF16) for name in ("bfloat16", torch.bfloat16))]
)
def test_pinned_array_is_zeros(shape, dtype, expected, device):
    array = nybble.pinned_array(shape, dtype, device=device)
    assert (type(array), array.flags.writeable, array.flags.c_contiguous) == (np.ndarray, True, True)
    assert_array_equal(array, np.zeros(shape, expected), strict=True)


def test_bad_input():
    for shape, kind in ((-1, ValueError), ((2**40, 2**40, 0), ValueError), (1.5, TypeError), (None, TypeError)):
        with refused("shape is", kind):
            nybble.pinned_array(shape, jnp.bfloat16)
    for dtype in (object, None, "text", "U3", "i4,,", ">i4", np.complex64):
        with refused("dtype is", TypeError):
            nybble.pinned_array(1, dtype)
    with refused("device is 'gpu'"):
        nybble.pinned_array(1, "int32", device="gpu")
    with refused("array: got a list", TypeError):
        nybble.device_view([1])
    with refused("runs backwards"):
        nybble.device_view(np.zeros(4)[::-1])


def test_without_a_gpu_only_auto_gives_ordinary_memory(monkeypatch):
    monkeypatch.setattr(driver, "_obstacle", lambda: "no GPU is visible")
    array = nybble.pinned_array(4, "int32")
    with refused("no GPU is visible", RuntimeError):
        nybble.device_view(array)
    with refused("no GPU is visible", RuntimeError):
        nybble.pinned_array(4, "int32", device="cuda")


@pytest.fixture
def pinned(monkeypatch):
    """A driver that pins ordinary memory for cuda:1. Gives the allocations that are not yet freed."""
    live = {}

    def allocate(nbytes):
        memory = np.full(nbytes, 0xFF, np.uint8)
        live[address := memory.ctypes.data] = memory
        return driver.Buffer(address, nbytes, lambda: live.pop(address))

    def locate(address):
        return (1, address) if any(0 <= address - start < len(memory) for start, memory in live.items()) else None

    monkeypatch.setattr(driver.Device, "get", lambda index: SimpleNamespace(allocate_shared=allocate))
    monkeypatch.setattr(driver, "locate_pinned", locate)
    return live


@pytest.mark.parametrize("shape", [(4, 6), (0, 6)])
def test_an_exported_view_keeps_its_memory(pinned, shape):
    array = nybble.pinned_array(shape, "bfloat16", device="cuda:1")[:, ::2]
    assert not array.any()
    view, address = nybble.device_view(array), array.ctypes.data
    assert view.__dlpack_device__() == (2, 1)
    exported = _core.View(view.__dlpack__())
    del array, view
    gc.collect()
    assert (exported.address, exported.shape, exported.dtype) == (address, (shape[0], 3), "bfloat16")
    assert exported.strides == (6, 2) or not shape[0]
    assert len(pinned) == 1
    del exported
    assert not pinned


def test_memory_that_is_not_all_pinned_is_refused(pinned):
    longer = np.lib.stride_tricks.as_strided(nybble.pinned_array(4, "int32", device="cuda"), (5,))
    for array in (np.zeros(4), longer):
        with refused("in ordinary memory"):
            nybble.device_view(array)


def test_the_child_of_a_fork_frees_nothing(pinned, monkeypatch):
    array = nybble.pinned_array(4, "int32", device="cuda")
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        del array
    assert len(pinned) == 1


def imported(framework, array):
    return getattr(framework, "cupy", torch).from_dlpack(nybble.device_view(array))


@in_each(["torch-gpu", "cupy"])
def test_a_gpu_reads_and_writes_in_place(framework):
    array, values = nybble.pinned_array((4, 6), "float32"), normal(4, 6, dtype=np.float32)
    kind = cuda(cu.cuPointerGetAttribute, cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, array.ctypes.data)
    assert kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST
    x = imported(framework, array[1:, ::2])
    array[:] = values
    x *= 2
    values[1:, ::2] *= 2
    assert_array_equal(framework.get(x + 0), values[1:, ::2])
    assert_array_equal(array, values)

    owner = weakref.ref(array.base)
    del array
    gc.collect()
    assert owner() is not None
    assert_array_equal(framework.get(x + 0), values[1:, ::2])
    del x
    gc.collect()
    assert owner() is None


@in_each(["torch-gpu", "cupy"])
def test_empty_arrays_on_a_gpu(framework):
    for array in (nybble.pinned_array((0, 3), "int32"), np.empty((0, 3), np.int32)):
        assert framework.get(imported(framework, array)).shape == (0, 3)


@in_each(["torch-gpu"])
def test_whose_memory_can_be_viewed(framework):
    tensor = torch.arange(6, dtype=torch.bfloat16).pin_memory()
    assert imported(framework, tensor).sum().item() == 15
    with refused("in ordinary memory"):
        nybble.device_view(np.zeros(4))
    with refused("is on cuda:0"):
        nybble.device_view(tensor.cuda())
