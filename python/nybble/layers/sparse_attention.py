"""Qwen's sparse attention: grouped-query attention to the tokens that a small indexer chooses."""

from dataclasses import dataclass
from typing import Self

from nybble.frameworks import Array
from nybble.layers.attention import Attention
from nybble.layers.batch import PAGE_TOKENS, Batch, Cache
from nybble.layers.norm import Norm
from nybble.layers.parameters import Linear, Tensor
from nybble.layers.ranks import Ranks
from nybble.layers.rotary import Rotary
from nybble.ops.compression import compress_kv
from nybble.ops.indexer import select_keys
from nybble.ops.listed import sparse_attention
from nybble.ops.paged import qk_norm_rope_cache


@dataclass
class MeanIndexer:
    """The key of `ratio` tokens is the mean of theirs, normalized, and rotated as the first would be."""

    qk: Tensor  # the rows of all queries, and then of the one key
    query_norm: Norm
    key_norm: Norm
    heads: int
    head_dim: int
    ratio: int
    groups: int  # that a query keeps

    def __post_init__(self) -> None:
        self.in_proj = Linear(self.qk, widths=[self.heads * self.head_dim, self.head_dim])
        self.keys = Cache("paged", (self.head_dim,), ratio=self.ratio)
        self.unfinished = Cache("state", (1, 3, self.head_dim))

    def __call__(self, x: Array, rotary: Rotary, batch: Batch) -> Array:
        """The slots of the best groups' tokens, and of those that are in no group yet."""
        (q, k), keys = self.remember(x, rotary, batch), batch.caches[self.keys]
        nowhere = batch.pages.slots[:0], keys[:0, :, None], keys[:0, :, None]
        q, _, _ = qk_norm_rope_cache(
            *(
                q.reshape(len(x), self.heads, -1),
                k[:, None],
                k[:, None],
                batch.positions,
                rotary.angles.array,
                *nowhere,
            ),
            q_weight=self.query_norm.scales.array,
            eps=self.query_norm.eps,
            rotary_scale=rotary.scale,
        )
        return select_keys(
            *(q, keys, batch.pages.table, batch.lengths, self.groups),
            offsets=batch.offsets,
            ratio=self.ratio,
            page_size=PAGE_TOKENS,
            result="tokens_and_tail",
        )

    def remember(self, x: Array, rotary: Rotary, batch: Batch) -> tuple[Array, Array]:
        """Adds the tokens' keys to the caches, and returns their raw queries and keys."""
        q, k = self.in_proj.split(self.in_proj(x))
        compress_kv(
            *(k, batch.caches[self.keys], batch.caches[self.unfinished], batch.pages.table, batch.lengths),
            ratio=self.ratio,
            page_size=PAGE_TOKENS,
            norm_weight=self.key_norm.scales.array,
            eps=self.key_norm.eps,
            rotary=rotary.angles.array,
            rotary_scale=rotary.scale,
            offsets=batch.offsets,
            slots=batch.state_slots if batch.snapshots is None else batch.snapshots,
            checkpoints=batch.checkpoints,
        )
        return q, k


@dataclass(kw_only=True)
class SparseAttention(Attention):
    indexer: MeanIndexer

    def __call__(self, x: Array, batch: Batch) -> Array:
        slots = self.indexer(x, self.rotary, batch)
        q, k, v, gate = self.project(x, batch)
        caches = batch.caches[self.keys], batch.caches[self.values]
        y = sparse_attention(self.rotate(q, k, v, batch), *caches, slots, scale=self.scale, gate=gate)
        return self.out_proj(y.reshape(len(x), -1), batch.wide_dtype, self.out_bias)

    def remember(self, x: Array, batch: Batch) -> None:
        self.indexer.remember(x, self.rotary, batch)
        super().remember(x, batch)

    def attended(self, length: int) -> int:
        groups, tail = divmod(length, self.indexer.ratio)
        return min(groups, self.indexer.groups) * self.indexer.ratio + tail

    def shard(self, ranks: Ranks) -> Self | None:
        """Each rank runs the whole indexer."""
        return super().shard(ranks)
