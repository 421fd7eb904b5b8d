"""Gemma 4: Gemma 3 with plain norms and wider global heads. What else it has depends on its size."""

from dataclasses import fields, replace
from typing import Any

from nybble.layers import Architecture, Attention, Norm
from nybble.layers.gemma4 import Gemma4Attention, Gemma4Layer, LayerInput, SideExperts, WithLayerInputs
from nybble.models import experts, gemma
from nybble.models.config import Config
from nybble.models.decoder import FULL, SLIDING, Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register

_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_GGUF_MODULES = gemma.GGUF_MODULES | {
    "layer_scalar": "layer_output_scale.weight",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def _from_gguf(keys: GgufKeys) -> Settings:
    settings, widths = keys.windows(interval=6, theta=1e4), keys.by_layer("feed_forward_length")
    kv_heads = dict(zip(settings["layer_types"], keys.by_layer("attention.head_count_kv"), strict=False))
    first_full = settings["layer_types"].index(FULL) if FULL in kv_heads else 0
    mixture = keys.experts() if keys.get("expert_count", 0) else {}
    keys.choice("rope.dimension_count_swa", head_dim := keys.size("attention.key_length_swa"))
    return (
        settings
        | mixture
        | {
            "head_dim": head_dim,
            "num_key_value_heads": kv_heads.get(SLIDING),
            "per_layer_config": {
                str(i): {"head_dim": keys.head_dim, "num_key_value_heads": kv_heads[FULL]}
                for i, kind in enumerate(settings["layer_types"])
                if kind == FULL
            },
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.file,
            "num_kv_shared_layers": keys.count("attention.shared_kv_layers"),
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input"),
            "enable_moe_block": bool(mixture),
            "top_k_experts": mixture.get("num_experts_per_tok"),
            "final_logit_softcapping": keys.cap("final_logit_softcapping"),
        }
    )


@register(
    "gemma4_unified",
    "gemma4_unified_text",
    classes=("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"),
)
def describe_unified(decoder: Decoder) -> Architecture:
    return describe(
        decoder.with_defaults(hidden_size_per_layer_input=0, sliding_window=1024, max_position_embeddings=262144)
    )


@register(
    "gemma4",
    "gemma4_text",
    classes=("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    gguf=GgufNames("gemma4", _from_gguf, modules=_GGUF_MODULES),
)
def describe(decoder: Decoder) -> Architecture:
    decoder = gemma.prepared(
        decoder.with_defaults(hidden_size_per_layer_input=256, sliding_window=512, rope_parameters=_ROPE)
    )
    config, hidden = decoder.config, decoder.hidden
    config.choice("use_bidirectional_attention", "vision")  # which is among an image's tokens
    config.ignore("num_experts")
    types = [*decoder.layer_types(SLIDING, interval=6)[:-1], FULL]
    sharing = range(len(types) - config.count("num_kv_shared_layers", len(types) - 1), len(types))
    width, is_doubled = config.count("hidden_size_per_layer_input"), config.flag("use_double_wide_mlp")

    layers, latest = [], dict[str, Attention]()
    for i, kind in enumerate(types):
        if i in sharing and kind not in latest:
            raise ValueError(f"{config.name}.num_kv_shared_layers is {len(sharing)}, but no earlier layer has {kind}")
        at = f"layers.{i}"
        latest[kind] = mixer = _attention(decoder, i, kind, latest[kind] if i in sharing else None)
        mlp = decoder.mlp(f"{at}.mlp", config.size("intermediate_size") * (2 if is_doubled and i in sharing else 1))
        layers.append(
            Gemma4Layer(
                **_fields(gemma.layer(decoder, i, mixer, mlp)),
                scalar=decoder.tensor(f"{at}.layer_scalar", 1),
                side=_side_experts(decoder, at) if config.flag("enable_moe_block") else None,
                own_input=_layer_input(decoder, i, width) if width else None,
            )
        )
    unused = (f"{decoder.prefix}layers.{i}.self_attn.{name}_" for i in sharing for name in "kv")
    model = replace(gemma.stack(decoder, layers), unused=tuple(unused))
    if not width:
        return model
    config.choice("vocab_size_per_layer_input", model.vocab_size)
    return WithLayerInputs(
        **_fields(model),
        table=decoder.tensor("embed_tokens_per_layer.weight", model.vocab_size, len(types) * width),
        projection=decoder.tensor("per_layer_model_projection.weight", len(types) * width, hidden),
        projection_norm=replace(decoder.norm("per_layer_projection_norm", width), factor=0.5**0.5),
    )


def _attention(decoder: Decoder, index: int, kind: str, source: Attention | None) -> Gemma4Attention:
    config, has_values = decoder.config, kind == SLIDING or not decoder.config.flag("attention_k_eq_v")
    own = Config({})
    if "per_layer_config" in config.declared:
        by_layer = config.section("per_layer_config")
        own = by_layer.section(next((key for key in by_layer.declared if str(key).lstrip("0") == str(index or "")), ""))
        own.refuse_others("head_dim", "num_key_value_heads")
    elif kind == FULL:
        heads = None if has_values else config.get("num_global_key_value_heads", 0) or None
        own = Config({"head_dim": config.get("global_head_dim", 512), "num_key_value_heads": heads})
    decoder = replace(decoder, config=config.overridden(own))
    usual = decoder.attention(index, gemma.turning(decoder, kind), scale=1, window=decoder.window(kind), normed=True)
    count = 1 if source else 3 if has_values else 2
    usual = replace(
        usual, qkv=usual.qkv[:count], qkv_biases=usual.qkv_biases[:count], key_norm=None if source else usual.key_norm
    )
    return Gemma4Attention(**_fields(usual), shared=(source.keys, source.values) if source else None)


def _side_experts(decoder: Decoder, at: str) -> SideExperts:
    router = experts.router(decoder, f"{at}.router.proj", top_k="top_k_experts")
    router = replace(router, scales=decoder.tensor(f"{at}.router.per_expert_scale", router.weight.shape[0]))
    input_norm = decoder.norm(f"{at}.pre_feedforward_layernorm_2")
    return SideExperts(
        router_norm=Norm(
            decoder.tensor(f"{at}.router.scale", decoder.hidden), input_norm.eps, factor=decoder.hidden**-0.5
        ),
        input_norm=input_norm,
        experts=experts.describe(decoder, at, router, decoder.config.size("moe_intermediate_size")),
        output_norm=decoder.norm(f"{at}.post_feedforward_layernorm_2"),
        dense_norm=decoder.norm(f"{at}.post_feedforward_layernorm_1"),
    )


def _layer_input(decoder: Decoder, index: int, width: int) -> LayerInput:
    at = f"layers.{index}"
    return LayerInput(
        index,
        gate=decoder.tensor(f"{at}.per_layer_input_gate.weight", width, decoder.hidden),
        output=decoder.tensor(f"{at}.per_layer_projection.weight", decoder.hidden, width),
        norm=decoder.norm(f"{at}.post_per_layer_input_norm"),
    )


def _fields(part: Any) -> dict[str, Any]:
    return {field.name: getattr(part, field.name) for field in fields(part)}
