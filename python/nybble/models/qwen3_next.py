"""Qwen3-Next: Qwen3.5-MoE, but DeltaNet's projections are fused, with the rows of each key head together."""

from nybble.layers import Architecture
from nybble.models import qwen3, qwen3_5
from nybble.models.decoder import Decoder
from nybble.models.gguf_keys import GgufKeys, Settings
from nybble.models.registry import GgufNames, register


def _from_gguf(keys: GgufKeys) -> Settings:
    return qwen3_5.from_gguf(keys) | qwen3.mixture_from_gguf(keys)


@register(
    "qwen3_next",
    classes=("Qwen3NextForCausalLM",),
    gguf=GgufNames("qwen3next", _from_gguf, modules=qwen3_5.GGUF_MODULES),
)
def describe(decoder: Decoder) -> Architecture:
    decoder = decoder.with_defaults(norm_topk_prob=True, num_key_value_heads=2)
    return qwen3_5.describe(decoder, sparse=True, fused=True)
