"""Multi-head latent attention (MLA), in absorbed form.

A token is cached as one short latent, from which a matrix would expand each head's key and value. That is never done:
the keys' part of the matrix multiplies the queries instead, and the values' part the result.
"""

from dataclasses import dataclass, replace
from typing import Self

from nybble.frameworks import Array
from nybble.layers.batch import Batch, Cache
from nybble.layers.norm import Norm
from nybble.layers.parameters import HeadLinear, Linear, Tensor
from nybble.layers.ranks import Ranks
from nybble.layers.rotary import Rotary
from nybble.ops.listed import mla_attention
from nybble.ops.paged import mla_cache_insert


@dataclass
class LatentAttention:
    query_down: Tensor | None  # with its norm, if the queries have a latent too
    query_norm: Norm | None
    query: Tensor  # for each head `key_dim` rows, and then those that meet the shared key
    down: Tensor  # the latent, and then a key that all heads share. Only that key turns, in adjacent pairs
    norm: Norm  # of the latent
    # Each head's key and then its value. Or as in GGUF files, [heads, rank, key_dim] and [heads, value_dim, rank].
    up: tuple[Tensor, ...]
    output: Tensor
    heads: int
    key_dim: int
    scale: float
    rotary: Rotary

    def __post_init__(self) -> None:
        up, heads, key_dim, rank = self.up, self.heads, self.key_dim, self.rank
        self.in_proj, self.out_proj = Linear(self.query_down or self.query, self.down), Linear(self.output)
        self.query_up = self.query_down and Linear(self.query)
        if len(up) == 1:
            self.key_up = HeadLinear(lambda read: read(up[0]).reshape(heads, -1, rank)[:, :key_dim].mT)
            self.value_up = HeadLinear(lambda read: read(up[0]).reshape(heads, -1, rank)[:, key_dim:])
        else:
            self.key_up, self.value_up = HeadLinear(lambda read: read(up[0])), HeadLinear(lambda read: read(up[1]))
        self.latents = Cache("paged", self.down.shape[:1])

    @property
    def rank(self) -> int:
        return self.norm.weight.shape[0]

    def __call__(self, x: Array, batch: Batch) -> Array:
        query_latent, kv = self.in_proj.split(self.in_proj(x, batch.dtype))
        if self.query_up and self.query_norm:
            q = self.query_up(query_latent := self.query_norm(query_latent), batch.dtype)
        else:
            q = query_latent
        q = q.reshape(len(x), self.heads, -1)
        q_rope = self._stored(q[..., self.key_dim :] if q.shape[2] > self.key_dim else None, kv, batch)
        y = self.value_up(self.attend(self.key_up(q[..., : self.key_dim]), q_rope, x, query_latent, batch))
        return self.out_proj(y.reshape(len(x), -1), batch.wide_dtype)

    def remember(self, x: Array, batch: Batch) -> None:
        """Only adds the tokens to the cache."""
        self._stored(None, self.in_proj.split(self.in_proj(x, batch.dtype))[1], batch)

    def attend(self, q: Array, q_rope: Array | None, x: Array, query_latent: Array, batch: Batch) -> Array:
        """``[T, heads, rank]``. The layer's input and the queries' latent are for a subclass with an indexer."""
        cached = batch.caches[self.latents], batch.pages.table, batch.lengths
        return mla_attention(q, *cached, q_rope=q_rope, scale=self.scale, offsets=batch.offsets)

    def shard(self, ranks: Ranks) -> Self | None:
        """By heads. Every rank caches the latents."""
        if not (own := ranks.share(self.heads)):
            return None
        up = tuple(own.of(tensor) for tensor in self.up)
        return replace(self, query=own.of(self.query), up=up, output=own.of(self.output, 1), heads=own.size)

    def _stored(self, q_rope: Array | None, kv: Array, batch: Batch) -> Array | None:
        """Caches the tokens, and returns the queries' shared part as it has turned."""
        turned, _ = mla_cache_insert(
            kv[:, None] if q_rope is None else q_rope,  # the op needs some query
            *(kv, batch.positions, self.rotary.angles.array, batch.pages.slots, batch.caches[self.latents]),
            eps=None,
            kv_weight=self.norm.scales.array,
            kv_eps=self.norm.eps,
            rotary_scale=self.rotary.remaining_scale,
        )
        return None if q_rope is None else turned
