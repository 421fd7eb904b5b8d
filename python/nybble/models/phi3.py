"""Phi-3 and Phi-4: Llama with fused projections, and in some a window, LongRoPE or heads that turn in part."""

from dataclasses import replace

from nybble.layers import Architecture, Attention, Mlp
from nybble.models.decoder import Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register


def _from_gguf(keys: GgufKeys) -> Settings:
    rope = keys.rope(partial=True)
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings"),
        "sliding_window": keys.get("attention.sliding_window", 0),
    }


@register(
    "phi3", classes=("Phi3ForCausalLM",), gguf=GgufNames("phi3", _from_gguf, modules={"mlp.gate_up_proj": "ffn_up"})
)
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    rotary, width, hidden = decoder.rotary(partial=True), decoder.config.size("intermediate_size"), decoder.hidden

    def attention(layer: int) -> Attention:
        apart = decoder.attention(layer, rotary, window=decoder.window(), biased="")
        rows = sum(part.shape[0] for part in apart.qkv)
        return replace(apart, qkv=(decoder.tensor(f"layers.{layer}.self_attn.qkv_proj.weight", rows, hidden),))

    def mlp(layer: int) -> Mlp:
        at = f"layers.{layer}.mlp"
        return replace(decoder.mlp(at), gate_up=(decoder.tensor(f"{at}.gate_up_proj.weight", 2 * width, hidden),))

    return decoder.assemble((attention(i) for i, _ in enumerate(decoder.layer_types())), mlp)
