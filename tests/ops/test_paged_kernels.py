"""The kernels of `qk_norm_rope_cache`, `paged_attention` and `mla_cache_insert`, on each tier, emulated and real.

test_paged_prefill_kernel.py has the kernel that `paged_attention` takes for long queries.
"""

import numpy as np
import pytest

from support.experts import F16, F32, scattered
from support.frameworks import BF16, normal
from support.kernels import both_dtypes, on_real_tiers
from support.paged import (
    attention_inputs,
    changed,
    check_attention,
    check_latents,
    check_rope,
    each_cache_layout,
    each_index,
    latent_inputs,
    out_of_range,
    rope_inputs,
    rotary_frequencies,
    with_caches,
)
from support.sequences import LAYOUTS


def with_bad_places(inputs, index, slots):
    inputs = changed(inputs, lambda x: x.astype(index), "positions", "slots")
    inputs["slots"][1:5], inputs["positions"][5:9] = out_of_range(index, slots), out_of_range(index, 50)
    return inputs


@both_dtypes
@pytest.mark.parametrize(
    ("dim", "width"), [(256, 64), (256, 256), (128, 128), (64, 64), (96, 24), (80, 20), (30, 6), (7, 2), (64, 0)]
)
def test_rope(tier, dim, width, dtype):
    check_rope(tier, rope_inputs(5, dim, width, dtype=dtype))


@pytest.mark.parametrize(("tokens", "heads", "kv_heads", "page_size"), [(1, 1, 1, 1), (2, 32, 8, 16), (37, 6, 1, 7)])
def test_rope_of_other_heads_and_pages(tier, tokens, heads, kv_heads, page_size):
    check_rope(tier, rope_inputs(tokens, 32, 16, heads=heads, kv_heads=kv_heads, page_size=page_size))


@both_dtypes
def test_only_heads_with_a_weight_are_normalized(tier, dtype):
    inputs = rope_inputs(3, 64, 32, dtype=dtype)
    for change in [{"q_weight": None}, {"k_weight": None, "eps": 0.5}, {"q_weight": None, "k_weight": None}]:
        check_rope(tier, inputs | change)
    for other in BF16, F16, F32:
        check_rope(tier, changed(inputs, lambda x, to=other: x.astype(to), "rotary", "q_weight") | {"offset": 0.0})


def test_rope_of_a_fused_projection(tier):
    """A token's row is each query beside its gate, and then the key and the value."""
    inputs, row = rope_inputs(5, 256, 64, heads=6, kv_heads=1), normal(5, 14, 256)
    check_rope(tier, inputs | {"q": row[:, :12:2], "k": row[:, 12:13], "v": row[:, 13:]}, gap=8)


@each_cache_layout
def test_rope_into_strided_caches(tier, layout):
    check_rope(tier, with_caches(rope_inputs(5, 32, 16), layout))


def test_rope_of_unaligned_arrays(tier):
    inputs = rope_inputs(5, 32, 16)
    check_rope(tier, changed(inputs, scattered, "q", "k", "v", "positions", "rotary", "slots", "q_weight"), gap=3)
    check_rope(tier, changed(inputs, LAYOUTS["unaligned"], "k", "key_cache", "value_cache"))


@each_index
def test_rope_skips_places_out_of_range(tier, index):
    check_rope(tier, with_bad_places(rope_inputs(11, 32, 16), index, 16))


def far_out(inputs, width, dtype=F32):
    positions = np.resize(np.int32([0, 1, 4097, 262_143, 1_000_003, 9_999_991, 2**31 - 2]), len(inputs["q"]))
    return inputs | {"rotary": rotary_frequencies(width, dtype), "positions": positions}


@both_dtypes
@pytest.mark.parametrize(("dim", "width"), [(256, 64), (128, 128), (96, 24), (30, 6), (7, 2), (64, 0)])
def test_rope_from_frequencies(tier, dim, width, dtype):
    check_rope(tier, far_out(rope_inputs(7, dim, width, dtype=dtype), width))


def test_frequencies_of_any_type_and_stride(tier):
    for dtype in BF16, F16, F32:
        check_rope(tier, changed(far_out(rope_inputs(7, 32, 16), 16, dtype), scattered, "rotary"))
    check_rope(tier, changed(far_out(rope_inputs(7, 32, 16), 16), LAYOUTS["unaligned"], "q"))


@each_index
def test_frequencies_skip_positions_out_of_range(tier, index):
    inputs = changed(far_out(rope_inputs(7, 32, 16), 16), lambda x: x.astype(index), "positions")
    inputs["positions"][1:5] = out_of_range(index, 2**31 - 1)
    check_rope(tier, inputs)


@both_dtypes
@pytest.mark.parametrize("dim", [8, 24, 64, 72, 128, 200, 256])
def test_attention(tier, dim, dtype):
    check_attention(tier, attention_inputs([1, 70, 17], dim=dim, dtype=dtype))


@pytest.mark.parametrize("page_size", [1, 7, 16, 48, 256])
def test_lengths_around_the_edges_of_pages_and_tiles(tier, page_size):
    lengths = [0, 1, 15, 16, 17, 31, 33, 63, 64, 65, 127, 128, 129]
    check_attention(tier, attention_inputs(lengths, dim=16, kv_heads=1, page_size=page_size, spare=0))


@pytest.mark.parametrize(("lengths", "spare"), [([1025], 0), ([512, 3, 0], 1), ([40], 300)], ids=str)
def test_contexts_that_are_split(tier, lengths, spare):
    check_attention(tier, attention_inputs(lengths, 2, kv_heads=1, spare=spare))


@pytest.mark.parametrize(
    ("queries", "kv_heads", "group"), [(1, 5, 1), (1, 1, 16), (1, 1, 17), (1, 1, 71), (4, 2, 4), (5, 1, 6), (8, 1, 8)]
)
def test_queries_of_a_request_are_causal(tier, queries, kv_heads, group):
    page_size = 16 if queries * group < 64 else 8  # which the tiled kernel cannot take
    inputs = attention_inputs([queries, 66, 3], queries, kv_heads=kv_heads, group=group, page_size=page_size)
    check_attention(tier, inputs)


@both_dtypes
def test_a_gated_window_of_drafts(tier, dtype):
    inputs, row = attention_inputs([130], 5, dim=256, kv_heads=1, group=6, dtype=dtype), normal(5, 12, 256, dtype=dtype)
    check_attention(tier, inputs | {"q": row[:, ::2], "gate": row[:, 1::2], "scale": 0.11})


@both_dtypes
def test_a_ragged_batch(tier, dtype):
    inputs = attention_inputs([90, 7, 33, 0, 50, 4, 9], [1, 0, 33, 2, 5, 6, 0], kv_heads=1, dtype=dtype)
    check_attention(tier, inputs)
    check_attention(tier, inputs | {"gate": normal(*inputs["q"].shape, dtype=dtype, seed=2)})


def test_many_short_requests(tier):
    rng = np.random.default_rng(0)
    lengths, queries = rng.integers(0, 9, 70).tolist(), rng.integers(0, 3, 70).tolist()
    check_attention(tier, attention_inputs(lengths, queries, dim=8, kv_heads=1, page_size=4, spare=0))


@pytest.mark.parametrize("dim", [24, 256])
def test_a_batch_too_large_to_be_split(tier, dim):
    """So one kernel gates the results, and clears the tokens that no request has."""
    rng = np.random.default_rng(0)
    lengths, queries = [150, 64, *rng.integers(0, 9, 170).tolist()], [2, 1, *rng.integers(0, 2, 170).tolist()]
    inputs = attention_inputs(lengths, queries, dim=dim, spare=0)
    q = np.concatenate([inputs["q"][:2], inputs["q"], inputs["q"][:5]])
    check_attention(tier, inputs | {"q": q, "offsets": inputs["offsets"] + 2, "gate": normal(*q.shape, seed=2)})


@pytest.mark.parametrize("scale", [0, 4.0])
def test_flat_and_sharp_scores(tier, scale):
    check_attention(tier, attention_inputs([300], 2, kv_heads=1) | {"scale": scale})


@each_cache_layout
def test_attention_to_strided_caches(tier, layout):
    check_attention(tier, with_caches(attention_inputs([40, 9], 2), layout), gap=8)


def test_attention_from_unaligned_arrays(tier):
    inputs = attention_inputs([40, 9], [3, 1]) | {"gate": normal(4, 6, 32, seed=2)}
    check_attention(tier, changed(inputs, scattered, "q", "page_table", "lengths", "offsets", "gate"), gap=3)


def test_requests_may_share_pages(tier):
    inputs = attention_inputs([40, 23], 2)
    check_attention(tier, inputs | {"page_table": np.broadcast_to(inputs["page_table"][0], (2, 4))})


@each_index
def test_pages_out_of_range_are_left_out(tier, index):
    inputs = changed(attention_inputs([150, 40, 18], 3, kv_heads=1), lambda x: x.astype(index), "page_table")
    table, bad = inputs["page_table"], out_of_range(index, len(inputs["key_cache"]))
    table[0, :4], table[0, 7], table[1], table[2, 0] = bad, bad[1], -1, bad[3]
    y = check_attention(tier, inputs)
    assert y.any((1, 2)).tolist() == [True] * 3 + [False] * 4 + [True] * 2


@each_index
def test_lengths_and_offsets_are_clamped(tier, index):
    inputs, limits = attention_inputs([32] * 4, 2, kv_heads=1, spare=0), np.iinfo(index)
    check_attention(tier, inputs | {"lengths": np.array([33, limits.max, -1, limits.min + 9], index)})
    for offsets in [limits.min + 1, -1, 3, 9, limits.max], [2, 3, 3, 5, 6], [8] * 5:
        check_attention(tier, inputs | {"offsets": np.array(offsets, index)})


@both_dtypes
@pytest.mark.parametrize(
    ("tokens", "heads", "padded", "page_size"), [(1, 1, 8, 16), (4, 8, None, 64), (17, 3, 4, 16), (1, 64, 128, 64)]
)
def test_latents(tier, tokens, heads, padded, page_size, dtype):
    check_latents(tier, latent_inputs(tokens, heads=heads, page_size=page_size, dtype=dtype) | {"heads": padded})


@pytest.mark.parametrize(("dim", "width"), [(72, 8), (128, 0), (576, 64), (600, 24), (1024, 128), (384, 320)])
def test_latents_of_other_sizes(tier, dim, width):
    check_latents(tier, latent_inputs(4, dim=dim, width=width, page_size=3, padding=8) | {"eps": 0.25})


@both_dtypes
def test_scales_of_latents_at_their_edges(tier, dtype):
    inputs = latent_inputs(2, dtype=dtype)
    peaks = np.float32([0, 5e-5, 1.1e-4, 448, 450, 446, 6e4]).repeat(64)
    inputs["kv"][1, :448] = peaks * np.resize(np.linspace(-1, 0.9, 64), 448)
    check_latents(tier, inputs)


@pytest.mark.parametrize("short", [1, 5, 6])
def test_slots_may_be_fewer_than_tokens(tier, short):
    check_latents(tier, changed(latent_inputs(6), lambda slots: slots[:-short], "slots"))


@each_index
def test_latents_skip_places_out_of_range(tier, index):
    check_latents(tier, with_bad_places(latent_inputs(11), index, 32) | {"heads": 3})


def test_latents_of_strided_arrays(tier):
    inputs = latent_inputs(3, padding=64)
    check_latents(tier, changed(inputs, scattered, "q", "kv", "positions", "rotary", "slots"), gap=3)
    check_latents(tier, inputs | {"cache": inputs["cache"][::-1, 16:-32], "rotary": inputs["rotary"].astype(F16)})


def test_nothing_to_do(tier):
    check_rope(tier, rope_inputs(0, 32, 16))
    check_rope(tier, changed(rope_inputs(2, 32, 16), lambda x: x[:0], "key_cache", "value_cache"))
    check_rope(tier, changed(rope_inputs(2, 32, 16), lambda x: x[:0], "rotary"))
    check_latents(tier, latent_inputs(0))
    check_latents(tier, changed(latent_inputs(2), lambda x: x[:0], "cache"))
    check_attention(tier, attention_inputs([]))
    check_attention(tier, attention_inputs([5, 9], 0))
    check_attention(tier, attention_inputs([0, 0], spare=0))
    check_attention(tier, attention_inputs([], []) | {"q": normal(2, 6, 32)})
    check_attention(tier, changed(attention_inputs([5]), lambda x: x[:0], "key_cache", "value_cache"))


@on_real_tiers
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(8, 2, 256), (7, 3, 64), (72, 72, 256)])
def test_rope_of_many_tokens(tier, heads, kv_heads, dim):
    """A warp then has several heads, and with the most a block has all the warps that it may."""
    check_rope(tier, rope_inputs(600, dim, 64, heads=heads, kv_heads=kv_heads))
