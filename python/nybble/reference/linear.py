"""The product with a weight matrix, in float32."""

import numpy as np

from nybble.reference.activations import silu
from nybble.reference.types import Floats


def linear(x: Floats, scale: Floats, matrices: list[Floats], bias: Floats | None, *, swiglu: bool) -> Floats:
    """`x @ concatenate(matrices).T * scale + bias`. With `swiglu`, its first half gates its second."""
    rows = x.reshape(-1, x.shape[-1])
    products = np.concatenate([rows @ matrix.T for matrix in matrices], axis=-1)
    h: Floats = products.reshape(*x.shape[:-1], products.shape[-1]) * scale
    if bias is not None:
        h += bias
    if not swiglu:
        return h
    gate, up = np.split(h, 2, axis=-1)
    return silu(gate) * up
