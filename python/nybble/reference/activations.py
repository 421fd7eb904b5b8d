"""Elementwise functions, in forms that do not overflow."""

import numpy as np

from nybble.reference.types import Floats


def sigmoid(x: Floats) -> Floats:
    small = np.exp(-np.abs(x))
    y: Floats = np.where(x < 0, small, 1) / (1 + small)
    return y


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def softplus(x: Floats) -> Floats:
    y: Floats = np.logaddexp(x, 0)
    return y
