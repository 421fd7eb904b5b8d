"""Attention with compressed keys, of which each stands for a group of tokens.

GLM-5.3 scores them to choose the tokens that a query sees. DeepSeek-V4 attends to them, beside a short window.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nybble.frameworks import Array
from nybble.layers.batch import PAGE_TOKENS, Batch, Cache
from nybble.layers.latent import LatentAttention
from nybble.layers.norm import Norm
from nybble.layers.parameters import HeadLinear, Linear, Tensor, Vector
from nybble.layers.ranks import Ranks
from nybble.layers.rotary import Rotary
from nybble.ops.compression import compress_kv
from nybble.ops.indexer import select_keys
from nybble.ops.listed import mla_attention, sparse_attention
from nybble.ops.norms import layer_norm
from nybble.ops.paged import mla_cache_insert


@dataclass
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __post_init__(self) -> None:
        self.vectors = Vector.of(self.weight), Vector.of(self.bias)

    def __call__(self, x: Array) -> Array:
        return layer_norm(x, *(vector.array for vector in self.vectors), eps=self.eps)


@dataclass
class Compressor:
    """Keeps one key for each group of tokens: the mean of theirs, weighted by the softmax of their gates."""

    keys: Tensor
    gates: Tensor
    position_bias: Tensor  # a row for each token of a group
    overlap: bool = False  # as for `compress_kv`
    token_norm: LayerNorm | None = None
    group_norm: Norm | None = None
    rotary: Rotary | None = None  # of adjacent pairs at the end

    def __post_init__(self) -> None:
        self.ratio, self.dim = self.position_bias.shape[0], self.position_bias.shape[1] // (1 + self.overlap)
        self.in_proj, self.bias = Linear(self.keys, self.gates), Vector.of(self.position_bias)
        self.cache = Cache("paged", (self.dim,), ratio=self.ratio)
        self.state = Cache("state", (1 + self.overlap, 3, self.dim))

    def __call__(self, x: Array, batch: Batch) -> Array:
        """The cache, with the groups that these tokens complete."""
        keys, gates = self.in_proj.split(self.in_proj(x, "float32"))
        return compress_kv(
            self.token_norm(keys) if self.token_norm else keys,
            *(batch.caches[self.cache], batch.caches[self.state], batch.pages.table, batch.lengths),
            ratio=self.ratio,
            page_size=PAGE_TOKENS,
            gates=gates,
            position_bias=self.bias.array,
            overlap=self.overlap,
            norm_weight=self.group_norm and self.group_norm.scales.array,
            eps=self.group_norm.eps if self.group_norm else 0,
            rotary=self.rotary and self.rotary.angles.array,
            rotary_scale=self.rotary.scale if self.rotary else 1,
            adjacent_pairs=True,
            offsets=batch.offsets,
            slots=batch.state_slots if batch.snapshots is None else batch.snapshots,
            checkpoints=batch.checkpoints,
        )[1]

    def select(self, q: Array, x: Array, batch: Batch, count: int | None = None, **options: Any) -> Array:
        """The slots of `count` groups, or else of all, as `select_keys` gives them."""
        cached = self(x, batch), batch.pages.table, batch.lengths
        return select_keys(q, *cached, count, offsets=batch.offsets, ratio=self.ratio, page_size=PAGE_TOKENS, **options)


@dataclass
class LightningIndexer:
    """Chooses each query's `groups`, by small heads of its own whose weights depend on the token."""

    compressor: Compressor
    queries: Tensor  # from the attention's low-rank queries
    head_weights: Tensor
    groups: int
    result: str = "groups"  # as for `select_keys`

    def __post_init__(self) -> None:
        self.q_proj, self.weights_proj = Linear(self.queries), Linear(self.head_weights)

    def __call__(self, x: Array, q_latent: Array, batch: Batch) -> Array:
        q = self.q_proj(q_latent).reshape(len(x), -1, self.compressor.dim)
        if rotary := self.compressor.rotary:
            q = _turned(q, rotary.angles, rotary.scale, batch.caches[self.compressor.cache], batch)
        weights = self.weights_proj(x, "float32")
        return self.compressor.select(q, x, batch, self.groups, weights=weights, result=self.result)


@dataclass(kw_only=True)
class IndexedLatentAttention(LatentAttention):
    indexer: LightningIndexer

    def attend(self, q: Array, q_rope: Array | None, x: Array, query_latent: Array, batch: Batch) -> Array:
        latents = batch.caches[self.latents][:, :, None]
        return sparse_attention(q, latents, latents, self.indexer(x, query_latent, batch), scale=self.scale)

    def attended(self, length: int) -> int:
        """How many of so many tokens the last one sees."""
        ratio = self.indexer.compressor.ratio
        return min(length, self.indexer.groups * ratio + length % ratio)

    def shard(self, ranks: Ranks) -> Self | None:
        """Every rank has the whole indexer."""
        return super().shard(ranks)


@dataclass
class CompressedAttention:
    """One head is the key and the value of all. So a result has its keys' rotation, and is turned back by its query's.

    With a `compressor` a query also sees all complete groups of tokens, or those that the `indexer` chooses.
    """

    q_down: Tensor
    q_norm: Norm
    q_up: Tensor
    kv: Tensor
    kv_norm: Norm
    sinks: Tensor
    output_down: Tensor  # the matrices of `groups` runs of heads, one below the other
    output_up: Tensor
    groups: int
    rotary: Rotary  # of adjacent pairs at the end of a head
    window: int | None
    compressor: Compressor | None = None
    indexer: LightningIndexer | None = None

    def __post_init__(self) -> None:
        self.head_dim, frequencies = self.kv.shape[0], self.rotary.frequencies
        down, groups = self.output_down, self.groups
        self.in_proj, self.q_proj = Linear(self.q_down, self.kv), Linear(self.q_up)
        self.group_proj = HeadLinear(lambda read: read(down).reshape(groups, -1, down.shape[1]))
        self.out_proj = Linear(self.output_up)
        self.sink_scores, self.back = Vector.of(self.sinks), Vector(lambda _: -np.array(frequencies, np.float32))
        self.latents = Cache("paged", (self.head_dim,), self.window)

    def __call__(self, x: Array, batch: Batch) -> Array:
        cache, pages = batch.caches[self.latents], batch.pages_of(self.latents)
        q_latent, kv = self.in_proj.split(self.in_proj(x))
        q_latent = self.q_norm(q_latent)
        q, _ = mla_cache_insert(
            self.q_proj(q_latent).reshape(len(x), -1, self.head_dim),
            *(kv, batch.positions, self.rotary.angles.array, pages.slots, cache),
            eps=self.q_norm.eps,
            kv_weight=self.kv_norm.scales.array,
            kv_eps=self.kv_norm.eps,
            rotary_scale=self.rotary.scale,
        )
        y = mla_attention(
            *(q, cache, pages.table, batch.lengths),
            scale=self.head_dim**-0.5,
            offsets=batch.offsets,
            window=self.window,
            sinks=self.sink_scores.array,
            **self._compressed_keys(q, x, q_latent, batch),
        )
        del q
        y = _turned(y, self.back, self.rotary.scale, cache, batch)
        y = self.group_proj(y.reshape(len(x), self.groups, -1))
        return self.out_proj(y.reshape(len(x), -1), batch.wide_dtype)

    def _compressed_keys(self, q: Array, x: Array, q_latent: Array, batch: Batch) -> dict[str, Array]:
        if not self.compressor:
            return {}
        if self.indexer:
            return {"extra_cache": self.compressor(x, batch), "extra_slots": self.indexer(x, q_latent, batch)}
        return {"extra_slots": self.compressor.select(q, x, batch), "extra_cache": batch.caches[self.compressor.cache]}

    def attended(self, length: int) -> int:
        """How many keys the last of so many tokens sees."""
        groups = length // self.compressor.ratio if self.compressor else 0
        return min(length, self.window or length) + min(groups, self.indexer.groups if self.indexer else groups)

    def shard(self, ranks: Ranks) -> Self | None:
        """By the groups of the output projection. Every rank has the keys."""
        if not (own := ranks.share(self.groups)):
            return None
        cut = {name: own.of(getattr(self, name)) for name in ("q_up", "sinks", "output_down")}
        return replace(self, **cut, output_up=own.of(self.output_up, 1), groups=own.size)


def _turned(heads: Array, angles: Vector, scale: float, cache: Array, batch: Batch) -> Array:
    """Only the rotation of `mla_cache_insert`: without slots, nothing goes to the cache."""
    arrays = heads, heads[:, 0], batch.positions, angles.array, batch.pages.slots[:0], cache
    return mla_cache_insert(*arrays, eps=None, rotary_scale=scale)[0]
