"""Small random models of awkward sizes, and transformers as the oracle for their logits."""

import copy
import os
import re
import sys

import numpy as np
import torch
import transformers

# Where it is installed, transformers uses its Triton kernels, even on the CPU. The oracle is the plain torch code.
sys.modules.setdefault("fla", None)

SMOL = os.environ.get("NYBBLE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
GRANITE = os.environ.get("NYBBLE_TEST_MOE_MODEL", "ibm-granite/granite-3.1-1b-a400m-instruct")


def _config(model_type, *, vocab, hidden, mlp, layers, heads, tied, **others):
    query_heads, kv_heads, head_dim = heads
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        **({"intermediate_size": mlp} if mlp else {}),
        "num_hidden_layers": layers,
        "num_attention_heads": query_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 65536,
        "rms_norm_eps": 1e-6,
        **others,
    }


def _qwen3_5(model_type="qwen3_5_text", *, keys, values, rotated=0.25, **sizes):
    return _config(
        model_type,
        linear_num_key_heads=keys[0],
        linear_key_head_dim=keys[1],
        linear_num_value_heads=values[0],
        linear_value_head_dim=values[1],
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": rotated},
        **sizes,
    )


_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
_TOWER = {"depth": 0, "num_heads": 1, "hidden_size": 8, "out_hidden_size": 8, "projection_intermediate_size": 8}
_ATTENTION_FIRST = ["full_attention", "linear_attention", "linear_attention"]

# fmt: off
TINY = {
    "qwen3_5-ratio1": _qwen3_5(vocab=331, hidden=80, mlp=136, layers=4, heads=(3, 1, 32), tied=True,
                               keys=(2, 32), values=(2, 32)),
    "qwen3_5-ratio2": _qwen3_5(vocab=517, hidden=104, mlp=200, layers=3, heads=(10, 2, 16), tied=False,
                               keys=(2, 20), values=(4, 16), rotated=0.5, layer_types=_ATTENTION_FIRST),
    "qwen3_5-ratio3": _qwen3_5(vocab=259, hidden=72, mlp=88, layers=2, heads=(2, 2, 64), tied=True,
                               keys=(2, 24), values=(6, 64), full_attention_interval=2),
    "qwen3": _config("qwen3", vocab=401, hidden=88, mlp=152, layers=2, heads=(10, 2, 48), tied=False, rope_theta=1e6),
    "llama": _config("llama", vocab=263, hidden=120, mlp=168, layers=2, heads=(5, 5, 16), tied=False, rope_theta=1e4),
    "llama3": _config("llama", vocab=1001, hidden=96, mlp=232, layers=3, heads=(6, 2, 32), tied=True, rope_theta=5e3,
                      rope_scaling=_LLAMA3, rms_norm_eps=1e-5),
}
"""Sizes that every backend runs."""

MOE = {
    "qwen3_5_moe": _qwen3_5("qwen3_5_moe_text", vocab=347, hidden=80, mlp=None, layers=3, heads=(4, 2, 32), tied=False,
                            keys=(2, 24), values=(4, 16), layer_types=_ATTENTION_FIRST, num_experts=19,
                            num_experts_per_tok=5, moe_intermediate_size=40, shared_expert_intermediate_size=56),
    "qwen3_moe": _config("qwen3_moe", vocab=409, hidden=88, mlp=104, layers=3, heads=(6, 2, 16), tied=False,
                         rope_theta=1e6, num_experts=12, num_experts_per_tok=3, moe_intermediate_size=24,
                         mlp_only_layers=[1], norm_topk_prob=False),
    "granitemoe": _config("granitemoe", vocab=275, hidden=96, mlp=72, layers=2, heads=(3, 1, 32), tied=True,
                          num_local_experts=7, num_experts_per_tok=2, **_MULTIPLIERS),
}
"""Mixtures of experts, in sizes that every backend runs."""

GRANITE_DENSE = _config("granite", vocab=269, hidden=64, mlp=88, layers=2, heads=(4, 2, 16), tied=True, **_MULTIPLIERS)

SMOLLM3 = _config("smollm3", vocab=277, hidden=64, mlp=88, layers=3, heads=(4, 2, 16), tied=True, rope_theta=5e3,
                  no_rope_layers=[1, 0, 1], pad_token_id=0, bos_token_id=None, eos_token_id=None)

ODD = {
    "qwen3_5-odd": _qwen3_5(vocab=97, hidden=35, mlp=51, layers=4, heads=(3, 1, 24), tied=False,
                            keys=(3, 7), values=(6, 11), linear_conv_kernel_dim=3),
    "qwen3-odd": _config("qwen3", vocab=101, hidden=37, mlp=1, layers=1, heads=(7, 1, 6), tied=True),
    "llama-odd": _config("llama", vocab=53, hidden=30, mlp=45, layers=2, heads=(3, 3, 10), tied=True),
}
"""Sizes that the megakernel declines."""
# fmt: on


def random_model(config, seed=0, device="cpu"):
    """The text model of `config` in float32, with seeded weights that bf16 holds exactly."""
    settings = copy.deepcopy(config.get("text_config", config))
    settings.setdefault("tie_word_embeddings", config.get("tie_word_embeddings", False))
    eager = {"attn_implementation": "eager"} if "attn_logit_softcapping" in settings else {}  # or it would be ignored
    loader, whole = transformers.AutoModelForCausalLM, transformers.AutoConfig.for_model(**settings)
    if settings["model_type"] == "glm5_next_text":  # it has a head only within the multimodal model
        loader = transformers.AutoModelForImageTextToText
        whole = transformers.AutoConfig.for_model("glm5_next", text_config=whole.to_dict(), vision_config=_TOWER)
    with torch.device(device):
        model = loader.from_config(whole, dtype=torch.float32, experts_implementation="eager", **eager)
    model.eval().requires_grad_(False)
    generator = torch.Generator(device).manual_seed(seed)
    for name, weight in arrays_of(model).items():
        if ".ple_embedding." in name and not weight.is_floating_point():  # the hash of n-grams
            continue
        noise = torch.randn(weight.shape, generator=generator, device=device)
        if name.endswith("tid2eid"):
            ranks = torch.rand(len(weight), whole.n_routed_experts, generator=generator, device=device).argsort()
            weight.copy_(ranks[:, : weight.shape[1]])
            continue
        weight.copy_(_scaled(name, noise, settings["model_type"]).bfloat16())
    return model


def _scaled(name, noise, model_type):
    """Scales at which each part moves the logits, while rounding errors do not grow from layer to layer."""
    if name.endswith("A_log"):  # from heads that remember for hundreds of tokens to heads that forget in one or two
        return torch.linspace(-5, 0.5, noise.numel(), device=noise.device).view_as(noise) + 0.2 * noise
    if name.endswith("dt_bias"):
        return 0.5 * noise
    if model_type.startswith("qwen4") and "norm" in name:
        return 0.2 * noise + ("linear_attn" in name)
    if re.search(r"norm(_\d)?\.weight$|scale$|layer_scalar$", name):
        adds_one = model_type.startswith(("qwen3_5", "qwen3_next", "gemma2", "gemma3")) and "linear_attn" not in name
        is_unscaled = model_type.startswith("gemma4") and name.endswith("q_norm.weight")  # its scores have no scale
        return (0.2 * noise + (0 if adds_one else 1)) * (len(noise) ** -0.5 if is_unscaled else 1)
    if name.endswith("bias"):
        return (0.1 if "e_score" in name else 0.3) * noise
    if name.endswith("sinks"):
        return 2 + noise
    gain = 2 if name.endswith(("embed_tokens.weight", "lm_head.weight")) else 1
    return noise * gain * noise.shape[-2 if model_type == "gpt_oss" and noise.ndim == 3 else -1] ** -0.5


def arrays_of(model):
    """The model's tensors under their checkpoint names; a tied head is left out, as in checkpoints."""
    stored = model.state_dict().keys()
    return {name: each.detach() for name, each in (*model.named_parameters(), *model.named_buffers()) if name in stored}


def oracle_logits(model, tokens):
    """Teacher-forced logits, ``[T, V]`` in float32."""
    with torch.inference_mode():
        ids = torch.tensor([[int(token) for token in tokens]], device=model.device)
        return model(ids, use_cache=False).logits[0].float().cpu().numpy()


def random_tokens(config, count, seed=0):
    return np.random.default_rng(seed).integers(config.get("text_config", config)["vocab_size"], size=count).tolist()


def relative_error(actual, expected):
    """The L2 norm of the difference, as a share of that of `expected`."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
