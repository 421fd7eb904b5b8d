"""Qwen3.5's text model: Gated DeltaNet layers, with gated attention in every few."""

from dataclasses import replace

from nybble.layers import Architecture, Attention, DeltaNet, Mtp, Tensor
from nybble.models import qwen3
from nybble.models.decoder import FULL, MTP_PREFIX, Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register

GGUF_MODULES = {"post_attention_layernorm": "post_attention_norm"}
_LINEAR = "linear_attention"


def from_gguf(keys: GgufKeys) -> Settings:
    value_heads, key_heads = keys.heads("ssm.time_step_rank", "ssm.group_count")
    recurrent = {name.partition(".ssm_")[0] for name in keys.file}
    return {
        "rope_parameters": keys.rope(partial=True),
        "layer_types": [_LINEAR if f"blk.{i}" in recurrent else FULL for i in range(keys.depth)],
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size", limit=4096),
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel", limit=64),
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length", 0) or None,
    }


@register(
    "qwen3_5",
    "qwen3_5_text",
    classes=("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
    gguf=GgufNames("qwen35", from_gguf, tiled_heads=True, modules=GGUF_MODULES),
)
def describe(decoder: Decoder, sparse: bool = False, fused: bool = False) -> Architecture:
    """`sparse` is for mixtures, and `fused` for Qwen3-Next."""
    decoder = decoder.with_defaults(max_position_embeddings=32768, head_dim=256, partial_rotary_factor=0.25)
    decoder, config = replace(decoder, norm_offset=1.0), decoder.config
    config.choice("attn_output_gate", True)
    config.choice("output_gate_type", "silu", "swish")
    mixers = [
        _attention(decoder, i) if kind == FULL else delta_net(decoder, f"layers.{i}.linear_attn", fused)
        for i, kind in enumerate(decoder.layer_types(_LINEAR, interval=config.size("full_attention_interval", 4)))
    ]
    model = decoder.assemble(mixers, qwen3.mlps(decoder, shared=True) if sparse else None)
    return replace(model, mtp=_mtp(replace(decoder, prefix=MTP_PREFIX), sparse))


@register(
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    classes=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
    gguf=GgufNames("qwen35moe", lambda keys: from_gguf(keys) | keys.experts(), tiled_heads=True, modules=GGUF_MODULES),
)
def describe_moe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(norm_topk_prob=True)
    decoder.config.refuse("dense layers in this architecture", "mlp_only_layers")
    decoder.config.choice("decoder_sparse_step", 1)
    decoder.config.choice("norm_topk_prob", True)
    return describe(decoder, sparse=True)


def _attention(decoder: Decoder, layer: int) -> Attention:
    return decoder.attention(layer, decoder.rotary(partial=True), normed=True, gated=True)


def _mtp(decoder: Decoder, sparse: bool) -> Mtp | None:
    """If the checkpoint has a trace of one. Loading finds out whether it is whole."""
    if not (decoder.has("fc.weight") or decoder.has("norm.weight")):
        return None
    return Mtp(
        embedding_norm=decoder.norm("pre_fc_norm_embedding"),
        hidden_norm=decoder.norm("pre_fc_norm_hidden"),
        projection=decoder.tensor("fc.weight", decoder.hidden, 2 * decoder.hidden),
        layer=decoder.layer(0, _attention(decoder, 0), qwen3.mlps(decoder, shared=True)(0) if sparse else None),
        norm=decoder.norm("norm"),
    )


def delta_net(decoder: Decoder, at: str, fused: bool) -> DeltaNet:
    config, hidden = decoder.config, decoder.hidden
    value_heads, key_heads = config.heads("linear_num_value_heads", "linear_num_key_heads")
    key_dim = config.size("linear_key_head_dim", 128, limit=4096)
    value_dim = config.size("linear_value_head_dim", 128, limit=4096)
    values, ratio = value_heads * value_dim, value_heads // key_heads
    channels = 2 * key_heads * key_dim + values

    def apart(**rows: int) -> tuple[Tensor, ...]:
        return tuple(decoder.tensor(f"{at}.in_proj_{name}.weight", count, hidden) for name, count in rows.items())

    def by_key_head(name: str, *runs: int) -> tuple[Tensor, ...]:
        return (replace(apart(**{name: key_heads * sum(runs)})[0], runs=runs),)

    return DeltaNet(
        qkvz=by_key_head("qkvz", key_dim, key_dim, ratio * value_dim, ratio * value_dim)
        if fused and not decoder.has(f"{at}.in_proj_z.weight")
        else apart(qkv=channels, z=values),
        ba=by_key_head("ba", ratio, ratio) if fused else apart(b=value_heads, a=value_heads),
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
