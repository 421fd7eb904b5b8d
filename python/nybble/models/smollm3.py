"""SmolLM3: Llama, but every few layers attend without rotary positions (NoPE)."""

from nybble.layers import Architecture, Rotary
from nybble.models.decoder import Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register


def _from_gguf(keys: GgufKeys) -> Settings:
    return {"no_rope_layers": keys.get("attention.rope_pattern", []) or None}


@register("smollm3", classes=("SmolLM3ForCausalLM",), gguf=GgufNames("smollm3", _from_gguf, adjacent_pairs=True))
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True)
    interval = decoder.config.size("no_rope_layer_interval", 4)
    pattern = [int((i + 1) % interval != 0) for i, _ in enumerate(decoder.layer_types())]
    rotates = decoder.config.choices("no_rope_layers", pattern, 0, 1)  # despite its name, 1 means that a layer has RoPE
    return decoder.assemble(decoder.attention(i, decoder.rotary() if on else Rotary()) for i, on in enumerate(rotates))
