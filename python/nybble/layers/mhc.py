"""Manifold-constrained hyper-connections (mHC): several residual streams, mixed around each block."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.frameworks import Array
from nybble.layers.batch import Batch
from nybble.layers.norm import Norm, Residual, repeated
from nybble.layers.parameters import Read, Tensor, Vector
from nybble.layers.transformer import Architecture
from nybble.ops.hyper import mhc


@dataclass(kw_only=True)
class Connection(Norm):
    """Mixes the streams into the input of a block, which it then normalizes.

    The one after the last block has only the rows of `mixing` that weigh the streams. Without any it takes their mean.
    """

    mixing: tuple[Tensor, ...]  # the weight, base and scale of `mhc`
    streams: int
    iterations: int
    sinkhorn_eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        n, mixing = self.streams, self.mixing
        shapes = (n * (n + 2), n * self.weight.shape[0]), (n * (n + 2),), (3,)

        def padded(i: int) -> Vector:
            def make(read: Read) -> NDArray[np.float32]:
                values = np.zeros(shapes[i], np.float32)
                if mixing:
                    values[: mixing[i].shape[0]] = read(mixing[i])
                elif i == 1:
                    values[:n] = -np.log(n - 1) if n > 1 else np.inf  # whose sigmoid is 1 / n
                return values

            return Vector(make)

        self.vectors = tuple(map(padded, range(3)))


class Streams(Residual):
    """``[T, streams, hidden]``. A branch is added by the connection that next reads the streams."""

    def __init__(self, stream: Array, dtype: str, block: dict[str, Any]) -> None:
        self.stream, self._dtype, self._block = stream, dtype, block

    def add(self, branch: Array, norm: Norm | None = None, factor: Vector | None = None) -> None:
        self._block["y"] = branch

    def normalized(self, norm: Norm | None) -> Array:
        assert isinstance(norm, Connection)
        x, post, comb, self.stream = mhc(
            *(self.stream, *(vector.array for vector in norm.vectors), norm.scales.array),
            **self._block,
            iterations=norm.iterations,
            sinkhorn_eps=norm.sinkhorn_eps,
            rms_eps=norm.eps,
            norm_eps=norm.eps,
            out_dtype=self._dtype,
        )
        self._block = {"post": post, "comb": comb}
        return x

    def suspended(self) -> dict[str, Array]:
        return {"stream": self.stream, **self._block}


@dataclass
class WithMhc(Architecture):
    """All of its norms of the residual are `Connection`s."""

    def residual(self, batch: Batch) -> Residual:
        return self.resumed(batch, repeated(self.embedded(batch, batch.wide_dtype), self.streams))

    def resumed(self, batch: Batch, stream: Array, **pending: Array) -> Residual:
        return Streams(stream, batch.dtype, pending)
