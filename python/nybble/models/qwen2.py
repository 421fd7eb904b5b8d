"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from nybble.layers import Architecture
from nybble.models.decoder import FULL, SLIDING, Decoder
from nybble.models.registry import GgufNames, register


@register("qwen2", classes=("Qwen2ForCausalLM",), gguf=GgufNames("qwen2"))
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=32768, num_key_value_heads=32)
    decoder.config.ignore("attention_bias")  # the biases are there whatever it says
    return decoder.assemble(decoder.attention(i, window=each, biased="qkv") for i, each in enumerate(windows(decoder)))


def windows(decoder: Decoder) -> list[int | None]:
    """For each layer. Configs state a window even where it is switched off, as it is in every release."""
    decoder, config = decoder.with_defaults(sliding_window=4096, max_window_layers=28), decoder.config
    config.ignore("sliding_window")
    if not config.flag("use_sliding_window"):
        return [None for _ in decoder.layer_types()]
    pattern = [FULL if i < decoder.config.count("max_window_layers") else SLIDING for i in range(decoder.depth)]
    return list(map(decoder.window, config.choices("layer_types", pattern, FULL, SLIDING)))
