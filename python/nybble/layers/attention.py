"""Causal grouped-query attention with rotary positions."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from nybble.frameworks import Array
from nybble.layers.batch import Batch, Cache
from nybble.layers.norm import Norm
from nybble.layers.parameters import Linear, Tensor, Vector
from nybble.layers.ranks import Ranks, cut_sections
from nybble.layers.rotary import Rotary
from nybble.ops.gather import gather_rows
from nybble.ops.paged import paged_attention, qk_norm_rope_cache


@dataclass
class SpreadNorms:
    """The norms of queries and of keys, where they span the heads of all ranks."""

    query: Norm
    key: Norm
    ranks: Ranks

    def __post_init__(self) -> None:
        def repeated(norm: Norm, times: int = self.ranks.size) -> Vector:
            return Vector(lambda read: np.tile(norm.scales.make(read), times))

        self.weights = repeated(self.query), repeated(self.key)

    def __call__(self, q: Array, k: Array) -> Array:
        return self.ranks.exchange.norm((q, k), [weight.array for weight in self.weights], self.query.eps)


@dataclass
class Attention:
    qkv: tuple[Tensor, ...]  # three, or one with the rows of all; when gated, each head's query is followed by its gate
    output: Tensor
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary
    query_norm: Norm | None = None  # a layer that makes keys has both norms or neither
    key_norm: Norm | None = None
    norms_span_heads: bool = False  # or else each head is normalized by itself
    gated: bool = False
    window: int | None = None
    qkv_biases: tuple[Tensor, ...] = ()
    output_bias: Tensor | None = None
    sinks: Tensor | None = None
    soft_cap: float | None = None
    spread_norms: SpreadNorms | None = None  # of a rank's share, in place of norms that span heads

    def __post_init__(self) -> None:
        queries, keys = self.heads * self.head_dim * (2 if self.gated else 1), self.kv_heads * self.head_dim
        count = (sum(part.shape[0] for part in self.qkv) - queries) // keys
        self.in_proj, self.out_proj = Linear(*self.qkv, widths=[queries, *[keys] * count]), Linear(self.output)
        self.in_bias, self.out_bias = self.in_proj.joined(*self.qkv_biases), self.out_proj.joined(self.output_bias)
        self.sink_scores = self.sinks and Vector.of(self.sinks)
        self.keys, self.values = (Cache("paged", (self.kv_heads, self.head_dim), self.window) for _ in range(2))

    def __call__(self, x: Array, batch: Batch) -> Array:
        q, k, v, gate = self.project(x, batch)
        return self.attend(self.rotate(q, k, v, batch), batch, gate)

    def shard(self, ranks: Ranks) -> Self | None:
        """By heads. Norms that span them need equal shares, in which each KV head counts equally often."""
        is_even = not (self.heads % ranks.size or (self.kv_heads % ranks.size and ranks.size % self.kv_heads))
        if not (shares := ranks.heads(self.heads, self.kv_heads)) or (self.norms_span_heads and not is_even):
            return None
        heads, kv_heads = shares
        sections = list(zip((heads, kv_heads, kv_heads), self.in_proj.widths, strict=False))
        own = replace(
            self,
            qkv=cut_sections(self.qkv, sections),
            qkv_biases=cut_sections(self.qkv_biases, sections),
            output=heads.of(self.output, 1),
            output_bias=ranks.once(self.output_bias),
            sinks=heads.of(self.sinks),
            heads=heads.size,
            kv_heads=kv_heads.size,
        )
        if self.norms_span_heads and self.query_norm and self.key_norm:
            query = replace(self.query_norm, weight=heads.of(self.query_norm.weight))
            key = replace(self.key_norm, weight=kv_heads.of(self.key_norm.weight))
            own = replace(own, query_norm=None, key_norm=None, spread_norms=SpreadNorms(query, key, ranks))
        own.keys, own.values = (
            ranks.caches.setdefault(cache, replace(cache, shape=(own.kv_heads, self.head_dim)))
            for cache in (self.keys, self.values)
        )
        return own

    def attended(self, length: int) -> int:
        """How many of so many tokens the last one attends to."""
        return min(length, self.window or length)

    def project(self, x: Array, batch: Batch) -> tuple[Array, Array, Array, Array | None]:
        """Queries, keys, values and the gate, by head."""
        q, k, v = self.in_proj.split(self.in_proj(x, batch.dtype, self.in_bias))
        if self.spread_norms:
            q, k = self.spread_norms(q, k)
        elif self.norms_span_heads and self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        q, k, v = q.reshape(len(x), self.heads, -1), *(each.reshape(len(x), self.kv_heads, -1) for each in (k, v))
        q, gate = (q[..., : self.head_dim], q[..., self.head_dim :]) if self.gated else (q, None)
        return q, k, v, gate

    def rotate(self, q: Array, k: Array, v: Array, batch: Batch, stores: bool = True) -> Array:
        """Returns the queries. The keys and values go to the cache."""
        caches, pages = (batch.caches[self.keys], batch.caches[self.values]), batch.pages_of(self.keys)
        query_norm, key_norm = (None, None) if self.norms_span_heads else (self.query_norm, self.key_norm)
        return qk_norm_rope_cache(
            *(q, k, v, batch.positions, self.rotary.angles.array, pages.slots if stores else pages.slots[:0], *caches),
            q_weight=query_norm and query_norm.scales.array,
            k_weight=key_norm and key_norm.scales.array,
            eps=query_norm.eps if query_norm else 0,
            rotary_scale=self.rotary.remaining_scale,
            query_temperature=self.rotary.temperature,
        )[0]

    def remember(self, x: Array, batch: Batch) -> None:
        """Only adds the tokens to the caches."""
        self.rotate(*self.project(x, batch)[:3], batch)

    def attend(self, q: Array, batch: Batch, gate: Array | None = None) -> Array:
        keys = batch.caches[self.keys], batch.caches[self.values], batch.pages_of(self.keys).table
        sinks = self.sink_scores and self.sink_scores.array
        attention = partial(paged_attention, scale=self.scale, window=self.window, sinks=sinks, soft_cap=self.soft_cap)
        if batch.token_lengths is None:
            y = attention(q, *keys, batch.lengths, offsets=batch.offsets, gate=gate)
        else:  # the kernel divides the keys by the number of queries, and a draft must get the sums of a plain step
            y = gather_rows(q.reshape(len(q), -1), batch.outputs).reshape(*q.shape)
            for t in (slice(i, i + 1) for i in range(len(q))):
                attention(q[t], *keys, batch.token_lengths[t], gate=None if gate is None else gate[t], out=y[t])
        return self.out_proj(y.reshape(len(q), -1), batch.wide_dtype, self.out_bias)
