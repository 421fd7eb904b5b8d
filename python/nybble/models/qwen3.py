"""Qwen3: Llama with normalized queries and keys."""

from nybble.models.decoder import Decoder
from nybble.models.description import Architecture


def describe(decoder: Decoder) -> Architecture:
    mixers = [decoder.attention(i, head_dim=128, normed=True) for i, _ in enumerate(decoder.layer_types())]
    return decoder.assemble(mixers, max_positions=32768)
