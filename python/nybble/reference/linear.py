"""The product with a weight matrix, in float32."""

import numpy as np

from nybble.reference.activations import silu
from nybble.reference.types import Floats

_E4M3_MAX = np.float32(448)


def round_to_fp8(x: Floats) -> tuple[Floats, Floats]:
    """E4M3 values, and a scale for each row that puts its largest magnitude at the top of their range."""
    import ml_dtypes

    peak = np.abs(x).max(axis=-1, keepdims=True)
    scale = np.where(peak < 2.0**-100, np.float32(1), peak / _E4M3_MAX)
    return (x * (1 / scale)).astype(ml_dtypes.float8_e4m3fn).astype(np.float32), scale


def linear(x: Floats, matrices: list[Floats], bias: Floats | None, *, swiglu: bool, fp8: bool) -> Floats:
    """`x @ concatenate(matrices).T + bias`. With `swiglu`, its first half gates its second."""
    x, scale = round_to_fp8(x) if fp8 else (x, np.ones(1, np.float32))
    rows = x.reshape(-1, x.shape[-1])
    products = np.concatenate([rows @ matrix.T for matrix in matrices], axis=-1)
    h: Floats = products.reshape(*x.shape[:-1], products.shape[-1]) * scale
    if bias is not None:
        h += bias
    if not swiglu:
        return h
    gate, up = np.split(h, 2, axis=-1)
    return silu(gate) * up
