"""Random models whose matrices are in low-bit formats, beside transformers holding the same values."""

import functools
import zlib

import torch

from support.accuracy import Case, tokens_without_near_ties
from support.engine import HYBRID
from support.experts import random_stack
from support.models import TINY, random_model, random_tokens
from support.weights import k_multiple, random_weight

# Every K is a multiple of 256. The down projection's ends in half a chunk, and 4 heads fill no tile.
BLOCKY = {
    **TINY[HYBRID],
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 4,
}
MIXTURES = {
    "gguf": ["Q6_K", "Q2_K", "Q8_0", "IQ4_XS", "bf16"],
    "act-order": ["gptq-act-order", "nvfp4", "fp8-block"],
}


def low_bit_case(config, formats, length):
    """Each matrix takes one of the formats. Returns the case, whose arrays are Weights."""
    model, weights = random_model(config), {}
    for name, matrix in model.named_parameters():
        seed = zlib.crc32(name.encode())
        format = formats[seed % len(formats)]
        if matrix.ndim == 2 and matrix.shape[1] % k_multiple(format) == 0:
            weights[name], values = random_weight(format, *matrix.shape, seed)
            matrix.copy_(torch.from_numpy(values))
        elif matrix.ndim == 3 and "experts" in name:
            weights[name], values = random_stack(format, *matrix.shape, seed % 1000)
            matrix.copy_(torch.from_numpy(values))
    is_sparse = "num_experts" in config
    tokens = tokens_without_near_ties(config, model, length) if is_sparse else random_tokens(config, length)
    case = Case.of(config, model, tokens, separated=is_sparse)
    case.arrays |= weights
    return case


@functools.cache
def blocky(name):
    return low_bit_case(BLOCKY, MIXTURES.get(name, [name]), 40)
