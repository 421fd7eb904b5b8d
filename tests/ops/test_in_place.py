"""On the host, an op on a pool takes memory for what the call touches, however large the pool is."""

import tracemalloc

import numpy as np
import pytest

import nybble
from support import paged
from support.conv_pools import conv_call
from support.pools import random_call

SLOTS = 1 << 14


def grown(pool):
    return np.resize(pool, (SLOTS, *pool.shape[1:]))


def rope():
    inputs = paged.rope_inputs(5, 32, 16)
    return nybble.qk_norm_rope_cache, paged.changed(inputs, grown, "key_cache", "value_cache"), "key_cache"


def attention():
    inputs = paged.changed(paged.attention_inputs([9, 5], dim=8, page_size=8), grown, "key_cache", "value_cache")
    return nybble.paged_attention, inputs, "key_cache"


def latents():
    inputs = paged.latent_inputs(3, dim=72, width=8, page_size=4)
    return nybble.mla_cache_insert, paged.changed(inputs, grown, "cache"), "cache"


def conv():
    return nybble.causal_conv, conv_call(4, SLOTS, 32, room=3, slots=[9, 2], accepted=[1, 2]), "state"


def delta(**options):
    call = random_call(4, 3, 8, 8, slots=[2, 0], **options)
    inputs = (
        dict(zip(["q", "k", "v", "log_decay", "beta"], call.inputs, strict=True)) | call.options | {"state": call.state}
    )
    return nybble.delta_rule, paged.changed(inputs, grown, *{"state", "drafts"} & set(inputs)), "state"


def delta_in_chunks():
    return delta(chunked=True)


def delta_replayed():
    return delta(room=2, accepted=[1, 2])


@pytest.mark.parametrize("case", [rope, attention, latents, conv, delta, delta_in_chunks, delta_replayed])
def test_the_pool_is_not_copied(case):
    op, inputs, pool = case()
    op(**inputs)  # whatever it imports
    tracemalloc.start()
    try:
        op(**inputs)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < peak < inputs[pool].nbytes / 10
