"""Qwen3: Llama with normalized queries and keys. Qwen3-MoE has experts in some layers or in all."""

from collections.abc import Callable
from dataclasses import replace

from nybble.layers import Architecture, Experts, Mlp
from nybble.models import experts, qwen2
from nybble.models.decoder import Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register


@register("qwen3", classes=("Qwen3ForCausalLM",), gguf=GgufNames("qwen3"))
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=32768, head_dim=128)
    windows = qwen2.windows(decoder)
    return decoder.assemble(decoder.attention(i, window=window, normed=True) for i, window in enumerate(windows))


def mixture_from_gguf(keys: GgufKeys) -> Settings:
    dense = [i for i in range(keys.depth) if f"blk.{i}.ffn_gate.weight" in keys.file]
    return keys.experts(renormalized=False) | {"mlp_only_layers": dense}


@register("qwen3_moe", classes=("Qwen3MoeForCausalLM",), gguf=GgufNames("qwen3moe", mixture_from_gguf))
def describe_moe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=32768)
    mixers = (decoder.attention(i, normed=True) for i, _ in enumerate(decoder.layer_types()))
    return decoder.assemble(mixers, mlps(decoder))


def mlps(decoder: Decoder, *, shared: bool = False) -> Callable[[int], Mlp | Experts]:
    """Gives each layer's. Later Qwens have a `shared` expert, behind a gate."""
    config = decoder.config
    step, dense = config.size("decoder_sparse_step", 1), config.indices("mlp_only_layers", decoder.depth)
    experts.count(decoder)

    def mlp(layer: int) -> Mlp | Experts:
        at = f"layers.{layer}.mlp"
        if layer in dense or (layer + 1) % step:
            return decoder.mlp(at)
        router = replace(experts.router(decoder, f"{at}.gate"), renormalize=config.flag("norm_topk_prob"))
        routed = experts.describe(decoder, at, router, config.size("moe_intermediate_size"))
        if not shared:
            return routed
        return replace(
            routed,
            shared=decoder.mlp(f"{at}.shared_expert", config.size("shared_expert_intermediate_size")),
            shared_gate=decoder.tensor(f"{at}.shared_expert_gate.weight", 1, decoder.hidden),
        )

    return mlp
