"""Mistral: Llama with a sliding window. Mixtral adds experts, and Ministral 3 a temperature for its queries."""

from collections.abc import Callable
from dataclasses import replace

from nybble.layers import Architecture, Experts, Rotary
from nybble.models import experts, rotary
from nybble.models.decoder import FULL, SLIDING, Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register

_BETA = "llama_4_scaling_beta"


@register("mistral", "ministral", classes=("MistralForCausalLM", "MinistralForCausalLM"))
def describe(decoder: Decoder) -> Architecture:
    """An absent window is one of 4096, and a null is none. Ministral's layers can differ."""
    decoder = decoder.with_defaults(sliding_window=4096)
    return _assemble(decoder, decoder.config.choices("layer_types", [SLIDING] * decoder.depth, FULL, SLIDING))


@register("mixtral", classes=("MixtralForCausalLM",))
def describe_mixtral(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, num_experts_per_tok=2)

    def mlp(layer: int) -> Experts:
        at, width = experts.block_of(decoder, layer), decoder.config.size("intermediate_size")
        return experts.describe(decoder, at, experts.router(decoder, f"{at}.gate"), width)

    return _assemble(decoder, mlp=mlp)


def _from_gguf(keys: GgufKeys) -> Settings:
    """Mistral Small 3 has this architecture too, without the scaling."""
    beta = keys.get("attention.temperature_scale", 0)
    return {"model_type": "ministral3", "rope_parameters": keys.rope() | ({_BETA: beta} if beta else {})}


@register("ministral3", classes=("Ministral3ForCausalLM",), gguf=GgufNames("mistral3", _from_gguf, adjacent_pairs=True))
def describe_ministral3(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=262144, head_dim=128, rms_norm_eps=1e-5)
    config, rope = decoder.config, rotary.settings(decoder.config)
    if not rope:
        config.get("rope_parameters")
    rope.ignore("max_position_embeddings")
    temperature = (
        (rope.positive(_BETA, limit=1e3), rotary.original_length(rope, config)) if rope.get(_BETA, 0) else None
    )
    return _assemble(decoder, turning=replace(rotary.describe(config, rope, decoder.head_dim), temperature=temperature))


@register("mistral3", classes=("Mistral3ForConditionalGeneration",))
def describe_multimodal(decoder: Decoder) -> Architecture:
    kind = decoder.config.choice("model_type", "mistral", "ministral", "ministral3")
    return (describe_ministral3 if kind == "ministral3" else describe)(decoder.with_defaults(tie_word_embeddings=True))


def _assemble(
    decoder: Decoder,
    types: list[str] | None = None,
    turning: Rotary | None = None,
    mlp: Callable[[int], Experts] | None = None,
) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=131072, num_key_value_heads=8)
    if types is None:
        decoder.config.refuse("layers of several types in this architecture", "layer_types")
    windows = map(decoder.window, types or [SLIDING] * decoder.depth)
    return decoder.assemble(
        (decoder.attention(i, turning, window=each, biased="") for i, each in enumerate(windows)), mlp
    )
