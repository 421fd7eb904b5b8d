"""The peer for decode.py: Qwen3.5 in PyTorch with fused projections, torch.compile, and one CUDA graph a token."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nybble import layers
from nybble.layers import Architecture, Attention, DeltaNet


def norm(x: Tensor, scale: Tensor) -> Tensor:
    return F.rms_norm(x.float(), scale.shape, scale, 1e-6).to(x.dtype)


@torch.compile(fullgraph=True)
def mlp(x: Tensor, scale: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = F.linear(norm(x, scale), gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, down)


@torch.compile(fullgraph=True)
def delta_net(x: Tensor, w: dict[str, Tensor], history: Tensor, state: Tensor) -> Tensor:
    heads, dim, _ = state.shape  # as many key heads as value heads
    qkv, z, a, b = F.linear(norm(x, w["norm"]), w["in"])[0].split([3 * heads * dim, heads * dim, heads, heads])
    window = torch.cat([history, qkv[:, None]], 1)
    history.copy_(window[:, 1:])
    q, k, v = F.silu((window.float() * w["taps"]).sum(1)).view(3, heads, dim)
    q, k = (y * torch.rsqrt(y.square().sum(1, keepdim=True) + 1e-6) for y in (q, k))
    decayed = state * torch.exp(-w["a_log"].exp() * F.softplus(a + w["dt_bias"]))[:, None, None]
    correction = b.float().sigmoid()[:, None] * (v - (decayed * k[:, None]).sum(2))
    state.copy_(decayed + correction[:, :, None] * k[:, None])
    out = norm((state * q[:, None]).sum(2) * dim**-0.5, w["out_norm"]) * F.silu(z.view(heads, dim).float())
    return x + F.linear(out.view(1, -1).to(x.dtype), w["out"])


@torch.compile(fullgraph=True)
def attention(x: Tensor, w: dict[str, Tensor], keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
    kv_heads, capacity, dim = keys.shape
    projected = F.linear(norm(x, w["norm"]), w["in"]).view(-1, dim)
    q, gate = projected[: -2 * kv_heads].view(-1, 2, dim).unbind(1)
    k, v = projected[-2 * kv_heads :].chunk(2)
    angles, pairs = position * w["frequencies"], len(w["frequencies"])

    def rotate(y: Tensor) -> Tensor:
        low, high, rest = y.float().split([pairs, pairs, dim - 2 * pairs], 1)
        turned = [low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin(), rest]
        return torch.cat(turned, 1).to(y.dtype)

    keys[:, position], values[:, position] = rotate(norm(k, w["key_norm"]))[:, None], v[:, None]
    scores = rotate(norm(q, w["query_norm"])).view(kv_heads, -1, dim) @ keys.mT * dim**-0.5
    scores = scores.float().masked_fill(torch.arange(capacity, device=x.device) > position, -torch.inf)
    out = (scores.softmax(-1).to(x.dtype) @ values).view(-1, dim) * gate.sigmoid()
    return x + F.linear(out.view(1, -1), w["out"])


@torch.compile(fullgraph=True)
def head(x: Tensor, scale: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    logits = F.linear(norm(x, scale), weight)
    return logits[0], logits.argmax(1)


class TorchDecoder:
    """Each `step` appends `token`, and replaces it with the greedy choice."""

    def __init__(self, architecture: Architecture, arrays: Mapping[str, Tensor], capacity: int) -> None:
        self._arrays, self._capacity = arrays, capacity
        self._embedding = arrays[architecture.embedding.name]
        self._final_scale = self._scale(architecture.final_norm)
        self.token, self._position = (self._embedding.new_zeros(1, dtype=torch.long) for _ in range(2))
        self._state = [self._position]
        self._branches: list[Callable[[Tensor], Tensor]] = []
        for layer in architecture.layers:
            mixer, scale = layer.mixer, self._scale(layer.mixer_norm)
            add_mixer = self._attention if isinstance(mixer, Attention) else self._delta_net
            gate_up, down = self._fused(*layer.mlp.gate_up), self._fused(layer.mlp.down)
            self._branches += [
                add_mixer(mixer, {"norm": scale, "out": self._fused(mixer.output)}),
                partial(mlp, scale=self._scale(layer.mlp_norm), gate_up=gate_up, down=down),
            ]
        self._forward()  # compiles
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._forward()
        self.step = graph.replay

    def prefill(self, tokens: list[int]) -> Tensor:
        """Starts again from `tokens`, and returns the logits after them."""
        for tensor in self._state:
            tensor.zero_()
        for token in tokens:
            self.token.fill_(token)
            self.step()
        return self._logits.float()

    def _forward(self) -> None:
        x = self._embedding[self.token]
        for branch in self._branches:
            x = branch(x)
        self._logits, choice = head(x, self._final_scale, self._embedding)
        self.token.copy_(choice)
        self._position += 1

    def _fused(self, *tensors: layers.Tensor) -> Tensor:
        return torch.cat([self._arrays[tensor.name] for tensor in tensors])

    def _scale(self, norm: layers.Norm) -> Tensor:
        return self._fused(norm.weight).float() + norm.offset

    def _attention(self, mixer: Attention, w: dict[str, Tensor]) -> Callable[[Tensor], Tensor]:
        w["in"] = self._fused(*mixer.qkv)
        w["query_norm"], w["key_norm"] = self._scale(mixer.query_norm), self._scale(mixer.key_norm)
        w["frequencies"] = w["norm"].new_tensor(mixer.rotary.frequencies)
        keys, values = (w["in"].new_zeros(mixer.kv_heads, self._capacity, mixer.head_dim) for _ in range(2))
        return partial(attention, w=w, keys=keys, values=values, position=self._position)

    def _delta_net(self, mixer: DeltaNet, w: dict[str, Tensor]) -> Callable[[Tensor], Tensor]:
        w["in"] = self._fused(*mixer.qkvz, *reversed(mixer.ba))
        w["taps"], w["out_norm"] = self._fused(mixer.conv)[:, 0].float(), self._scale(mixer.norm)
        w["a_log"], w["dt_bias"] = self._fused(mixer.a_log).float(), self._fused(mixer.dt_bias).float()
        history = w["in"].new_zeros(len(w["taps"]), 3)
        state = w["norm"].new_zeros(mixer.value_heads, mixer.value_dim, mixer.key_dim)
        self._state += [history, state]
        return partial(delta_net, w=w, history=history, state=state)
