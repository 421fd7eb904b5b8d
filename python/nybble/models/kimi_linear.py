"""Kimi Linear: KDA layers, and in every fourth DeepSeek's latent attention, in which nothing turns."""

from nybble.layers import Architecture, Kda, Rotary
from nybble.models import deepseek_v3, glm4_moe
from nybble.models.decoder import FULL, Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register

LINEAR = "linear_attention"
GGUF_MODULES = deepseek_v3.GGUF_MODULES | {
    **{f"self_attn.{part}_conv1d": f"ssm_conv1d_{part}" for part in "qkv"},
    **{f"self_attn.{part}_proj": f"ssm_{part}" for part in ("f_a", "f_b", "g_a", "g_b")},
    "self_attn.b_proj": "ssm_beta",
    "self_attn.A_log": "ssm_a",
    "self_attn.dt_bias": "ssm_dt.bias",
    "self_attn.o_norm": "ssm_norm",
}
# The usual keys, and the published config's own.
_ALIASES = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
    "scoring_func": "moe_router_activation_func",
}
SIZES = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}


def _from_gguf(keys: GgufKeys) -> Settings:
    return {
        **glm4_moe.experts_from_gguf(keys),
        **deepseek_v3.latents_from_gguf(keys),
        "rope_parameters": {},
        "layer_types": [FULL if heads else LINEAR for heads in keys.by_layer("attention.head_count_kv")],
        "linear_head_dim": keys.size("kda.head_dim"),
        "linear_num_heads": keys.query_heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
    }


@register(
    "kimi_linear", classes=("KimiLinearForCausalLM",), gguf=GgufNames("kimi-linear", _from_gguf, modules=GGUF_MODULES)
)
def describe(decoder: Decoder) -> Architecture:
    config, published = decoder.config, decoder.config.section("linear_attn_config")
    aliased = {usual: config.get(own) for usual, own in _ALIASES.items() if own in config}
    aliased |= {usual: published.get(own) for own, usual in SIZES.items() if own in published}
    for key, value in aliased.items():
        config.choice(key, value)
    decoder = decoder.with_defaults(**aliased).with_defaults(**deepseek_v3.HEAD_SIZES, max_position_embeddings=1 << 20)
    decoder = decoder.with_defaults(num_experts_per_tok=8, routed_scaling_factor=2.446, norm_topk_prob=True)
    decoder = decoder.with_defaults(first_k_dense_replace=1, n_shared_experts=1, rms_norm_eps=1e-5)
    config.choice("mla_use_nope", True)
    config.choice("use_grouped_topk", True)

    layers = range(decoder.depth)
    pattern = [FULL if i and i % 4 == 0 else LINEAR for i in layers]
    if "full_attn_layers" in published:
        full, others = (published.indices(key, decoder.depth + 1) for key in ("full_attn_layers", "kda_layers"))
        if sorted(full + others) != [i + 1 for i in layers]:
            raise ValueError(f"{published.name}.full_attn_layers and kda_layers must list each layer once, from 1 on")
        pattern = [FULL if i + 1 in full else LINEAR for i in layers]
    published.refuse_others()
    still = Rotary()
    mixers = (
        deepseek_v3.latent_attention(decoder, i, still) if kind == FULL else kda(decoder, i)
        for i, kind in enumerate(config.choices("layer_types", pattern, FULL, LINEAR))
    )
    return glm4_moe.without_predictors(decoder, decoder.assemble(mixers, deepseek_v3.mlps(decoder)))


def kda(decoder: Decoder, layer: int, lower_bound: float | None = None, flat_a_log: bool = False) -> Kda:
    """In memory, transformers joins the convolutions, and keeps the decay's tensors in a module of their own."""
    config, at, hidden = decoder.config, f"layers.{layer}.self_attn", decoder.hidden
    heads, dim = config.size("linear_num_heads", 32, limit=4096), config.vectors("linear_head_dim", 128)
    width, taps = heads * dim, config.size("linear_conv_kernel_dim", 4, limit=64)
    decay = f"{at}.forget_gate" if decoder.has(f"{at}.forget_gate.dt_bias") else at
    convs = ["conv1d"] if decoder.has(f"{at}.conv1d.weight") else [f"{part}_conv1d" for part in "qkv"]
    tensor = decoder.tensor
    return Kda(
        qkv=tuple(tensor(f"{at}.{part}_proj.weight", width, hidden) for part in "qkv"),
        convs=tuple(tensor(f"{at}.{name}.weight", 3 * width // len(convs), 1, taps) for name in convs),
        gates_down=(tensor(f"{decay}.f_a_proj.weight", dim, hidden), tensor(f"{at}.g_a_proj.weight", dim, hidden)),
        gates_up=(tensor(f"{decay}.f_b_proj.weight", width, dim), tensor(f"{at}.g_b_proj.weight", width, dim)),
        beta=tensor(f"{at}.b_proj.weight", heads, hidden),
        a_log=tensor(f"{decay}.A_log", *([heads] if flat_a_log else [1, 1, heads, 1])),
        dt_bias=tensor(f"{decay}.dt_bias", width),
        norm=decoder.norm(f"{at}.o_norm", dim),
        output=tensor(f"{at}.o_proj.weight", hidden, width),
        heads=heads,
        head_dim=dim,
        lower_bound=lower_bound,
    )
