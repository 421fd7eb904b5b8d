"""NumPy's dtypes by name, including the small floats of ml_dtypes."""

import functools
from typing import Any

import numpy as np


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds to spell it


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    import ml_dtypes

    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise TypeError(f"nybble takes no arrays of {name}; view packed data as uint8") from None
