"""A model as plain data: the one description that the NumPy path and the decode plan both read."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass

EACH = ".*."
"""In the name of a stack whose matrices are stored one by one, where each has its number."""


@dataclass(frozen=True)
class Tensor:
    """A tensor that the checkpoint must hold. Matrices are ``[outputs, inputs]``."""

    name: str
    shape: tuple[int, ...]

    def stored(self) -> list["Tensor"]:
        """The tensor itself, or the matrices that it is gathered from."""
        if EACH not in self.name:
            return [self]
        return [Tensor(self.name.replace(EACH, f".{i}."), self.shape[1:]) for i in range(self.shape[0])]


@dataclass(frozen=True)
class Norm:
    """``x / sqrt(mean(x^2) + eps) * (offset + weight)``."""

    weight: Tensor
    eps: float
    offset: float = 0.0


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention with rotary positions."""

    query: Tensor  # when gated, each head's query rows are followed by its gate rows
    key: Tensor
    value: Tensor
    output: Tensor
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    frequencies: tuple[float, ...]  # radians per position; dimension i turns with i + len(frequencies)
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    gated: bool = False


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet. Value head ``j`` uses key head ``j // (value_heads // key_heads)``, unless `tiled`."""

    qkv: Tensor  # all queries, then all keys, then all values
    gate: Tensor  # z
    decay: Tensor  # a
    beta: Tensor  # b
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


@dataclass(frozen=True)
class Mlp:
    """``down(silu(gate x) * up x)``."""

    gate: Tensor
    up: Tensor
    down: Tensor


@dataclass(frozen=True)
class Experts:
    """The sum of the `top_k` MLPs with the largest logits, weighted by the softmax of the logits."""

    router: Tensor  # [experts, hidden]
    gate_up: tuple[Tensor, ...]  # [experts, 2 * width, hidden] with the gate rows first, or a gate and an up stack
    down: Tensor  # [experts, hidden, width]
    top_k: int
    renormalize: bool  # the softmax is over the chosen logits alone
    shared: Mlp | None = None  # added for every token, times sigmoid(shared_gate x)
    shared_gate: Tensor | None = None  # [1, hidden]


@dataclass(frozen=True)
class Layer:
    """``x += branch_scale * mixer(mixer_norm(x))``, then ``x += branch_scale * mlp(mlp_norm(x))``."""

    mixer_norm: Norm
    mixer: Attention | DeltaNet
    mlp_norm: Norm
    mlp: Mlp | Experts


@dataclass(frozen=True)
class Architecture:
    """A decoder-only language model. A tied head is the same tensor as the embedding."""

    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Tensor
    max_positions: int
    embedding_scale: float = 1.0  # of the row that is looked up, and not of a tied head
    branch_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    def tensors(self) -> list[Tensor]:
        """Every tensor that the model reads, once each."""
        return list(dict.fromkeys(_walk(self)))


def _walk(node: object) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    elif isinstance(node, tuple):
        for item in node:
            yield from _walk(item)
    elif is_dataclass(node):
        for field in fields(node):
            yield from _walk(getattr(node, field.name))
