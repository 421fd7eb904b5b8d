"""SmolLM3: Llama, but every few layers attend without rotary positions (NoPE)."""

from dataclasses import replace

from nybble.layers import Architecture
from nybble.models.decoder import Decoder
from nybble.models.registry import GgufNames, register


@register("smollm3", classes=("SmolLM3ForCausalLM",), gguf=GgufNames("smollm3", adjacent_pairs=True))
def describe(decoder: Decoder) -> Architecture:
    config = decoder.config
    interval = config.size("no_rope_layer_interval", 4)
    pattern = [int((i + 1) % interval != 0) for i in range(decoder.depth)]
    rotates = config.choices("no_rope_layers", pattern, 0, 1)  # despite its name, 1 means that a layer has RoPE

    head_dim = decoder.hidden // config.size("num_attention_heads")
    mixers = [decoder.attention(i, head_dim=head_dim, theta=2e6) for i, _ in enumerate(decoder.layer_types())]
    mixers = [mixer if rotates[i] else replace(mixer, frequencies=()) for i, mixer in enumerate(mixers)]
    return decoder.assemble(mixers, max_positions=32768)
