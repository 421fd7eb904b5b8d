"""MiniMax-M2: experts with sigmoid scores in every layer, and norms of queries and keys that span all heads."""

from dataclasses import replace

from nybble.layers import Architecture, Experts
from nybble.models import experts
from nybble.models.decoder import Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register

_GGUF_MODULES = {"mlp.e_score_correction_bias": "exp_probs_b.bias"}


def _from_gguf(keys: GgufKeys) -> Settings:
    keys.choice("expert_gating_func", 2)  # sigmoid
    settings = keys.experts() | {"rope_parameters": keys.rope(partial=True)}
    return settings | {"intermediate_size": settings["moe_intermediate_size"]}


@register(
    "minimax_m2", classes=("MiniMaxM2ForCausalLM",), gguf=GgufNames("minimax-m2", _from_gguf, modules=_GGUF_MODULES)
)
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=196608, rope_theta=5e6, num_experts_per_tok=8)
    decoder = decoder.with_defaults(head_dim=128, num_key_value_heads=8)
    rotated = decoder.config.size("rotary_dim", decoder.head_dim, limit=decoder.head_dim)
    decoder = decoder.with_defaults(partial_rotary_factor=rotated / decoder.head_dim)
    config = decoder.config
    config.choice("scoring_func", "sigmoid")
    config.choice("qk_norm_type", "per_layer")
    config.choice("use_qk_norm", True)
    config.choice("use_routing_bias", True)
    config.choice("shared_intermediate_size", 0)
    config.choices("attn_type_list", [1] * decoder.depth, 1)  # 0 is the lightning attention of earlier models

    def mlp(layer: int) -> Experts:
        at = experts.block_of(decoder, layer)
        bias = decoder.tensor(f"{at}.e_score_correction_bias", experts.count(decoder))
        router = replace(experts.router(decoder, f"{at}.gate"), scoring="sigmoid", selection_bias=bias)
        return experts.describe(decoder, at, router, config.size("intermediate_size"))

    rotary = decoder.rotary(partial=True)
    mixers = (decoder.attention(i, rotary, biased="") for i, _ in enumerate(decoder.layer_types()))
    return decoder.assemble((decoder.normed_across_heads(i, mixer) for i, mixer in enumerate(mixers)), mlp)
