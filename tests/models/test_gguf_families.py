"""The later families as llama.cpp's converter writes them. Tensors get their names from the gguf package's own map."""

import re

import gguf
import numpy as np
import pytest

import nybble
from support.errors import refused
from support.families import FAMILIES, YARN
from support.gguf_models import Blocks, write_file
from support.models import arrays_of, oracle_logits, random_model, random_tokens, relative_error

_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 48}
_GEMMA4 = {"attention.key_length": 32, "attention.value_length": 32, "attention.key_length_swa": 16}
_GEMMA4 |= {"attention.sliding_window": 21, "final_logit_softcapping": 6.0, "rope.freq_base": 1e6}
_SSM = {"ssm.conv_kernel": 4, "ssm.state_size": 24, "ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.inner_size": 64}
_MLA = {"attention.kv_lora_rank": 40, "rope.dimension_count": 8, "expert_feed_forward_length": 24}
_MLA |= {"expert_shared_count": 1, "leading_dense_block_count": 1}
_ABSORBED = _MLA | {"attention.key_length": 48, "attention.value_length": 40, "attention.head_count_kv": 1}
_ABSORBED |= {"attention.key_length_mla": 24, "attention.value_length_mla": 24}

# fmt: off
# The file's architecture, the changes to the config that a file needs, and the file's further keys.
CASES = {
    "qwen2": ("qwen2", {"rope_scaling": FAMILIES["qwen2-yarn-window"]["rope_scaling"]}, _YARN),
    "llama-biases-linear": ("llama", {}, {"rope.scaling.type": "linear", "rope.scaling.factor": 3.0}),
    "mixtral": ("llama", {}, {"expert_count": 5, "expert_used_count": 2}),
    "ministral3": ("mistral3", {}, _YARN | {"rope.scaling.yarn_log_multiplier": 1.0,
                                            "attention.temperature_scale": 0.6}),
    "gemma2": ("gemma2", {}, {"attention.sliding_window": 19, "attn_logit_softcapping": 2.0,
                              "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3", {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 16},
               {"attention.sliding_window": 19, "rope.freq_base": 5e3, "rope.freq_base_swa": 200.0,
                "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}),
    "gemma4-small": ("gemma4", {}, _GEMMA4 | {"attention.sliding_window_pattern": [True, True, False, True, False],
                                              "attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 24,
                                              "feed_forward_length": [104, 104, 104, 208, 208]}),
    "gemma4-experts": ("gemma4", {}, _GEMMA4 | {"attention.sliding_window_pattern": [True, False], "expert_count": 6,
                                                "attention.head_count_kv": [2, 1], "expert_used_count": 2,
                                                "expert_feed_forward_length": 24}),
    "phi3": ("phi3", {}, {"attention.sliding_window": 30}),
    "phi4-mini": ("phi3", {}, {"attention.sliding_window": 0, "rope.dimension_count": 12,
                               "rope.scaling.original_context_length": 64, "rope.scaling.attn_factor": 2**0.5}),
    "olmo2": ("olmo2", {}, {}),
    "olmo3": ("olmo2", {}, _YARN | {"rope.scaling.yarn_attn_factor": 1.4, "attention.sliding_window": 25,
                                    "rope.freq_base": 5e5}),
    "gpt_oss": ("gpt-oss", {"swiglu_limit": 7.0}, _YARN | {"attention.sliding_window": 16, "expert_count": 6,
                                                           "expert_used_count": 2, "expert_feed_forward_length": 32}),
    "glm4_moe": ("glm4moe", {}, {"rope.dimension_count": 16, "expert_count": 12, "expert_used_count": 3,
                                 "expert_group_count": 4, "expert_group_used_count": 2, "expert_shared_count": 1,
                                 "expert_feed_forward_length": 24, "leading_dense_block_count": 1,
                                 "expert_gating_func": 2, "expert_weights_scale": 2.5}),
    # As early files are, with a whole kv_b_proj.
    "deepseek_v3": ("deepseek2", {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
                    _MLA | _YARN | {"attention.key_length": 24, "attention.value_length": 24, "expert_count": 12,
                                    "attention.q_lora_rank": 44, "rope.scaling.yarn_log_multiplier": 0.07,
                                    "expert_used_count": 3, "expert_group_count": 4, "expert_group_used_count": 2,
                                    "expert_gating_func": 2, "expert_weights_scale": 2.5, "expert_weights_norm": True}),
    "glm4_moe_lite": ("deepseek2", {"norm_topk_prob": False},
                      _ABSORBED | {"attention.q_lora_rank": 32, "expert_count": 6, "expert_used_count": 4,
                                   "expert_weights_scale": 1.8}),
    "kimi_linear": ("kimi-linear", {}, _ABSORBED | {"attention.head_count_kv": [0, 0, 1], "kda.head_dim": 16,
                                                    "ssm.conv_kernel": 4, "expert_count": 4, "expert_used_count": 2,
                                                    "expert_gating_func": 2, "expert_weights_scale": 2.446}),
    "minimax_m2": ("minimax-m2", {}, {"rope.dimension_count": 8, "expert_count": 7, "expert_used_count": 3,
                                      "expert_feed_forward_length": 24, "expert_gating_func": 2}),
    "qwen3_next": ("qwen3next", {}, _SSM | {"rope.dimension_count": 8, "expert_count": 19, "expert_used_count": 5,
                                            "expert_feed_forward_length": 40, "expert_weights_norm": False,
                                            "expert_shared_feed_forward_length": 56}),
}
# fmt: on
_RENAMED = {
    r"(experts\.\w+_proj|sinks|layer_scalar)$": r"\1.weight",
    r"(_proj|e_score_correction)_bias$": r"\1.bias",
    r"dt_bias$": "dt_proj.bias",
    r"forget_gate\.": "",
}


def converted(kind, name, array, is_absorbed):
    """The tensors that one becomes, still under names of transformers."""
    if kind in ("llama", "mistral3") and re.search(r"[qk]_proj", name):
        array = array.reshape(-1, 2, 8, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
    if kind in ("gemma2", "gemma3", "qwen3next") and name.endswith("norm.weight") and "linear_attn" not in name:
        array = array + 1
    if kind == "gpt-oss" and ".experts." in name:
        array = array.mT if array.ndim == 3 else array
        if "gate_up" in name:
            return {name.replace("gate_up", part): array[:, i::2] for i, part in enumerate(("gate", "up"))}
    if "kv_b_proj" in name and is_absorbed:
        keys, values = np.split(array.reshape(3, -1, array.shape[1]), [-24], axis=1)
        return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    if kind == "kimi-linear" and "conv1d" in name:
        return {name.replace("conv1d", f"{'qkv'[i]}_conv1d"): part[None] for i, part in enumerate(np.split(array, 3))}
    if "in_proj_qkvz" in name:
        *qkv, z = (each.reshape(-1, 80) for each in np.split(array.reshape(2, -1, 80), [24, 48, 80], axis=1))
        return {name.replace("qkvz", "qkv"): np.concatenate(qkv), name.replace("qkvz", "z"): z}
    return {name: -np.exp(array) if name.endswith("A_log") else array[:, 0] if "conv1d" in name else array}


def write(path, name, oracle, keys=(), tensors=()):
    (kind, _, own), config = CASES[name], oracle.config.to_dict()
    # Not every architecture's map has every form of a tensor.
    maps = [gguf.get_tensor_name_map(each, 8) for each, known in gguf.MODEL_ARCH_NAMES.items() if known == kind]
    maps += [gguf.get_tensor_name_map(each, 8) for each in (gguf.MODEL_ARCH.QWEN35MOE, gguf.MODEL_ARCH.QWEN35)]
    stored = {}
    for original, weight in arrays_of(oracle).items():
        for part, array in converted(kind, original, weight.numpy(), "attention.key_length_mla" in own).items():
            for pattern, replacement in _RENAMED.items():
                part = re.sub(pattern, replacement, part)
            names = (each.get_name(part, try_suffixes=(".weight", ".bias")) for each in maps)
            if scaled := re.fullmatch(r"model.layers.(\d+).router.(per_expert_)?scale", part):
                names = iter([f"blk.{scaled[1]}.ffn_{'down_exps' if scaled[2] else 'gate_inp'}.scale"])
            stored[next(filter(None, names))] = array
    rope = config.get("rope_parameters", {})
    if "long_factor" in rope:
        stored |= {f"rope_factors_{each}.weight": np.float32(rope[f"{each}_factor"]) for each in ("short", "long")}
    if kind == "gemma4":
        stored["rope_freqs.weight"] = np.float32([1] * 4 + [1e30] * 12)
    usual = {
        "block_count": config["num_hidden_layers"],
        "context_length": oracle.config.max_position_embeddings,
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope.get("rope_theta", 0)),
    }
    metadata = {f"{kind}.{key}": value for key, value in (usual | own | dict(keys)).items()}
    return write_file(path / "model.gguf", kind, metadata, stored | dict(tensors))


def check(path, oracle):
    tokens = random_tokens(oracle.config.to_dict(), 120)
    logits = nybble.load(path, device="cpu").context().prefill(tokens, all_logits=True)
    assert max(map(relative_error, logits, oracle_logits(oracle, tokens))) < 1e-4


@pytest.mark.parametrize("name", CASES)
def test_the_logits_are_those_of_the_source(tmp_path, name):
    oracle = random_model(FAMILIES[name] | CASES[name][1])
    check(write(tmp_path, name, oracle), oracle)


def test_gpt_oss_with_experts_in_mxfp4(tmp_path):
    oracle, tensors = random_model(FAMILIES["gpt_oss"] | CASES["gpt_oss"][1]), {}
    for i, layer in enumerate(oracle.model.layers):
        gate_up, down = (stack.numpy().mT for stack in (layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj))
        for part, stack in {"gate": gate_up[:, ::2], "up": gate_up[:, 1::2], "down": down}.items():
            blocks = gguf.quants.quantize(stack.copy(), gguf.GGMLQuantizationType.MXFP4)
            stack[...] = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)
            tensors[f"blk.{i}.ffn_{part}_exps.weight"] = Blocks("MXFP4", blocks)
    check(write(tmp_path, "gpt_oss", oracle, tensors=tensors), oracle)


def test_latent_attention_with_quantized_heads(tmp_path):
    oracle, tensors = random_model(FAMILIES["glm4_moe_lite"] | {"qk_nope_head_dim": 32, "kv_lora_rank": 64}), {}
    for i, layer in enumerate(oracle.model.layers):
        keys, values = np.split(layer.self_attn.kv_b_proj.weight.numpy().reshape(3, -1, 64), [32], axis=1)
        for part, stack in {"k": keys.mT, "v": values}.items():
            blocks = gguf.quants.quantize(stack.copy(), gguf.GGMLQuantizationType.Q8_0)
            stack[...] = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)
            tensors[f"blk.{i}.attn_{part}_b.weight"] = Blocks("Q8_0", blocks)
    sizes = {"attention.key_length_mla": 40, "attention.kv_lora_rank": 64, "expert_weights_norm": True}
    check(write(tmp_path, "glm4_moe_lite", oracle, sizes, tensors), oracle)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("qwen2", {"rope.scaling.yarn_ext_factor": 0.5}, "yarn_ext_factor is 0.5"),
        ("qwen2", {"attention.temperature_scale": 0.1}, "temperature_scale"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50"),
        ("gemma3", {"rope.global.freq_base": 1e6}, "Ollama's own form"),
        ("glm4_moe", {"expert_gating_func": 1}, "expert_gating_func is 1"),
        ("phi3", {"rope.scaling.type": "longrope"}, "no tensor rope_factors_long"),
    ],
)
def test_keys_that_are_not_honoured_are_refused_by_name(tmp_path, name, keys, message):
    with refused(message):
        nybble.load(write(tmp_path, name, random_model(FAMILIES[name] | CASES[name][1]), keys), device="cpu")
