"""Granite and GraniteMoE: Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import replace

from nybble.layers import Architecture, Experts
from nybble.models import experts
from nybble.models.decoder import Decoder
from nybble.models.registry import GgufNames, register


@register("granite", classes=("GraniteForCausalLM",), gguf=GgufNames("granite", adjacent_pairs=True))
def describe(decoder: Decoder, mlp: Callable[[int], Experts] | None = None) -> Architecture:
    config = decoder.config
    head_dim, scale = decoder.hidden // config.size("num_attention_heads"), config.positive("attention_multiplier", 1)
    mixers = [
        replace(decoder.attention(i, head_dim=head_dim), scale=scale) for i, _ in enumerate(decoder.layer_types())
    ]
    return replace(
        decoder.assemble(mixers, mlp, max_positions=2048),
        embedding_scale=config.positive("embedding_multiplier", 1),
        branch_scale=config.positive("residual_multiplier", 1),
        logit_scale=1 / config.positive("logits_scaling", 1, low=1e-30),
    )


@register("granitemoe", classes=("GraniteMoeForCausalLM",), gguf=GgufNames("granitemoe", adjacent_pairs=True))
def describe_moe(decoder: Decoder) -> Architecture:
    def mlp(layer: int) -> Experts:
        at = f"layers.{layer}.block_sparse_moe"
        router = "router.layer" if decoder.has(f"{at}.router.layer.weight") else "router"
        return experts.describe(decoder, at, router=router, width=decoder.config.size("intermediate_size"))

    return describe(decoder, mlp)
