"""Each framework behind one interface, so that a test can run in all. None moves its arrays with nybble's help."""

import os
from contextlib import nullcontext
from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from cuda.bindings import driver as cu

import nybble
from nybble.runtime import driver

# Both are read when JAX first makes an array. It would take most of a GPU that other processes need too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 2)

BF16 = np.dtype(ml_dtypes.bfloat16)


def cuda(function, *arguments):
    """Calls the driver."""
    status, *results = function(*arguments)
    assert status == cu.CUresult.CUDA_SUCCESS
    return results[0] if results else None


def normal(*shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def product(x, values):
    return x.astype(np.float64) @ values.astype(np.float64).T


def swiglu(h):
    gate, up = np.split(h, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def gate_rows_first(n):
    """The rows of a weight in the order "interleaved_8" that make up the gate and then up."""
    return np.argsort(np.arange(n) % 16 >= 8, kind="stable")


def error(actual, expected):
    """The relative L2 error, which is NaN if any element is."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


class Framework:
    """`put` copies a NumPy array in, and `get` copies a result out, once it has checked its kind and its place."""

    on_gpu = False

    def weight(self, w):
        return w.to(self.put(np.zeros(1, np.float32)))

    def put_all(self, arrays):
        return [self.put(array) for array in arrays]

    def poisoned(self, *shape, dtype=BF16):
        return self.put(np.full(shape, np.nan, dtype))

    def linear(self, x, w, *arguments, **options):
        return nybble.linear(x, w, *arguments, **options)

    def linear_on(self, stream, *arguments, **options):
        return self.run_on(stream, nybble.linear, *arguments, **options)


class NumPy(Framework):
    def put(self, array):
        return np.array(array, order="C")

    def get(self, x):
        assert type(x) is np.ndarray
        return x.copy()


class Torch(Framework):
    def __init__(self, device):
        self.device, self.on_gpu = device, device == "cuda"

    def put(self, array):
        if array.dtype == BF16:
            return self.put(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(np.array(array, order="C")).to(self.device)

    def get(self, x):
        assert x.device.type == self.device
        if self.on_gpu:
            torch.cuda.synchronize()
        x = x.detach().cpu().clone()
        return x.view(torch.int16).numpy().view(BF16) if x.dtype == torch.bfloat16 else x.numpy()

    def new_stream(self):
        stream = torch.cuda.Stream()
        return stream, stream.cuda_stream

    def run_on(self, stream, op, *arguments, **options):
        with torch.cuda.stream(stream):
            return op(*arguments, **options)

    def capture(self, stream, work):
        graph = torch.cuda.CUDAGraph()
        # By default a capture also forbids other threads to wait for a stream, which JAX's may still be doing.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()

        def replay():
            with torch.cuda.stream(stream):
                graph.replay()

        return replay

    def address(self, x):
        return x.data_ptr()

    def bytes_in_use(self):
        return torch.cuda.memory_allocated()


class Foreign:
    """An array of a framework that nybble has never heard of."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


class DLPack(Framework):
    """On the host, results for such arrays are NumPy's."""

    def put(self, array):
        return Foreign(Torch("cpu").put(array))

    def get(self, x):
        return Torch("cpu").get(x.tensor) if isinstance(x, Foreign) else NumPy().get(x)


class Jax(Framework):
    def __init__(self, platform):
        self.devices, self.on_gpu = jax.devices(platform), platform == "gpu"

    def put(self, array):
        return jax.device_put(np.array(array, order="C"), self.devices[0])

    def get(self, x):
        assert x.devices() <= set(self.devices)
        return np.array(x)


class CuPy(Framework):
    on_gpu = True

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")

    def put(self, array):
        x = self.cupy.asarray(np.array(array, order="C"))
        cuda(cu.cuCtxSynchronize)
        return x

    def get(self, x):
        assert type(x) is self.cupy.ndarray
        cuda(cu.cuCtxSynchronize)
        return x.get()

    def new_stream(self):
        stream = self.cupy.cuda.Stream(non_blocking=True)
        return stream, stream.ptr

    def run_on(self, stream, op, *arguments, **options):
        with stream:
            return op(*arguments, **options)

    def capture(self, stream, work):
        with stream:
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        return partial(graph.launch, stream)

    def address(self, x):
        return x.data.ptr

    def bytes_in_use(self):
        return self.cupy.get_default_memory_pool().used_bytes()


class CudaPython(Framework):
    """Typed views of bare buffers."""

    on_gpu = True

    def __init__(self):
        self.View = pytest.importorskip("cuda.core.utils").StridedMemoryView
        self.device = pytest.importorskip("cuda.core").Device(0)
        self.device.set_current()
        self.stream = self.device.create_stream()

    def put(self, array):
        array = np.array(array, order="C")
        buffer = self.device.allocate(max(array.nbytes, 1), stream=self.stream)
        self.stream.sync()
        if array.nbytes:
            cuda(cu.cuMemcpyHtoD, int(buffer.handle), array.ctypes.data, array.nbytes)
        cuda(cu.cuCtxSynchronize)
        return self.View.from_buffer(buffer, array.shape, dtype=array.dtype)

    def get(self, x):
        array = np.empty(x.shape, x.dtype)
        cuda(cu.cuCtxSynchronize)
        if array.nbytes:
            cuda(cu.cuMemcpyDtoH, array.ctypes.data, self.address(x), array.nbytes)
        return array

    def linear(self, x, w, *arguments, **options):
        y = self.linear_on(self.stream, x, w, *arguments, **options)
        self.stream.sync()
        return y

    def new_stream(self):
        stream = self.device.create_stream()
        return stream, int(stream.handle)

    def run_on(self, stream, op, *arguments, **options):
        return op(*arguments, stream=stream, **options)

    def capture(self, stream, work):
        handle = int(stream.handle)
        cuda(cu.cuStreamBeginCapture, handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            work()
        finally:
            graph = cuda(cu.cuStreamEndCapture, handle)
        return partial(cuda, cu.cuGraphLaunch, cuda(cu.cuGraphInstantiate, graph, 0), handle)

    def address(self, x):
        return (x if isinstance(x, self.View) else self.View.from_dlpack(x, stream_ptr=-1)).ptr

    def bytes_in_use(self):
        pool = cuda(cu.cuDeviceGetMemPool, cuda(cu.cuDeviceGet, 0))
        return int(cuda(cu.cuMemPoolGetAttribute, pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT))


_ON_HOST = {"numpy": NumPy, "torch": partial(Torch, "cpu"), "jax": partial(Jax, "cpu"), "dlpack": DLPack}
_ON_GPU = {
    "torch-gpu": partial(Torch, "cuda"),
    "cupy": CuPy,
    "jax-gpu": partial(Jax, "gpu"),
    "cuda-python": CudaPython,
}

ALL = [*_ON_HOST, *_ON_GPU]
GPU = list(_ON_GPU)
TORCH, JAX = ["torch", "torch-gpu"], ["jax", "jax-gpu"]
WRITABLE = [name for name in ALL if name not in JAX]
SLICEABLE = ["numpy", *TORCH, "cupy"]
STREAMED = ["torch-gpu", "cupy", "cuda-python"]


def in_each(names):
    """Gives a test the `framework` of each name in turn."""
    marks = [pytest.mark.gpu, pytest.mark.timeout(120)]
    params = [pytest.param(name, marks=marks if name in _ON_GPU else ()) for name in names]
    return pytest.mark.parametrize("framework", params, indirect=True)


@pytest.fixture
def framework(request):
    if request.param in _ON_HOST:
        yield _ON_HOST[request.param]()
        return
    lacking = pytest.fail if request.config.getoption("--require-gpu") else pytest.skip
    try:
        device = driver.Device.get(0)
    except RuntimeError as cause:
        lacking(str(cause))
    if request.param == "torch-gpu" and not torch.cuda.is_available():
        lacking("this torch has no CUDA")
    if request.param == "jax-gpu" and jax.default_backend() != "gpu":
        lacking("this JAX has no CUDA")
    try:
        chosen = _ON_GPU[request.param]()
    except pytest.skip.Exception as cause:
        lacking(str(cause))
    # Only the driver calls of the tests themselves need a context.
    with device.current() if request.param in STREAMED else nullcontext():
        yield chosen
