"""The CPU backend: the model's description, run in float32 by the reference operations."""

from collections.abc import Generator, Mapping
from dataclasses import asdict

import numpy as np

from nybble.engine.backend import Advance, NonFiniteLogitsError, Sampling
from nybble.engine.values import Value
from nybble.models.description import Architecture, Attention, DeltaNet, Experts, Mlp, Norm, Tensor
from nybble.reference.activations import sigmoid, silu, softplus
from nybble.reference.attention import attention, rotary
from nybble.reference.moe import route
from nybble.reference.norms import l2_norm, rms_norm
from nybble.reference.recurrent import causal_conv, delta_rule
from nybble.reference.sampling import sample
from nybble.reference.types import Floats
from nybble.weights import Weight, dequantize

_CHUNK = 256  # tokens per pass: enough for efficient products, few enough to bound the attention scores

Cache = tuple[Floats, Floats]
"""A layer's memory: attention's keys and values, or DeltaNet's filter history and state."""


class CpuBackend:
    device = "cpu"
    blocks: int | None = None
    max_blocks: int | None = None

    def __init__(self, architecture: Architecture, arrays: Mapping[str, Value], advance: Advance) -> None:
        self.architecture = architecture
        self._weights: dict[str, Floats] = {}
        for tensor in architecture.tensors():
            value = arrays[tensor.name]
            floats = dequantize(value) if isinstance(value, Weight) else value.astype(np.float32, order="C")
            self._weights[tensor.name] = floats
            advance(value.nbytes)

    def sequence(self, capacity: int) -> "CpuSequence":
        return CpuSequence(self, capacity)

    def forward(self, tokens: list[int], start: int, caches: list[Cache]) -> tuple[Floats, list[Cache]]:
        """The last layer's output for `tokens` at positions from `start`, and the caches that then hold.

        Only keys and values from `start` on are written in place, so `caches` stay valid if the result is dropped.
        """
        model = self.architecture
        x = self._weights[model.embedding.name][tokens] * model.embedding_scale
        updated = []
        for layer, cache in zip(model.layers, caches, strict=True):
            normed = self._norm(x, layer.mixer_norm)
            if isinstance(layer.mixer, Attention):
                mixed = self._attention(normed, layer.mixer, cache, start)
            else:
                mixed, cache = self._delta_net(normed, layer.mixer, cache)
            x += model.branch_scale * mixed
            normed, mlp = self._norm(x, layer.mlp_norm), layer.mlp
            x += model.branch_scale * (self._mlp(normed, mlp) if isinstance(mlp, Mlp) else self._experts(normed, mlp))
            updated.append(cache)
        return x, updated

    def head(self, x: Floats) -> Floats:
        model = self.architecture
        logits = self._linear(self._norm(x, model.final_norm), model.head)
        logits *= model.logit_scale
        return logits

    def _linear(self, x: Floats, weight: Tensor) -> Floats:
        return x @ self._weights[weight.name].T

    def _norm(self, x: Floats, norm: Norm | None) -> Floats:
        return x if norm is None else rms_norm(x, self._weights[norm.weight.name], eps=norm.eps, offset=norm.offset)

    def _mlp(self, x: Floats, mlp: Mlp) -> Floats:
        return self._linear(silu(self._linear(x, mlp.gate)) * self._linear(x, mlp.up), mlp.down)

    def _experts(self, x: Floats, mlp: Experts) -> Floats:
        logits = self._linear(x, mlp.router)
        ids, weights = route(logits, mlp.top_k, sigmoid=False, renormalize=mlp.renormalize, bias=None)
        y = np.zeros_like(x)
        for expert in np.unique(ids):
            rows, slots = np.nonzero(ids == expert)
            gate_up = np.hstack([x[rows] @ self._weights[stack.name][expert].T for stack in mlp.gate_up])
            gate, up = np.split(gate_up, 2, axis=1)
            y[rows] += (silu(gate) * up) @ self._weights[mlp.down.name][expert].T * weights[rows, slots, None]
        if mlp.shared and mlp.shared_gate:
            y += self._mlp(x, mlp.shared) * sigmoid(self._linear(x, mlp.shared_gate))
        return y

    def _attention(self, x: Floats, mixer: Attention, cache: Cache, start: int) -> Floats:
        count, end = len(x), start + len(x)
        q = self._linear(x, mixer.query).reshape(count, mixer.heads, -1)
        q, gate = q[..., : mixer.head_dim], q[..., mixer.head_dim :]
        k, v = (self._linear(x, weight).reshape(count, mixer.kv_heads, -1) for weight in (mixer.key, mixer.value))

        keys, values = cache
        positions = np.arange(start, end)
        q = rotary(self._norm(q, mixer.query_norm), positions, mixer.frequencies)
        keys[start:end] = rotary(self._norm(k, mixer.key_norm), positions, mixer.frequencies)
        values[start:end] = v

        y = attention(q, keys[:end], values[:end], scale=mixer.scale)
        if mixer.gated:
            y *= sigmoid(gate)
        return self._linear(y.reshape(count, -1), mixer.output)

    def _delta_net(self, x: Floats, mixer: DeltaNet, cache: Cache) -> tuple[Floats, Cache]:
        count, width, (history, state) = len(x), mixer.key_heads * mixer.key_dim, cache
        filtered, history = causal_conv(self._linear(x, mixer.qkv), self._weights[mixer.conv.name][:, 0], history)
        q, k, v = np.split(silu(filtered), [width, 2 * width], axis=1)
        q, k = (l2_norm(part.reshape(count, mixer.key_heads, -1)) for part in (q, k))
        v = v.reshape(count, mixer.value_heads, -1)
        if mixer.tiled:
            q, k = (np.tile(part, (1, mixer.value_heads // mixer.key_heads, 1)) for part in (q, k))

        step = softplus(self._linear(x, mixer.decay) + self._weights[mixer.dt_bias.name])
        log_decay = -np.exp(self._weights[mixer.a_log.name]) * step
        beta = sigmoid(self._linear(x, mixer.beta))
        y, state = delta_rule(q * mixer.key_dim**-0.5, k, v, log_decay, beta, state)

        y = self._norm(y, mixer.norm).reshape(count, -1) * silu(self._linear(x, mixer.gate))
        return self._linear(y, mixer.output), (history, state)


class CpuSequence:
    def __init__(self, backend: CpuBackend, capacity: int) -> None:
        self._backend = backend
        self._capacity = capacity
        self.reset()

    def reset(self) -> None:
        caches = [_empty_cache(layer.mixer, self._capacity) for layer in self._backend.architecture.layers]
        self._commit([], caches, np.empty(0, np.float32))

    def copy(self, capacity: int | None = None) -> "CpuSequence":
        twin = CpuSequence(self._backend, self._capacity if capacity is None else capacity)
        for layer, targets, sources in zip(self._backend.architecture.layers, twin._caches, self._caches, strict=True):
            used = slice(len(self.tokens) if isinstance(layer.mixer, Attention) else None)
            for target, source in zip(targets, sources, strict=True):
                target[used] = source[used]
        twin._commit(self.tokens.copy(), twin._caches, self._logits)
        return twin

    @np.errstate(all="ignore")  # whoever reads the logits reports the ones that are not finite
    def append(self, tokens: list[int], all_logits: bool) -> Floats:
        caches = self._caches
        logits = np.empty((len(tokens) if all_logits else 0, self._backend.architecture.vocab_size), np.float32)
        for at in range(0, len(tokens), _CHUNK):
            x, caches = self._backend.forward(tokens[at : at + _CHUNK], len(self.tokens) + at, caches)
            if all_logits:
                logits[at : at + _CHUNK] = self._backend.head(x)
        last = logits[-1] if all_logits else self._backend.head(x[-1])
        self._commit(self.tokens + tokens, caches, last.copy())
        return logits if all_logits else last

    def decode(self, n: int, sampling: Sampling, stop_tokens: frozenset[int]) -> Generator[int, None, None]:
        for _ in range(n):
            if not np.isfinite(self._logits).all():
                raise NonFiniteLogitsError
            token = sample(self._logits, self.tokens, **asdict(sampling))
            self.append([token], all_logits=False)
            yield token
            if token in stop_tokens:
                return

    def _commit(self, tokens: list[int], caches: list[Cache], logits: Floats) -> None:
        """The only change of state: one statement, so that an interrupt finds all of it done or none."""
        self.tokens, self._caches, self._logits = tokens, caches, logits


def _empty_cache(mixer: Attention | DeltaNet, capacity: int) -> Cache:
    if isinstance(mixer, Attention):
        shape = (capacity, mixer.kv_heads, mixer.head_dim)
        return np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    channels, _, taps = mixer.conv.shape
    state = np.zeros((mixer.value_heads, mixer.value_dim, mixer.key_dim), np.float32)
    return np.zeros((taps - 1, channels), np.float32), state
