"""Multiplication by a weight matrix, in float32."""

import numpy as np

from nybble.reference.types import Floats


def linear(x: Floats, scale: Floats | None, matrices: list[Floats], bias: Floats | None) -> Floats:
    """`x @ concatenate(matrices).T * scale + bias`."""
    rows = x.reshape(-1, x.shape[-1])
    products = rows @ matrices[0].T if len(matrices) == 1 else np.hstack([rows @ matrix.T for matrix in matrices])
    h: Floats = products.reshape(*x.shape[:-1], products.shape[-1])
    if scale is not None:
        h *= scale
    if bias is not None:
        h += bias
    return h
