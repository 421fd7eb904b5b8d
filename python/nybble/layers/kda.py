"""Kimi Delta Attention (KDA): the gated delta rule, with a decay for each key channel."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nybble.frameworks import Array
from nybble.layers.batch import Batch, Cache
from nybble.layers.delta_net import convolved
from nybble.layers.norm import Norm
from nybble.layers.parameters import HeadLinear, Linear, Tensor, Vector
from nybble.layers.ranks import Ranks, cut_sections
from nybble.ops.norms import rms_norm
from nybble.ops.recurrent import delta_rule


@dataclass
class Kda:
    qkv: tuple[Tensor, ...]
    convs: tuple[Tensor, ...]  # [channels, 1, taps]: one for each of those, or one for all
    gates_down: tuple[Tensor, Tensor]  # the decay and the output's gate each pass through `head_dim` values
    gates_up: tuple[Tensor, Tensor]
    beta: Tensor
    a_log: Tensor  # a number for each head, among axes of size 1
    dt_bias: Tensor
    norm: Norm  # over each head
    output: Tensor
    heads: int
    head_dim: int
    lower_bound: float | None = None  # of the decay's logarithm

    def __post_init__(self) -> None:
        convs, gates_up, a_log, channels = self.convs, self.gates_up, self.a_log, 3 * self.heads * self.head_dim
        widths = [channels, 2 * self.head_dim, self.heads]
        self.in_proj, self.out_proj = Linear(*self.qkv, *self.gates_down, self.beta, widths=widths), Linear(self.output)
        self.gates = HeadLinear(lambda read: np.stack([*map(read, gates_up)]))
        self.taps = Vector(lambda read: np.concatenate([*map(read, convs)])[:, 0])
        self.log_rates, self.step_biases = Vector(lambda read: read(a_log).ravel()), Vector.of(self.dt_bias)
        self.conv_state = Cache("state", (channels, convs[0].shape[2] - 1))
        self.state = Cache("state", (self.heads, self.head_dim, self.head_dim))

    def __call__(self, x: Array, batch: Batch) -> Array:
        by_head = len(x), -1, self.heads, self.head_dim
        qkv, gates, beta = self.in_proj.split(self.in_proj(x, batch.dtype))
        qkv = convolved(qkv, self.taps, self.conv_state, batch).reshape(*by_head)
        gates = self.gates(gates.reshape(len(x), 2, -1)).reshape(*by_head)
        y, _ = delta_rule(
            *(qkv[:, 0], qkv[:, 1], qkv[:, 2], gates[:, 0], beta, batch.caches[self.state]),
            a_log=self.log_rates.array,
            dt_bias=self.step_biases.array,
            lower_bound=self.lower_bound,
            normalize=True,
            chunked=batch.is_prefill,
            offsets=batch.offsets,
            slots=batch.state_slots if batch.snapshots is None else batch.snapshots,
            checkpoints=batch.checkpoints,
        )
        del qkv, beta  # the next arrays can have their memory
        y = rms_norm(y, self.norm.scales.array, eps=self.norm.eps, gate=gates[:, 1], gate_activation="sigmoid")
        return self.out_proj(y.reshape(len(x), -1), batch.wide_dtype)

    def shard(self, ranks: Ranks) -> Self | None:
        if not (own := ranks.share(self.heads)):
            return None
        sections = [(own, self.heads * self.head_dim)] * 3
        return replace(
            self,
            qkv=cut_sections(self.qkv, sections),
            convs=cut_sections(self.convs, sections),
            gates_up=(own.of(self.gates_up[0]), own.of(self.gates_up[1])),
            beta=own.of(self.beta),
            a_log=own.of(self.a_log, self.a_log.shape.index(self.heads)),
            dt_bias=own.of(self.dt_bias),
            output=own.of(self.output, 1),
            heads=own.size,
        )
