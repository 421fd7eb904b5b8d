"""GLM-4.5 to 4.7: experts with sigmoid scores beside a shared one, after a few dense layers. Half of a head turns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nybble.layers import Architecture, Experts, Mtp
from nybble.layers.transformer import Mixer
from nybble.models import experts
from nybble.models.decoder import Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register

_GGUF_MODULES = {
    "post_attention_layernorm": "post_attention_norm",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}


def experts_from_gguf(keys: GgufKeys) -> Settings:
    keys.choice("expert_gating_func", 2)  # sigmoid
    return keys.experts(renormalized=False) | {
        "first_k_dense_replace": keys.count("leading_dense_block_count"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "routed_scaling_factor": keys.get("expert_weights_scale", 0) or 1,
        "n_group": keys.count("expert_group_count") or 1,
        "topk_group": keys.count("expert_group_used_count") or 1,
    }


def _from_gguf(keys: GgufKeys) -> Settings:
    attention = {"rope_parameters": keys.rope(partial=True), "use_qk_norm": keys.has("attn_q_norm.weight")}
    return experts_from_gguf(keys) | attention


@register("glm4_moe", classes=("Glm4MoeForCausalLM",), gguf=GgufNames("glm4moe", _from_gguf, modules=_GGUF_MODULES))
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=131072, partial_rotary_factor=0.5, rms_norm_eps=1e-5)
    decoder = decoder.with_defaults(num_key_value_heads=8, num_experts_per_tok=8, norm_topk_prob=True)
    decoder = decoder.with_defaults(first_k_dense_replace=1, n_shared_experts=1, num_nextn_predict_layers=1)
    config, sparse, rotary = decoder.config, mixture(decoder), decoder.rotary(partial=True)
    normed, biased = config.flag("use_qk_norm"), "qkv" * config.flag("attention_bias")
    attention = partial(decoder.attention, rotary=rotary, normed=normed, biased=biased)
    mixers = (attention(i) for i, _ in enumerate(decoder.layer_types()))
    dense = config.count("first_k_dense_replace")
    model = decoder.assemble(mixers, lambda i: (decoder.mlp if i < dense else sparse)(f"layers.{i}.mlp"))
    return with_mtp(decoder, model, attention)


def mixture(decoder: Decoder) -> Callable[[str], Experts]:
    """From a block's name to its experts."""
    config, count = decoder.config, experts.count(decoder)
    config.choice("scoring_func", "sigmoid")
    groups, width = config.size("n_group", 1, limit=count), config.size("moe_intermediate_size")
    top_groups, shared = config.size("topk_group", 1, limit=groups), config.count("n_shared_experts")
    if count % groups or count < 2 * groups or config.size("num_experts_per_tok") > top_groups * count // groups:
        raise ValueError(
            f"{config.name}.n_group is {groups}, but must divide the {count} experts into groups of two or more, of "
            f"which topk_group, {top_groups}, hold num_experts_per_tok"
        )

    def block(at: str) -> Experts:
        router = replace(
            experts.router(decoder, f"{at}.gate"),
            renormalize=config.flag("norm_topk_prob"),
            scoring="sigmoid",
            selection_bias=decoder.tensor(f"{at}.gate.e_score_correction_bias", count),
            groups=groups,
            top_groups=top_groups,
            scales=config.positive("routed_scaling_factor", 1),
        )
        routed = experts.describe(decoder, at, router, width)
        return replace(routed, shared=decoder.mlp(f"{at}.shared_experts", shared * width)) if shared else routed

    return block


def with_mtp(decoder: Decoder, model: Architecture, mixer: Callable[[int], Mixer]) -> Architecture:
    """The head is stored as the layer after the last. Loading finds out whether it is whole."""
    model, depth, at = without_predictors(decoder, model), decoder.depth, f"layers.{decoder.depth}"
    if not (model.unused and decoder.has(f"{at}.eh_proj.weight")):
        return model
    head = Mtp(
        embedding_norm=decoder.norm(f"{at}.enorm"),
        hidden_norm=decoder.norm(f"{at}.hnorm"),
        projection=decoder.tensor(f"{at}.eh_proj.weight", decoder.hidden, 2 * decoder.hidden),
        layer=decoder.layer(depth, mixer(depth), mixture(decoder)(f"{at}.mlp")),
        norm=decoder.norm(f"{at}.shared_head.norm"),
    )
    return replace(model, mtp=head)


def without_predictors(decoder: Decoder, model: Architecture) -> Architecture:
    """The layers after the last are MTP heads, which the model runs without."""
    predictors = range(decoder.depth, decoder.depth + decoder.config.count("num_nextn_predict_layers", 64))
    return replace(model, unused=tuple(f"{decoder.prefix}layers.{i}." for i in predictors))
