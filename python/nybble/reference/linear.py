"""The product with a weight matrix, in float32."""

import numpy as np

from nybble.reference.activations import silu
from nybble.reference.rounding import round_input
from nybble.reference.types import Floats


def linear(x: Floats, matrices: list[Floats], bias: Floats | None, *, swiglu: bool, fp8: bool) -> Floats:
    """`x @ concatenate(matrices).T + bias`. With `swiglu`, its first half gates its second."""
    x, scale = round_input(x, "fp8" if fp8 else None)
    rows = x.reshape(-1, x.shape[-1])
    products = np.concatenate([rows @ matrix.T for matrix in matrices], axis=-1)
    h: Floats = products.reshape(*x.shape[:-1], products.shape[-1]) * scale
    if bias is not None:
        h += bias
    if not swiglu:
        return h
    gate, up = np.split(h, 2, axis=-1)
    return silu(gate) * up
