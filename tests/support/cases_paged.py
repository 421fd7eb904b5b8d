"""The cases of the ops on paged caches for tests/ops/test_declared.py."""

import numpy as np

from nybble.ops.indexer import select_arguments
from nybble.ops.paged import attention_arguments, latent_arguments, rope_cache_arguments
from support import indexer, paged
from support.cases import Case, joined
from support.frameworks import BF16, normal


def qk_norm_rope_cache():
    inputs = paged.rope_inputs(5, 32, 16)
    return Case(*rope_cache_arguments(**inputs), joined(*paged.expected_rope(**inputs)[:3]), joined, 5e-3)


def paged_attention():
    inputs = paged.attention_inputs([37, 5, 20], [1, 5, 2])
    inputs["gate"] = normal(*inputs["q"].shape, seed=2)
    return Case(*attention_arguments(**inputs), paged.expected_attention(**inputs), tolerance=5e-3)


def mla_cache_insert():
    inputs = paged.latent_inputs(3, dim=144, width=16, page_size=4) | {"heads": 4}
    inputs["rotary"] = inputs["rotary"].astype(BF16)  # products are then exact, and every device stores the same bytes
    q, tokens = paged.expected_latents(**inputs)

    def values(q, tokens):
        parts = ((levels * np.exp2(scales[:2] - 127.0).repeat(64), turned) for levels, scales, turned in tokens)
        return joined(q, *(part for pair in parts for part in pair))

    def meaning(q, cache):
        return values(q, [paged.read_latent(cache, slot, inputs)[0] for slot in tokens])

    return Case(*latent_arguments(**inputs), values(q, tokens.values()), meaning, 5e-3)


def head_linear():
    x, w = normal(5, 3, 32), normal(3, 24, 32, seed=1)
    return Case([x, w], (), np.einsum("thk,hnk->thn", x.astype(float), w.astype(float)), tolerance=5e-3)


def select_keys():
    inputs = indexer.select_inputs([70, 5, 41], [1, 5, 2], 3) | {"result": "tokens_and_tail"}
    return Case(*select_arguments(**inputs), indexer.expected_slots(**inputs))


CASES = {
    case.__name__: case for case in (qk_norm_rope_cache, paged_attention, mla_cache_insert, head_linear, select_keys)
}
