"""From the metadata and tensors of a GGUF file to an `Architecture` and its arrays, as if it had not been converted."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble._checks import show
from nybble.checkpoint.gguf import Gguf
from nybble.checkpoint.tensors import Tensors, naming
from nybble.layers import Architecture, Attention, DeltaNet, Experts, Layer, Mlp, Norm, Tensor
from nybble.models import describe
from nybble.models.config import Config
from nybble.models.registry import FAMILIES

_MODEL_TYPES = {family.gguf.architecture: name for name, family in FAMILIES.items() if family.gguf}
_HYBRIDS, _GRANITES = ("qwen35", "qwen35moe"), ("granite", "granitemoe")
_EMBEDDING, _HEAD, _DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
# Ollama keeps the vision tower, its projector and the MTP head in the text model's file.
_UNNEEDED = re.compile(r"^(v|mm|mtp)\.|\.input_scale$")
_BY_LAYER = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")

_Floats = NDArray[np.float32]


class _Origin(NamedTuple):
    """Where the file has a tensor of the description."""

    name: str
    shape: tuple[int, ...]  # in the file
    rows: slice | NDArray[np.intp] | None = None
    restore: Callable[[_Floats], _Floats] | None = None  # for those that are no matrix


class GgufModel(Tensors[Any]):
    """Maps the names of `architecture` to arrays and Weights. Names and shapes are checked when it is made."""

    def __init__(self, file: Gguf) -> None:
        self._file = file
        kind = file.metadata.get("general.architecture")
        if not isinstance(kind, str) or kind not in _MODEL_TYPES:
            raise ValueError(
                f"{file.path} has the architecture {show(kind)}, but nybble runs only {', '.join(_MODEL_TYPES)}"
            )
        keys = _keys(file, kind)
        architecture = describe(_config(keys, file))
        layers = tuple(
            replace(layer, mixer=self._converted(layer.mixer, keys), mlp=self._stacks(layer.mlp, f"blk.{i}"))
            for i, layer in enumerate(architecture.layers)
        )
        self.architecture = replace(architecture, layers=layers)
        self._entries = {tensor.name: origin for tensor, origin in _origins(self.architecture, kind, file)}
        for origin in self._entries.values():
            self._check(origin)
        self._refuse_unused(range(len(layers), keys.size("block_count")))

    def __getitem__(self, name: str) -> Any:
        return self._read(self._entries[name])

    def _read(self, origin: _Origin) -> Any:
        value = self._file.read(origin.name, origin.rows)
        if origin.restore is None:
            return value
        with naming(origin.name):
            if not isinstance(value, np.ndarray):
                raise ValueError(f"it is {value.format}, but only matrices can be quantized")
            return origin.restore(value.astype(np.float32))

    def _converted(self, mixer: Attention | DeltaNet, keys: Config) -> Attention | DeltaNet:
        """Value heads keep the file's order: moving the output's columns would cut its blocks."""
        if isinstance(mixer, DeltaNet):
            return replace(mixer, tiled="ssm.v_head_reordered" not in keys or keys.flag("ssm.v_head_reordered"))
        if _DIVISORS not in self._file or not mixer.frequencies:
            return mixer
        origin = _Origin(_DIVISORS, (len(mixer.frequencies),), restore=_positive)
        self._check(origin)
        return replace(mixer, frequencies=tuple((np.array(mixer.frequencies) / self._read(origin)).tolist()))

    def _stacks(self, mlp: Mlp | Experts, at: str) -> Mlp | Experts:
        """Gate and up stay apart where the file has them so, since their types can differ."""
        if isinstance(mlp, Mlp) or f"{at}.ffn_gate_up_exps.weight" in self._file:
            return mlp
        (fused,), (experts, hidden, width) = mlp.gate_up, mlp.down.shape
        names = (fused.name.replace("gate_up", part) for part in ("gate", "up"))
        return replace(mlp, gate_up=tuple(Tensor(name, (experts, width, hidden)) for name in names))

    def _check(self, origin: _Origin) -> None:
        if (shape := _shape(self._file, origin.name)) != origin.shape:
            raise ValueError(
                f"tensor {origin.name} has shape {list(shape)}, but the file's metadata needs {list(origin.shape)}"
            )

    def _refuse_unused(self, predictors: range) -> None:
        """`predictors` are the blocks of the MTP head, which only guesses further tokens."""
        for name in sorted(self._file.keys() - {_DIVISORS, *(origin.name for origin in self._entries.values())}):
            block = re.match(r"blk\.(\d{1,9})\.", name)
            if not (_UNNEEDED.search(name) or (block and int(block[1]) in predictors)):
                raise ValueError(f"{self._file.path} has a tensor {show(name)}, for which the model has no place")


def _shape(file: Gguf, name: str) -> tuple[int, ...]:
    if name not in file:
        raise ValueError(f"{file.path} has no tensor {name}, which the model needs")
    return file.shape(name)


def _keys(file: Gguf, kind: str) -> Config:
    """The architecture's own keys. A size may be listed by layer, with 0 for the layers that lack such a part."""
    if file.metadata.get("general.type") == "adapter":
        raise ValueError(f"{file.path} is an adapter, which nybble does not apply; merge it with llama-export-lora")
    if rotation := next((key for key in file.metadata if key.startswith("prism.hadamard.")), None):
        raise ValueError(f"{file.path} has the key {show(rotation)}, but nybble does not rotate activations")
    prefix = f"{kind}."
    keys = {key.removeprefix(prefix): file.metadata[key] for key in file.metadata if key.startswith(prefix)}
    for key in _BY_LAYER:
        if isinstance(keys.get(key), list):
            first, *others = [size for size in keys[key] if size] or [0]
            if any(size != first for size in others):
                raise ValueError(f"{prefix}{key} is {show(keys[key])}, but nybble needs one size for all layers")
            keys[key] = first
    if "norm_top_k_prob" in keys:  # Ollama's name
        keys["expert_weights_norm"] = keys["norm_top_k_prob"]
    return Config(keys, kind)


def _config(keys: Config, file: Gguf) -> dict[str, Any]:
    """What config.json said. It is checked here, so that errors name the file's keys."""
    keys.refuse("sliding windows", "attention.sliding_window")
    keys.refuse("capped activations", "attention.clamp_kqv", "attn_logit_softcapping", "final_logit_softcapping")
    keys.refuse("linear biases of attention", "attention.max_alibi_bias")
    keys.choice("attention.causal", True)
    keys.choice("rope.scaling.attn_factor", 1)
    if keys.choice("rope.scaling.type", "linear", "none") == "linear":  # which does nothing without a factor
        keys.choice("rope.scaling.factor", 1, 0)
        keys.choice("rope.scale_linear", 1, 0)

    hidden, blocks = keys.size("embedding_length"), keys.size("block_count", limit=1024)
    depth = blocks - (keys.size("nextn_predict_layers", limit=blocks - 1) if keys.get("nextn_predict_layers", 0) else 0)
    heads, kv_heads = keys.heads("attention.head_count", "attention.head_count_kv")
    head_dim = keys.size("attention.key_length", hidden // heads, limit=4096)
    keys.choice("attention.value_length", head_dim)
    config = {
        "model_type": _MODEL_TYPES[keys.name],
        "vocab_size": math.prod(_shape(file, _EMBEDDING)[:-1]),
        "tie_word_embeddings": _HEAD not in file,
        "hidden_size": hidden,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length", limit=1 << 30),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon", limit=1),
        "rope_theta": keys.positive("rope.freq_base", 10_000, low=1),
        **_mlp_config(keys, file, depth),
        **_multipliers(keys, head_dim),
    }
    if keys.name not in _HYBRIDS:
        keys.choice("rope.dimension_count", head_dim)
        return config

    value_heads, key_heads = keys.heads("ssm.time_step_rank", "ssm.group_count")
    recurrent = {name.partition(".ssm_")[0] for name in file}
    return config | {
        # Rounded up, since the share is multiplied out again and then cut to an integer.
        "partial_rotary_factor": math.nextafter(keys.size("rope.dimension_count", limit=head_dim) / head_dim, 1),
        "layer_types": ["linear_attention" if f"blk.{i}" in recurrent else "full_attention" for i in range(depth)],
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size", limit=4096),
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel", limit=64),
    }


def _mlp_config(keys: Config, file: Gguf, depth: int) -> dict[str, Any]:
    if not keys.name.endswith("moe"):
        keys.refuse("experts in this architecture", "expert_count")
        return {"intermediate_size": keys.size("feed_forward_length")}
    keys.choice("expert_gating_func", 1)  # softmax
    keys.choice("expert_weights_scale", 1, 0)
    keys.choice("expert_group_count", 1, 0)
    experts = keys.size("expert_count", limit=4096)
    config = {"num_experts": experts, "num_experts_per_tok": keys.size("expert_used_count", limit=experts)}
    if keys.name == "qwen3moe":
        dense = [i for i in range(depth) if f"blk.{i}.ffn_gate.weight" in file]
        return config | {
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
            "norm_topk_prob": "expert_weights_norm" not in keys or keys.flag("expert_weights_norm"),
            "mlp_only_layers": dense,
            "intermediate_size": keys.size("feed_forward_length") if dense else None,
        }
    keys.choice("expert_weights_norm", True)
    if keys.name == "granitemoe":
        return config | {"intermediate_size": keys.size("feed_forward_length")}
    return config | {
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
    }


def _multipliers(keys: Config, head_dim: int) -> dict[str, Any]:
    if keys.name not in _GRANITES:
        keys.refuse("other multipliers", "attention.scale", "embedding_scale", "residual_scale", "logit_scale")
        return {}
    keys.choice("rope.scaling.finetuned", True)  # in Granite's files, false switches the rotation off
    return {
        "attention_multiplier": keys.positive("attention.scale", head_dim**-0.5),
        "embedding_multiplier": keys.positive("embedding_scale", 1),
        "residual_multiplier": keys.positive("residual_scale", 1),
        "logits_scaling": keys.positive("logit_scale", 1, low=1e-30),
    }


_Pair = tuple[Tensor, _Origin]


def _origins(architecture: Architecture, kind: str, file: Gguf) -> Iterator[_Pair]:
    yield _matrix(architecture.embedding, _EMBEDDING)
    if architecture.head != architecture.embedding:
        yield _matrix(architecture.head, _HEAD)
    yield _norm(architecture.final_norm, "output_norm.weight")
    for i, layer in enumerate(architecture.layers):
        yield from _layer(layer, f"blk.{i}", kind, file)


def _layer(layer: Layer, at: str, kind: str, file: Gguf) -> Iterator[_Pair]:
    names = FAMILIES[_MODEL_TYPES[kind]].gguf
    assert names
    yield _norm(layer.mixer_norm, f"{at}.attn_norm.weight")
    if isinstance(layer.mixer, Attention):
        yield from _attention(layer.mixer, at, file, adjacent=names.adjacent_pairs)
    else:
        yield from _delta_net(layer.mixer, at, file)
    yield _norm(layer.mlp_norm, f"{at}.{names.mlp_norm}.weight")
    yield from _mlp(layer.mlp, at) if isinstance(layer.mlp, Mlp) else _experts(layer.mlp, at, file)


def _mlp(mlp: Mlp, at: str, suffix: str = "") -> Iterator[_Pair]:
    for tensor, part in ((mlp.gate, "gate"), (mlp.up, "up"), (mlp.down, "down")):
        yield _matrix(tensor, f"{at}.ffn_{part}{suffix}.weight")


def _experts(mlp: Experts, at: str, file: Gguf) -> Iterator[_Pair]:
    yield _matrix(mlp.router, f"{at}.ffn_gate_inp.weight")
    parts = ("gate_up", "down") if len(mlp.gate_up) == 1 else ("gate", "up", "down")
    for tensor, part in zip((*mlp.gate_up, mlp.down), parts, strict=True):
        yield _matrix(tensor, f"{at}.ffn_{part}_exps.weight")
    if mlp.shared and mlp.shared_gate:
        yield from _mlp(mlp.shared, at, "_shexp")
        name, shape = f"{at}.ffn_gate_inp_shexp.weight", mlp.shared_gate.shape
        if len(_shape(file, name)) == 1:  # writers differ on whether one row is a matrix
            yield mlp.shared_gate, _Origin(name, shape[1:], restore=np.atleast_2d)
        else:
            yield _matrix(mlp.shared_gate, name)


def _attention(mixer: Attention, at: str, file: Gguf, *, adjacent: bool) -> Iterator[_Pair]:
    """If `adjacent`, the file has put side by side the rows of a head that turn together, i and i + head_dim / 2."""
    projections = {"q": mixer.query, "k": mixer.key, "v": mixer.value}
    merged, start = f"{at}.attn_qkv.weight", 0
    merged_shape = sum(tensor.shape[0] for tensor in projections.values()), mixer.query.shape[1]
    for letter, tensor in projections.items():
        rows, is_permuted = np.arange(tensor.shape[0]), adjacent and letter != "v"
        if is_permuted:
            rows = rows.reshape(-1, mixer.head_dim // 2, 2).mT.ravel()
        if merged in file:
            yield tensor, _Origin(merged, merged_shape, start + rows)
        else:
            yield tensor, _Origin(f"{at}.attn_{letter}.weight", tensor.shape, rows if is_permuted else None)
        start += len(rows)
    for norm, letter in ((mixer.query_norm, "q"), (mixer.key_norm, "k")):
        if norm:
            yield _norm(norm, f"{at}.attn_{letter}_norm.weight")
    yield _matrix(mixer.output, f"{at}.attn_output.weight")


def _delta_net(mixer: DeltaNet, at: str, file: Gguf) -> Iterator[_Pair]:
    for merged, (upper, upper_name), (lower, lower_name) in (
        (f"{at}.attn_qkv_gate.weight", (mixer.qkv, "attn_qkv"), (mixer.gate, "attn_gate")),
        (f"{at}.ssm_beta_alpha.weight", (mixer.beta, "ssm_beta"), (mixer.decay, "ssm_alpha")),
    ):
        if merged in file:
            cut, shape = upper.shape[0], (upper.shape[0] + lower.shape[0], upper.shape[1])
            yield upper, _Origin(merged, shape, slice(cut))
            yield lower, _Origin(merged, shape, slice(cut, None))
        else:
            yield _matrix(upper, f"{at}.{upper_name}.weight")
            yield _matrix(lower, f"{at}.{lower_name}.weight")
    channels, _, taps = mixer.conv.shape
    yield mixer.conv, _Origin(f"{at}.ssm_conv1d.weight", (channels, taps), restore=lambda conv: conv[:, None])
    yield mixer.a_log, _Origin(f"{at}.ssm_a", mixer.a_log.shape, restore=_log_of_negated)
    dt_bias = f"{at}.ssm_dt" if f"{at}.ssm_dt" in file else f"{at}.ssm_dt.bias"  # Ollama writes no suffix
    yield mixer.dt_bias, _Origin(dt_bias, mixer.dt_bias.shape, restore=np.asarray)
    yield _norm(mixer.norm, f"{at}.ssm_norm.weight")
    yield _matrix(mixer.output, f"{at}.ssm_out.weight")


def _matrix(tensor: Tensor, name: str) -> _Pair:
    return tensor, _Origin(name, tensor.shape)


def _norm(norm: Norm, name: str) -> _Pair:
    """The file's weights include the offset."""
    return norm.weight, _Origin(name, norm.weight.shape, restore=lambda weight: weight - np.float32(norm.offset))


def _positive(divisors: _Floats) -> _Floats:
    if not (divisors > 0).all():
        raise ValueError(f"it holds {divisors.min():g}, but its values divide frequencies and must be positive")
    return divisors


@np.errstate(divide="ignore")  # a head that never forgets
def _log_of_negated(rates: _Floats) -> _Floats:
    if not (rates <= 0).all():
        raise ValueError(f"it holds {rates.max():g}, but its values are -exp(A_log) and cannot be positive")
    return np.log(-rates)
