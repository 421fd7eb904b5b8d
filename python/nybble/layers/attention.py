"""Causal grouped-query attention with rotary positions."""

from dataclasses import dataclass

import numpy as np

from nybble.frameworks import Array
from nybble.layers.batch import Batch, Cache
from nybble.layers.norm import Norm
from nybble.layers.parameters import Linear, Tensor, Vector
from nybble.ops.paged import paged_attention, qk_norm_rope_cache


@dataclass
class Attention:
    query: Tensor  # when gated, each head's query rows are followed by its gate rows
    key: Tensor
    value: Tensor
    output: Tensor
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    frequencies: tuple[float, ...]  # radians per position; dimension i turns with i + len(frequencies)
    query_norm: Norm | None = None  # over each head; a layer has both norms or neither
    key_norm: Norm | None = None
    gated: bool = False

    def __post_init__(self) -> None:
        self.in_proj, self.out_proj = Linear(self.query, self.key, self.value), Linear(self.output)
        frequencies = np.array(self.frequencies, np.float32)
        self.rotary = Vector(lambda _: frequencies)
        self.keys, self.values = (Cache("paged", (self.kv_heads, self.head_dim)) for _ in range(2))

    def __call__(self, x: Array, batch: Batch) -> Array:
        tokens, dim = len(x), self.head_dim
        q, k, v = self.in_proj.split(self.in_proj(x))
        q, k, v = q.reshape(tokens, self.heads, -1), k.reshape(tokens, -1, dim), v.reshape(tokens, -1, dim)
        q, gate = (q[..., :dim], q[..., dim:]) if self.gated else (q, None)

        caches = batch.caches[self.keys], batch.caches[self.values]
        q, *_ = qk_norm_rope_cache(
            *(q, k, v, batch.positions, self.rotary.array, batch.cache_slots, *caches),
            q_weight=self.query_norm and self.query_norm.scales.array,
            k_weight=self.key_norm and self.key_norm.scales.array,
            eps=self.query_norm.eps if self.query_norm else 0,
        )
        y = paged_attention(
            q, *caches, batch.page_table, batch.lengths, offsets=batch.offsets, scale=self.scale, gate=gate
        )
        return self.out_proj(y.reshape(tokens, -1), batch.wide_dtype)
