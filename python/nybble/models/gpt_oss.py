"""gpt-oss: experts with biases and an activation of their own, attention sinks, and a window in every other layer."""

from dataclasses import replace

from nybble.layers import Architecture, Attention, Experts
from nybble.models import experts
from nybble.models.decoder import FULL, SLIDING, Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_GGUF_MODULES = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    **{f"mlp.experts.{part}_proj_bias": f"ffn_{part}_exps.bias" for part in ("gate", "up", "down")},
}


def _from_gguf(keys: GgufKeys) -> Settings:
    """Older files do not say that YaRN's range is not truncated."""
    settings = keys.windows(interval=2) | keys.experts()
    rope = settings["rope_parameters"][FULL]
    rope = {"truncate": False, **rope} if rope["rope_type"] == "yarn" else rope
    return settings | {"rope_parameters": rope, "intermediate_size": settings["moe_intermediate_size"]}


@register("gpt_oss", classes=("GptOssForCausalLM",), gguf=GgufNames("gpt-oss", _from_gguf, modules=_GGUF_MODULES))
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(head_dim=64, num_key_value_heads=8, attention_bias=True, sliding_window=128)
    decoder = decoder.with_defaults(max_position_embeddings=131072, rope_theta=150_000, rope_parameters=_YARN)
    decoder = decoder.with_defaults(rms_norm_eps=1e-5, num_experts_per_tok=4)
    config = decoder.config
    config.choice("swiglu_alpha", 1.702)

    def attention(layer: int, kind: str) -> Attention:
        mixer = decoder.attention(layer, window=decoder.window(kind))
        return replace(mixer, sinks=decoder.tensor(f"layers.{layer}.self_attn.sinks", mixer.heads))

    def mlp(layer: int) -> Experts:
        at, count, width = f"layers.{layer}.mlp", experts.count(decoder), config.size("intermediate_size")
        router = replace(experts.router(decoder, f"{at}.router"), logit_bias=decoder.tensor(f"{at}.router.bias", count))
        rows = {"gate": width, "up": width} if decoder.has(f"{at}.experts.up_proj_bias") else {"gate_up": 2 * width}
        rows["down"] = decoder.hidden
        block = replace(
            experts.describe(decoder, at, router, width),
            activation="swiglu_oai",
            limit=config.positive("swiglu_limit", 7),
            biases=tuple(decoder.tensor(f"{at}.experts.{part}_proj_bias", count, rows[part]) for part in rows),
        )
        if len(block.gate_up) > 1:
            return block
        gate_up, down = (replace(stack, transposed=True) for stack in (*block.gate_up, block.down))
        return replace(block, gate_up=(gate_up,), down=down, order="interleaved")

    return decoder.assemble(map(attention, range(decoder.depth), decoder.layer_types(SLIDING, interval=2)), mlp)
