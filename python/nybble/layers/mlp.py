"""The gated MLP, and mixtures of them."""

from dataclasses import dataclass

from nybble.frameworks import Array
from nybble.layers.batch import Batch
from nybble.layers.parameters import Linear, Tensor
from nybble.ops.moe import moe
from nybble.ops.routing import route, sigmoid_gate


@dataclass
class Mlp:
    """``down(silu(gate x) * up x)``."""

    gate: Tensor
    up: Tensor
    down: Tensor

    def __post_init__(self) -> None:
        self.in_proj, self.out_proj = Linear(self.gate, self.up, gated=True), Linear(self.down)

    def __call__(self, x: Array, batch: Batch) -> Array:
        hidden = self.in_proj(x, batch.wide_dtype)[:, : self.down.shape[1]]  # without the padding to a tile
        return self.out_proj(hidden, batch.wide_dtype)


@dataclass
class Experts:
    """The sum of the `top_k` MLPs with the largest logits, weighted by the softmax of the logits."""

    router: Tensor  # [experts, hidden]
    gate_up: tuple[Tensor, ...]  # [experts, 2 * width, hidden] with the gate rows first, or a gate and an up stack
    down: Tensor  # [experts, hidden, width]
    top_k: int
    renormalize: bool  # the softmax is over the selected logits alone
    shared: Mlp | None = None  # added for every token, times sigmoid(shared_gate x)
    shared_gate: Tensor | None = None  # [1, hidden]

    def __post_init__(self) -> None:
        self.in_proj, self.out_proj = Linear(*self.gate_up, gated=True), Linear(self.down)
        self.routing = Linear(self.router, self.shared_gate) if self.shared_gate else Linear(self.router)

    def __call__(self, x: Array, batch: Batch) -> Array:
        logits = self.routing.split(self.routing(x, "float32"))
        ids, weights = route(logits[0], self.top_k, renormalize=self.renormalize)
        gate_up, down = self.in_proj, self.out_proj
        y = moe(x, ids, weights, gate_up.weight, down.weight, order=gate_up.order, out_dtype=batch.wide_dtype)
        return sigmoid_gate(self.shared(x, batch), logits[1], addend=y) if self.shared else y
