"""From NumPy to the arrays of other frameworks, without the adapters under test."""

import numpy as np


def to_torch(array, device="cpu"):
    import torch

    raw = torch.tensor(np.frombuffer(array.tobytes(), np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape).to(device)


class Producer:
    """An array of no known framework."""

    def __init__(self, array, device="cpu"):
        tensor = to_torch(array, device)
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__
