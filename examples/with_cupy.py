"""Capture a low-bit matmul in a CUDA graph, and replay it on new input. This needs a GPU."""

import cupy
import numpy as np

import nybble

rng = np.random.default_rng(0)
matrix = rng.standard_normal((512, 1024), np.float32) / 32
row = rng.standard_normal((1, 1024)).astype(np.float16)

with cupy.cuda.Stream(non_blocking=True) as stream:
    w = nybble.quantize(cupy.asarray(matrix), "nvfp4")
    x = cupy.zeros((1, 1024), cupy.float16)
    y = nybble.linear(x, w)

    stream.begin_capture()
    nybble.linear(x, w, out=y)
    graph = stream.end_capture()

    x.set(row)
    graph.launch()
    result = y.get()

exact = row @ matrix.T
print(f"relative error: {np.linalg.norm(result - exact) / np.linalg.norm(exact):.3f}")
