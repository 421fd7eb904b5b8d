import copy
import math

import numpy as np
import pytest
import torch
import transformers

from nybble.layers import Attention
from nybble.models import describe
from support.errors import refused
from support.models import GRANITE_DENSE, MOE, ODD, TINY, arrays_of, random_model
from support.shapes import GRANITE_1B_A400M, QWEN3_5_35B_A3B

LLAMA, LLAMA3, QWEN3, QWEN3_5 = TINY["llama"], TINY["llama3"], TINY["qwen3"], TINY["qwen3_5-ratio1"]
QWEN3_5_MOE, QWEN3_MOE, GRANITE_MOE = MOE["qwen3_5_moe"], MOE["qwen3_moe"], MOE["granitemoe"]
CONFIGS = TINY | ODD | MOE | {"granite": GRANITE_DENSE}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def shapes(architecture):
    return {tensor.name: tensor.shape for tensor in architecture.tensors()}


@pytest.mark.parametrize("name", CONFIGS)
def test_tensors_are_those_of_transformers(name):
    config = CONFIGS[name]
    model = random_model(config)
    assert shapes(describe(config)) == {name: tuple(array.shape) for name, array in arrays_of(model).items()}
    assert describe(model.config.to_dict()) == describe(config)


@pytest.mark.parametrize("config", [LLAMA, QWEN3, QWEN3_5, *MOE.values()], ids=lambda config: config["model_type"])
def test_defaults_are_those_of_transformers(config):
    optional = ("head_dim", "rms_norm_eps", "rope_theta", "rope_parameters", "tie_word_embeddings")
    optional += ("norm_topk_prob", "mlp_only_layers", "logits_scaling", *(key for key in config if "multiplier" in key))
    bare = without(config, *optional, "max_position_embeddings", "linear_key_head_dim", "linear_value_head_dim")
    assert describe(bare) == describe(transformers.AutoConfig.for_model(**bare).to_dict())


def test_qwen3_5_0_8b_has_its_published_size():
    sizes = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    architecture = describe({"model_type": "qwen3_5", "tie_word_embeddings": True, "text_config": sizes | heads})
    assert len(architecture.tensors()) == 320
    assert sum(map(math.prod, shapes(architecture).values())) == 752_393_024
    assert [i for i, layer in enumerate(architecture.layers) if isinstance(layer.mixer, Attention)][:3] == [3, 7, 11]


@pytest.mark.parametrize(("config", "billions"), [(QWEN3_5_35B_A3B, 35), (GRANITE_1B_A400M, 1)])
def test_published_mixtures_have_the_shapes_that_transformers_gives_them(config, billions):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(config))
        )
    assert shapes(describe(config)) == {name: tuple(array.shape) for name, array in arrays_of(model).items()}
    assert round(model.num_parameters() / 1e9) == billions


def test_llama3_frequencies_in_both_spellings():
    expected = random_model(LLAMA3).model.rotary_emb.inv_freq
    assert not torch.allclose(expected, random_model(without(LLAMA3, "rope_scaling")).model.rotary_emb.inv_freq)
    newer = without(LLAMA3, "rope_scaling", "rope_theta")
    newer["rope_parameters"] = {**LLAMA3["rope_scaling"], "rope_theta": LLAMA3["rope_theta"]}
    for config in (LLAMA3, newer):
        np.testing.assert_allclose(describe(config).layers[0].mixer.rotary.frequencies, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("top", "text", "names", "tied"),
    [
        (True, None, [], True),
        (None, True, [], True),
        (False, None, [], False),
        (None, None, [], False),
        (True, False, [], True),
        (False, True, ["lm_head.weight"], False),
    ],
)
def test_tie_flag_at_either_level(top, text, names, tied):
    text_config = {**QWEN3_5, "tie_word_embeddings": text}
    architecture = describe({"model_type": "qwen3_5", "tie_word_embeddings": top, "text_config": text_config}, names)
    assert (architecture.head == architecture.embedding) == tied


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.", ""])
def test_prefixes(prefix):
    names = shapes(describe(QWEN3_5, [f"{prefix}embed_tokens.weight", "mtp.norm.weight"]))
    assert {f"{prefix}norm.weight", f"{prefix}layers.0.linear_attn.A_log"} <= names.keys()


def test_names_that_transformers_would_not_find_are_shown():
    with refused("start with '_orig_mod.model.'"):
        describe(LLAMA, ["_orig_mod.model.embed_tokens.weight"])
    with refused("the head is named 'model.language_model.lm_head.weight'"):
        describe(QWEN3_5, ["model.language_model.embed_tokens.weight", "model.language_model.lm_head.weight"])


def test_mlx_exports_are_refused():
    with refused("MLX"):
        describe(QWEN3_5, ["language_model.model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (LLAMA, {"model_type": "gpt2"}, "model_type is 'gpt2'.* llama, .* qwen3,"),
        (LLAMA, {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        (LLAMA, {"model_type": None}, "no model_type"),
        (LLAMA, {"model_type": ["llama"]}, "model_type"),
        (QWEN3, {"model_type": "qwen2_moe"}, "qwen2_moe"),
        (LLAMA, {"architectures": ["LlamaForSequenceClassification"]}, "architectures is .*SequenceClassification"),
        (LLAMA, {"architectures": "LlamaForCausalLM"}, "architectures"),
        (QWEN3, {"num_experts": 8}, "num_experts"),
        (GRANITE_DENSE, {"num_local_experts": 8}, "num_local_experts is 8"),
        (QWEN3_MOE, {"num_experts": None}, "no num_experts"),
        (QWEN3_MOE, {"num_experts": 0}, "num_experts is 0"),
        (QWEN3_MOE, {"num_local_experts": 8}, "num_experts is 12.* 8"),
        (QWEN3_MOE, {"num_experts_per_tok": 13}, "num_experts_per_tok is 13"),
        (QWEN3_MOE, {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        (QWEN3_MOE, {"num_experts_per_tok": None}, "no num_experts_per_tok"),
        (QWEN3_MOE, {"moe_intermediate_size": None}, "no moe_intermediate_size"),
        (QWEN3_MOE, {"mlp_only_layers": [0, 3]}, r"mlp_only_layers\[1\] is 3"),
        (QWEN3_MOE, {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        (QWEN3_5_MOE, {"shared_expert_intermediate_size": None}, "no shared_expert_intermediate_size"),
        (QWEN3_5_MOE, {"mlp_only_layers": [1]}, "mlp_only_layers"),
        (QWEN3_5_MOE, {"norm_topk_prob": False}, "norm_topk_prob is False"),
        (GRANITE_MOE, {"logits_scaling": 0}, "logits_scaling is 0"),
        (GRANITE_MOE, {"residual_multiplier": math.inf}, "residual_multiplier is inf"),
        (GRANITE_MOE, {"model_type": "granitemoehybrid"}, "granitemoehybrid"),
        (LLAMA, {"mlp_bias": True}, "mlp_bias"),
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (LLAMA, {"sliding_window": 128}, "sliding_window"),
        (QWEN3_MOE, {"use_sliding_window": True}, "use_sliding_window"),
        (QWEN3, {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        (QWEN3, {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        (QWEN3_5, {"layer_types": ["full_attention"]}, "list of 4"),
        (QWEN3_5, {"attn_output_gate": False}, "attn_output_gate"),
        (LLAMA, {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        (QWEN3_5, {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters has no factor"),
        (QWEN3_5, {"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling has no factor"),
        (LLAMA, {"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor"),
        (LLAMA, {"rope_scaling": {"rope_type": "llama3"}}, "no factor"),
        (LLAMA, {"rope_scaling": {**LLAMA3["rope_scaling"], "high_freq_factor": 1}}, "high_freq_factor"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA, {"head_dim": 15}, "even"),
        (LLAMA, {"num_key_value_heads": 2}, "multiple of num_key_value_heads"),
        (QWEN3_5, {"linear_num_value_heads": 3}, "multiple of linear_num_key_heads"),
        (LLAMA, {"hidden_size": None}, "no hidden_size"),
        (LLAMA, {"hidden_size": 0}, "hidden_size is 0"),
        (LLAMA, {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        (LLAMA, {"rms_norm_eps": math.nan}, "rms_norm_eps"),
        (LLAMA, {"rope_theta": -1}, "rope_theta"),
        (LLAMA, {"rope_theta": 1e-300}, "rope_theta"),
    ],
)
def test_unsupported_settings_are_refused(config, change, message):
    with refused(message):
        describe(config | change)


@pytest.mark.parametrize(
    "change",
    [{"vocab_size": "263"}, {"hidden_size": 120.5}, {"num_hidden_layers": True}, {"tie_word_embeddings": "no"}],
)
def test_wrong_types_are_refused(change):
    with refused(next(iter(change)), TypeError):
        describe(LLAMA | change)


@pytest.mark.parametrize("change", [{"mlp_only_layers": 1}, {"mlp_only_layers": ["1"]}, {"norm_topk_prob": "no"}])
def test_wrong_types_in_a_mixture_are_refused(change):
    with refused(next(iter(change)), TypeError):
        describe(QWEN3_MOE | change)


@pytest.mark.parametrize(
    "change",
    [{"rope_theta": None}, {"rms_norm_eps": None}, {"rope_parameters": {"type": "default", "rope_theta": None}}],
)
def test_a_null_number_is_not_guessed(change):
    with refused("is None, but must be a number", TypeError):
        describe(LLAMA | change)


def test_options_count_at_either_level():
    with refused(r"config\.mlp_bias"):
        describe({"model_type": "qwen3_5", "text_config": QWEN3_5, "mlp_bias": True})
    with refused(r"config\.text_config\.mlp_bias"):
        describe({"model_type": "qwen3_5", "text_config": QWEN3_5 | {"mlp_bias": True}})


def test_options_that_are_switched_off_pass():
    config = QWEN3 | {"use_sliding_window": False, "sliding_window": 4096, "rope_scaling": None, "mlp_bias": False}
    before = copy.deepcopy(config)
    assert describe(config) == describe(QWEN3)
    assert config == before
