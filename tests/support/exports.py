"""Comparing weights by what they store."""

import numpy as np

import nybble
from nybble import frameworks


def plain(value):
    """An entry of an export, in a form that == compares bit for bit."""
    if not frameworks.is_array(value):
        return value
    array = frameworks.to_numpy(value)
    return array.dtype.name, array.shape, array.tobytes()


def stored_bytes(weight, **options):
    return {name: plain(value) for name, value in weight.export(**options).items()}


def assert_values(weight, expected):
    """To the rounding of one float32 product: a global scale may be applied before or after the block's."""
    values = frameworks.to_numpy(nybble.dequantize(weight))
    assert (weight.shape, values.shape, values.dtype) == (expected.shape, expected.shape, np.float32)
    np.testing.assert_allclose(values, expected, rtol=2**-22, atol=0, equal_nan=False)
