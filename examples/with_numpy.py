"""Quantize a matrix, multiply by it, and see what the rounding costs. This runs on the CPU."""

import numpy as np

import nybble

rng = np.random.default_rng(0)
matrix = rng.standard_normal((512, 1024), np.float32) / 32
x = rng.standard_normal((4, 1024), np.float32)

w = nybble.quantize(matrix, "nvfp4")
y = nybble.linear(x, w)

exact = x @ matrix.T
print(f"{w} takes {8 * w.nbytes / matrix.size:.1f} bits per value")
print(f"relative error: {np.linalg.norm(y - exact) / np.linalg.norm(exact):.3f}")
