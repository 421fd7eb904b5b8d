"""Normalization over the last axis."""

import numpy as np

from nybble.reference.types import Floats


def rms_norm(x: Floats, weight: Floats | None = None, *, eps: float, offset: float = 0.0) -> Floats:
    y: Floats = np.divide(x, np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + eps))
    if weight is not None:
        y *= offset + weight if offset else weight
    return y


def l2_norm(x: Floats, *, eps: float = 1e-6) -> Floats:
    y: Floats = np.divide(x, np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + eps))
    return y
