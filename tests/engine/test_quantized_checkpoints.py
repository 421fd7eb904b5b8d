"""Whole models in each producer's quantized safetensors, against transformers holding the same values."""

import numpy as np
import pytest
import torch

import nybble
from support.checkpoints import stored_as, write_model
from support.conversions import to_torch
from support.errors import refused
from support.families import FAMILIES
from support.models import MOE, TINY, arrays_of, oracle_logits, random_model, random_tokens, relative_error
from support.weights import E4M3, random_stored

CONFIG = TINY["qwen3_5-ratio3"] | {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 264}
MIXTURE = MOE["qwen3_5_moe"] | {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 6}
TOKENS = random_tokens(CONFIG, 12)
ONE = np.ones(1, np.float32)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights": weights}}}


def modelopt_nvfp4(given, _):
    scales = {"weight_scale": given["scales"].view(E4M3), "weight_scale_2": given["global_scale"]}
    return {"weight": given["codes"], **scales, "input_scale": ONE}


def compressed_nvfp4(given, _):
    scales = {"weight_scale": given["scales"].view(E4M3), "weight_global_scale": ONE / given["global_scale"]}
    return {"weight_packed": given["codes"], **scales, "input_global_scale": ONE}


def mxfp4(given, _):
    return {"weight_packed": given["codes"], "weight_scale": given["scales"]}


def fp8(given, _):
    return {"weight": given["codes"].view(E4M3), "weight_scale": given["scales"], "input_scale": ONE}


def static_fp8(given, _):
    return {
        "weight": given["codes"].view(E4M3),
        "weight_scale_inv": given["scales"].reshape(()),
        "activation_scale": ONE,
    }


def words(given, shape):
    parts = {name: array for name, array in given.items() if isinstance(array, np.ndarray)}
    return parts | {"bias": np.zeros(shape[0], np.float16)}


def integers(given, shape):
    parts = {"weight_packed": given["packed"], "weight_scale": given["scales"], "weight_shape": np.array(shape)}
    return parts | {"input_scale": ONE, "input_zero_point": np.zeros(1, np.int8)}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
PRODUCERS = {
    "modelopt": ("nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4),
    "nvfp4": ("nvfp4", compressed(type="float", num_bits=4, group_size=16), compressed_nvfp4),
    "mxfp4": ("mxfp4", compressed(type="float", num_bits=4, group_size=32), mxfp4),
    "mxfp8": ("mxfp8", compressed(type="float", num_bits=8, group_size=32), fp8),
    "fp8": ("fp8-block", {"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8),
    "static-fp8": (
        "fp8-tensor",
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        static_fp8,
    ),
    "awq": ("awq", AWQ, words),
    "gptq": ("gptq-act-order-g32", {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}, words),
    "gptq-in-order": ("gptq", {"quant_method": "gptq", "bits": 4, "group_size": 128}, words),
    "int4": ("int4", compressed(type="int", num_bits=4, group_size=128), integers),
    "int8": ("int8", compressed(type="int", num_bits=8, group_size=128), integers),
}


def quantized(producer, chosen=("_proj.weight", "qkv.weight", "z.weight"), config=CONFIG):
    """An oracle, and the config and tensors of its checkpoint."""
    (format, settings, parts_of), oracle, tensors = PRODUCERS[producer], random_model(config), {}
    for seed, (name, array) in enumerate(stored_as("one by one", arrays_of(oracle)).items()):
        if not name.endswith(chosen):
            tensors[name] = array.clone()
            continue
        _, given, values = random_stored(format, *array.shape, seed)
        array.copy_(torch.tensor(values))
        parts = parts_of(given, array.shape)
        tensors |= {name.removesuffix("weight") + role: to_torch(part) for role, part in parts.items()}
    caches = ("k_scale", "v_scale", "k_proj.k_scale", "v_proj.v_scale", "q_scale")
    tensors |= {f"model.layers.1.self_attn.{name}": torch.tensor(0.1) for name in caches}
    return oracle, config | {"quantization_config": settings}, tensors


def error_of(model, oracle):
    return relative_error(model.context().prefill(TOKENS, all_logits=True), oracle_logits(oracle, TOKENS))


@pytest.mark.parametrize("producer", PRODUCERS)
def test_producers(tmp_path, producer):
    oracle, config, tensors = quantized(producer)
    folder = write_model(tmp_path, config, tensors, shards=3)
    assert error_of(nybble.load(folder, device="cpu"), oracle) < 1e-4
    assert error_of(nybble.Model.from_arrays(config, nybble.open_checkpoint(folder), device="cpu"), oracle) < 1e-4


_WIDE = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 264, "num_attention_heads": 4}
_NARROW = {"head_dim": 32, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}


@pytest.mark.parametrize(
    ("name", "producer"),
    [
        *[("qwen2", "awq"), ("qwen2", "gptq"), ("qwen3_next", "fp8"), ("qwen3_next", "awq"), ("mistral", "gptq")],
        *[("ministral3", "static-fp8"), ("mixtral", "awq"), ("gemma3", "int4"), ("gemma4-experts", "modelopt")],
        *[("phi3", "gptq"), ("olmo3", "nvfp4"), ("glm4_moe", "fp8"), ("glm4_moe", "awq"), ("minimax_m2", "fp8")],
        *[("deepseek_v3", "fp8"), ("deepseek_v3", "modelopt"), ("glm4_moe_lite", "awq"), ("kimi_linear", "int4")],
    ],
)
def test_the_forms_in_which_other_families_ship(tmp_path, name, producer):
    config = FAMILIES[name] | _WIDE | {key: size for key, size in _NARROW.items() if key in FAMILIES[name]}
    config |= (
        {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 32} if "next" in name else {}
    )
    if "kv_lora_rank" in config:
        config |= {"kv_lora_rank": 128, "q_lora_rank": 128, "v_head_dim": 32, "num_key_value_heads": 4, "head_dim": 8}
    if "linear_attn_config" in config:
        config["linear_attn_config"] = config["linear_attn_config"] | {"head_dim": 128, "num_heads": 1}
    oracle, config, tensors = quantized(producer, ("_proj.weight", "qkvz.weight", "mqa.weight"), config)
    model = nybble.load(write_model(tmp_path, config, tensors), device="cpu")
    assert len(model._low_bit_bytes) >= 4 * config["num_hidden_layers"]
    assert error_of(model, oracle) < 1e-4


EXPERTS = tuple(f"experts.{i}.{part}_proj.weight" for i in range(6) for part in ("gate", "up", "down"))


@pytest.mark.parametrize("producer", [producer for producer in PRODUCERS if producer != "gptq"])
def test_experts_of_each_producer(tmp_path, producer):
    oracle, config, tensors = quantized(producer, EXPERTS, MIXTURE)
    model = nybble.load(write_model(tmp_path, config, tensors, shards=3), device="cpu")
    assert len(model._low_bit_bytes) == 3 * 3
    assert error_of(model, oracle) < 1e-4


@pytest.mark.parametrize(
    ("producer", "chosen", "message"),
    [
        ("gptq", EXPERTS, "expert 1 has another g_idx than expert 0"),
        ("nvfp4", EXPERTS[:-3], "expert 5 is float32, but expert 0 is nvfp4"),
    ],
)
def test_experts_that_cannot_be_stacked(tmp_path, producer, chosen, message):
    _, config, tensors = quantized(producer, chosen, MIXTURE)
    with refused(rf"layers.0.mlp.experts.\*.gate_proj.weight cannot be stacked: {message}"):
        nybble.load(write_model(tmp_path, config, tensors), device="cpu")


def test_fused_stacks_in_fp8_blocks(tmp_path):
    oracle, tensors = random_model(MIXTURE), {}
    for seed, (name, array) in enumerate(arrays_of(oracle).items()):
        tensors[name] = array
        if ".experts." in name:
            _, given, values = random_stored("fp8-block", 6 * array.shape[1], 128, seed)
            array.copy_(torch.tensor(values).view(array.shape))
            tensors[name] = to_torch(given["codes"].view(E4M3).reshape(array.shape))
            tensors[f"{name}_scale_inv"] = to_torch(given["scales"].reshape(6, -1, 1))
    config = MIXTURE | {"quantization_config": PRODUCERS["fp8"][1]}
    assert error_of(nybble.load(write_model(tmp_path, config, tensors), device="cpu"), oracle) < 1e-4


def test_a_quantized_head_beside_the_embedding_that_it_was_tied_to(tmp_path):
    oracle, config, tensors = quantized("nvfp4", ("lm_head.weight",), CONFIG | {"tie_word_embeddings": False})
    config["tie_word_embeddings"] = True
    assert error_of(nybble.load(write_model(tmp_path, config, tensors), device="cpu"), oracle) < 1e-4


def test_each_matrix_is_imported_once(tmp_path, monkeypatch):
    _, config, tensors = quantized("awq", ("_proj.weight", "embed_tokens.weight"))
    calls, from_awq = [], nybble.Weight.from_awq
    monkeypatch.setattr(nybble.Weight, "from_awq", lambda *args, **kwargs: calls.append(0) or from_awq(*args, **kwargs))
    nybble.load(write_model(tmp_path, config, tensors), device="cpu")
    assert len(calls) == sum(name.endswith("qweight") for name in tensors)


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        (AWQ, {"model.layers.0.mlp.up_proj.bias": torch.ones(256)}, "up_proj.bias, but the config has no place"),
        (AWQ, {"model.layers.0.mlp.act.scales": torch.ones(256)}, "act.scales, but the config has no place"),
        (AWQ | {"group_size": 64}, {}, "tensor model.layers.0.*: scales has 1 groups"),
        (AWQ | {"quant_method": "gptq"}, {}, "tensor model.layers.0.*: q.* has shape"),
        ({"quant_method": "fp8"}, {}, "tensor model.layers.0.*: quant_method .* is 'fp8'"),
        (None, {}, "tensor model.layers.0.*: quant_method .* is None"),
        ({"quant_method": "hqq"}, {}, "quant_method .* is 'hqq'"),
    ],
)
def test_a_config_that_contradicts_its_tensors(tmp_path, settings, change, message):
    _, config, tensors = quantized("awq")
    with refused(message):
        nybble.load(write_model(tmp_path, config | {"quantization_config": settings}, tensors | change), device="cpu")


@pytest.mark.parametrize("producer", ["modelopt", "fp8", "awq", "int4"])
def test_a_config_that_promises_quantized_tensors_in_vain(tmp_path, producer):
    _, config, tensors = quantized(producer, chosen=())
    with refused("says that the weights are quantized by .*, but no tensor is"):
        nybble.load(write_model(tmp_path, config, tensors), device="cpu")


def test_a_config_that_quantizes_only_the_caches(tmp_path):
    oracle, config, tensors = quantized("fp8", chosen=())
    config["quantization_config"] = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    assert error_of(nybble.load(write_model(tmp_path, config, tensors), device="cpu"), oracle) < 1e-4


def test_from_arrays_refuses_a_scheme_that_changes_more_than_weights():
    rotation = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}
    config = CONFIG | {"quantization_config": {"quant_method": "compressed-tensors", "transform_config": rotation}}
    with refused("config has a transform_config that rotates activations"):
        nybble.Model.from_arrays(config, arrays_of(random_model(CONFIG)), device="cpu")
