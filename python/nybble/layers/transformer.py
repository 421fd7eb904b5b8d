"""A decoder-only language model, from tokens to logits."""

from collections.abc import Container
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from nybble.frameworks import Array
from nybble.layers.batch import Batch, Cache
from nybble.layers.mlp import Experts, Mlp
from nybble.layers.norm import Norm, Residual
from nybble.layers.parameters import Linear, Tensor, Vector
from nybble.layers.rotary import Rotary
from nybble.ops.activations import soft_cap
from nybble.ops.gather import gather_rows

if TYPE_CHECKING:
    from nybble.layers.mtp import Mtp

_Part = TypeVar("_Part")


class Mixer(Protocol):
    """The part of a layer in which tokens meet, such as attention."""

    def __call__(self, x: Array, batch: Batch) -> Array: ...


@dataclass
class Layer:
    """A mixer and an MLP, each with a norm of its input, of its output, or of both."""

    mixer_norm: Norm | None
    mixer: Mixer
    mlp_norm: Norm | None
    mlp: Mlp | Experts
    post_mixer_norm: Norm | None = None
    post_mlp_norm: Norm | None = None

    def __call__(self, residual: Residual, batch: Batch) -> None:
        residual.add(self.mixer(residual.normalized(self.mixer_norm), batch), self.post_mixer_norm)
        residual.add(self.mlp(residual.normalized(self.mlp_norm), batch), self.post_mlp_norm)


@dataclass
class Architecture:
    """A tied head is the same tensor as the embedding."""

    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Tensor
    max_positions: int
    embedding_scale: float = 1.0  # of the row that is looked up, and not of a tied head
    branch_scale: float = 1.0  # of all that is added to the residual stream
    logit_scale: float = 1.0
    logit_cap: float | None = None
    unused: tuple[str, ...] = ()  # the beginnings of the names of tensors that a checkpoint may hold for other purposes
    mtp: "Mtp | None" = None  # it only drafts, so it is none of the model's `parts`
    streams: int = 1  # with more, a subclass has a `residual` of its own
    history: tuple[int, ...] = ()  # what counts as the tokens before a text, if layers need so many earlier ones

    def __post_init__(self) -> None:
        self.embed_tokens = Linear(self.embedding)
        self.lm_head = self.embed_tokens if self.head == self.embedding else Linear(self.head)

    def __call__(self, batch: Batch) -> Array:
        """The float32 logits of the batch's `outputs`."""
        return self.forward(batch)[0]

    def forward(self, batch: Batch) -> tuple[Array, Array]:
        """Those logits, and every token's residual stream before the final norm."""
        residual = self.residual(batch := self.prepared(batch))
        for layer in self.layers:
            layer(residual, batch)
        x = gather_rows(residual.normalized(self.final_norm), batch.outputs, scale=self.logit_scale)
        logits = self.lm_head(x, "float32")
        return soft_cap(logits, self.logit_cap) if self.logit_cap else logits, residual.stream

    def prepared(self, batch: Batch) -> Batch:
        """With whatever else the layers need of the tokens."""
        return batch

    def residual(self, batch: Batch) -> Residual:
        """Before the first layer."""
        return self.resumed(batch, self.embedded(batch, "float32"))

    def resumed(self, batch: Batch, stream: Array, **pending: Array) -> Residual:
        """From the arrays of `Residual.suspended`."""
        return Residual(stream, self.branch_scale, batch.dtype, batch.wide_dtype)

    def embedded(self, batch: Batch, dtype: str) -> Array:
        scale = self.embedding_scale / self.branch_scale
        return gather_rows(self.embed_tokens.weight, batch.tokens, scale=scale, out_dtype=dtype)

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @property
    def tables(self) -> tuple[Tensor, ...]:
        """The matrices in which a step looks up rows."""
        return (self.embedding,)

    @property
    def window(self) -> int | None:
        """The longest of any layer."""
        return max((cache.window for cache in find(Cache, self) if cache.window), default=None)

    @cached_property
    def short_length(self) -> int:
        """With LongRoPE, the length past which a sequence has other frequencies, and so must be read again; or 0."""
        return next((rotary.long.short for rotary in find(Rotary, self) if rotary.long), 0)

    @cached_property
    def parts(self) -> list[object]:
        """Without the model itself: that would be a reference cycle, and keep its weights until the next collection."""
        return [part for item in vars(self).values() if item is not self.mtp for part in _parts(item)]

    @cached_property
    def found(self) -> dict[type, list[Any]]:
        """The results of `find`, which loading asks dozens of times."""
        return {}

    def tensors(self) -> list[Tensor]:
        """Every tensor that the model reads, once each."""
        return list(dict.fromkeys(find(Tensor, self)))

    def mtp_among(self, names: Container[str]) -> "Mtp | None":
        """The MTP head, if these tensors include it. An update need not."""
        return self.mtp if self.mtp and self.mtp.projection.name in names else None


def find(kind: type[_Part], node: object) -> list[_Part]:
    """All parts of some kind within a layer or a model, in order. One that is shared comes several times."""
    if not isinstance(node, Architecture):
        return [part for part in _parts(node) if isinstance(part, kind)]
    parts, found = node.parts, node.found
    if kind not in found:
        found[kind] = [part for part in parts if isinstance(part, kind)]
    return found[kind].copy()


def _parts(node: object) -> list[object]:
    """A dataclass and all that its attributes hold. A tuple of parts stands for its items."""
    found, pending = [], [node]
    while pending:
        if (node := pending.pop()) is None or (kind := type(node)) in (int, float, bool, str):
            continue
        if isinstance(node, tuple):
            if node and (is_dataclass(node[0]) or isinstance(node[0], Vector)):
                pending += reversed(node)
            continue
        found.append(node)
        if kind is not Tensor and hasattr(kind, "__dataclass_fields__"):
            pending += reversed(vars(node).values())
    return found
