"""Gives a model's layers their weights on the CPU: float32 arrays, which NumPy multiplies as they are."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from nybble.layers import Architecture, Linear, Tensor, Vector, find
from nybble.loading.values import Advance, Value, read_floats
from nybble.weights import Weight, dequantize


def load_on_host(node: object, arrays: Mapping[str, Value], advance: Advance) -> None:
    """Of a model with its MTP head, or of one of its parts."""

    def read(tensor: Tensor) -> NDArray[np.floating]:
        value = arrays[tensor.name]
        advance()
        return np.asarray(dequantize(value) if isinstance(value, Weight) else value)

    mtp = node.mtp_among(arrays) if isinstance(node, Architecture) else None
    for linear in dict.fromkeys([*find(Linear, node), *find(Linear, mtp)]):
        first = linear.parts[0]
        is_padded = len(linear.parts) > 1 and not linear.gated
        starts = linear.offsets if is_padded else list(accumulate((part.shape[-2] for part in linear.parts), initial=0))
        if len(linear.parts) == 1 and isinstance(arrays[first.name], Weight):
            linear.weights = [read(first)]  # a new array already
            continue
        joined = np.empty((*first.shape[:-2], starts[-1], first.shape[-1]), np.float32)
        for (start, end), part in zip(pairwise(starts), linear.parts, strict=True):
            joined[..., start : start + part.shape[-2], :] = read(part)
            joined[..., start + part.shape[-2] : end, :] = 0
        linear.weights = [joined]
    for vector in dict.fromkeys([*find(Vector, node), *find(Vector, mtp)]):
        vector.array = vector.make(lambda tensor: read_floats(arrays, tensor))
