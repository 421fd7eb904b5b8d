"""Llama 2 and 3, and models of their form such as SmolLM2."""

from nybble.layers import Architecture
from nybble.models.decoder import Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register


def _from_gguf(keys: GgufKeys) -> Settings:
    """Mistral and Mixtral are written as Llama too, without their windows."""
    return {"model_type": "mixtral", **keys.experts()} if keys.get("expert_count", 0) else {}


@register("llama", classes=("LlamaForCausalLM",), gguf=GgufNames("llama", _from_gguf, adjacent_pairs=True))
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(max_position_embeddings=2048)
    return decoder.assemble(decoder.attention(i) for i, _ in enumerate(decoder.layer_types()))
