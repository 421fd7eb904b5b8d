"""What tests/ops/test_declared.py needs to know of an op."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    arrays: list
    integers: tuple
    expected: np.ndarray
    meaning: Callable = lambda output: output  # the outputs -> what is compared with `expected`
    tolerance: float = 0
    runs_on_gpu: bool = True


def joined(*arrays):
    return np.concatenate([array.astype(np.float64).ravel() for array in arrays])
