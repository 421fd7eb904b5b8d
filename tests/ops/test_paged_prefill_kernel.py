"""The tiled kernel that `paged_attention` takes for long queries, on each tier, emulated and real.

A row is one query head of one token. A block has 64 or 128 rows, and takes from 16 to 128 keys at a time.
"""

from functools import partial

import numpy as np
import pytest

from support import paged
from support.experts import F16, scattered
from support.frameworks import BF16, normal
from support.kernels import both_dtypes
from support.paged import changed, each_cache_layout, each_index, is_tiled, out_of_range, with_caches
from support.sequences import LAYOUTS

check_tiled = partial(paged.check_attention, tiled=True)
prompts = partial(paged.attention_inputs, dim=16, kv_heads=1, group=4)


def with_gate(inputs):
    return inputs | {"gate": normal(*inputs["q"].shape, dtype=inputs["q"].dtype, seed=2)}


@both_dtypes
@pytest.mark.parametrize("dim", [8, 64, 72, 128, 200, 256])
def test_long_queries_of_each_head_size(tier, dim, dtype):
    inputs = prompts([140], 17, dim=dim, dtype=dtype)
    check_tiled(tier, with_gate(inputs) if (dim % 64 == 0) == (dtype == BF16) else inputs)


@pytest.mark.parametrize("page_size", [16, 48, 64, 256])
def test_long_queries_around_the_edges_of_pages_and_tiles(tier, page_size):
    lengths = [0, 1, 15, 17, 64, 65, 129, 300]  # the first three are shorter than their queries
    check_tiled(tier, prompts(lengths, 16, page_size=page_size, spare=0))


@pytest.mark.parametrize(("queries", "kv_heads", "group"), [(130, 1, 1), (1, 1, 71), (45, 2, 3), (8, 3, 8)])
def test_long_queries_are_causal(tier, queries, kv_heads, group):
    check_tiled(tier, prompts([queries, queries + 20], queries, kv_heads=kv_heads, group=group))


@both_dtypes
def test_prompts_beside_decodes_and_empty_requests(tier, dtype):
    inputs = prompts([90, 7, 100, 0, 50, 44, 9], [1, 0, 100, 2, 5, 44, 0], group=3, dtype=dtype)
    check_tiled(tier, with_gate(inputs) | {"scale": 0.11} if dtype == F16 else inputs)


def test_requests_that_end_on_the_edges_of_tiles(tier):
    check_tiled(tier, prompts([32, 40, 33, 16, 20], [32, 31, 1, 16, 16]))


def test_one_prompt_among_more_requests_than_a_warp_has_lanes(tier):
    queries = [*[1, 0] * 16, 0, 40, 2]
    check_tiled(tier, prompts([count + 2 for count in queries], queries, dim=8, group=40))


@pytest.mark.parametrize("gap", [0, 3])
@pytest.mark.parametrize("offsets", [[1, 20, 99], [50, 53, 55], [100, 100, 100], [0, 0, 0]], ids=str)
def test_padding_before_and_after_long_queries_gives_zeros(tier, offsets, gap):
    inputs = prompts([30, 90], 50, kv_heads=2, group=3) | {"offsets": np.int32(offsets)}
    inputs["q"][: offsets[0]] = inputs["q"][offsets[-1] :] = np.nan
    y = check_tiled(tier, inputs, gap)
    assert np.flatnonzero(y.any((1, 2))).tolist() == list(range(offsets[0], offsets[-1]))


@each_index
@pytest.mark.parametrize("page_size", [16, 48])
def test_long_queries_leave_out_pages_out_of_range(tier, index, page_size):
    inputs = prompts([9 * page_size + 5, 40, page_size + 2], 16, page_size=page_size)
    inputs = changed(inputs, lambda x: x.astype(index), "page_table")
    table, bad = inputs["page_table"], out_of_range(index, len(inputs["key_cache"]))
    table[0, :4], table[0, 7], table[1], table[2, 0] = bad, bad[1], -1, bad[3]
    y = check_tiled(tier, inputs)
    assert y.any((1, 2)).tolist() == [True] * 16 + [False] * 30 + [True] * 2


@each_index
def test_lengths_and_offsets_of_long_queries_are_clamped(tier, index):
    inputs, limits = prompts([32] * 4, 16, spare=0), np.iinfo(index)
    check_tiled(tier, inputs | {"lengths": np.array([33, limits.max, -1, limits.min + 9], index)})
    check_tiled(tier, inputs | {"offsets": np.array([limits.min + 1, -1, 30, 65, limits.max], index)})


@pytest.mark.parametrize("scale", [0, 4.0])
def test_flat_and_sharp_scores_of_long_queries(tier, scale):
    check_tiled(tier, prompts([300], 16) | {"scale": scale})


@each_cache_layout
def test_long_queries_of_strided_caches(tier, layout):
    check_tiled(tier, with_caches(prompts([70], 16, kv_heads=2), layout), gap=8)


def test_long_queries_beside_their_gates_in_one_projection(tier):
    inputs, row = prompts([40, 25], [25, 9], kv_heads=2), normal(34, 19, 16)
    inputs = changed(inputs, scattered, "page_table", "lengths", "offsets")
    check_tiled(tier, inputs | {"q": row[:, :16:2], "gate": row[:, 1:16:2]})
    check_tiled(tier, inputs | {"gate": LAYOUTS["unaligned"](row[:, :8])}, gap=1)


def test_long_queries_may_share_pages_or_have_none(tier):
    inputs = prompts([40, 23], 16)
    check_tiled(tier, inputs | {"page_table": np.broadcast_to(inputs["page_table"][0], (2, 4))})
    check_tiled(tier, changed(inputs, lambda x: x[:0], "key_cache", "value_cache"))
    check_tiled(tier, prompts([0, 0], 16, spare=0))


def test_long_queries_that_the_tiled_kernel_cannot_take(tier):
    inputs = with_gate(prompts([40], 16))
    assert is_tiled(inputs)
    paged.check_attention(tier, changed(inputs, LAYOUTS["unaligned"], "q"))
    paged.check_attention(tier, changed(inputs, scattered, "gate"))
    paged.check_attention(tier, prompts([40], 16, page_size=24))
