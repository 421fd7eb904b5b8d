"""Qwen3.5's text model: Gated DeltaNet layers, with gated attention in every few."""

from collections.abc import Callable
from dataclasses import replace

from nybble.layers import Architecture, DeltaNet, Experts
from nybble.models import experts
from nybble.models.decoder import Decoder
from nybble.models.registry import GgufNames, register


@register(
    "qwen3_5",
    "qwen3_5_text",
    classes=("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
    gguf=GgufNames("qwen35", mlp_norm="post_attention_norm"),
)
def describe(decoder: Decoder, mlp: Callable[[int], Experts] | None = None) -> Architecture:
    decoder = replace(decoder, norm_offset=1.0)
    decoder.config.choice("attn_output_gate", True)
    decoder.config.choice("output_gate_type", "silu", "swish")
    interval = decoder.config.size("full_attention_interval", 4)
    pattern = ["linear_attention" if (i + 1) % interval else "full_attention" for i in range(decoder.depth)]
    mixers = [
        decoder.attention(i, head_dim=256, normed=True, gated=True, rotated=0.25)
        if kind == "full_attention"
        else _delta_net(decoder, f"layers.{i}.linear_attn")
        for i, kind in enumerate(decoder.layer_types(pattern, "linear_attention"))
    ]
    return decoder.assemble(mixers, mlp, max_positions=32768)


@register(
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    classes=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
    gguf=GgufNames("qwen35moe", mlp_norm="post_attention_norm"),
)
def describe_moe(decoder: Decoder) -> Architecture:
    config = decoder.config
    config.refuse("dense layers in this architecture", "mlp_only_layers")
    config.choice("decoder_sparse_step", 1)
    config.choice("norm_topk_prob", True)

    def mlp(layer: int) -> Experts:
        at = f"layers.{layer}.mlp"
        return replace(
            experts.describe(decoder, at, router="gate", width=config.size("moe_intermediate_size")),
            shared=decoder.mlp(f"{at}.shared_expert", "shared_expert_intermediate_size"),
            shared_gate=decoder.tensor(f"{at}.shared_expert_gate.weight", 1, decoder.hidden),
        )

    return describe(decoder, mlp)


def _delta_net(decoder: Decoder, at: str) -> DeltaNet:
    config, hidden = decoder.config, decoder.hidden
    value_heads, key_heads = config.heads("linear_num_value_heads", "linear_num_key_heads")
    key_dim = config.size("linear_key_head_dim", 128, limit=4096)
    value_dim = config.size("linear_value_head_dim", 128, limit=4096)
    values = value_heads * value_dim
    channels = 2 * key_heads * key_dim + values
    return DeltaNet(
        qkv=decoder.tensor(f"{at}.in_proj_qkv.weight", channels, hidden),
        gate=decoder.tensor(f"{at}.in_proj_z.weight", values, hidden),
        decay=decoder.tensor(f"{at}.in_proj_a.weight", value_heads, hidden),
        beta=decoder.tensor(f"{at}.in_proj_b.weight", value_heads, hidden),
        conv=decoder.tensor(f"{at}.conv1d.weight", channels, 1, config.size("linear_conv_kernel_dim", 4, limit=64)),
        a_log=decoder.tensor(f"{at}.A_log", value_heads),
        dt_bias=decoder.tensor(f"{at}.dt_bias", value_heads),
        norm=replace(decoder.norm(f"{at}.norm", value_dim), offset=0.0),  # the one norm that scales by plain w
        output=decoder.tensor(f"{at}.out_proj.weight", hidden, values),
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
    )
