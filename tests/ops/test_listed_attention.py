"""`mla_attention` and `sparse_attention`: the reference, and the kernels of each tier."""

import numpy as np
import pytest

import nybble
from support import paged
from support.frameworks import BF16, normal
from support.kernels import HOST, both_dtypes, on_real_tiers
from support.listed import check_mla, check_sparse, expected_mla, mla_inputs, sparse_inputs

F16 = np.dtype(np.float16)
each_form = pytest.mark.parametrize("heads", [3, 18], ids=["narrow", "wide"])


@each_form
@pytest.mark.parametrize(
    ("lengths", "queries"),
    [([1, 70, 201, 0], 1), ([9, 66], 2), ([5, 100, 3], [5, 2, 0])],
    ids=["decode", "even", "ragged"],
)
def test_mla(anywhere, heads, lengths, queries):
    check_mla(anywhere, mla_inputs(lengths, queries, heads=heads), gap=3)


@both_dtypes
@pytest.mark.parametrize("heads", [16, 70])
def test_mla_at_deepseeks_sizes(anywhere, heads, dtype):
    check_mla(anywhere, mla_inputs([70], heads=heads, dim=512, rope=64, dtype=dtype))


@each_form
def test_a_window_sinks_and_extra_keys_share_one_softmax(anywhere, heads):
    inputs = mla_inputs([90, 2], [3, 2], heads=heads, dim=72, rope=0, extra=100)
    inputs["page_table"][0, :3] = -1
    check_mla(anywhere, inputs | {"window": 37, "sinks": 3 * normal(heads, seed=2), "value_dim": 64})


def test_padding_gives_zeros_and_a_missing_page_is_left_out(anywhere):
    inputs = mla_inputs([150, 40], [2, 3], extra=5)
    inputs["page_table"][0, 4:8] = -1
    check_mla(anywhere, inputs | {"offsets": np.int32([1, 2, 4])})


@each_form
@both_dtypes
@pytest.mark.parametrize(("dim", "width"), [(512, 64), (136, 8)])
def test_mla_reads_what_mla_cache_insert_writes(anywhere, heads, dim, width, dtype):
    if dtype == BF16 and anywhere is not HOST and not anywhere.kernels.has_bf16:
        pytest.skip("the cache holds bfloat16")
    written = paged.latent_inputs(70, dim=dim, width=width, page_size=3, padding=8, dtype=dtype)
    written |= {"kv": normal(70, dim, dtype=dtype, seed=7), "slots": np.arange(70), "positions": np.arange(70) % 50}
    _, cache = nybble.mla_cache_insert(**written)
    stored = (paged.read_latent(cache, slot, written)[0] for slot in range(70))
    rows = [
        np.r_[levels * np.exp2(scales[: len(levels) // 64] - 127.0).repeat(64), rest] for levels, scales, rest in stored
    ]
    plain = np.pad(np.array(rows, float), ((0, 2), (0, 0))).reshape(24, 3, dim)
    inputs = {"q": normal(1, heads, dim, dtype=dtype), "page_table": np.arange(24)[None], "lengths": np.int32([66])}
    inputs |= {"scale": 0.1, "extra_slots": np.int32([[69, -1, 67]])}
    expected = expected_mla(**inputs, cache=plain, extra_cache=plain)
    fp8 = {"cache": cache, "extra_cache": cache, "page_size": 3, "rotary_dim": width}
    check_mla(anywhere, inputs | fp8, expected=expected)


@on_real_tiers
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(
    ("lengths", "queries"),
    [([20000], 1), ([9000, *range(30, 170)], 1), ([300, 77], [130, 77])],
    ids=["one", "many", "prefill"],
)
def test_mla_over_a_whole_gpu(tier, heads, lengths, queries):
    check_mla(tier, mla_inputs(lengths, queries, heads=heads, dim=64, rope=64, page_size=64))


@pytest.mark.parametrize(("dim", "group"), [(8, 1), (256, 12), (40, 20)])
def test_sparse_attention(anywhere, dim, group):
    inputs = sparse_inputs(dim=dim, group=group)
    check_sparse(anywhere, inputs | {"gate": normal(*inputs["q"].shape, seed=2)}, gap=1)


@each_form
def test_sparse_attention_over_latents(anywhere, heads):
    inputs = sparse_inputs(2, 40, dim=512, kv_heads=1, group=heads, dtype=F16)
    check_sparse(anywhere, inputs | {"value_cache": inputs["key_cache"], "scale": 0.03})


def test_no_slots_and_no_tokens(anywhere):
    check_sparse(anywhere, sparse_inputs(count=0))
    check_sparse(anywhere, sparse_inputs(tokens=0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value_dim": 48}, "a key has only 40"),
        ({"q_rope": None}, r"cache has shape .* dim"),
        ({"extra_slots": np.int32([[0]])}, "must be given together"),
        ({"cache": np.zeros((2, 999), np.uint8)}, "needs page_size and rotary_dim"),
        ({"cache": np.zeros((2, 999), np.uint8), "page_size": 2, "rotary_dim": 8}, "a multiple of 64"),
    ],
)
def test_mla_refuses(change, message):
    with pytest.raises(ValueError, match=message):
        nybble.mla_attention(**mla_inputs([5]) | change)
