"""What MLA needs around its attention: `head_linear`, and `mla_cache_insert` with an unquantized cache."""

import numpy as np
import pytest

import nybble
from nybble.ops import heads, paged
from support.frameworks import BF16, normal
from support.kernels import both_dtypes, check_rounded_once, check_rows, on_real_tiers
from support.paged import TOLERANCES, rotary_frequencies
from support.rows import expected_norm, run_on


def check_heads(device, tokens, count, outputs, inputs, dtype=BF16):
    x = normal(tokens, count, inputs + 8, dtype=dtype)[..., :inputs]
    w = normal(count, outputs, inputs, dtype=dtype, seed=1)
    y = run_on(device, heads, nybble.head_linear, x, w, gap=outputs % 2)
    check_rows(y, np.einsum("thk,hnk->thn", x.astype(float), w.astype(float), optimize=True), TOLERANCES[y.dtype])
    return y


@pytest.mark.parametrize("sizes", [(1, 3, 72, 40), (19, 2, 37, 648), (70, 1, 64, 136), (200, 1, 136, 200)], ids=str)
def test_head_linear(anywhere, sizes):
    check_heads(anywhere, *sizes)


@on_real_tiers
@both_dtypes
@pytest.mark.parametrize("sizes", [(16, 512, 128), (16, 128, 512), (2, 1024, 4096)], ids=str)
def test_a_token_has_the_same_bits_in_any_batch(tier, sizes, dtype):
    few, some, many = (check_heads(tier, tokens, *sizes, dtype) for tokens in (2, 64, 300))
    assert few.tobytes() == some[:2].tobytes() == many[:2].tobytes()


def test_head_linear_names_what_does_not_fit():
    with pytest.raises(ValueError, match=r"w has shape \[2, 8, 16\], but must be \[heads, outputs, inputs\]"):
        nybble.head_linear(normal(1, 3, 16), normal(2, 8, 16))
    with pytest.raises(TypeError, match="w is float16"):
        nybble.head_linear(normal(1, 3, 16), normal(3, 8, 16, dtype=np.float16))


def turned(x, positions, frequencies, scale):
    y, first = x.astype(float), x.shape[-1] - 2 * len(frequencies)
    turns = scale * np.exp(1j * np.multiply.outer(positions, frequencies.astype(float)))
    y[..., first:] = (y[..., first:].copy().view(complex) * (turns[:, None] if x.ndim == 3 else turns)).view(float)
    return y


@pytest.mark.parametrize(
    ("query", "dim", "normed", "rotated", "eps", "sign"),
    [(64, 576, 512, 64, None, 1), (512, 512, 512, 64, 1e-3, -1), (8, 40, 32, 0, None, 1), (24, 24, 0, 8, None, 1)],
)
def test_an_unquantized_cache(anywhere, query, dim, normed, rotated, eps, sign):
    q, kv, weight = normal(5, 6, query + 16)[..., 16:], normal(5, dim, seed=1), normal(normed, dtype=np.float32, seed=2)
    positions, slots = np.int32([3, 100_000, -1, 0, 77]), np.int32([9, 2, 4, -1])
    before, frequencies = normal(3, 4, dim + 8, seed=3)[..., :dim], sign * rotary_frequencies(rotated)
    options = {"eps": eps, "kv_weight": weight if normed else None, "kv_eps": 0.25, "rotary_scale": 1.25}
    y, cache = run_on(anywhere, paged, nybble.mla_cache_insert, q, kv, positions, frequencies, slots, before, **options)

    expected = turned(expected_norm(q, eps=eps) if eps else q, positions, frequencies, 1.25)
    check_rounded_once(y, expected * (positions >= 0)[:, None, None], slack=1e-5)
    if normed:
        kv[:, :normed] = expected_norm(kv[:, :normed], weight, eps=0.25)
    cache, before = cache.reshape(12, dim), before.reshape(12, dim)
    check_rows(cache[[9, 2]], turned(kv, positions, frequencies, 1.25)[:2], TOLERANCES[BF16])
    assert np.delete(cache, [9, 2], 0).tobytes() == np.delete(before, [9, 2], 0).tobytes()
