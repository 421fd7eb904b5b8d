"""Qwen3: Llama with normalized queries and keys. Qwen3-MoE has experts in some layers or in all."""

from nybble.layers import Architecture, Attention, Experts, Mlp
from nybble.models import experts
from nybble.models.decoder import Decoder
from nybble.models.registry import GgufNames, register


@register("qwen3", classes=("Qwen3ForCausalLM",), gguf=GgufNames("qwen3"))
def describe(decoder: Decoder) -> Architecture:
    return decoder.assemble(_mixers(decoder, head_dim=128), max_positions=32768)


@register("qwen3_moe", classes=("Qwen3MoeForCausalLM",), gguf=GgufNames("qwen3moe"))
def describe_moe(decoder: Decoder) -> Architecture:
    config = decoder.config
    step, dense = config.size("decoder_sparse_step", 1), config.indices("mlp_only_layers", decoder.depth)

    def mlp(layer: int) -> Mlp | Experts:
        at = f"layers.{layer}.mlp"
        if layer in dense or (layer + 1) % step:
            return decoder.mlp(at)
        width = config.size("moe_intermediate_size")
        return experts.describe(decoder, at, router="gate", width=width, renormalize=config.flag("norm_topk_prob"))

    mixers = _mixers(decoder, head_dim=decoder.hidden // config.size("num_attention_heads"))
    return decoder.assemble(mixers, mlp, max_positions=32768)


def _mixers(decoder: Decoder, head_dim: int) -> list[Attention]:
    return [decoder.attention(i, head_dim=head_dim, normed=True) for i, _ in enumerate(decoder.layer_types())]
