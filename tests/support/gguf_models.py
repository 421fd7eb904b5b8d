"""Converts a transformers model to a GGUF file, written by the gguf package.

write_gguf(path, config, arrays, types) is the whole conversion. For types that the package cannot quantize to,
`randomize` first puts random blocks' values into the model, and gives the blocks.
"""

import json
import re
from typing import NamedTuple

import gguf
import numpy as np
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support.weights import random_stored

Type = gguf.GGMLQuantizationType

_ARCHITECTURES = {
    **{name: name for name in ("llama", "smollm3", "qwen3", "granite", "granitemoe")},
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_moe_text": "qwen35moe",
}
_NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    **{f"mlp.{part}_proj.weight": f"ffn_{part}.weight" for part in ("gate", "up", "down")},
    **{f"self_attn.{part}_proj.weight": f"attn_{part}.weight" for part in "qkv"},
    **{f"self_attn.{part}_norm.weight": f"attn_{part}_norm.weight" for part in "qk"},
    **{f"mlp.shared_expert.{part}_proj.weight": f"ffn_{part}_shexp.weight" for part in ("gate", "up", "down")},
    **{
        f"{block}.experts.{part}_proj": f"ffn_{part}_exps.weight"
        for block in ("mlp", "block_sparse_moe")
        for part in ("gate", "up", "gate_up", "down")
    },
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "mlp.shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
}
_MTP_NAMES = {
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.fc.weight": "eh_proj",
    "mtp.norm.weight": "shared_head_norm",
}
_OPTIONAL_KEYS = {
    "feed_forward_length": "intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


class Blocks(NamedTuple):
    """A matrix as the file will hold it: uint8 ``[N, bytes per row]``, in the file's order of rows and columns."""

    type: str
    data: np.ndarray


def _settings(config):
    text = config.get("text_config", config)
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(text)))


def _is_hybrid(settings):
    return settings.model_type.startswith("qwen3_5")


def _name(settings, name):
    if name in _MTP_NAMES:
        return f"blk.{settings.num_hidden_layers}.nextn.{_MTP_NAMES[name]}.weight"
    name = name.replace("mtp.layers.0.", f"model.layers.{settings.num_hidden_layers}.")
    layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
    name = f"blk.{layer[1]}.{_NAMES[layer[2]]}" if layer else _NAMES[name]
    return name.replace("ffn_norm", "post_attention_norm") if _is_hybrid(settings) else name


def _places(settings, name, shape):
    """The axis that conversion reorders, and where each of its entries goes."""
    is_llama = settings.model_type in ("llama", "smollm3", "granite", "granitemoe")
    if is_llama and name.endswith(("q_proj.weight", "k_proj.weight")):
        head, row = np.divmod(np.arange(shape[0]), settings.head_dim)
        half, i = np.divmod(row, settings.head_dim // 2)
        return 0, head * settings.head_dim + 2 * i + half
    if "linear_attn" not in name or name.endswith("norm.weight"):
        return 0, np.arange(shape[0])
    axis, key_heads, heads = int("out_proj" in name), settings.linear_num_key_heads, settings.linear_num_value_heads
    width = 1 if shape[axis] == heads else settings.linear_value_head_dim
    start = shape[axis] - heads * width  # queries and keys stay
    head, within = np.divmod(np.arange(heads * width), width)
    key_head, i = np.divmod(head, heads // key_heads)
    return axis, np.r_[:start, start + (i * key_heads + key_head) * width + within]


def _converted(settings, name, array):
    axis, places = _places(settings, name, array.shape)
    array = np.take(array, np.argsort(places), axis)
    if _is_hybrid(settings) and "norm" in name and "linear_attn" not in name:
        return array + 1
    return -np.exp(array) if name.endswith("A_log") else array[:, 0] if "conv1d" in name else array


def _hold(settings, name, array, blocks):
    """Gives the torch tensor `array` the values of the blocks."""
    values = gguf.quants.dequantize(blocks.data, Type[blocks.type])
    axis, places = _places(settings, name, values.shape)
    array.copy_(torch.tensor(np.take(values, places, axis)))
    return blocks


def randomize(config, arrays, choose):
    """Overwrites matrices of `arrays` with the values of random blocks, and returns those as `types` for write_gguf.

    `choose(name, shape)` gives any type's name for a matrix or a stack, or None to leave it alone.
    """
    settings, blocks = _settings(config), {}
    for seed, (name, array) in enumerate(arrays.items()):
        if (array.ndim == 2 or ".experts." in name) and (kind := choose(name, tuple(array.shape))):
            data = random_stored(kind, array[..., 0].numel(), array.shape[-1], seed).arguments["blocks"]
            data = data.reshape(*array.shape[:-1], -1)
            blocks[name] = _hold(settings, name, array, Blocks(kind, data))
    return blocks


def quantize(config, arrays, choose):
    """As `randomize`, but the gguf package rounds the matrices, so the types must be those that it can write."""
    settings, blocks = _settings(config), {}
    for name, array in arrays.items():
        if array.ndim == 2 and (kind := choose(name, tuple(array.shape))):
            data = gguf.quants.quantize(_converted(settings, name, _floats(array)), Type[kind])
            blocks[name] = _hold(settings, name, array, Blocks(kind, data.view(np.uint8)))
    return blocks


def _floats(array):
    return torch.as_tensor(array).float().cpu().numpy()


def _metadata(settings):
    rope = settings.rope_parameters
    keys = {
        "block_count": settings.num_hidden_layers,
        "context_length": settings.max_position_embeddings,
        "embedding_length": settings.hidden_size,
        **{key: getattr(settings, name, None) for key, name in _OPTIONAL_KEYS.items()},
        "expert_count": getattr(settings, "num_experts", getattr(settings, "num_local_experts", None)),
        "expert_weights_norm": None if getattr(settings, "norm_topk_prob", True) else False,
        "attention.head_count": settings.num_attention_heads,
        "attention.head_count_kv": settings.num_key_value_heads,
        "attention.key_length": settings.head_dim,
        "attention.value_length": settings.head_dim,
        "attention.layer_norm_rms_epsilon": float(settings.rms_norm_eps),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(settings.head_dim * rope.get("partial_rotary_factor", 1)),
    }
    if _is_hybrid(settings):
        keys |= {
            "ssm.conv_kernel": settings.linear_conv_kernel_dim,
            "ssm.state_size": settings.linear_key_head_dim,
            "ssm.group_count": settings.linear_num_key_heads,
            "ssm.time_step_rank": settings.linear_num_value_heads,
            "ssm.inner_size": settings.linear_num_value_heads * settings.linear_value_head_dim,
            "full_attention_interval": settings.layer_types.index("full_attention") + 1,
            "rope.dimension_sections": [11, 11, 10, 0],
        }
    return {f"{_ARCHITECTURES[settings.model_type]}.{key}": value for key, value in keys.items()}


def tokenizer_keys(tokenizer, pre, size=None, template=None, **ids):
    """The metadata for a `tokenizers.Tokenizer`, padded to `size` tokens. `ids` are such as eos=2."""
    vocabulary = {i: token for token, i in tokenizer.get_vocab().items()}
    added = {i: "CONTROL" if t.special else "USER_DEFINED" for i, t in tokenizer.get_added_tokens_decoder().items()}
    every = range(size or len(vocabulary))
    merges = [m if isinstance(m, str) else " ".join(m) for m in json.loads(tokenizer.to_str())["model"]["merges"]]
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [vocabulary.get(i, f"[PAD{i}]") for i in every],
        "token_type": [int(gguf.TokenType[added.get(i, "NORMAL" if i in vocabulary else "UNUSED")]) for i in every],
        "merges": merges,
        **{f"{role}_token_id": token for role, token in ids.items()},
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}


def write_gguf(path, config, arrays, types=None, *, merged=False, mtp=False, keys=None, tensors=None, **options):
    """Returns `path`, which a split file's parts are named after.

    Args:
        config, arrays: As `Model.from_arrays` takes them, with names that start with "model.".
        types: For some names, a `Blocks`, or the name of a type that the gguf package quantizes to. The rest are F32.
        merged: Join DeltaNet's input projections in pairs, whose types must then agree.
        mtp: Add an incomplete block for predicting further tokens. A whole one comes from `arrays`.
        keys, tensors: Added to, or with None taken from, what the conversion gives, under the file's names.
        options: For gguf.GGUFWriter, such as split_max_tensors.
    """
    settings, stored = _settings(config), {}
    architecture, metadata = _ARCHITECTURES[settings.model_type], _metadata(settings)
    for name, array in arrays.items():
        kind = (types or {}).get(name)
        if not isinstance(value := kind, Blocks):
            value = _converted(settings, name, _floats(array))
            value = Blocks(kind, gguf.quants.quantize(value, Type[kind]).view(np.uint8)) if kind else value
        stored[_name(settings, name)] = value
    if settings.rope_parameters["rope_type"] == "llama3":
        plain = settings.rope_parameters["rope_theta"] ** -(np.arange(0, settings.head_dim, 2) / settings.head_dim)
        stored["rope_freqs.weight"] = np.float32(plain / ROPE_INIT_FUNCTIONS["llama3"](settings)[0].cpu().numpy())
    for i in range(settings.num_hidden_layers if merged else 0):
        for name, parts in _MERGED.items():
            if f"blk.{i}.{parts[0]}.weight" in stored:
                stored[f"blk.{i}.{name}.weight"] = _joined(*(stored.pop(f"blk.{i}.{part}.weight") for part in parts))
    depth, hidden = settings.num_hidden_layers, settings.hidden_size
    if mtp or "mtp.fc.weight" in arrays:
        metadata |= {f"{architecture}.block_count": depth + 1, f"{architecture}.nextn_predict_layers": 1}
    if mtp:
        for name in ("attn_norm", "post_attention_norm", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"):
            stored[f"blk.{depth}.{name}.weight"] = np.full(hidden, 3, np.float32)
        stored[f"blk.{depth}.nextn.eh_proj.weight"] = np.ones((hidden, 2 * hidden), np.float32)

    return write_file(path, architecture, metadata | (keys or {}), stored | (tensors or {}), **options)


def write_file(path, architecture, metadata, stored, **options):
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", architecture), **options)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in metadata.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key, value)
    for name, value in stored.items():
        if isinstance(value, Blocks):
            writer.add_tensor(name, value.data, raw_dtype=Type[value.type])
        elif value is not None:
            writer.add_tensor(name, np.ascontiguousarray(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _joined(upper, lower):
    if not isinstance(upper, Blocks):
        return np.concatenate([upper, lower])
    assert upper.type == lower.type
    return Blocks(upper.type, np.concatenate([upper.data, lower.data]))
