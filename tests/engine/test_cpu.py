"""The CPU backend against transformers in float32."""

import numpy as np
import pytest
import torch
import transformers

import nybble
from nybble.layers import delta_net
from support.models import (
    GRANITE_DENSE,
    MOE,
    ODD,
    SMOL,
    SMOLLM3,
    TINY,
    arrays_of,
    oracle_logits,
    random_model,
    random_tokens,
    relative_error,
)

WIDE = TINY["llama"] | {"hidden_size": 1536, "num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": 49_155}
CONFIGS = {
    **TINY,
    **ODD,
    **MOE,
    "granite": GRANITE_DENSE,
    "smollm3": SMOLLM3,
    "smollm3-by-default": {k: v for k, v in SMOLLM3.items() if "rope" not in k} | {"num_hidden_layers": 5},
    "qwen3_moe-every-other": MOE["qwen3_moe"]
    | {"decoder_sparse_step": 2, "mlp_only_layers": [], "norm_topk_prob": True},
    "granitemoe-all-chosen": MOE["granitemoe"] | {"num_experts_per_tok": 7, "intermediate_size": 5},
    "large-heads": TINY["qwen3_5-ratio3"]
    | {"head_dim": 520, "linear_key_head_dim": 260, "linear_value_head_dim": 1030, "linear_conv_kernel_dim": 9}
    | {"linear_num_value_heads": 2},
    "many-experts": MOE["granitemoe"]
    | {"num_local_experts": 1100, "num_experts_per_tok": 40, "intermediate_size": 3, "num_hidden_layers": 1},
    "very-wide": ODD["llama-odd"] | {"hidden_size": 33_000, "num_hidden_layers": 1},
    "wide": WIDE | {"tie_word_embeddings": True, "num_hidden_layers": 1},
}
HYBRID = TINY["qwen3_5-ratio2"]


def on_cpu(config, oracle):
    return nybble.Model.from_arrays(config, arrays_of(oracle), device="cpu")


def worst_row(actual, expected):
    return max(relative_error(*rows) for rows in zip(actual, expected, strict=True))


@pytest.mark.parametrize("name", CONFIGS)
def test_random_models(name):
    config = CONFIGS[name]
    oracle, tokens = random_model(config), random_tokens(config, 300)
    expected, context = oracle_logits(oracle, tokens), on_cpu(config, oracle).context()
    logits = [*context.prefill(tokens[:290], all_logits=True), *map(context.step, tokens[290:])]
    assert worst_row(logits, expected) < 1e-3
    context.reset()
    assert worst_row([context.prefill([token]) for token in tokens[:6]], expected[:6]) < 1e-3
    assert relative_error(context.prefill(tokens[6:]), expected[-1]) < 1e-3


def test_real_model():
    model = nybble.load(SMOL, device="cpu")
    tokens = model.tokenize("Sunlight scatters off the molecules of the air, and blue light scatters most. " * 10)[:128]
    expected = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), tokens)
    context = model.context()
    logits = [*context.prefill(tokens[:120], all_logits=True), *map(context.step, tokens[120:])]
    assert len(logits) == 128
    assert worst_row(logits, expected) < 1e-3


@pytest.mark.parametrize("name", ["qwen3_5-ratio2", "qwen3", *MOE])
def test_every_tensor_of_a_random_model_matters(name):
    """Otherwise the comparisons could pass with a part left out."""
    oracle, tokens = random_model(CONFIGS[name]), random_tokens(CONFIGS[name], 24)
    expected = oracle_logits(oracle, tokens)
    for tensor, weight in arrays_of(oracle).items():
        saved = weight.clone()
        weight.copy_(saved.flip(0 if len(saved) > 1 else 1))
        assert relative_error(oracle_logits(oracle, tokens), expected) > 1e-2, tensor
        weight.copy_(saved)


@pytest.mark.parametrize(("a_log", "tokens"), [(4.0, random_tokens(HYBRID, 64)), (-12.0, [5] * 256)])
def test_extreme_decays(a_log, tokens):
    oracle = random_model(HYBRID)
    for name, weight in arrays_of(oracle).items():
        if name.endswith("A_log"):
            weight.fill_(a_log)
    logits = on_cpu(HYBRID, oracle).context().prefill(tokens, all_logits=True)
    assert worst_row(logits, oracle_logits(oracle, tokens)) < 1e-3


@pytest.mark.parametrize("failing_call", [1, 3, 5])
def test_an_interrupted_prefill_changes_nothing(monkeypatch, failing_call):
    model, tokens = on_cpu(HYBRID, random_model(HYBRID)), random_tokens(HYBRID, 800)
    context = model.context()
    context.prefill(tokens[:5])
    untouched, calls, delta_rule = context.copy(), [], delta_net.delta_rule

    def interrupted(*arguments, **options):
        calls.append(delta_rule(*arguments, **options))
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(delta_net, "delta_rule", interrupted)
    with pytest.raises(KeyboardInterrupt):
        context.prefill(tokens)
    assert len(context) == 5
    assert context.decode(3) == untouched.decode(3)
    np.testing.assert_array_equal(context.step(1), untouched.step(1))
