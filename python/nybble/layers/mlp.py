"""The gated MLP, and mixtures of them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nybble.frameworks import Array
from nybble.layers.batch import Batch
from nybble.layers.parameters import Linear, Read, Tensor, Vector
from nybble.layers.ranks import Ranks
from nybble.ops.moe import moe
from nybble.ops.routing import route, sigmoid_gate


@dataclass
class Mlp:
    """``down(activation(gate x, up x))``."""

    gate_up: tuple[Tensor, ...]  # two, or one with the gate's rows first
    down: Tensor
    activation: str = "swiglu"
    limit: float | None = None

    def __post_init__(self) -> None:
        self.in_proj = Linear(*self.gate_up, activation=self.activation, limit=self.limit)
        self.out_proj = Linear(self.down)

    def __call__(self, x: Array, batch: Batch) -> Array:
        hidden = self.in_proj(x, batch.wide_dtype)[:, : self.down.shape[1]]  # without the padding to a tile
        return self.out_proj(hidden, batch.wide_dtype)

    def shard(self, ranks: Ranks) -> Self | None:
        if not (own := ranks.neurons(self.down.shape[1])):
            return None
        gate_up = tuple(own.of(part, repeats=2 // len(self.gate_up)) for part in self.gate_up)
        return replace(self, gate_up=gate_up, down=own.of(self.down, 1))


@dataclass
class Router:
    """Chooses each token's experts. The options are those of `route`."""

    weight: Tensor  # [experts, hidden]
    top_k: int
    renormalize: bool = True
    scoring: str = "softmax"
    logit_bias: Tensor | None = None
    selection_bias: Tensor | None = None  # added to the scores, only to rank them
    groups: int = 1
    top_groups: int = 1
    scales: Tensor | float = 1.0  # of the final weights
    table: Tensor | None = None  # [vocabulary, top_k], if a token's id alone chooses its experts

    def __post_init__(self) -> None:
        scales, experts = self.scales, self.weight.shape[0]
        self.ranking = self.selection_bias and Vector.of(self.selection_bias)
        self.factors = Vector.of(scales) if isinstance(scales, Tensor) else None
        if not isinstance(scales, Tensor) and scales != 1:
            self.factors = Vector(lambda _: np.full(experts, scales, np.float32))
        self.choices = self.table and Vector(partial(_expert_ids, self.table, experts))

    def __call__(self, logits: Array, tokens: Array) -> tuple[Array, Array]:
        return route(
            *(logits, self.top_k),
            scoring=self.scoring,
            renormalize=self.renormalize,
            bias=self.ranking and self.ranking.array,
            scales=self.factors and self.factors.array,
            groups=self.groups,
            top_groups=self.top_groups,
            table=self.choices and self.choices.array,
            tokens=self.choices and tokens,
        )


def _expert_ids(table: Tensor, experts: int, read: Read) -> NDArray[np.int32]:
    if (ids := read(table)).min() < 0 or ids.max() >= experts:
        raise ValueError(
            f"tensor {table.name} runs from {ids.min():g} to {ids.max():g}, but there are {experts} experts"
        )
    return ids.astype(np.int32)


@dataclass
class Experts:
    """The weighted sum of the MLPs that the router chooses."""

    router: Router
    gate_up: tuple[Tensor, ...]  # [experts, 2 * width, hidden], or a gate and an up stack
    down: Tensor  # [experts, hidden, width]
    order: str = "gate_up"  # of the rows of a single `gate_up`
    activation: str = "swiglu"
    limit: float | None = None
    biases: tuple[Tensor, ...] = ()  # of the gate, up and down; or with those of gate and up interleaved in one
    shared: Mlp | None = None  # added for every token
    shared_gate: Tensor | None = None  # [1, hidden]; the shared expert counts as much as the sigmoid of its logit

    def __post_init__(self) -> None:
        self.in_proj = Linear(*self.gate_up, activation=self.activation, order=self.order)
        self.out_proj, self.routing = Linear(self.down), Linear(*filter(None, (self.router.weight, self.shared_gate)))
        self.routing_bias = self.routing.joined(self.router.logit_bias)
        self.bias_vectors = tuple(map(Vector.of, self.biases))

    def __call__(self, x: Array, batch: Batch, routed_by: Array | None = None) -> Array:
        logits = self.routing.split(self.routing(x if routed_by is None else routed_by, "float32", self.routing_bias))
        y = moe(
            *(x, *self.router(logits[0], batch.tokens), self.in_proj.weight, self.out_proj.weight),
            activation=self.activation,
            biases=self.bias_arrays or None,
            addend=self.shared(x, batch) if self.shared and not self.shared_gate else None,
            order=self.in_proj.order,
            limit=self.limit,
            out_dtype=batch.wide_dtype,
        )
        return sigmoid_gate(self.shared(x, batch), logits[1], addend=y) if self.shared and self.shared_gate else y

    @property
    def bias_arrays(self) -> list[Array]:
        """Of the gate, up and down, or none."""
        biases = [vector.array for vector in self.bias_vectors]
        return [biases[0][:, ::2], biases[0][:, 1::2], biases[1]] if len(biases) == 2 else biases

    @property
    def gate_and_up(self) -> tuple[slice, slice]:
        """Their rows among those of `gate_up`, joined."""
        width = self.down.shape[-1]
        return (np.s_[::2], np.s_[1::2]) if self.order == "interleaved" else (np.s_[:width], np.s_[width:])

    def shard(self, ranks: Ranks) -> Self | None:
        """Every rank routes, and has some neurons of each expert. So all have the same work, whichever are chosen."""
        own, shared = ranks.neurons(self.down.shape[2]), self.shared and self.shared.shard(ranks)
        if not own or (self.shared and not shared):
            return None
        repeats = 1 if self.order == "interleaved" else 2 // len(self.gate_up)
        return replace(
            self,
            gate_up=tuple(own.of(part, 1, repeats=repeats) for part in self.gate_up),
            down=own.of(self.down, 2),
            biases=(*(own.of(bias, 1) for bias in self.biases[:-1]), *map(ranks.once, self.biases[-1:])),
            shared=shared,
        )
