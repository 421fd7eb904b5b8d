"""Calibration's ops, with what float64 and plain loops make of them."""

import ml_dtypes
import numpy as np
import torch

from nybble.dispatch.options import float_bits
from nybble.ops.calibration import FORMATS
from support.cases import Case
from support.frameworks import normal

LEVELS = {
    "int4": np.arange(-8.0, 8),
    "int8": np.arange(-128.0, 128),
    **dict.fromkeys(("nvfp4", "mxfp4"), np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)),
    **dict.fromkeys(("mxfp8", "fp8"), np.uint8(np.r_[:0x7F, 0x80:0xFF]).view(ml_dtypes.float8_e4m3fn).astype(float)),
}


def floats(*shape, seed=0):
    return normal(*shape, seed=seed, dtype=np.float32)


def nearest(format, x):
    return LEVELS[format][np.abs(x[..., None] - LEVELS[format]).argmin(-1)]


def positive_definite(size):
    x = floats(2 * size, size, seed=5).astype(float) @ (np.eye(size) + 0.3)
    return x.T @ x / len(x) + 0.1 * np.eye(size)


def elementwise(operation=1, rows=5, columns=24):
    a, b = normal(rows, columns), floats(rows, columns, seed=1)
    expected = (np.add, np.subtract, np.multiply, np.divide)[operation](a.astype(float), b)
    return Case([a, b], (operation, 2), expected, tolerance=1e-7)


def matmul(rows=5, depth=40, columns=24):
    a, b = normal(rows, depth), floats(depth, columns, seed=1)
    return Case([a, b], (), a.astype(float) @ b, tolerance=2e-6)


def cholesky(size=24):
    h = np.float32(positive_definite(size))
    return Case([h], (), torch.linalg.cholesky(torch.tensor(h).double()).numpy(), tolerance=2e-5)


def cholesky_solve(size=24, columns=5):
    b, factor = floats(size, columns), np.float32(np.linalg.cholesky(positive_definite(size)))
    return Case([b, factor], (), np.linalg.solve(factor.astype(float) @ factor.T, b), tolerance=2e-5)


def search_scales():
    """MXFP4 has two candidates: the least power of two that clips nothing, and half of it."""
    weights, importance = floats(64, 24), np.exp(2 * floats(64, 1, seed=1))
    groups = weights.astype(float).reshape(2, 32, 24)
    scales = 2 ** np.ceil(np.log2(np.abs(groups).max(1, keepdims=True) / 6)) / np.reshape([1, 2], (2, 1, 1, 1))
    errors = (np.square(nearest("mxfp4", groups / scales) * scales - groups) * importance.reshape(2, 32, 1)).sum(2)
    return Case([weights, importance], (FORMATS.index("mxfp4"), 32), np.choose(errors.argmin(0), scales[:, :, 0]))


def round_columns(format="int4", size=24, columns=5):
    """Algorithm 1 of GPTQ's paper, from the last input to the first."""
    weights, factor = floats(size, columns), np.float32(np.linalg.cholesky(positive_definite(size)))
    scales = np.float32(np.exp(floats(size, columns, seed=1) / 4) * 3 / LEVELS[format].max())
    upper = np.linalg.cholesky(np.linalg.inv(factor.astype(float) @ factor.T)[::-1, ::-1]).T
    w, levels = weights[::-1].astype(float), []
    for j, scale in enumerate(scales[::-1]):
        levels.append(nearest(format, w[j] / scale))
        w[j:] -= np.outer(upper[j, j:], (w[j] - levels[-1] * scale) / upper[j, j])
    return Case([weights, scales, factor], (FORMATS.index(format), 1), np.array(levels[::-1]))


def expert_glu(rows=5, columns=24):
    """gpt-oss's."""
    gate, up, *biases = (floats(count, columns, seed=i) for i, count in enumerate((rows, rows, 3, 3)))
    experts = np.arange(rows, dtype=np.int32) % 3
    g, u = (x.astype(float) + bias[experts] for x, bias in zip((gate, up), biases, strict=True))
    expected = g.clip(None, 1) / (1 + np.exp(-1.702 * g.clip(None, 1))) * (u.clip(-1, 1) + 1)
    return Case([gate, up, experts, *biases], (2, float_bits(1.0), 1), expected, tolerance=2e-6)


CASES = {
    case.__name__: case
    for case in (elementwise, matmul, cholesky, cholesky_solve, search_scales, round_columns, expert_glu)
}
