"""Norms, activations and paged caches at sizes that only a real GPU gets through."""

import numpy as np
import pytest

from support import paged, rows
from support.experts import F16, F32
from support.frameworks import BF16, normal
from support.kernels import on_real_tiers

pytestmark = on_real_tiers


@pytest.mark.parametrize(("shape", "dtype"), [((300, 5120), BF16), ((400, 48, 128), F16), ((70000, 8), BF16)], ids=str)
def test_norm(tier, shape, dtype):
    x, gate = normal(2, *shape, dtype=dtype)
    rows.check_norm(tier, x, normal(shape[-1], seed=1), gate=gate, residual=normal(*shape, dtype=F32, seed=2))


@pytest.mark.parametrize(
    ("experts", "tokens", "width", "name"),
    [
        (256, 3, 640, "fp8-128-exponents"),
        (1, 1024, 384, "fp8-64-capped-columns"),
        (8, 17, 7168, "fp8-128"),
        (4, 9, 17408, "fp8-rows"),
        (5, 200, 512, "nvfp4-static-tiles"),
        (3, 40, 3584, "q8_1"),
        (70000, 1, 8, "int8-rows-powers"),
    ],
)
def test_masked_swiglu(tier, experts, tokens, width, name):
    counts = np.random.default_rng(0).integers(tokens // 2, tokens + 1, experts, np.int32)
    x = rows.varied(experts, tokens, 2 * width, dtype=BF16)
    rows.check_fused(tier, x, quantizing=rows.QUANTIZINGS[name], counts=counts, limit=10)


def test_rope(tier):
    paged.check_rope(tier, paged.rope_inputs(1000, 256, 64, heads=6, kv_heads=1, page_size=16))


@pytest.mark.parametrize(("tokens", "heads", "padded"), [(2048, 1, 2), (64, 64, 128)])
def test_latents(tier, tokens, heads, padded):
    paged.check_latents(tier, paged.latent_inputs(tokens, heads=heads, page_size=64) | {"heads": padded})


@pytest.mark.parametrize(
    ("lengths", "queries", "dim", "kv_heads", "group", "dtype"),
    [
        ([131072], 1, 32, 1, 4, BF16),
        ([16385], 5, 256, 1, 6, F16),
        ([4095, 4096, 4097, 1], 1, 128, 8, 4, BF16),
        (list(range(0, 600, 2)), 1, 64, 1, 8, F16),
        ([9000, 700, 1, 2049], [1, 700, 1, 130], 128, 2, 3, BF16),
    ],
    ids=["long", "drafts", "batch", "many", "with-prefill"],
)
def test_attention(tier, lengths, queries, dim, kv_heads, group, dtype):
    sizes = {"dim": dim, "kv_heads": kv_heads, "group": group, "page_size": 8 if isinstance(queries, list) else 16}
    inputs = paged.attention_inputs(lengths, queries, dtype=dtype, **sizes)
    assert paged.check_attention(tier, inputs).tobytes() == paged.check_attention(tier, inputs).tobytes()


@pytest.mark.parametrize(
    ("lengths", "queries", "dim", "kv_heads", "group", "page_size", "dtype"),
    [
        ([2100], 2100, 64, 1, 2, 256, F16),
        ([5000], 520, 256, 2, 4, 64, BF16),
        ([9000, 700, 1, 2049], [1, 700, 1, 130], 128, 2, 3, 16, BF16),
        (list(range(40, 140)), list(range(100)), 64, 2, 2, 48, F16),
    ],
    ids=["prompt", "chunk", "with-decodes", "many"],
)
def test_attention_of_long_queries(tier, lengths, queries, dim, kv_heads, group, page_size, dtype):
    sizes = {"dim": dim, "kv_heads": kv_heads, "group": group, "page_size": page_size}
    inputs = paged.attention_inputs(lengths, queries, dtype=dtype, **sizes)
    first, second = (paged.check_attention(tier, inputs, tiled=True) for _ in range(2))
    assert first.tobytes() == second.tobytes()
