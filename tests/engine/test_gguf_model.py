"""Whole models in GGUF files, against transformers holding the same values."""

import itertools

import gguf
import numpy as np
import pytest
import torch
import transformers

import nybble
from support import gguf_models
from support.checkpoints import stored_as, write_model
from support.errors import refused
from support.gguf_models import Blocks, quantize, randomize, tokenizer_keys, write_gguf
from support.models import (
    GRANITE,
    GRANITE_DENSE,
    MOE,
    SMOL,
    SMOLLM3,
    TINY,
    arrays_of,
    oracle_logits,
    random_model,
    random_tokens,
    relative_error,
)
from support.weights import OLDER_GGUF, k_multiple, random_stored

SIZES = {"hidden_size": 256, "intermediate_size": 256}
HYBRID, LLAMA = TINY["qwen3_5-ratio3"], TINY["llama3"]
QWEN_MOE, GRANITE_MOE = MOE["qwen3_5_moe"], MOE["granitemoe"]
CONFIGS = TINY | MOE | {"granite": GRANITE_DENSE, "qwen3_moe-normed": MOE["qwen3_moe"] | {"norm_topk_prob": True}}
CONFIGS["smollm3"] = SMOLLM3 | {
    "num_hidden_layers": 5,
    "no_rope_layers": [1, 1, 1, 0, 1],
}  # a file has no other pattern


def error_of(source, oracle, **options):
    tokens = random_tokens(oracle.config.to_dict(), 80)
    logits = nybble.load(source, device="cpu", **options).context().prefill(tokens, all_logits=True)
    return relative_error(logits, oracle_logits(oracle, tokens))


def tensors_of(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def in_turn(types):
    """Each matrix gets the next type that can hold its K."""
    turns = itertools.cycle(types)
    return lambda _, shape: next(
        (t for t in itertools.islice(turns, len(types)) if shape[-1] % k_multiple(t) == 0), None
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_float_files(tmp_path, name):
    oracle = random_model(CONFIGS[name])
    arrays = arrays_of(oracle)
    types = {tensor: "BF16" for tensor in list(arrays)[::2] if arrays[tensor].ndim == 2}
    assert error_of(write_gguf(tmp_path / "model.gguf", CONFIGS[name], arrays, types), oracle) < 1e-4


@pytest.mark.parametrize(("i", "name"), list(enumerate(TINY)))
def test_mixed_types(tmp_path, i, name):
    config = TINY[name] | SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2}
    oracle = random_model(config)
    types = randomize(config, arrays_of(oracle), in_turn(OLDER_GGUF[4 * i :] + OLDER_GGUF[: 4 * i]))
    assert len({blocks.type for blocks in types.values()}) >= 8
    assert error_of(write_gguf(tmp_path / "model.gguf", config, arrays_of(oracle), types), oracle) < 1e-4


@pytest.mark.parametrize("form", ["fused", "apart"])
@pytest.mark.parametrize(("i", "name"), list(enumerate(MOE)))
def test_stacks_of_mixed_types(tmp_path, i, name, form):
    config = MOE[name] | SIZES | {"moe_intermediate_size": 32}
    oracle = random_model(config)
    arrays = stored_as(form, arrays_of(oracle))
    choose = in_turn(OLDER_GGUF[8 * i :] + OLDER_GGUF[: 8 * i])
    types = randomize(config, arrays, lambda tensor, shape: "expert" in tensor and choose(tensor, shape))
    assert len({blocks.type for blocks in types.values() if blocks.data.ndim == 3}) >= 4
    assert error_of(write_gguf(tmp_path / "model.gguf", config, arrays, types), oracle) < 1e-4


def test_a_scale_for_each_expert_and_a_shared_gate_that_is_a_vector(tmp_path):
    config, stack = QWEN_MOE | {"hidden_size": 64}, "model.layers.0.mlp.experts.up_proj"
    oracle = random_model(config)
    arrays = stored_as("apart", arrays_of(oracle))
    types = randomize(config, arrays, lambda name, _: "NVFP4" if name == stack else None)
    scale = np.linspace(0.5, 2, 19, dtype=np.float32)
    arrays[stack] *= torch.tensor(scale)[:, None, None]
    gate = arrays["model.layers.0.mlp.shared_expert_gate.weight"][0].numpy()
    tensors = {"blk.0.ffn_up_exps.scale": scale, "blk.0.ffn_gate_inp_shexp.weight": gate}
    path = write_gguf(tmp_path / "model.gguf", config, arrays, types, tensors=tensors, mtp=True)
    assert error_of(path, oracle) < 1e-4


def test_granites_tokenizer(tmp_path):
    original, config = transformers.AutoTokenizer.from_pretrained(GRANITE), GRANITE_MOE | {"vocab_size": 49155}
    keys = tokenizer_keys(original.backend_tokenizer, "refact", template=original.chat_template, bos=0, eos=0)
    path = write_gguf(tmp_path / "model.gguf", config, arrays_of(random_model(config)), keys=keys)
    model, text = nybble.load(path, device="cpu"), "Crème brûlée 🙂 costs 12.50, doesn't it?\n\tif x  >= 1024:"
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    assert model.tokenize(chat) == original.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert model._stop_tokens == {original.eos_token_id}


@pytest.mark.parametrize("name", ["qwen3_5-ratio2", "qwen3_5-ratio3"])
@pytest.mark.parametrize("mtp", [False, True])
@pytest.mark.parametrize("merged", [False, True])
def test_one_qwen3_5_as_safetensors_and_in_each_gguf_layout(tmp_path, name, merged, mtp):
    """Their norms are random, and 4 or 6 value heads share 2 key heads."""
    config = TINY[name] | SIZES
    oracle = random_model(config)
    arrays = arrays_of(oracle)
    types = randomize(config, arrays, lambda tensor, _: "Q4_K" if "in_proj" in tensor else None)
    assert error_of(write_gguf(tmp_path / "model.gguf", config, arrays, types, merged=merged, mtp=mtp), oracle) < 1e-4
    extras = {"mtp.norm.weight": torch.ones(256)} if mtp else {}
    assert error_of(write_model(tmp_path / "original", config, arrays | extras), oracle) < 1e-4


@pytest.mark.parametrize("reordered", [True, False])
def test_qwen3_5_as_ollama_writes_it(tmp_path, monkeypatch, reordered):
    if not reordered:
        monkeypatch.setattr(gguf_models, "_places", lambda settings, name, shape: (0, np.arange(shape[0])))
    oracle = random_model(HYBRID)
    arrays, kv_heads = arrays_of(oracle), HYBRID["num_key_value_heads"]
    keys = {
        "qwen35.attention.head_count_kv": [kv_heads * (kind == "full_attention") for kind in oracle.config.layer_types],
        "qwen35.rope.dimension_sections": [11, 11, 10],
        "qwen35.ssm.v_head_reordered": reordered,
    }
    tensors = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"), np.ones(4, np.float32))
    for name, array in tensors_of(write_gguf(tmp_path / "usual.gguf", HYBRID, arrays)).items():
        if name.endswith("ssm_dt.bias"):
            tensors |= {name: None, name.removesuffix(".bias"): array}
    assert error_of(write_gguf(tmp_path / "ollama.gguf", HYBRID, arrays, keys=keys, tensors=tensors), oracle) < 1e-4


@pytest.mark.parametrize("config", [LLAMA, HYBRID], ids=["llama", "qwen3_5"])
def test_fused_queries_keys_and_values(tmp_path, config):
    oracle, tensors = random_model(config), {}
    usual = tensors_of(write_gguf(tmp_path / "usual.gguf", config, arrays_of(oracle)))
    for query in [name for name in usual if name.endswith("attn_q.weight")]:
        *parts, fused = (query.replace("attn_q", f"attn_{part}") for part in ("q", "k", "v", "qkv"))
        tensors |= dict.fromkeys(parts) | {fused: np.concatenate([usual[part] for part in parts])}
    assert tensors
    assert error_of(write_gguf(tmp_path / "fused.gguf", config, arrays_of(oracle), tensors=tensors), oracle) < 1e-4


@pytest.mark.parametrize("per_row", [False, True])
def test_nvfp4_scales_follow_permuted_rows(tmp_path, per_row):
    config, query = LLAMA | {"hidden_size": 192}, "model.layers.0.self_attn.q_proj.weight"
    oracle = random_model(config)
    arrays = arrays_of(oracle)
    types = randomize(config, arrays, lambda name, _: "NVFP4" if name == query else None)
    scale = np.linspace(0.5, 2, 192 if per_row else 1, dtype=np.float32)
    halves = scale.reshape(6, 16, 2) if per_row else np.full((6, 16, 2), scale[0])
    arrays[query] *= torch.tensor(np.concatenate([halves[..., 0], halves[..., 1]], axis=1).reshape(-1, 1))
    tensors = {"blk.0.attn_q.scale": scale, "blk.0.attn_q.input_scale": np.float32([3])}
    assert error_of(write_gguf(tmp_path / "model.gguf", config, arrays, types, tensors=tensors), oracle) < 1e-4


def test_quantize_rounds_a_float_file(tmp_path):
    oracle = random_model(LLAMA)
    path = write_gguf(tmp_path / "model.gguf", LLAMA, arrays_of(oracle))
    for array in arrays_of(oracle).values():
        if array.ndim == 2:
            array.copy_(nybble.dequantize(nybble.quantize(array, "int4")))
    assert error_of(path, oracle, quantize="int4") < 1e-4


def test_split_files_folders_and_other_names(tmp_path):
    oracle = random_model(LLAMA)
    write_gguf(tmp_path / "model.gguf", LLAMA, arrays_of(oracle), split_max_tensors=12)
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"GGUF")
    parts = sorted(tmp_path.glob("model-*"))
    assert len(parts) == 3
    for source in (parts[0], str(parts[2]), tmp_path, write_gguf(tmp_path / "blob", LLAMA, arrays_of(oracle))):
        assert error_of(source, oracle) < 1e-4
    parts[1].unlink()
    for source in (parts[0], tmp_path):
        with refused("model-00002-of-00003.gguf is missing"):
            nybble.load(source, device="cpu")
    with refused("no such file"):
        nybble.load(parts[1], device="cpu")


Q8_0 = Blocks("Q8_0", random_stored("Q8_0", 1, 96).arguments["blocks"][0])


@pytest.mark.parametrize(
    ("config", "keys", "tensors", "message"),
    [
        (
            LLAMA,
            {"general.architecture": "falcon"},
            {},
            "architecture 'falcon', but nybble runs only .*gemma2, .* llama, ",
        ),
        (HYBRID, {"general.architecture": "qwen2moe"}, {}, "architecture 'qwen2moe'"),
        (LLAMA, {"llama.residual_scale": 0.5}, {}, "residual_scale is 0.5"),
        (QWEN_MOE, {"qwen35moe.expert_count": None}, {}, "qwen35moe has no expert_count"),
        (QWEN_MOE, {"qwen35moe.expert_count": 18}, {}, r"ffn_gate_inp.weight has shape \[19, 80\]"),
        (QWEN_MOE, {"qwen35moe.expert_used_count": 20}, {}, "expert_used_count is 20"),
        (QWEN_MOE, {"qwen35moe.expert_gating_func": 2}, {}, "expert_gating_func is 2"),
        (QWEN_MOE, {"qwen35moe.expert_weights_scale": 2.5}, {}, "expert_weights_scale is 2.5"),
        (QWEN_MOE, {"qwen35moe.expert_weights_norm": False}, {}, "expert_weights_norm is False"),
        (QWEN_MOE, {"qwen35moe.expert_group_count": 4}, {}, "expert_group_count is 4"),
        (QWEN_MOE, {}, {"blk.1.ffn_gate_up_exps.weight": None}, "has no tensor blk.1.ffn_gate_up_exps.weight"),
        (QWEN_MOE, {}, {"blk.1.ffn_gate_inp_shexp.weight": None}, "has no tensor blk.1.ffn_gate_inp_shexp.weight"),
        (GRANITE_MOE, {"granitemoe.rope.scaling.finetuned": False}, {}, "finetuned is False"),
        (GRANITE_MOE, {}, {"blk.0.ffn_up_shexp.weight": np.ones((8, 96), np.float32)}, "ffn_up_shexp.*no place"),
        (HYBRID, {"qwen35.expert_count": 8}, {}, "qwen35.expert_count is 8.*experts"),
        (LLAMA, {"llama.attention.sliding_window": 64}, {}, "sliding_window is 64"),
        (LLAMA, {"llama.attention.causal": False}, {}, "causal is False"),
        (LLAMA, {"llama.rope.scaling.type": "ntk"}, {}, "rope.scaling.type is 'ntk'"),
        (LLAMA, {"llama.rope.scale_linear": 4.0}, {}, "rope.scale_linear is 4"),
        (LLAMA, {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 2.0}, {}, "factor is 2"),
        (LLAMA, {"llama.rope.scaling.attn_factor": 1.5}, {}, "attn_factor is 1.5"),
        (LLAMA, {"llama.attention.head_count_kv": [2, 0, 1]}, {}, r"head_count_kv is \[2, 0, 1\]"),
        (LLAMA, {"prism.hadamard.version": 1}, {}, "prism.hadamard.version.*rotate"),
        (LLAMA, {"general.type": "adapter"}, {}, "is an adapter"),
        (QWEN_MOE, {"qwen35moe.norm_top_k_prob": False}, {}, "expert_weights_norm is False"),
        (LLAMA, {"llama.rope.dimension_count": 16}, {}, "rope.dimension_count is 16"),
        (LLAMA, {"llama.attention.value_length": 16}, {}, "value_length is 16"),
        (LLAMA, {"llama.embedding_length": None}, {}, "llama has no embedding_length"),
        (LLAMA, {"llama.block_count": 4}, {}, "has no tensor blk.3.attn_norm.weight"),
        (LLAMA, {"llama.block_count": 2}, {}, "has a tensor 'blk.2.*no place"),
        (LLAMA, {"llama.nextn_predict_layers": 3}, {}, "nextn_predict_layers is 3"),
        (LLAMA, {"llama.feed_forward_length": 8}, {}, r"ffn_gate.weight has shape \[232, 96\].*needs \[8, 96\]"),
        (LLAMA, {}, {"token_embd.weight": None}, "has no tensor token_embd.weight"),
        (LLAMA, {}, {"blk.0.attn_q.bias": np.ones(192, np.float32)}, "has no tensor blk.0.attn_k.bias"),
        (LLAMA, {}, {"blk.0.attn_q.scale": np.ones(1, np.float32)}, "blk.0.attn_q.scale"),
        (LLAMA, {}, {"rope_freqs.weight": np.ones(3, np.float32)}, r"rope_freqs.weight has shape \[3\]"),
        (LLAMA, {}, {"rope_freqs.weight": np.zeros(16, np.float32)}, "rope_freqs.weight: it holds 0"),
        (LLAMA, {}, {"output_norm.weight": Q8_0}, "tensor output_norm.weight"),
        (HYBRID, {}, {"blk.0.ssm_a": np.ones(6, np.float32)}, "blk.0.ssm_a: it holds 1"),
        (HYBRID, {}, {"blk.0.ssm_a": None}, "has no tensor blk.0.ssm_a"),
        (HYBRID, {"qwen35.ssm.group_count": 4}, {}, "multiple of ssm.group_count"),
    ],
)
def test_bad_files(tmp_path, config, keys, tensors, message):
    path = write_gguf(tmp_path / "bad.gguf", config, arrays_of(random_model(config)), keys=keys, tensors=tensors)
    with refused(message):
        nybble.load(path, device="cpu")


def test_real_model(tmp_path):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    original, config = transformers.AutoTokenizer.from_pretrained(SMOL), oracle.config.to_dict()
    kinds = {"q_proj": "Q5_0", "k_proj": "Q8_0", "v_proj": "F16", "o_proj": "Q5_1", "up_proj": "Q4_1"}
    types = quantize(config, arrays_of(oracle), lambda name, _: kinds.get(name.split(".")[-2], "Q8_0"))
    definition = nybble.checkpoint.Checkpoint(SMOL).text("tokenizer.json")
    tokenizer = type(original.backend_tokenizer).from_str(definition)
    keys = tokenizer_keys(tokenizer, "smollm", template=original.chat_template, bos=1, eos=2)
    model = nybble.load(write_gguf(tmp_path / "smol.gguf", config, arrays_of(oracle), types, keys=keys), device="cpu")

    for text in (
        "Crème brûlée, cafe\u0301",
        "नमस्ते दुनिया १२३",
        "👩‍👩‍👧 🙂!",
        "def f(x):\n\tif x  >= 1024:\r\n    return  7",
    ):
        assert model.tokenize(text) == tokenizer.encode(text).ids
        assert model.detokenize(model.tokenize(text)) == text
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = model.tokenize(chat)
    assert prompt == original.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert relative_error(model.context().prefill(prompt, all_logits=True), oracle_logits(oracle, prompt)) < 1e-3
    reply = model.generate(chat, max_tokens=60)
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"
