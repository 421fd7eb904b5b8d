"""Windows, sinks, soft caps, wide heads and scaled rotation: the reference, and the kernels of each tier."""

import numpy as np
import pytest

import nybble
from support import paged
from support.errors import refused
from support.experts import F16, F32, scattered
from support.frameworks import BF16, normal
from support.kernels import HOST, both_dtypes
from support.paged import attention_inputs, changed, check_rope, rope_inputs, rotary_frequencies

# Lengths, the queries of each request, and whether those are many enough for the tiled kernel.
BATCHES = {
    "decode": ([1, 70, 333, 0], 1, False),
    "drafts": ([5, 200, 3], [5, 4, 0], False),
    "prefill": ([150, 420], [150, 31], True),
}
each_batch = pytest.mark.parametrize("batch", BATCHES)


def check(device, batch, *, heads=(2, 2), dim=16, dtype=BF16, change=lambda inputs: inputs, **options):
    lengths, queries, tiled = BATCHES[batch]
    inputs = attention_inputs(lengths, queries, dim=dim, kv_heads=heads[0], group=heads[1], dtype=dtype) | options
    return paged.check_attention(device, change(inputs), tiled=tiled and dim <= 256)


@each_batch
@pytest.mark.parametrize("window", [1, 7, 64, 150, 1000])
def test_windows(anywhere, batch, window):
    check(anywhere, batch, window=window)


@each_batch
@pytest.mark.parametrize("stale", [False, True], ids=["freed", "reused"])
def test_pages_before_the_window_are_not_read(anywhere, batch, stale):
    def forget(inputs):
        counts = np.diff(inputs["offsets"]) if "offsets" in inputs else 1
        for row, oldest in zip(inputs["page_table"], inputs["lengths"] - counts + 1 - 37, strict=True):
            row[: max(oldest, 0) // 16] = 0 if stale else -1  # page 0 holds NaN
        return inputs

    check(anywhere, batch, window=37, change=forget)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_window_far_into_a_long_context(anywhere, queries):
    """The tiled kernel looks up 32 tiles' pages at a time, and the other kernel has many splits."""
    inputs = attention_inputs([4700], queries, dim=8, kv_heads=1, group=2, page_size=64)
    paged.check_attention(anywhere, inputs | {"window": 2040}, tiled=queries > 1)


@each_batch
@pytest.mark.parametrize("window", [20, 1000])
def test_sinks(anywhere, batch, window):
    """A lone key of head 4 has so low a score that beside a larger sink its result would be subnormal in float16."""
    sinks = scattered(np.float32([-np.inf, -2, 3, 6, 0.5, 9]))
    check(anywhere, batch, heads=(2, 3), sinks=sinks, window=window)


def test_sinks_in_one_split_with_a_gate(anywhere):
    inputs = attention_inputs([9, 0, 30], 2, dim=16, spare=0) | {"sinks": 3 * normal(6, seed=3), "scale": 0.4}
    paged.check_attention(anywhere, inputs | {"gate": normal(*inputs["q"].shape, seed=2)})


@each_batch
def test_a_soft_cap_spares_the_sinks(anywhere, batch):
    check(anywhere, batch, soft_cap=1.5)
    check(anywhere, batch, soft_cap=0.5, sinks=np.float32([4, 3, 2, 1]), scale=0.1)


@both_dtypes
@pytest.mark.parametrize("batch", ["decode", "prefill"])
@pytest.mark.parametrize("dim", [72, 256])
def test_all_options_at_each_head_size(anywhere, batch, dim, dtype):
    check(anywhere, batch, heads=(1, 1), dim=dim, dtype=dtype, window=90, sinks=np.float32([2]), soft_cap=5.0)


@each_batch
@pytest.mark.parametrize(("dim", "dtype"), [(264, F16), (512, BF16)], ids=str)
def test_wide_heads(anywhere, batch, dim, dtype):
    def gated(inputs):
        return inputs | {"gate": normal(*inputs["q"].shape, dtype=dtype, seed=2)}

    check(anywhere, batch, heads=(1, 2), dim=dim, dtype=dtype, window=100, change=gated)


def test_wide_heads_in_one_split(anywhere):
    paged.check_attention(anywhere, attention_inputs([40, 3], 2, dim=512, spare=0), gap=8)


@both_dtypes
@pytest.mark.parametrize(("dim", "width"), [(512, 512), (512, 128), (300, 70)])
def test_rotating_wide_heads(anywhere, dim, width, dtype):
    inputs = rope_inputs(5, dim, width, heads=7, dtype=dtype)
    check_rope(anywhere, inputs, gap=3)
    check_rope(anywhere, inputs | {"rotary": rotary_frequencies(width), "q_weight": None})


@pytest.mark.parametrize("options", [{"rotary_scale": 1.3}, {"query_temperature": (0.7, 6)}], ids=str)
@pytest.mark.parametrize("rotary", [paged.rotary_table(50, 24), rotary_frequencies(24)], ids=["table", "frequencies"])
def test_scaled_rotation_and_queries(anywhere, options, rotary):
    inputs = rope_inputs(9, 32, 24) | options | {"rotary": rotary}
    inputs["positions"][:4], inputs["slots"][4] = [-1, 0, 5, 6], -1
    check_rope(anywhere, changed(inputs, scattered, "q", "v"))


@pytest.mark.parametrize("stored", [0, 3])
def test_tokens_past_the_last_slot_are_not_stored(anywhere, stored):
    inputs = rope_inputs(5, 32, 32)
    inputs["positions"][1] = -1
    check_rope(anywhere, inputs | {"slots": inputs["slots"][:stored]})


def test_float32_on_the_host():
    check(HOST, "drafts", dtype=F32, window=33, sinks=np.float32([1, 0, 2, -1]), soft_cap=3.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window is 0"),
        ({"sinks": np.zeros(5, F32)}, r"sinks has shape \[5\]"),
        ({"soft_cap": 0}, "soft_cap is 0"),
        ({"sinks": np.zeros(6, F32), "scale": 0}, "with sinks it must be at least"),
    ],
)
def test_bad_options_are_refused(options, message):
    with refused(message):
        nybble.paged_attention(**attention_inputs([5]), **options)
