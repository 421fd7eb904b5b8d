"""What Gemma 4 adds to a transformer: shared keys and values, embeddings for each layer, and experts beside the MLP."""

from dataclasses import dataclass, field, replace
from typing import Self

from nybble.frameworks import Array
from nybble.layers.attention import Attention
from nybble.layers.batch import Batch, Cache
from nybble.layers.mlp import Experts
from nybble.layers.norm import Norm, Residual
from nybble.layers.parameters import Linear, Tensor, Vector
from nybble.layers.ranks import Ranks
from nybble.layers.transformer import Architecture, Layer
from nybble.ops.activations import geglu
from nybble.ops.gather import gather_rows
from nybble.ops.norms import rms_norm, sandwich_norm


@dataclass
class Gemma4Attention(Attention):
    """Values are normalized, and without a matrix of their own they are the raw keys.

    A layer that is given another's caches makes only queries.
    """

    shared: tuple[Cache, Cache] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.keys, self.values = self.shared or (self.keys, self.values)

    def __call__(self, x: Array, batch: Batch) -> Array:
        projected = self.in_proj.split(self.in_proj(x, batch.dtype, self.in_bias))
        q, *kv = (each.reshape(len(x), -1, self.head_dim) for each in projected)
        if self.shared:
            return self.attend(self.rotate(q, q[:, : self.kv_heads], q[:, : self.kv_heads], batch, stores=False), batch)
        assert self.key_norm
        return self.attend(self.rotate(q, kv[0], rms_norm(kv[-1], eps=self.key_norm.eps), batch), batch)

    def shard(self, ranks: Ranks) -> Self | None:
        if (own := super().shard(ranks)) and own.shared:
            own.shared = own.keys, own.values
        return own


@dataclass
class SideExperts:
    """They read the stream through norms of their own, and the MLP's result joins theirs."""

    router_norm: Norm
    input_norm: Norm
    experts: Experts
    output_norm: Norm
    dense_norm: Norm

    def __call__(self, dense: Array, residual: Residual, batch: Batch) -> Array:
        routed = self.experts(residual.normalized(self.input_norm), batch, residual.normalized(self.router_norm))
        total, norm = self.dense_norm(dense, out_dtype="float32"), self.output_norm
        return sandwich_norm(routed, total, post_weight=norm.scales.array, eps=norm.eps)[0]


@dataclass
class LayerInput:
    """A third branch, which is the layer's own embedding of the token, gated by the stream."""

    index: int
    gate: Tensor
    output: Tensor
    norm: Norm

    def __post_init__(self) -> None:
        self.in_proj, self.out_proj = Linear(self.gate), Linear(self.output)

    def __call__(self, x: Array, batch: Batch) -> Array:
        assert batch.layer_inputs is not None
        return self.out_proj(geglu(self.in_proj(x), batch.layer_inputs[:, self.index]))


@dataclass(kw_only=True)
class Gemma4Layer(Layer):
    scalar: Tensor  # multiplies the whole stream in the end
    side: SideExperts | None
    own_input: LayerInput | None

    def __post_init__(self) -> None:
        self.factor = Vector.of(self.scalar)

    def __call__(self, residual: Residual, batch: Batch) -> None:
        residual.add(self.mixer(residual.normalized(self.mixer_norm), batch), self.post_mixer_norm)
        branch, norm = self.mlp(residual.normalized(self.mlp_norm), batch), self.post_mlp_norm
        if self.side:
            branch = self.side(branch, residual, batch)
        if self.own_input:
            residual.add(branch, norm)
            branch, norm = self.own_input(residual.normalized(None), batch), self.own_input.norm
        residual.add(branch, norm, self.factor)


@dataclass(kw_only=True)
class WithLayerInputs(Architecture):
    """Each layer's input is the sum of a row of `table` and a normalized `projection` of the embedding, over sqrt 2."""

    table: Tensor
    projection: Tensor
    projection_norm: Norm  # its epsilon is for a projection that has been divided by the root of the hidden size

    def __post_init__(self) -> None:
        super().__post_init__()
        self.embed_layers, self.project = Linear(self.table), Linear(self.projection)

    def prepared(self, batch: Batch) -> Batch:
        norm, (width,) = self.projection_norm, self.projection_norm.weight.shape
        rows = gather_rows(self.embed_layers.weight, batch.tokens, scale=width**0.5 * norm.factor)
        projected = self.project(self.embedded(batch, batch.wide_dtype))
        inputs, _ = sandwich_norm(
            *(each.reshape(len(rows), -1, width) for each in (projected, rows)),
            post_weight=norm.scales.array,
            eps=norm.eps * self.hidden_size,
        )
        return replace(batch, layer_inputs=inputs)

    @property
    def tables(self) -> tuple[Tensor, ...]:
        return self.embedding, self.table
