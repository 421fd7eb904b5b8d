"""Gemma 2 and 3: a norm on both sides of each branch, GeGLU, and sliding windows in most layers."""

from collections.abc import Iterable
from dataclasses import replace

from nybble.layers import Architecture, Attention, Layer, Mlp, Rotary
from nybble.models import rotary
from nybble.models.decoder import SLIDING, Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register

GGUF_MODULES = {"post_attention_layernorm": "post_attention_norm", "pre_feedforward_layernorm": "ffn_norm"}


def _from_gguf(keys: GgufKeys) -> Settings:
    """A file lacks the scale of the scores. Only the 27B models have an unusual one, and their depth tells them."""
    is_27b = (keys.name, keys.depth) in (("gemma2", 46), ("gemma3", 62))
    if keys.name == "gemma2":
        own = {"rope_parameters": keys.rope(), "attn_logit_softcapping": keys.cap("attn_logit_softcapping")}
        settings = keys.windows(interval=2) | own
    else:
        settings = keys.windows(interval=6, theta=1e4)
    return settings | {
        "query_pre_attn_scalar": keys.hidden / keys.query_heads if is_27b else keys.head_dim,
        "final_logit_softcapping": keys.cap("final_logit_softcapping"),
    }


@register("gemma2", classes=("Gemma2ForCausalLM",), gguf=GgufNames("gemma2", _from_gguf, modules=GGUF_MODULES))
def describe_gemma2(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=8192, attn_logit_softcapping=50, final_logit_softcapping=30)
    decoder, cap = replace(prepared(decoder), norm_offset=1.0), decoder.config.cap("attn_logit_softcapping")
    mixers = (
        replace(decoder.attention(i, scale=_scale(decoder), window=decoder.window(kind)), soft_cap=cap)
        for i, kind in enumerate(decoder.layer_types(SLIDING, interval=2))
    )
    return stack(decoder, (layer(decoder, i, mixer) for i, mixer in enumerate(mixers)))


@register(
    "gemma3",
    "gemma3_text",
    classes=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
    gguf=GgufNames("gemma3", _from_gguf, modules=GGUF_MODULES),
)
def describe(decoder: Decoder) -> Architecture:
    decoder = replace(prepared(decoder.with_defaults(vocab_size=262208)), norm_offset=1.0)
    mixers = (
        decoder.attention(i, turning(decoder, kind), scale=_scale(decoder), window=decoder.window(kind), normed=True)
        for i, kind in enumerate(
            decoder.layer_types(SLIDING, interval=decoder.config.size("sliding_window_pattern", 6))
        )
    )
    return stack(decoder, (layer(decoder, i, mixer) for i, mixer in enumerate(mixers)))


def prepared(decoder: Decoder) -> Decoder:
    """The multimodal models' configs leave out most settings."""
    decoder.config.choice("hidden_activation", "gelu_pytorch_tanh")
    decoder.config.ignore("hidden_act")
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
    decoder = decoder.with_defaults(**sizes, max_position_embeddings=131072, tie_word_embeddings=True)
    return replace(decoder, activation="geglu")


def turning(decoder: Decoder, kind: str) -> Rotary:
    config = decoder.config.with_defaults(rope_theta=1e6)
    key = "rope_local_base_freq" if kind == SLIDING else "rope_theta"
    return rotary.describe(config, rotary.settings(config, kind), decoder.head_dim, theta_key=key)


def layer(decoder: Decoder, index: int, mixer: Attention, mlp: Mlp | None = None) -> Layer:
    at, names = f"layers.{index}", ("input", "pre_feedforward", "post_attention", "post_feedforward")
    mixer_norm, mlp_norm, *post_norms = (decoder.norm(f"{at}.{name}_layernorm") for name in names)
    return Layer(mixer_norm, mixer, mlp_norm, mlp or decoder.mlp(f"{at}.mlp"), *post_norms)


def stack(decoder: Decoder, layers: Iterable[Layer]) -> Architecture:
    cap = decoder.config.cap("final_logit_softcapping")
    return replace(decoder.stack(layers), embedding_scale=decoder.hidden**0.5, logit_cap=cap)


def _scale(decoder: Decoder) -> float:
    return float(decoder.config.positive("query_pre_attn_scalar", 256) ** -0.5)
