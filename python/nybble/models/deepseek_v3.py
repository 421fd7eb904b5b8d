"""DeepSeek-V3 and R1, and GLM-4.7-Flash: latent attention, with the experts that GLM-4.5 also has."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nybble.layers import Architecture, Experts, LatentAttention, Mlp, Rotary
from nybble.models import experts, glm4_moe, rotary
from nybble.models.decoder import Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register

GGUF_MODULES = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}
HEAD_SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_LATENT_EPS = 1e-6  # whatever rms_norm_eps says


def latents_from_gguf(keys: GgufKeys) -> Settings:
    """Newer files give the sizes of one absorbed head under the usual keys, and the heads' own under others."""
    own = "_mla" if "attention.key_length_mla" in keys else ""
    keys.ignore("attention.value_length")
    return {
        "num_key_value_heads": keys.query_heads,
        "q_lora_rank": keys.count("attention.q_lora_rank") or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": keys.size(f"attention.key_length{own}") - keys.size("rope.dimension_count"),
        "qk_rope_head_dim": keys.size("rope.dimension_count"),
        "v_head_dim": keys.size(f"attention.value_length{own}"),
        "num_nextn_predict_layers": 0,
    }


def _from_gguf(keys: GgufKeys) -> Settings:
    if keys.count("expert_count") and not keys.has("exp_probs_b.bias"):
        raise ValueError(f"{keys.file.path} routes without a bias, as DeepSeek-V2 does, which nybble does not run")
    settings = glm4_moe.experts_from_gguf(keys) | latents_from_gguf(keys)
    rope = {key: value for key, value in keys.rope(partial=True).items() if key != "partial_rotary_factor"}
    if rope.get("mscale_all_dim"):  # a file has a tenth of it
        rope["mscale"] = rope["mscale_all_dim"] = 10 * keys.positive("rope.scaling.yarn_log_multiplier")
    if "expert_group_count" not in keys and (keys.hidden, settings["num_experts"]) == (7168, 256):
        settings |= {"n_group": 8, "topk_group": 4}  # DeepSeek-V3's, which early files leave out
    return settings | {"rope_parameters": rope, "norm_topk_prob": keys.flag("expert_weights_norm")}


@register(
    "deepseek_v3", classes=("DeepseekV3ForCausalLM",), gguf=GgufNames("deepseek2", _from_gguf, modules=GGUF_MODULES)
)
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(**HEAD_SIZES, q_lora_rank=1536, max_position_embeddings=4096)
    decoder = decoder.with_defaults(num_experts_per_tok=8, n_group=8, topk_group=4, routed_scaling_factor=2.5)
    decoder = decoder.with_defaults(first_k_dense_replace=3, n_shared_experts=1, norm_topk_prob=True)
    decoder = decoder.with_defaults(num_nextn_predict_layers=1)
    config = decoder.config
    config.choice("rope_interleave", True)
    rope = rotary.settings(config)
    turning, sharpness = rotary.describe(config, rope, config.size("qk_rope_head_dim")), 1.0
    if rope.get("mscale_all_dim", 0):  # here YaRN sharpens the whole score, and not only the part that turns
        sharpness += 0.1 * rope.positive("mscale_all_dim") * math.log(max(rope.positive("factor"), 1))
    attention = partial(latent_attention, decoder, turning=turning, sharpness=sharpness)
    mixers = (attention(i) for i, _ in enumerate(decoder.layer_types()))
    return glm4_moe.with_mtp(decoder, decoder.assemble(mixers, mlps(decoder)), attention)


@register("glm4_moe_lite", classes=("Glm4MoeLiteForCausalLM",))
def describe_glm(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256, rms_norm_eps=1e-5)
    decoder = decoder.with_defaults(num_experts_per_tok=4, n_group=1, topk_group=1, routed_scaling_factor=1.8)
    return describe(decoder.with_defaults(first_k_dense_replace=1, max_position_embeddings=202752))


def mlps(decoder: Decoder) -> Callable[[int], Mlp | Experts]:
    config = decoder.config
    config.choice("topk_method", "noaux_tc")
    config.choice("moe_layer_freq", 1)
    dense = config.count("first_k_dense_replace")
    pattern = ["dense" if i < dense else "sparse" for i in range(decoder.depth)]
    kinds, sparse = config.choices("mlp_layer_types", pattern, "dense", "sparse"), glm4_moe.mixture(decoder)

    def mlp(layer: int) -> Mlp | Experts:
        if kinds[layer] == "sparse":
            return sparse(experts.block_of(decoder, layer) if decoder.names else f"layers.{layer}.mlp")
        renamed = f"layers.{layer}.block_sparse_moe"  # as transformers saves Kimi Linear
        return decoder.mlp(renamed if decoder.has(f"{renamed}.up_proj.weight") else f"layers.{layer}.mlp")

    return mlp


def latent_attention(
    decoder: Decoder, layer: int, turning: Rotary, sharpness: float = 1.0, eps: float = _LATENT_EPS
) -> LatentAttention:
    config, at, hidden = decoder.config, f"layers.{layer}.self_attn", decoder.hidden
    heads, query_rank = config.size("num_attention_heads", limit=4096), config.count("q_lora_rank")
    rank, key, value = (config.vectors(name) for name in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    shared = config.count("qk_rope_head_dim") and config.vectors("qk_rope_head_dim")
    is_split = decoder.has(f"{at}.k_b_proj.weight")
    up = {"k": (heads, rank, key), "v": (heads, value, rank)} if is_split else {"kv": (heads * (key + value), rank)}
    query = f"{at}.q_b_proj.weight" if query_rank else f"{at}.q_proj.weight"
    return LatentAttention(
        query_down=decoder.tensor(f"{at}.q_a_proj.weight", query_rank, hidden) if query_rank else None,
        query_norm=replace(decoder.norm(f"{at}.q_a_layernorm", query_rank), eps=eps) if query_rank else None,
        query=decoder.tensor(query, heads * (key + shared), query_rank or hidden),
        down=decoder.tensor(f"{at}.kv_a_proj_with_mqa.weight", rank + shared, hidden),
        norm=replace(decoder.norm(f"{at}.kv_a_layernorm", rank), eps=eps),
        up=tuple(decoder.tensor(f"{at}.{name}_b_proj.weight", *shape) for name, shape in up.items()),
        output=decoder.tensor(f"{at}.o_proj.weight", hidden, heads * value),
        heads=heads,
        key_dim=key,
        scale=sharpness**2 * (key + shared) ** -0.5,
        rotary=turning,
    )
