"""Gated DeltaNet, the linear attention of Qwen3.5."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from nybble.frameworks import Array
from nybble.layers.batch import Batch, Cache
from nybble.layers.norm import Norm
from nybble.layers.parameters import Linear, Tensor, Vector
from nybble.layers.ranks import Ranks, cut_sections
from nybble.ops.conv import causal_conv
from nybble.ops.recurrent import delta_rule
from nybble.reference.types import Floats

_LEAST_TAPS = 4  # shorter convolutions get leading zeros, so that the megakernel meets only one shape of state


@dataclass
class DeltaNet:
    """Value head ``j`` uses key head ``j // (value_heads // key_heads)``, unless `tiled`."""

    qkvz: tuple[Tensor, ...]  # their rows are all queries, all keys, all values, and the output's gate
    ba: tuple[Tensor, ...]  # a row for each value head's beta, and then for each one's decay
    conv: Tensor  # [channels, 1, taps]; the last tap meets the current token
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm  # over each value head
    output: Tensor
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool = False  # value head j uses key head j % key_heads, as in GGUF files

    def __post_init__(self) -> None:
        conv, heads = self.conv, self.value_heads
        channels, _, taps = conv.shape
        self.in_proj = Linear(*self.qkvz, *self.ba, widths=[channels, heads * self.value_dim, heads, heads])
        self.out_proj = Linear(self.output)
        self.taps = Vector(lambda read: _with_least_taps(read(conv)[:, 0]))
        self.log_rates, self.step_biases = Vector.of(self.a_log), Vector.of(self.dt_bias)
        self.conv_state = Cache("state", (channels, max(taps, _LEAST_TAPS) - 1))
        self.state = Cache("state", (self.value_heads, self.value_dim, self.key_dim))

    def __call__(self, x: Array, batch: Batch) -> Array:
        tokens, keys = len(x), self.key_heads * self.key_dim
        qkv, z, b, a = self.in_proj.split(self.in_proj(x))
        qkv = convolved(qkv, self.taps, self.conv_state, batch)
        q, k = (qkv[:, start : start + keys].reshape(tokens, self.key_heads, -1) for start in (0, keys))
        v = qkv[:, 2 * keys :].reshape(tokens, self.value_heads, -1)

        y, _ = delta_rule(
            *(q, k, v, a, b, batch.caches[self.state]),
            a_log=self.log_rates.array,
            dt_bias=self.step_biases.array,
            normalize=True,
            tiled_heads=self.tiled,
            chunked=batch.is_prefill,
            offsets=batch.offsets,
            slots=batch.state_slots if batch.snapshots is None else batch.snapshots,
            checkpoints=batch.checkpoints,
        )
        del qkv, q, k, v  # the largest arrays of a prefill, whose memory the next ones can have
        y = self.norm(y, gate=z.reshape(*y.shape))
        return self.out_proj(y.reshape(tokens, -1), batch.wide_dtype)

    def shard(self, ranks: Ranks) -> Self | None:
        if not (shares := ranks.heads(self.value_heads, self.key_heads, tiled=self.tiled)):
            return None
        values, keys = shares
        k, v = (keys, self.key_heads * self.key_dim), (values, self.value_heads * self.value_dim)
        return replace(
            self,
            qkvz=cut_sections(self.qkvz, [k, k, v, v]),
            ba=cut_sections(self.ba, [(values, self.value_heads)] * 2),
            conv=cut_sections([self.conv], [k, k, v])[0],
            a_log=values.of(self.a_log),
            dt_bias=values.of(self.dt_bias),
            output=values.of(self.output, 1),
            key_heads=keys.size,
            value_heads=values.size,
        )


def _with_least_taps(taps: Floats) -> Floats:
    missing = _LEAST_TAPS - taps.shape[1]
    return np.pad(taps, ((0, 0), (missing, 0))) if missing > 0 else taps


def convolved(x: Array, taps: Vector, state: Cache, batch: Batch, dilation: int = 1) -> Array:
    conv = partial(causal_conv, weight=taps.array, state=batch.caches[state], activation="silu", dilation=dilation)
    if batch.snapshots is None:
        return conv(x, offsets=batch.offsets, slots=batch.state_slots, checkpoints=batch.checkpoints)[0]
    for t in range(len(x)):  # the op keeps one state of a sequence, so each slot reads the tokens up to its own
        y, _ = conv(x[: t + 1], slots=batch.snapshots[0, t : t + 1])
    return y
