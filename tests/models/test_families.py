"""Each family against transformers: from the files that it saves, on the CPU, from graphs and in the megakernel."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers

import nybble
from nybble.engine import gpu as engine
from nybble.engine.limits import check_gpu_limits
from nybble.engine.memory import parameters
from nybble.engine.summary import decline_reason, summarize
from nybble.loading.precision import quantized_tensors
from nybble.megakernel.limits import check_layers
from nybble.models import describe
from support import shapes
from support.accuracy import Case, routers_of, tokens_that_rounding_spares
from support.checkpoints import write_model
from support.engine import emulated
from support.errors import refused
from support.families import FAMILIES, YARN
from support.models import arrays_of, oracle_logits, random_model, random_tokens, relative_error
from support.replies import check_in_a_batch

FROM_GRAPHS = {
    **dict.fromkeys(["gemma4-small", "gemma4-experts", "gemma4_unified"], "no phases for"),
    **dict.fromkeys(["olmo2", "olmo3"], "without a norm before them"),
    **dict.fromkeys(["deepseek_v3", "glm4_moe_lite"], "no phases for LatentAttention"),
    **dict.fromkeys(["deepseek_v4", "glm5_next"], "no phases for WithMhc"),
    "kimi_linear": "no phases for Kda",
    "gpt_oss": "attention sinks",
    "minimax_m2": "norms across heads",
    "glm4_moe": "routing but by a plain softmax",
}
each_family = pytest.mark.parametrize("name", FAMILIES)


@functools.cache
def oracle_of(name):
    return random_model(FAMILIES[name])


@functools.cache
def case_of(name):
    if name == "qwen3_next":  # DeltaNet magnifies rounding enough to flip even a clear choice of experts
        oracle = random_model(config := FAMILIES[name] | {"num_experts": 4, "num_experts_per_tok": 4})
        return Case.of(config, oracle, tokens_that_rounding_spares(config, oracle, 110))
    return (Case.separated if routers_of(oracle_of(name)) else Case.random)(FAMILIES[name], 110)


def check_on_the_cpu(model, oracle):
    tokens, context = random_tokens(oracle.config.to_dict(), 150), model.context()
    logits = [*context.prefill(tokens[:140], all_logits=True), *map(context.step, tokens[140:])]
    assert max(map(relative_error, logits, oracle_logits(oracle, tokens))) < 1e-4


@each_family
def test_saved_files(tmp_path, name):
    oracle_of(name).save_pretrained(tmp_path)
    check_on_the_cpu(nybble.load(tmp_path, device="cpu"), oracle_of(name))
    reason = decline_reason(summarize(str(tmp_path)))
    assert FROM_GRAPHS[name] in reason if name in FROM_GRAPHS else not reason


@each_family
def test_the_config_as_written_and_a_state_dict_and_an_update(name):
    model = nybble.Model.from_arrays(FAMILIES[name], oracle_of(name).state_dict(), device="cpu")
    check_on_the_cpu(model, oracle_of(name))
    other = random_model(FAMILIES[name], seed=1)
    model.update(other.state_dict())
    check_on_the_cpu(model, other)


@each_family
def test_in_a_batch(name):
    oracle, model = oracle_of(name), nybble.Model.from_arrays(FAMILIES[name], arrays_of(oracle_of(name)), device="cpu")
    prompts = [random_tokens(FAMILIES[name], count, count) for count in (1, 62, 131)]
    for prompt, reply in zip(prompts, model.generate_batch(prompts, max_tokens=5, stop_tokens=()), strict=True):
        assert reply.tokens == [oracle_logits(oracle, prompt + reply.tokens[:i])[-1].argmax() for i in range(5)]


@each_family
def test_quantized_while_loading(name):
    """At the median position, since rounding now and then changes a choice of experts."""
    oracle, tokens = oracle_of(name), random_tokens(FAMILIES[name], 40)
    model = nybble.Model.from_arrays(FAMILIES[name], arrays_of(oracle), device="cpu", quantize="int8")
    logits = model.context().prefill(tokens, all_logits=True)
    assert 1e-4 < np.median(list(map(relative_error, logits, oracle_logits(oracle, tokens)))) < 0.05


def test_the_mxfp4_experts_of_gpt_oss(tmp_path):
    """As they are published. transformers unpacks the same file."""
    arrays, generator = arrays_of(oracle_of("gpt_oss")), torch.Generator().manual_seed(0)
    for name in [name for name in arrays if name.endswith("_proj")]:
        count, columns, rows = arrays.pop(name).shape
        for part, bounds, last in (("blocks", (0, 256), [16]), ("scales", (121, 124), [])):
            shape = (count, rows, columns // 32, *last)
            arrays[f"{name}_{part}"] = torch.randint(*bounds, shape, dtype=torch.uint8, generator=generator)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept}}
    write_model(tmp_path, FAMILIES["gpt_oss"] | settings, arrays)
    unpacking = transformers.Mxfp4Config(dequantize=True)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=unpacking)
    check_on_the_cpu(nybble.load(tmp_path, device="cpu"), oracle.float())


@each_family
def test_every_tensor_matters(name):
    """Otherwise the comparisons could pass with a part left out."""
    oracle, tokens = random_model(FAMILIES[name]), random_tokens(FAMILIES[name], 24)
    expected = oracle_logits(oracle, tokens)
    for tensor, weight in arrays_of(oracle).items():
        if ".visual." in tensor:
            continue
        if ".layers." not in tensor or (".layers.0." if "scalar" in tensor else ".layers.1.") in tensor:
            saved = weight.clone()
            weight.copy_(saved.flip(0) if len(saved) > 1 else 0.1 * saved)
            assert relative_error(oracle_logits(oracle, tokens), expected) > 1e-3, tensor
            weight.copy_(saved)


@pytest.mark.parametrize("kind", sorted({config["model_type"] for config in FAMILIES.values()} | {"smollm3"}))
def test_defaults_are_those_of_transformers(kind):
    published = transformers.AutoConfig.for_model(
        kind, **{"num_attention_heads": 32} if kind == "glm4_moe" else {}
    ).to_dict()
    sizes = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    sizes += ("num_local_experts", "n_routed_experts", "num_experts", "moe_intermediate_size", "num_experts_per_tok")
    sizes += ("linear_num_key_heads", "linear_num_value_heads", "shared_expert_intermediate_size")
    sizes += ("num_key_value_heads",) if kind.startswith(("qwen3_5", "smollm3")) else ()
    sizes += ("rope_parameters",) if kind == "ministral3" else ()
    assert describe({key: published[key] for key in sizes if key in published}) == describe(published)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("QWEN2_5_1_5B", 1.54), ("GEMMA_3_1B", 1.0), ("SMOLLM3_3B", 3.08), ("MISTRAL_7B", 7.25), ("GPT_OSS_20B", 20.91)],
)
def test_published_sizes(name, billions):
    """Their makers' counts of parameters. The dense ones fit the megakernel even with the least shared memory."""
    architecture = describe(getattr(shapes, name))
    assert round(parameters(architecture) / 1e9, 2) == billions
    check_gpu_limits(architecture)
    if name != "GPT_OSS_20B":
        check_layers(architecture, 64 << 10)


@pytest.mark.parametrize(
    ("kind", "name", "vision"),
    [
        ("gemma3", "gemma3", {"mm_tokens_per_image": 4}),
        ("mistral3", "ministral3", {"tie_word_embeddings": False}),
        ("mistral3", "mistral", {"tie_word_embeddings": False}),
        ("gemma4", "gemma4-small", None),
        ("gemma4_unified", "gemma4_unified", None),
    ],
)
def test_a_multimodal_checkpoint_loads_as_its_text_model(tmp_path, kind, name, vision):
    oracle = oracle_of(name)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {**vision, "vision_config": tower | {"image_size": 28, "patch_size": 14}} if vision else {}
    config = transformers.AutoConfig.for_model(kind, text_config=oracle.config.to_dict(), **vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(oracle.model.state_dict())
    whole.lm_head.load_state_dict(oracle.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    check_on_the_cpu(nybble.load(tmp_path, device="cpu"), oracle)


@pytest.mark.parametrize(
    ("name", "extra", "change"),
    [
        ("glm4_moe", "model.layers.3.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("gemma4-small", "model.layers.4.self_attn.k_proj.weight", {}),
    ],
)
def test_tensors_that_the_model_does_not_use(name, extra, change):
    arrays, config = arrays_of(oracle_of(name)), FAMILIES[name] | change
    check_on_the_cpu(nybble.Model.from_arrays(config, arrays | {extra: torch.ones(2)}, device="cpu"), oracle_of(name))
    with refused("layers.5..*no place"):
        nybble.Model.from_arrays(config, arrays | {"model.layers.5.eh_proj.weight": torch.ones(2)}, device="cpu")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen2", {"mlp_bias": True}, "mlp_bias"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "type is 'dynamic'"),
        ("mistral", {"interleaved_sliding_window": [None, 8]}, "interleaved_sliding_window"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2.0, "llama_4_scaling_beta": 1}}, "llama_4_scaling_beta"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("mixtral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("ministral3", {"rope_parameters": None}, "no rope_parameters"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters.rope_theta"),
        ("gemma4-small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma4-small", {"num_kv_shared_layers": 3}, "no earlier layer has full_attention"),
        ("gemma4-small", {"per_layer_config": {"2": {"sliding_window": 3}}}, "per_layer_config.2.sliding_window"),
        ("gemma4-small", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input is 100"),
        ("phi4-mini", {"partial_rotary_factor": 1.0}, "short_factor .* list of 8 numbers"),
        ("phi4-mini", {"max_position_embeddings": 1 << 30}, "max_position_embeddings"),
        ("olmo2", {"clip_qkv": 8.0}, "clip_qkv"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha is 1"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave is False"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ("deepseek_v3", {"kv_lora_rank": 36}, "kv_lora_rank is 36, but must be a multiple of 8"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"num_experts_per_tok": 3}, "num_experts_per_tok is 3"),
        ("kimi_linear", {"linear_attn_config": {"full_attn_layers": [0], "kda_layers": [1, 2]}}, "from 1 on"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5}}, "gate_lower_bound"),
        ("glm4_moe", {"n_group": 5}, "n_group is 5"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_settings_that_are_not_honoured_are_refused_by_name(name, change, message):
    with refused(message):
        describe(FAMILIES[name] | change)


@pytest.mark.parametrize("name", ["qwen2", "olmo3"])
def test_yarn_lengthens_the_context_by_itself(name):
    config = FAMILIES[name] | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    saved = transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_dict()
    assert describe(config).max_positions == describe(saved).max_positions == 4 * config["max_position_embeddings"]


@pytest.mark.parametrize("name", ["qwen2", "glm4_moe"])
def test_scaling_that_is_added_to_a_saved_config_keeps_its_theta(name):
    config = FAMILIES[name] | {"rope_theta": 300.0} | ({"partial_rotary_factor": 0.25} if name == "glm4_moe" else {})
    saved = transformers.AutoConfig.for_model(**config).to_dict()
    saved = {key: value for key, value in saved.items() if key != "partial_rotary_factor"} | {"rope_scaling": YARN}
    oracle = random_model(config | {"rope_scaling": YARN})
    check_on_the_cpu(nybble.Model.from_arrays(saved, arrays_of(oracle), device="cpu"), oracle)


def test_attn_factor_multiplies_the_scale_of_yarn():
    oracle = random_model(FAMILIES["qwen2"] | {"rope_scaling": YARN | {"attention_factor": 0.7 * (1 + np.log(8) / 10)}})
    config = FAMILIES["qwen2"] | {"rope_scaling": YARN | {"attn_factor": 0.7}}
    check_on_the_cpu(nybble.Model.from_arrays(config, arrays_of(oracle), device="cpu"), oracle)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "index_topk" not in FAMILIES[name]])
def test_from_graphs(device, name, monkeypatch):
    monkeypatch.setattr(engine, "_SHORT_PROMPT", 0)
    case = case_of(name)
    context = case.model().context(120)
    case.check(np.stack([*context.prefill(case.tokens[:108], all_logits=True), *map(context.step, case.tokens[108:])]))


@pytest.mark.parametrize("name", ["minimax_m2", "deepseek_v3", "glm4_moe_lite", "kimi_linear"])
def test_in_a_batch_from_graphs(device, name):
    check_in_a_batch(case_of(name), [1, 9, 64] if emulated(device) else [1, 9, 31, 63, 64, 65, 90, 109])


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in FROM_GRAPHS])
def test_in_the_megakernel(device, name, monkeypatch):
    """Under emulation, graphs read the middle of the tokens."""
    monkeypatch.setattr(engine, "_SHORT_PROMPT", 8 if emulated(device) else 110)
    case = case_of(name)
    for blocks in [3] if emulated(device) else [1, 7, None]:
        context, rows = case.model(blocks=blocks).context(120), []
        for end in [104, 110] if "original_max_position_embeddings" in case.config else [4, 104, 110]:
            rows.extend(context.prefill(case.tokens[len(context) : end], all_logits=True))
        case.check(np.stack(rows))


@pytest.mark.parametrize("name", ["qwen3_next", "gemma3", "gemma4-small", "phi4-mini", "gpt_oss"])
def test_with_low_bit_weights(device, name):
    """transformers holds the same values. Every expert is chosen, so that rounding cannot change the choice."""
    config = FAMILIES[name] | {"qwen3_next": {"num_experts": 2}, "gpt_oss": {"num_local_experts": 2}}.get(name, {})
    config |= {"num_experts_per_tok": 2} if name == "qwen3_next" else {}
    oracle, weights = random_model(config), {}
    for tensor in quantized_tensors(describe(config, arrays := arrays_of(oracle)), "int4")[0]:
        matrix = arrays[tensor.name].numpy().mT if tensor.transposed else arrays[tensor.name].numpy()
        weights[tensor.name] = nybble.quantize(matrix, "int4")
        matrix[...] = nybble.dequantize(weights[tensor.name])
    case = Case.of(config, oracle, tokens_that_rounding_spares(config, oracle, 36))
    case.arrays |= weights
    context = case.model().context(40)
    case.check(np.stack([*context.prefill(case.tokens[:33], all_logits=True), *map(context.step, case.tokens[33:])]))


def test_a_layer_of_minimax_at_its_published_width(any_gpu):
    """Every expert is chosen, so that rounding cannot change the choice. The oracle ignores `rotary_dim`."""
    config = shapes.MINIMAX_M2 | {"num_hidden_layers": 1, "vocab_size": 2048, "num_local_experts": 8}
    case = Case.random(
        config | {"partial_rotary_factor": 0.5, "bos_token_id": 0, "eos_token_id": 1}, 300, device="cuda"
    )
    context = case.model().context(300)
    case.check(np.stack([*context.prefill(case.tokens[:270], all_logits=True), *map(context.step, case.tokens[270:])]))
