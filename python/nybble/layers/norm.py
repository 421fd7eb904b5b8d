"""RMSNorm, and the residual stream, whose additions are fused into it."""

from dataclasses import dataclass

import numpy as np

from nybble.frameworks import Array
from nybble.layers.parameters import Tensor, Vector
from nybble.ops.norms import rms_norm


@dataclass
class Norm:
    """``x / sqrt(mean(x^2) + eps) * (offset + weight)``."""

    weight: Tensor
    eps: float
    offset: float = 0.0

    def __post_init__(self) -> None:
        weight, offset = self.weight, np.float32(self.offset)
        self.scales = Vector(lambda read: read(weight) + offset)

    def __call__(self, x: Array, gate: Array | None = None) -> Array:
        return rms_norm(x, self.scales.array, eps=self.eps, gate=gate)


class Residual:
    """The residual stream, in float32. A branch is added by the kernel of the norm that follows it.

    Some models scale every branch. So that this costs nothing, the stream is kept in units of that `scale`, which only
    the norms' epsilon notices.
    """

    def __init__(self, stream: Array, scale: float, dtype: str) -> None:
        self._stream, self._scale, self._dtype = stream, scale, dtype
        self._branch: Array | None = None

    def add(self, branch: Array) -> None:
        self._branch = branch

    def normalized(self, norm: Norm) -> Array:
        branch, self._branch, eps = self._branch, None, norm.eps / self._scale**2
        if branch is None:
            return rms_norm(self._stream, norm.scales.array, eps=eps, out_dtype=self._dtype)
        return rms_norm(branch, norm.scales.array, eps=eps, residual=self._stream, out_dtype=self._dtype)[0]
