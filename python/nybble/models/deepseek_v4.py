"""DeepSeek-V4: attention to a short window and to compressed keys, mHC, and experts, at first chosen by hash."""

from dataclasses import replace

from nybble.layers import Architecture, Experts, Rotary, Tensor
from nybble.layers.compressed import CompressedAttention, Compressor, LightningIndexer
from nybble.models import experts, rotary
from nybble.models.config import Config
from nybble.models.decoder import SLIDING, Decoder
from nybble.models.mhc import MhcDecoder, group_size
from nybble.models.registry import register

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_BY_RATIO = {0: SLIDING, 4: _SPARSE, 128: _HEAVY}
_SCORINGS = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}
_STORED = {
    **{"embed_tokens": "embed", r"hc_head\.hc_": "hc_head_", "self_attn": "attn", "mlp": "ffn"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "e_score_correction_bias": "bias"},
    **{r"compressor\.indexer\.(?:scorer\.)?(q_b|weights)": r"indexer.\1", r"compressor\.indexer": "indexer.compressor"},
    **{r"\b([qo]_[ab]|kv)_proj": r"w\1", r"(?<=compressor\.)gate_proj": "wgate", "position_bias": "ape"},
    **{"gate_proj": "w1", "down_proj": "w2", r"\bup_proj": "w3", "sinks": "attn_sink", "q_a_norm": "q_norm"},
    **{"kv_norm": "norm", r"attn\.norm": "attn.kv_norm"},
}
_DEFAULTS = {
    **{"max_position_embeddings": 1 << 20, "sliding_window": 128, "compress_rope_theta": 160000},
    **{"head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024},
    **{"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "num_hash_layers": 3},
    **{"num_experts_per_tok": 6, "routed_scaling_factor": 1.5, "swiglu_limit": 10},
}


@register("deepseek_v4", classes=("DeepseekV4ForCausalLM",))
def describe(plain: Decoder) -> Architecture:
    plain = replace(plain, prefix="") if "embed.weight" in plain.names else plain
    decoder = MhcDecoder.of(plain.with_defaults(**_DEFAULTS), list(_STORED.items()))
    config, depth = decoder.config, decoder.depth
    for key, value in {"num_key_value_heads": 1, "n_shared_experts": 1, "norm_topk_prob": True}.items():
        config.choice(key, value)
    hashed = ["hash_moe" if i < config.count("num_hash_layers") else "moe" for i in range(depth)]
    kinds = zip(_layer_types(config, depth), config.choices("mlp_layer_types", hashed, "hash_moe", "moe"), strict=True)
    near, far = _rotaries(config, config.vectors("head_dim"))
    blocks = (
        (_attention(decoder, i, kind, near if kind == SLIDING else far), _experts(decoder, i, mlp == "hash_moe"))
        for i, (kind, mlp) in enumerate(kinds)
    )
    model = decoder.with_streams(blocks, "hc_head.hc_")
    is_stored = "head.weight" in decoder.names and model.head.name not in decoder.names
    return replace(model, head=Tensor("head.weight", model.head.shape)) if is_stored else model


def _layer_types(config: Config, depth: int) -> list[str]:
    usual = [_SPARSE if i > 2 and i % 2 else _HEAVY for i in range(depth)]
    if "compress_ratios" in config:  # which goes on with the MTP layers
        count = len(ratios) if isinstance(ratios := config.get("compress_ratios"), list) else 0
        usual = [_BY_RATIO[ratio] for ratio in config.choices("compress_ratios", [0] * max(count, depth), *_BY_RATIO)]
    return config.choices("layer_types", usual[:depth], *_BY_RATIO.values())


def _rotaries(config: Config, head_dim: int) -> tuple[Rotary, Rotary]:
    """Of the layers without compressed keys and with. Only the second is scaled, and YaRN leaves its magnitude."""
    rope = rotary.settings(config)
    near, far = rope.section("main"), rope.section("compress")
    if not (near and far):
        near, far = Config({}), rope.overridden(Config({"rope_theta": config.positive("compress_rope_theta", low=1)}))
        if "yarn" in (far.get("rope_type", ""), far.get("type", "")):
            far = far.with_defaults(attention_factor=1)
    share = config.size("qk_rope_head_dim") / head_dim if "qk_rope_head_dim" in config else 1 / 8
    config = config.with_defaults(partial_rotary_factor=share)
    for each in (near, far):
        each.choice("rope_type" if "rope_type" in each else "type", "default", "linear", "yarn")
    both = rotary.describe(config, near, head_dim, partial=True), rotary.describe(config, far, head_dim, partial=True)
    if any(len(each.frequencies) % 4 for each in both):
        raise ValueError(f"{config.name}.qk_rope_head_dim, the part of a head that turns, must be a multiple of 8")
    return both


def _attention(decoder: Decoder, layer: int, kind: str, turn: Rotary) -> CompressedAttention:
    config, at, hidden, dim = decoder.config, f"layers.{layer}.self_attn", decoder.hidden, decoder.head_dim
    heads, groups = config.heads("num_attention_heads", "o_groups")
    q_rank, o_rank = config.size("q_lora_rank"), groups * config.size("o_lora_rank")

    def compressor(at: str, dim: int) -> Compressor:
        older, rates = f"compress_rate_{'csa' if kind == _SPARSE else 'hca'}", config.section("compress_rates")
        ratio = group_size(f"{rates.name}.{kind}", config.size(older, rates.size(kind, 4 if kind == _SPARSE else 128)))
        width = 2 * dim if kind == _SPARSE else dim
        return Compressor(
            keys=decoder.tensor(f"{at}.kv_proj.weight", width, hidden),
            gates=decoder.tensor(f"{at}.gate_proj.weight", width, hidden),
            position_bias=decoder.tensor(f"{at}.position_bias", ratio, width),
            overlap=kind == _SPARSE,
            group_norm=decoder.norm(f"{at}.kv_norm", dim),
            rotary=turn,
        )

    def indexer(at: str) -> LightningIndexer:
        heads, dim = config.size("index_n_heads"), config.vectors("index_head_dim")
        return LightningIndexer(
            compressor(at, dim),
            queries=decoder.tensor(f"{at}.q_b_proj.weight", heads * dim, q_rank),
            head_weights=decoder.tensor(f"{at}.scorer.weights_proj.weight", heads, hidden),
            groups=config.size("index_topk"),
        )

    return CompressedAttention(
        q_down=decoder.tensor(f"{at}.q_a_proj.weight", q_rank, hidden),
        q_norm=decoder.norm(f"{at}.q_a_norm", q_rank),
        q_up=decoder.tensor(f"{at}.q_b_proj.weight", heads * dim, q_rank),
        kv=decoder.tensor(f"{at}.kv_proj.weight", dim, hidden),
        kv_norm=decoder.norm(f"{at}.kv_norm", dim),
        sinks=decoder.tensor(f"{at}.sinks", heads),
        output_down=decoder.tensor(f"{at}.o_a_proj.weight", o_rank, heads // groups * dim),
        output_up=decoder.tensor(f"{at}.o_b_proj.weight", hidden, o_rank),
        groups=groups,
        rotary=turn,
        window=decoder.window(),
        compressor=None if kind == SLIDING else compressor(f"{at}.compressor", dim),
        indexer=indexer(f"{at}.compressor.indexer") if kind == _SPARSE else None,
    )


def _experts(decoder: Decoder, layer: int, is_hashed: bool) -> Experts:
    config, at = decoder.config, f"layers.{layer}.mlp"
    width, limit = config.size("moe_intermediate_size"), config.positive("swiglu_limit")
    scoring, scale = _SCORINGS[config.choice("scoring_func", *_SCORINGS)], config.positive("routed_scaling_factor")
    router = replace(experts.router(decoder, f"{at}.gate"), scoring=scoring, scales=scale)
    if is_hashed:
        table = decoder.tensor(f"{at}.gate.tid2eid", config.size("vocab_size", limit=1 << 24), router.top_k)
        router = replace(router, table=replace(table, integers=True))
    else:
        bias = decoder.tensor(f"{at}.gate.e_score_correction_bias", experts.count(decoder))
        router = replace(router, selection_bias=bias)
    shared = replace(decoder.mlp(f"{at}.shared_experts", width), limit=limit)
    return replace(experts.describe(decoder, at, router, width), limit=limit, shared=shared)
