"""A low-bit matmul on bare buffers, with no array framework. This needs a GPU, and the cuda-core package."""

import numpy as np
from cuda.bindings import driver
from cuda.core import Device
from cuda.core.utils import StridedMemoryView

import nybble

rng = np.random.default_rng(0)
matrix = rng.standard_normal((512, 1024), np.float32) / 32
rows = rng.standard_normal((4, 1024)).astype(np.float16)
result = np.zeros((4, 512), np.float32)

device = Device(0)
device.set_current()
stream = device.create_stream()
x, y = (
    StridedMemoryView.from_buffer(device.allocate(array.nbytes, stream=stream), array.shape, dtype=array.dtype)
    for array in (rows, result)
)
w = nybble.quantize(matrix, "nvfp4").to(x)

driver.cuMemcpyHtoDAsync(x.ptr, rows.ctypes.data, rows.nbytes, stream.handle)
nybble.linear(x, w, out=y, stream=stream)
driver.cuMemcpyDtoHAsync(result.ctypes.data, y.ptr, result.nbytes, stream.handle)
stream.sync()

exact = rows @ matrix.T
print(nybble.device_info().name)
print(f"relative error: {np.linalg.norm(result - exact) / np.linalg.norm(exact):.3f}")
