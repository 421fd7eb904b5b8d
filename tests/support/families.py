"""A small config of awkward sizes for each family that goes beyond Llama and Qwen3.

Windows and original lengths are short enough for 150 tokens to cross them.
"""

import numpy as np

from support.models import MOE, TINY

_IDS = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_SLIDING, _FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 48}


def _family(model_type, *, hidden=72, heads=(6, 2, 16), layers=2, **others):
    sizes = {"vocab_size": 283, "hidden_size": hidden, "intermediate_size": 104, "num_hidden_layers": layers}
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    others = {"tie_word_embeddings": model_type.startswith("gemma"), **others}
    return {"model_type": model_type, **sizes, **attention, "max_position_embeddings": 4096, **_IDS, **others}


def _longrope(pairs):
    short, long = np.random.default_rng(0).uniform([[1], [2]], [[2], [9]], (2, pairs)).astype(np.float32).tolist()
    return {"type": "longrope", "short_factor": short, "long_factor": long}


def _phi3(**settings):
    return {key: value for key, value in _family("phi3", hidden=96, **settings).items() if key != "head_dim"}


_GEMMA4 = {
    "sliding_window": 21,
    "global_head_dim": 32,
    "final_logit_softcapping": 6.0,
    "hidden_size_per_layer_input": 0,
}

_LATENTS = {"kv_lora_rank": 40, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24}
_LATENTS |= {"heads": (3, 3, 8), "moe_intermediate_size": 24}
_KDA = {"head_dim": 16, "num_heads": 3, "short_conv_kernel_size": 4, "kda_layers": [1, 2], "full_attn_layers": [3]}

_INDEXED = {"index_n_heads": 12, "index_head_dim": 16, "q_lora_rank": 44, "swiglu_limit": 1.5, "hc_sinkhorn_iters": 3}

# fmt: off
FAMILIES = {
    "qwen2": _family("qwen2", hidden=96, tie_word_embeddings=True, rope_theta=1e6, sliding_window=20),
    "qwen2-yarn-window": _family("qwen2", hidden=96, use_sliding_window=True, sliding_window=20, max_window_layers=1,
                                 rope_scaling=YARN),
    "qwen3_next": {**MOE["qwen3_5_moe"], "model_type": "qwen3_next", "mlp_only_layers": [1], "intermediate_size": 40,
                   "norm_topk_prob": False},
    "mistral": _family("mistral", sliding_window=37),
    "ministral": _family("ministral", sliding_window=70, layer_types=[_FULL, _SLIDING]),
    "ministral3": _family("ministral3", rope_parameters={**YARN, "rope_theta": 1e4, "mscale": 1.0,
                                                         "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.6}),
    "mixtral": _family("mixtral", num_local_experts=5, intermediate_size=40),
    "gemma2": _family("gemma2", sliding_window=19, query_pre_attn_scalar=16, attn_logit_softcapping=2.0,
                      final_logit_softcapping=5.0),
    "gemma3": _family("gemma3_text", layers=3, sliding_window=19, sliding_window_pattern=3, query_pre_attn_scalar=24,
                      rope_scaling={"rope_type": "linear", "factor": 8.0}, rope_theta=5e3, rope_local_base_freq=200.0),
    "gemma4-small": _family("gemma4_text", layers=5, **_GEMMA4 | {"hidden_size_per_layer_input": 24},
                            layer_types=[_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL], num_kv_shared_layers=2,
                            use_double_wide_mlp=True, vocab_size_per_layer_input=283),
    "gemma4-experts": _family("gemma4_text", **_GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1,
                              enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=24),
    "gemma4_unified": _family("gemma4_unified_text", heads=(2, 1, 16), **_GEMMA4 | {"global_head_dim": 512}),
    "phi3": _phi3(sliding_window=30),
    "phi3-longrope": _phi3(original_max_position_embeddings=100, rope_scaling=_longrope(8), sliding_window=90),
    "phi4-mini": _phi3(original_max_position_embeddings=64, rope_scaling=_longrope(6), partial_rotary_factor=0.75,
                       tie_word_embeddings=True),
    "olmo2": _family("olmo2", hidden=96, rope_theta=5e5),
    "olmo3": _family("olmo3", hidden=96, layers=4, sliding_window=25, rope_scaling=YARN | {"attention_factor": 1.4}),
    "gpt_oss": _family("gpt_oss", hidden=64, intermediate_size=32, num_local_experts=6, num_experts_per_tok=2,
                       sliding_window=16, swiglu_limit=1.5, rope_theta=1e3, rope_scaling=YARN | {"truncate": False}),
    "glm4_moe": _family("glm4_moe", layers=3, heads=(6, 2, 32), attention_bias=True, use_qk_norm=True,
                        n_routed_experts=12, n_group=4, topk_group=2, num_experts_per_tok=3, moe_intermediate_size=24,
                        routed_scaling_factor=2.5, num_nextn_predict_layers=0),
    "deepseek_v3": _family("deepseek_v3", **_LATENTS, q_lora_rank=44, n_routed_experts=12, n_group=4, topk_group=2,
                           num_experts_per_tok=3, first_k_dense_replace=1, num_nextn_predict_layers=0,
                           rope_scaling=YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}),
    "glm4_moe_lite": _family("glm4_moe_lite", **_LATENTS, q_lora_rank=32, n_routed_experts=6, rms_norm_eps=1e-2),
    "kimi_linear": _family("kimi_linear", layers=3, **_LATENTS, num_experts=4, num_experts_per_token=2,
                           linear_attn_config=_KDA),
    "minimax_m2": _family("minimax_m2", rotary_dim=8, num_local_experts=7, num_experts_per_tok=3, intermediate_size=24),
    "deepseek_v4": _family("deepseek_v4", layers=3, heads=(4, 1, 32), **_INDEXED, qk_rope_head_dim=8, index_topk=3,
                           compress_ratios=[0, 4, 128, 0], num_hash_layers=1, sliding_window=19, o_groups=2,
                           o_lora_rank=24, n_routed_experts=5, num_experts_per_tok=2, moe_intermediate_size=104,
                           compress_rope_theta=300.0, rope_scaling=YARN),
    "glm5_next": _family("glm5_next_text", **_LATENTS | {"qk_rope_head_dim": 0}, **_INDEXED, index_topk=12, hc_mult=3,
                         index_kpool=4, n_routed_experts=5, num_experts_per_tok=2, mlp_layer_types=["dense", "sparse"],
                         layer_types=["linear_attention", "deepseek_sparse_attention"], num_nextn_predict_layers=0,
                         linear_attn_config=_KDA | {"gate_lower_bound": -2.0}),
    "llama-biases-linear": TINY["llama"] | {"attention_bias": True, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "qwen3-yarn": TINY["qwen3"] | {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.5}},
    "qwen3_5-yarn": TINY["qwen3_5-ratio3"] | {"rope_parameters": YARN | {"partial_rotary_factor": 0.25}},
}
# fmt: on
