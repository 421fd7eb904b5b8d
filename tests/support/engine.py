"""Small models that reach the corners of the GPU's engine."""

import functools

import numpy as np

import nybble
from support.accuracy import Case
from support.models import MOE, SMOLLM3, TINY

HYBRID = "qwen3_5-ratio3"
ONE_LAYER = {**TINY["llama"], "num_hidden_layers": 1, "intermediate_size": 40}
ONE_MOE_LAYER = {**MOE["granitemoe"], "num_hidden_layers": 1}
CONFIGS = {
    **TINY,
    **MOE,
    "smollm3": SMOLLM3,
    "all-experts": {**MOE["qwen3_5_moe"], "num_experts": 4, "num_experts_per_tok": 4},  # no choice can flip
    "wide-experts": {**ONE_MOE_LAYER, "hidden_size": 35, "intermediate_size": 1024, "num_local_experts": 3},
    "many-experts": {**ONE_MOE_LAYER, "intermediate_size": 8, "num_local_experts": 512, "num_experts_per_tok": 16},
    "odd-widths": {**TINY[HYBRID], "hidden_size": 35, "intermediate_size": 51, "linear_conv_kernel_dim": 3},
    "wide-mlp": {**ONE_LAYER, "hidden_size": 25, "intermediate_size": 8712},
    "wide-stream": {**ONE_LAYER, "hidden_size": 4104, "num_attention_heads": 1, "num_key_value_heads": 1},
    "width-1536": {**ONE_LAYER, "hidden_size": 1536, "num_attention_heads": 3, "num_key_value_heads": 1},
    "group-of-12": {**ONE_LAYER, "num_attention_heads": 12, "num_key_value_heads": 1},
    "pages-of-16": {**TINY[HYBRID], "head_dim": 256, "num_key_value_heads": 1, "linear_num_value_heads": 2},
    "pages-of-32": {**ONE_LAYER, "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1},
}


@functools.cache
def case(name, length=70):
    return Case.random(CONFIGS[name], length)


def next_token(logits, history, *, seed, temperature=0.0, repetition_penalty=1.0, top_k=0, top_p=1.0):
    """What the reference draws."""
    options = {"history": np.int32([history]), "repetition_penalty": repetition_penalty, "temperature": temperature}
    positions, top_k = np.int32([len(history)]), np.int64([top_k])
    return nybble.sample(logits[None], seed=seed, positions=positions, top_k=top_k, top_p=top_p, **options)[0][0]


def emulated(device):
    return device.tier == "emulated"


def prefilled(model, tokens, capacity=None):
    context = model.context(capacity or len(tokens) + 16)
    return context, context.prefill(tokens)


@functools.cache
def whole_case(name, device_is_emulated):
    """The case of a config. A mixture's tokens have well-separated router logits, so it meets a dense model's bound."""
    length = 8 if device_is_emulated and name.startswith("wid") else 70
    if "moe" in name or "experts" in name:
        return Case.separated(CONFIGS[name], min(length, 24 if device_is_emulated else 70))
    return case(name, length)
