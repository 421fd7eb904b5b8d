"""RMSNorm, and the residual stream, whose additions are fused into it."""

from dataclasses import dataclass

import numpy as np

from nybble.frameworks import Array
from nybble.layers.parameters import Tensor, Vector
from nybble.layers.ranks import Partial
from nybble.ops.norms import rms_norm, sandwich_norm
from nybble.runtime.arrays import DeviceArray


@dataclass
class Norm:
    """``x / sqrt(mean(x^2) + eps) * (offset + weight) * factor``."""

    weight: Tensor
    eps: float
    offset: float = 0.0
    factor: float = 1.0
    gate_activation: str = "silu"

    def __post_init__(self) -> None:
        weight, offset, factor = self.weight, np.float32(self.offset), np.float32(self.factor)
        self.scales = Vector(lambda read: (read(weight) + offset) * factor)

    def __call__(self, x: Array, gate: Array | None = None, out_dtype: str | None = None) -> Array:
        weight, activation = self.scales.array, self.gate_activation
        return rms_norm(x, weight, eps=self.eps, gate=gate, gate_activation=activation, out_dtype=out_dtype)


class Residual:
    """The residual stream, in float32. A branch is added by the kernel that next reads the stream.

    Some models scale every branch. So that this costs nothing, the stream is kept in units of that `scale`, which only
    the norms' epsilon notices.
    """

    def __init__(self, stream: Array, scale: float, dtype: str, wide_dtype: str) -> None:
        self.stream, self._scale, self._dtype, self._wide_dtype = stream, scale, dtype, wide_dtype
        self._pending: tuple[Array, Norm | None, Vector | None] | None = None

    def add(self, branch: Array, norm: Norm | None = None, factor: Vector | None = None) -> None:
        """The stream becomes ``(stream + norm(branch)) * factor``."""
        self._pending = branch, norm, factor

    def normalized(self, norm: Norm | None) -> Array:
        """Without a norm it is the stream as it is, which may outgrow float16."""
        (branch, post_norm, factor), self._pending = self._pending or (None, None, None), None
        eps = next((each.eps for each in (norm, post_norm) if each), 0) / self._scale**2
        if isinstance(branch, Partial):
            if norm and not (post_norm or factor) and self._dtype == self._wide_dtype:
                return branch.exchange.sum_and_norm(branch.term, self.stream, norm.scales.array, eps)
            branch = branch.exchange.sum(branch.term)
        if norm is None or post_norm or factor:
            return sandwich_norm(
                *(branch, self.stream),
                post_weight=post_norm and post_norm.scales.array,
                scale=factor and factor.array,
                weight=norm and norm.scales.array,
                eps=eps,
                out_dtype=self._dtype if norm else self._wide_dtype,
            )[0]
        if branch is None:
            return rms_norm(self.stream, norm.scales.array, eps=eps, out_dtype=self._dtype)
        return rms_norm(branch, norm.scales.array, eps=eps, residual=self.stream, out_dtype=self._dtype)[0]

    def suspended(self) -> dict[str, Array]:
        """All that one layer hands to the next, for a caller that runs them apart."""
        if self._pending:
            self.normalized(None)
        return {"stream": self.stream}


def repeated(x: Array, streams: int) -> Array:
    """``[T, hidden]`` as a view of ``[T, streams, hidden]``, which is how several residual streams start."""
    shape = len(x), streams, x.shape[1]
    return x[:, None].broadcast_to(shape) if isinstance(x, DeviceArray) else np.broadcast_to(x[:, None], shape)
