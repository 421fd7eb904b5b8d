"""Llama 2 and 3, and models of their form such as SmolLM2."""

from nybble.layers import Architecture
from nybble.models.decoder import Decoder
from nybble.models.registry import GgufNames, register


@register("llama", classes=("LlamaForCausalLM",), gguf=GgufNames("llama", adjacent_pairs=True))
def describe(decoder: Decoder) -> Architecture:
    head_dim = decoder.hidden // decoder.config.size("num_attention_heads")
    mixers = [decoder.attention(i, head_dim=head_dim) for i, _ in enumerate(decoder.layer_types())]
    return decoder.assemble(mixers, max_positions=2048)
