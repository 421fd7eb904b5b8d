"""Gated hyper-connections: several residual streams, of which a learned mix takes the place of each norm."""

from dataclasses import dataclass

from nybble.collectives import Communicator
from nybble.frameworks import Array
from nybble.layers.batch import Batch
from nybble.layers.norm import Norm, Residual, repeated
from nybble.layers.parameters import Linear, Tensor, Vector
from nybble.layers.ranks import Partial
from nybble.layers.transformer import Architecture
from nybble.ops.hyper import hyper_mix
from nybble.ops.norms import sandwich_norm


@dataclass(kw_only=True)
class GatedMix(Norm):
    """The weight spans all streams, and `hyper_mix` itself adds one to it."""

    down: Tensor  # of whole tiles of rows
    up: Tensor
    inject: Tensor | None  # how much of the block's result each stream takes; the last mix has no block

    def __post_init__(self) -> None:
        super().__post_init__()
        self.in_proj, self.out_proj = Linear(*filter(None, (self.down, self.inject))), Linear(self.up)

    def mix(
        self, streams: Array, y: Array | None, logits: Array | None, sum_over: Communicator | None = None
    ) -> tuple[Array, Array | None, Array]:
        weights = self.in_proj.unpadded().weight, self.out_proj.weight
        return hyper_mix(streams, self.scales.array, *weights, y=y, logits=logits, eps=self.eps, sum_over=sum_over)


class GatedStreams(Residual):
    """``[T, streams, hidden]`` in the dtype of the activations. The next op to read them adds the last branch."""

    def __init__(self, streams: Array, batch: Batch, y: Array | None = None, logits: Array | None = None) -> None:
        super().__init__(streams, 1.0, batch.dtype, batch.wide_dtype)
        self._y, self._logits = y, logits

    def add(self, branch: Array, norm: Norm | None = None, factor: Vector | None = None) -> None:
        self._y = branch

    def take_branch(self) -> tuple[Array | None, Array | None]:
        """The last block's result and its logits, for the op that adds them."""
        y, logits, self._y, self._logits = self._y, self._logits, None, None
        y = y.exchange.sum(y.term) if isinstance(y, Partial) else y
        is_narrowed = y is not None and y.dtype != self.stream.dtype  # where the tensor cores take no bfloat16
        return sandwich_norm(None, y, out_dtype=self._dtype)[0] if is_narrowed else y, logits

    def normalized(self, norm: Norm | None) -> Array:
        assert isinstance(norm, GatedMix)
        y, ranks = self._y, None
        if (
            isinstance(y, Partial)
            and y.term.dtype == self.stream.dtype
            and (ranks := y.exchange.fused_with(self.stream))
        ):
            self._y = y.term
        x, self._logits, self.stream = norm.mix(self.stream, *self.take_branch(), ranks)
        return x

    def suspended(self) -> dict[str, Array]:
        return {"stream": self.stream} | ({} if self._y is None else {"y": self._y, "logits": self._logits})


def as_rows(streams: Array) -> Array:
    """As an MTP head takes them: float32 ``[T, streams * hidden]``."""
    return sandwich_norm(None, streams, out_dtype="float32")[0].reshape(len(streams), -1)


@dataclass
class WithGatedStreams(Architecture):
    def __post_init__(self) -> None:
        super().__post_init__()
        assert isinstance(self.final_norm, GatedMix)
        self.final_down, self.final_up = self.final_norm.in_proj, self.final_norm.out_proj  # for loading to find

    def forward(self, batch: Batch) -> tuple[Array, Array]:
        logits, streams = super().forward(batch)
        return logits, as_rows(streams) if self.mtp else streams

    def residual(self, batch: Batch) -> Residual:
        return self.resumed(batch, repeated(self.embedded(batch, batch.dtype), self.streams))

    def resumed(self, batch: Batch, stream: Array, **pending: Array) -> Residual:
        return GatedStreams(stream, batch, **pending)
