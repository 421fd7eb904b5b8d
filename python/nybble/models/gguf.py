"""From the metadata and tensors of a GGUF file to an `Architecture` and its arrays, as if it had not been converted."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble._checks import show
from nybble.checkpoint.gguf import Gguf
from nybble.checkpoint.tensors import Tensors, naming
from nybble.layers import Attention, DeltaNet, Experts, Kda, Norm, Tensor, find
from nybble.models import describe
from nybble.models.decoder import MTP_PREFIX
from nybble.models.gguf_keys import DIVISORS, GgufKeys
from nybble.models.registry import FAMILIES

_MODEL_TYPES = {family.gguf.architecture: name for name, family in FAMILIES.items() if family.gguf}
# Ollama keeps the vision tower, its projector and the MTP head in the text model's file.
_UNNEEDED = re.compile(r"^(v|mm|mtp)\.|\.input_scale$")
_PARTS = ("gate", "up", "gate_up", "down")

# The file's usual names. A module keeps its ".weight" and ".bias", and for a bare parameter the whole name stands here.
_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in _PARTS},
    **{f"{block}.{router}": "ffn_gate_inp" for block in ("mlp", "block_sparse_moe") for router in ("gate", "router")},
    **{
        f"{block}experts.{part}_proj": f"ffn_{part}_exps.weight"
        for block in ("mlp.", "block_sparse_moe.", "")
        for part in _PARTS
    },
    **{f"mlp.shared_{noun}.{part}_proj": f"ffn_{part}_shexp" for noun in ("expert", "experts") for part in _PARTS},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
# The MTP head is the block after the model's last. These are its modules outside its layer.
_MTP_MODULES = {
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "fc": "nextn.eh_proj",
    "norm": "nextn.shared_head_norm",
}

_Floats = NDArray[np.float32]


class _Origin(NamedTuple):
    """Where the file has a tensor of the description."""

    name: str
    shape: tuple[int, ...]  # in the file
    rows: slice | NDArray[np.intp] | None = None
    restore: Callable[[_Floats], _Floats] | None = None  # for those that are no matrix


_Pair = tuple[Tensor, _Origin]


class GgufModel(Tensors[Any]):
    """Maps the names of `architecture` to arrays and Weights.

    Names and shapes are checked when it is made, but those of the MTP head only when it is read.
    """

    def __init__(self, file: Gguf) -> None:
        kind = file.metadata.get("general.architecture")
        if not isinstance(kind, str) or kind not in _MODEL_TYPES:
            known = ", ".join(sorted(_MODEL_TYPES))
            raise ValueError(f"{file.path} has the architecture {show(kind)}, but nybble runs only {known}")
        self._file, self._keys, own = file, GgufKeys(file, kind), FAMILIES[_MODEL_TYPES[kind]].gguf
        assert own
        self._modules, self._adjacent_pairs = {**_MODULES, **own.modules}, own.adjacent_pairs
        config = self._keys.completed({"model_type": _MODEL_TYPES[kind], **own.settings(self._keys)})
        self.architecture = describe(config, self._original_names())
        if own.tiled_heads and self._keys.flag("ssm.v_head_reordered", True):
            self._tile_heads()
        self._entries = {tensor.name: origin for tensor, origin in self._origins(self.architecture)}
        for origin in self._entries.values():
            self._check(origin)
        self._refuse_unused()
        self._entries |= {tensor.name: origin for tensor, origin in self._origins(self.architecture.mtp)}

    def __getitem__(self, name: str) -> Any:
        self._check(origin := self._entries[name])
        value = self._file.read(origin.name, origin.rows)
        if origin.restore is None:
            return value
        with naming(origin.name):
            if not isinstance(value, np.ndarray):
                raise ValueError(f"it is {value.format}, but only matrices can be quantized")
            return origin.restore(value.astype(np.float32))

    def length(self, name: str) -> int | None:
        self._check(origin := self._entries[name])
        return origin.shape[0] if origin.rows is None and origin.restore is None else None

    def piece(self, name: str, rows: slice) -> Any:
        return self._file.read(self._entries[name].name, rows)

    def _check(self, origin: _Origin) -> None:
        if (shape := self._keys.shape(origin.name)) != origin.shape:
            raise ValueError(
                f"tensor {origin.name} has shape {list(shape)}, but the file's metadata needs {list(origin.shape)}"
            )

    def _name(self, original: str) -> str:
        match = re.fullmatch(r"(?:model\.|mtp\.)?(?:layers\.(\d+)\.)?(.*?)(\.weight|\.bias|)", original)
        assert match
        if original.startswith(MTP_PREFIX):
            return f"blk.{self._keys.depth}.{(self._modules if match[1] else _MTP_MODULES)[match[2]]}{match[3]}"
        return f"{f'blk.{match[1]}.' if match[1] else ''}{self._modules[match[2]]}{match[3]}"

    def _original_names(self) -> set[str]:
        """What the layers' tensors may have been called. That tells the form of those which have several."""
        suffixes = [module + kind for module in self._modules for kind in ("", ".weight")]
        layers = [*(f"model.layers.{i}." for i in range(self._keys.depth)), f"{MTP_PREFIX}layers.0."]
        names = [layer + suffix for layer in layers for suffix in suffixes]
        names += [f"{MTP_PREFIX}{module}.weight" for module in _MTP_MODULES]
        return {name for name in names if self._name(name) in self._file and "embed_tokens" not in name}

    def _tile_heads(self) -> None:
        """Value heads keep the file's order: moving the output's columns would cut its blocks."""
        layers = tuple(
            replace(layer, mixer=replace(layer.mixer, tiled=True)) if isinstance(layer.mixer, DeltaNet) else layer
            for layer in self.architecture.layers
        )
        self.architecture = replace(self.architecture, layers=layers)

    def _origins(self, part: object) -> Iterator[_Pair]:
        """First each tensor as it is, and then again those that the converter changes."""
        for tensor in find(Tensor, part):
            yield self._as_is(tensor)
        for norm in find(Norm, part):  # the file's weights include the offset
            yield self._as_is(norm.weight, restore=partial(np.add, np.float32(-norm.offset)))
        for mixer in find(Attention, part):
            yield from self._attention(mixer, mixer.qkv)
            yield from self._attention(mixer, mixer.qkv_biases)
        for delta_net in find(DeltaNet, part):
            yield from self._delta_net(delta_net)
        for kda in find(Kda, part):
            yield from self._kda(kda)
        for gate in filter(None, (mlp.shared_gate for mlp in find(Experts, part))):
            name = self._name(gate.name)
            if name in self._file and len(self._file.shape(name)) == 1:  # writers differ on whether a row is a matrix
                yield self._as_is(gate, shape=gate.shape[1:], restore=np.atleast_2d)

    def _as_is(self, tensor: Tensor, **changes: Any) -> _Pair:
        origin = _Origin(self._name(tensor.name), tensor.shape, restore=np.asarray if len(tensor.shape) == 1 else None)
        return tensor, origin._replace(**changes)

    def _parts(self, tensors: tuple[Tensor, ...], merged: str) -> Iterator[_Pair]:
        """Tensors that the file may have as one."""
        block, _, suffix = self._name(tensors[0].name).rsplit(".", 2)
        name, start = f"{block}.{merged}.{suffix}", 0
        shape = sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:]
        for tensor in tensors:
            rows, start = slice(start, start + tensor.shape[0]), start + tensor.shape[0]
            is_merged = name in self._file and len(tensors) > 1
            yield self._as_is(tensor, name=name, shape=shape, rows=rows) if is_merged else self._as_is(tensor)

    def _attention(self, mixer: Attention, tensors: tuple[Tensor, ...]) -> Iterator[_Pair]:
        """The file may have put side by side the rows of a head that turn together, i and i + head_dim / 2."""
        for i, (tensor, origin) in enumerate(self._parts(tensors, "attn_qkv") if tensors else ()):
            if self._adjacent_pairs and i < 2:
                rows = np.arange(origin.shape[0])[slice(None) if origin.rows is None else origin.rows]
                origin = origin._replace(rows=rows.reshape(-1, mixer.head_dim // 2, 2).mT.ravel())
            yield tensor, origin

    def _delta_net(self, mixer: DeltaNet) -> Iterator[_Pair]:
        yield from self._parts(mixer.qkvz, "attn_qkv_gate")
        yield from self._parts(mixer.ba, "ssm_beta_alpha")
        yield self._as_is(mixer.conv, shape=mixer.conv.shape[::2], restore=lambda conv: conv[:, None])
        yield self._as_is(mixer.a_log, restore=_log_of_negated)
        if (bare := self._name(mixer.dt_bias.name).removesuffix(".bias")) in self._file:  # as Ollama writes it
            yield self._as_is(mixer.dt_bias, name=bare)

    def _kda(self, mixer: Kda) -> Iterator[_Pair]:
        """Writers differ in the axes of size 1."""
        for tensor in (*mixer.convs, mixer.a_log):
            shape = self._keys.shape(self._name(tensor.name))
            fits = [size for size in shape if size > 1] == [size for size in tensor.shape if size > 1]
            restore = partial(_reshaped, tensor.shape, _log_of_negated if tensor == mixer.a_log else np.asarray)
            yield self._as_is(tensor, shape=shape if fits else tensor.shape, restore=restore)

    def _refuse_unused(self) -> None:
        """The blocks past the model's depth are those of the MTP head, which only guesses further tokens."""
        for name in sorted(self._file.keys() - {*DIVISORS, *(origin.name for origin in self._entries.values())}):
            block = re.match(r"blk\.(\d{1,9})\.", name)
            if not (_UNNEEDED.search(name) or (block and self._keys.depth <= int(block[1]) < self._keys.blocks)):
                raise ValueError(f"{self._file.path} has a tensor {show(name)}, for which the model has no place")


def _reshaped(shape: tuple[int, ...], restore: Callable[[_Floats], _Floats], values: _Floats) -> _Floats:
    return restore(values).reshape(shape)


@np.errstate(divide="ignore")  # a head that never forgets
def _log_of_negated(rates: _Floats) -> _Floats:
    if not (rates <= 0).all():
        raise ValueError(f"it holds {rates.max():g}, but its values are -exp(A_log) and cannot be positive")
    return np.log(-rates)
