"""OLMo 2 and 3: norms follow each branch instead of preceding it, and those of queries and keys span all heads."""

from nybble.layers import Architecture, Layer, Rotary
from nybble.models import rotary
from nybble.models.decoder import SLIDING, Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register


def _from_gguf(keys: GgufKeys) -> Settings:
    return {"model_type": "olmo3", **keys.windows(interval=4)}


@register(
    "olmo2",
    classes=("Olmo2ForCausalLM",),
    gguf=GgufNames("olmo2", _from_gguf, modules={"post_attention_layernorm": "post_attention_norm"}),
)
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=2048, rms_norm_eps=1e-5)
    return decoder.stack(_layer(decoder, i, decoder.rotary(), None) for i, _ in enumerate(decoder.layer_types()))


@register("olmo3", classes=("Olmo3ForCausalLM",))
def describe_olmo3(decoder: Decoder) -> Architecture:
    """Three layers in four slide, and only the fourth has any scaling."""
    decoder = decoder.with_defaults(
        max_position_embeddings=2048, rms_norm_eps=1e-5, rope_theta=5e5, sliding_window=4096
    )
    config = decoder.config
    return decoder.stack(
        _layer(
            decoder, i, rotary.describe(config, rotary.settings(config, kind), decoder.head_dim), decoder.window(kind)
        )
        for i, kind in enumerate(decoder.layer_types(SLIDING, interval=4))
    )


def _layer(decoder: Decoder, index: int, turning: Rotary, window: int | None) -> Layer:
    at, mixer = f"layers.{index}", decoder.normed_across_heads(index, decoder.attention(index, turning, window=window))
    post_norms = (decoder.norm(f"{at}.post_{branch}_layernorm") for branch in ("attention", "feedforward"))
    return Layer(None, mixer, None, decoder.mlp(f"{at}.mlp"), *post_norms)
