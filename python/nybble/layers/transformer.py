"""A decoder-only language model, from tokens to logits."""

from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import TypeVar

from nybble.frameworks import Array
from nybble.layers.attention import Attention
from nybble.layers.batch import Batch
from nybble.layers.delta_net import DeltaNet
from nybble.layers.mlp import Experts, Mlp
from nybble.layers.norm import Norm, Residual
from nybble.layers.parameters import Linear, Tensor
from nybble.ops.gather import gather_rows

_Part = TypeVar("_Part")


@dataclass
class Layer:
    mixer_norm: Norm
    mixer: Attention | DeltaNet
    mlp_norm: Norm
    mlp: Mlp | Experts

    def __call__(self, residual: Residual, batch: Batch) -> None:
        residual.add(self.mixer(residual.normalized(self.mixer_norm), batch))
        residual.add(self.mlp(residual.normalized(self.mlp_norm), batch))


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

    def __post_init__(self) -> None:
        self.embed_tokens = Linear(self.embedding)
        self.lm_head = self.embed_tokens if self.head == self.embedding else Linear(self.head)

    def __call__(self, batch: Batch) -> Array:
        """The float32 logits of the batch's `outputs`."""
        scale = self.embedding_scale / self.branch_scale
        residual = Residual(
            gather_rows(self.embed_tokens.weight, batch.tokens, scale=scale), self.branch_scale, batch.dtype
        )
        for layer in self.layers:
            layer(residual, batch)
        x = gather_rows(residual.normalized(self.final_norm), batch.outputs, scale=self.logit_scale)
        return self.lm_head(x, "float32")

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @cached_property
    def parts(self) -> list[object]:
        """Without the model itself: that would be a reference cycle, and keep its weights until the next collection."""
        return _parts(self)[1:]

    def tensors(self) -> list[Tensor]:
        """Every tensor that the model reads, once each."""
        return list(dict.fromkeys(find(Tensor, self)))


def find(kind: type[_Part], node: object) -> list[_Part]:
    """All parts of some kind within a layer or a model, in order. One that is shared comes several times."""
    return [part for part in (node.parts if isinstance(node, Architecture) else _parts(node)) if isinstance(part, kind)]


def _parts(node: object) -> list[object]:
    """A dataclass and all that its attributes hold. A tuple of layers or tensors stands for its items."""
    if isinstance(node, tuple):
        return [part for item in node for part in _parts(item)] if node and is_dataclass(node[0]) else []
    if isinstance(node, Tensor) or not hasattr(node, "__dataclass_fields__"):
        return [node]
    return [node, *(part for item in vars(node).values() if not isinstance(item, int | float) for part in _parts(item))]
