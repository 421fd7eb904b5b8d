"""Granite and GraniteMoE: Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import replace

from nybble.layers import Architecture, Experts
from nybble.models import experts
from nybble.models.decoder import Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register


def _from_gguf(keys: GgufKeys) -> Settings:
    keys.choice("rope.scaling.finetuned", True)  # in Granite's files, false switches the rotation off
    return (keys.experts() if keys.name == "granitemoe" else {}) | {
        "attention_multiplier": keys.positive("attention.scale", keys.head_dim**-0.5),
        "embedding_multiplier": keys.positive("embedding_scale", 1),
        "residual_multiplier": keys.positive("residual_scale", 1),
        "logits_scaling": keys.positive("logit_scale", 1, low=1e-30),
    }


@register("granite", classes=("GraniteForCausalLM",), gguf=GgufNames("granite", _from_gguf, adjacent_pairs=True))
def describe(decoder: Decoder, mlp: Callable[[int], Experts] | None = None) -> Architecture:
    decoder, config = decoder.with_defaults(max_position_embeddings=2048), decoder.config
    scale = config.positive("attention_multiplier", 1)
    return replace(
        decoder.assemble((decoder.attention(i, scale=scale) for i, _ in enumerate(decoder.layer_types())), mlp),
        embedding_scale=config.positive("embedding_multiplier", 1),
        branch_scale=config.positive("residual_multiplier", 1),
        logit_scale=1 / config.positive("logits_scaling", 1, low=1e-30),
    )


@register(
    "granitemoe", classes=("GraniteMoeForCausalLM",), gguf=GgufNames("granitemoe", _from_gguf, adjacent_pairs=True)
)
def describe_moe(decoder: Decoder) -> Architecture:
    def mlp(layer: int) -> Experts:
        at = f"layers.{layer}.block_sparse_moe"
        router = f"{at}.router.layer" if decoder.has(f"{at}.router.layer.weight") else f"{at}.router"
        return experts.describe(decoder, at, experts.router(decoder, router), decoder.config.size("intermediate_size"))

    return describe(decoder, mlp)
