"""Qwen4: Qwen3.5 with gated hyper-connections, and with an indexer that makes its attention sparse.

Qwen4-MoE and Qwen3.8-Flash-Next (`qwen4_exp`) have experts, and may have n-gram layers.
"""

from dataclasses import fields, replace
from typing import Any

from nybble._checks import integer
from nybble.layers import Architecture, DeltaNet, Layer, Norm
from nybble.layers.batch import MOST_HISTORY, PAGE_TOKENS
from nybble.layers.gated_streams import GatedMix, WithGatedStreams
from nybble.layers.ngram import NgramEmbedding, NgramLayer, WithNgrams
from nybble.layers.parameters import TILE_ROWS
from nybble.layers.sparse_attention import MeanIndexer, SparseAttention
from nybble.layers.streams_mtp import StreamsMtp
from nybble.models import qwen3, qwen3_5
from nybble.models.config import Config
from nybble.models.decoder import FULL, MTP_PREFIX, Decoder
from nybble.models.registry import register

_LINEAR = "linear_attention"
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}


@register("qwen4", "qwen4_text", classes=("Qwen4ForCausalLM", "Qwen4ForConditionalGeneration"))
def describe(decoder: Decoder) -> Architecture:
    decoder.config.refuse("n-gram layers in this architecture", "ple_layer_ids")
    return _model(decoder.with_defaults(indexer_n_heads=16, **_INDEXER), has_experts=False)


@register("qwen4_moe", "qwen4_moe_text", classes=("Qwen4MoeForCausalLM", "Qwen4MoeForConditionalGeneration"))
def describe_moe(decoder: Decoder) -> Architecture:
    return describe_flash_next(decoder.with_defaults(indexer_n_heads=4, **_INDEXER))


@register("qwen4_exp", "qwen4_exp_text", classes=("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration"))
def describe_flash_next(decoder: Decoder) -> Architecture:
    decoder.config.refuse("dense layers in this architecture", "mlp_only_layers")
    decoder.config.choice("decoder_sparse_step", 1)
    return _model(decoder.with_defaults(norm_topk_prob=True), has_experts=True)


def _model(decoder: Decoder, has_experts: bool) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=32768, head_dim=256, num_key_value_heads=2, hc_count=4)
    decoder, config = replace(decoder, norm_offset=1.0), decoder.config
    config.choice("attn_output_gate", True)
    kinds = decoder.layer_types(_LINEAR, "indexed_attention", interval=config.size("full_attention_interval", 4))
    layers = [_layer(decoder, i, kind, has_experts) for i, kind in enumerate(kinds)]
    ngram_layers = {
        i - 1: _with_ngrams(decoder, f"layers.{i - 1}.ple", layers[i - 1])
        for i in config.indices("ple_layer_ids", len(layers) + 1, first=1)
    }
    embeddings = [layer.embedding for layer in ngram_layers.values()]
    model = replace(
        decoder.stack(ngram_layers.get(i, layer) for i, layer in enumerate(layers)),
        final_norm=_mix(decoder, "hyper_connection_mixer", injects=False),
        streams=_streams(config),
        mtp=_mtp(replace(decoder, prefix=MTP_PREFIX)) if has_experts else None,
        history=(embeddings[0].eos,) * (embeddings[0].order - 1) if embeddings else (),
        unused=tuple(embedding.module for embedding in embeddings),
    )
    return (WithNgrams if embeddings else WithGatedStreams)(**_fields(model))


def _layer(decoder: Decoder, i: int, kind: str, has_experts: bool) -> Layer:
    return Layer(
        _mix(decoder, f"layers.{i}.attn_hyper_connection"),
        _delta_net(decoder, i) if kind == _LINEAR else _attention(decoder, i),
        _mix(decoder, f"layers.{i}.mlp_hyper_connection"),
        qwen3.mlps(decoder, shared=True)(i) if has_experts else decoder.mlp(f"layers.{i}.mlp"),
    )


def _mtp(decoder: Decoder) -> StreamsMtp | None:
    """If the checkpoint has a trace of one. Loading finds out whether it is whole."""
    if not (decoder.has("fc_hidden.weight") or decoder.has("pre_fc_norm_hidden.weight")):
        return None
    return StreamsMtp(
        embedding_norm=decoder.norm("pre_fc_norm_embedding"),
        hidden_norm=decoder.norm("pre_fc_norm_hidden", _streams(decoder.config) * decoder.hidden),
        projection=decoder.tensor("fc_hidden.weight", decoder.hidden, decoder.hidden),
        layer=_layer(decoder, 0, FULL, has_experts=True),
        norm=_mix(decoder, "hyper_connection_mixer", injects=False),
        embedding_projection=decoder.tensor("fc_embedding.weight", decoder.hidden, decoder.hidden),
    )


def _fields(part: Any) -> dict[str, Any]:
    return {field.name: getattr(part, field.name) for field in fields(part)}


def _streams(config: Config) -> int:
    return integer(f"{config.name}.hc_count", config.get("hc_count"), 2, 8)


def _norm_of_streams(decoder: Decoder, name: str) -> Norm:
    return replace(decoder.norm(name, _streams(decoder.config) * decoder.hidden), offset=0.0)


def _mix(decoder: Decoder, at: str, injects: bool = True) -> GatedMix:
    config, norm = decoder.config, _norm_of_streams(decoder, f"{at}.hc_norm")
    if (rank := config.size("hc_lowrank", 320)) % TILE_ROWS:
        raise ValueError(f"{config.name}.hc_lowrank is {rank}, but must be a multiple of {TILE_ROWS}")
    (width,) = norm.weight.shape
    return GatedMix(
        *(norm.weight, norm.eps),
        down=decoder.tensor(f"{at}.input_mix_weight_down.weight", rank, width),
        up=decoder.tensor(f"{at}.input_mix_weight_up.weight", width, rank),
        inject=decoder.tensor(f"{at}.block_inject_weight.weight", _streams(config), width) if injects else None,
    )


def _delta_net(decoder: Decoder, layer: int) -> DeltaNet:
    mixer = qwen3_5.delta_net(decoder, f"layers.{layer}.linear_attn", fused=False)
    gate = decoder.config.choice("output_gate_type", "silu", "sigmoid")
    return replace(mixer, norm=replace(mixer.norm, gate_activation=gate))


def _attention(decoder: Decoder, layer: int) -> SparseAttention:
    config, at = decoder.config, f"layers.{layer}.self_attn.indexer"
    mixer = decoder.attention(layer, decoder.rotary(partial=True), normed=True, gated=True)
    heads, dim = config.size("indexer_n_heads", limit=4096), config.size("indexer_head_dim", limit=4096)
    ratio, budget = config.size("indexer_compress_ratio", limit=PAGE_TOKENS), config.size("indexer_budget")
    config.choice("indexer_kv_heads", 1)
    if PAGE_TOKENS % ratio or budget % ratio:
        raise ValueError(
            f"{config.name}.indexer_compress_ratio is {ratio}, but must divide indexer_budget and {PAGE_TOKENS}"
        )
    if dim < (rotated := 2 * len(mixer.rotary.frequencies)):
        raise ValueError(f"{config.name}.indexer_head_dim is {dim}, but must hold the {rotated} dimensions that rotate")
    if mixer.rotary.long:
        raise ValueError(f"{config.name} has the rope_type 'longrope', which nybble does not support with an indexer")
    qk = decoder.tensor(f"{at}.index_qk_proj.weight", (heads + 1) * dim, decoder.hidden)
    norms = decoder.norm(f"{at}.q_layernorm", dim), decoder.norm(f"{at}.k_layernorm", dim)
    return SparseAttention(**_fields(mixer), indexer=MeanIndexer(qk, *norms, heads, dim, ratio, budget // ratio))


def _with_ngrams(decoder: Decoder, at: str, layer: Layer) -> NgramLayer:
    """The hash is read from the checkpoint, so the keys from which transformers first makes it are not needed."""
    config, hidden = decoder.config, decoder.hidden
    order = integer(f"{config.name}.ngram_size", config.get("ngram_size", 3), 2, MOST_HISTORY + 1)
    heads, width = (order - 1) * config.size("heads_per_ngram", 8, limit=256), config.size("ple_embed_dim", hidden)
    if width % heads:
        raise ValueError(
            f"{config.name}.ple_embed_dim is {width}, but must be a multiple of the n-grams' {heads} heads"
        )
    eos = config.get("eos_token_id")
    eos = integer(f"{config.name}.eos_token_id", eos[0] if eos and isinstance(eos, list | tuple) else eos, 0, 1 << 24)
    taps = integer(f"{config.name}.ple_conv_kernel_size", config.get("ple_conv_kernel_size", 4), 2, 64)
    return NgramLayer(
        **_fields(layer),
        embedding=NgramEmbedding(f"{decoder.prefix}{at}.ple_embedding.", order, heads, width // heads, eos),
        key=decoder.tensor(f"{at}.key_proj.weight", _streams(config) * hidden, width),
        value=decoder.tensor(f"{at}.value_proj.weight", hidden, width),
        norms=tuple(_norm_of_streams(decoder, f"{at}.norm_{name}") for name in ("key", "query", "conv")),
        conv=decoder.tensor(f"{at}.conv1d.weight", _streams(config) * hidden, 1, taps),
    )
