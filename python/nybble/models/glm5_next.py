"""GLM-5.3-Flash: Kimi Linear's layers among mHC's streams, with an indexer before each latent attention."""

from dataclasses import fields, replace

from nybble._checks import number
from nybble.layers import Architecture, Experts, Mlp, Rotary
from nybble.layers.compressed import Compressor, IndexedLatentAttention, LayerNorm, LightningIndexer
from nybble.models import deepseek_v3, glm4_moe, kimi_linear
from nybble.models.config import Config
from nybble.models.decoder import FULL, Decoder
from nybble.models.kimi_linear import LINEAR
from nybble.models.mhc import MhcDecoder, group_size
from nybble.models.registry import register

_INDEXED = ("indexed_attention", "deepseek_sparse_attention", FULL)  # three names for one kind of layer
_DEFAULTS = {
    **{"max_position_embeddings": 1 << 20, "rms_norm_eps": 1e-5, "swiglu_limit": 10, "num_nextn_predict_layers": 1},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256, "v_head_dim": 256, "linear_num_heads": 64},
    **{"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_kpool": 16, "linear_lower_bound": -5},
    **{"num_experts_per_tok": 8, "routed_scaling_factor": 2.5, "norm_topk_prob": True, "n_shared_experts": 1},
    "first_k_dense_replace": 3,
}
_ONLY = {
    **{"qk_rope_head_dim": 0, "mla_use_nope": True, "mhc": True},
    **{"index_kpool_compress": True, "index_kpool_always_select_tail": True, "index_topk_freq": 1},
}


@register("glm5_next", "glm5_next_text", classes=("Glm5NextForConditionalGeneration",))
def describe(plain: Decoder) -> Architecture:
    config = _with_kda_settings(plain.config).with_defaults(**_DEFAULTS)
    decoder = MhcDecoder.of(replace(plain, config=config))
    for key, value in _ONLY.items():
        config.choice(key, value)
    config.refuse("layers that share an indexer", "index_topk_pattern")
    config.choices("indexer_types", ["full"] * decoder.depth, "full")
    bound = config.get("linear_lower_bound", 0) or None
    bound = bound and number(f"{config.name}.linear_lower_bound", bound, -1e3, 0)
    mlp, limit = deepseek_v3.mlps(decoder), config.positive("swiglu_limit")

    def clamped(block: Mlp | Experts) -> Mlp | Experts:
        if isinstance(block, Experts) and block.shared:
            block = replace(block, shared=replace(block.shared, limit=limit))
        return replace(block, limit=limit)

    usual = [FULL if i % 4 == 3 else LINEAR for i in range(decoder.depth)]
    mixers = (
        kimi_linear.kda(decoder, i, bound, flat_a_log=True) if kind == LINEAR else _attention(decoder, i)
        for i, kind in enumerate(config.choices("layer_types", usual, LINEAR, *_INDEXED))
    )
    model = decoder.with_streams((mixer, clamped(mlp(i))) for i, mixer in enumerate(mixers))
    return glm4_moe.without_predictors(decoder, model)


def _with_kda_settings(config: Config) -> Config:
    """The published config has them in a section, where they outrank the keys of transformers."""
    own, names = config.section("linear_attn_config"), kimi_linear.SIZES | {"gate_lower_bound": "linear_lower_bound"}
    values = {usual: own.get(key) for key, usual in names.items() if key in own}
    own.choice("safe_gate", True)
    if (
        own
        and "gate_lower_bound" not in own
        and ("gate_lower_bound" in own.declared or "linear_lower_bound" not in config)
    ):
        values["linear_lower_bound"] = _DEFAULTS["linear_lower_bound"]  # a safe gate has one, even if it is null
    own.refuse_others("kda_layers", "full_attn_layers")  # which repeat layer_types
    return config.overridden(Config(values))


def _attention(decoder: Decoder, layer: int) -> IndexedLatentAttention:
    config, at, hidden = decoder.config, f"layers.{layer}.self_attn.indexer", decoder.hidden
    heads, dim, budget = config.size("index_n_heads"), config.vectors("index_head_dim"), config.size("index_topk")
    ratio = group_size(f"{config.name}.index_kpool", config.size("index_kpool", limit=min(budget, 64)))
    compressor = Compressor(
        keys=decoder.tensor(f"{at}.wk.weight", dim, hidden),
        gates=decoder.tensor(f"{at}.index_kpool_compress_gate", dim, hidden),
        position_bias=decoder.tensor(f"{at}.index_kpool_compress_ape", ratio, dim),
        token_norm=LayerNorm(
            decoder.tensor(f"{at}.k_norm.weight", dim), decoder.tensor(f"{at}.k_norm.bias", dim), 1e-6
        ),
    )
    indexer = LightningIndexer(
        compressor,
        queries=decoder.tensor(f"{at}.wq_b.weight", heads * dim, config.size("q_lora_rank")),
        head_weights=decoder.tensor(f"{at}.weights_proj.weight", heads, hidden),
        groups=budget // ratio,
        result="tokens_and_tail",
    )
    dense = deepseek_v3.latent_attention(decoder, layer, Rotary(), eps=config.positive("rms_norm_eps"))
    return IndexedLatentAttention(*(getattr(dense, field.name) for field in fields(dense)), indexer=indexer)
