"""The kernel of `attention` against torch's in float64, on each tier, emulated and real."""

import numpy as np
import pytest

from nybble.ops.attention import arguments
from support.frameworks import error, normal
from support.kernels import both_dtypes, check_rows, on_real_tiers, run_kernels
from support.sequences import LAYOUTS, attention_inputs, expected_attention

TOLERANCE = 5e-3


def attention(device, q, k, v, *, gap=0, **options):
    return run_kernels(device, "attention", *arguments(q, k, v, **options), gap=gap)[0]


def check(device, q, k, v, *, gap=0, **options):
    y = attention(device, q, k, v, gap=gap, **options)
    check_rows(y, expected_attention(q, k, v, **options), TOLERANCE, axes=2)
    return y


@both_dtypes
@pytest.mark.parametrize("dim", [1, 7, 40, 64, 65, 128, 200, 255, 256])
def test_head_sizes(tier, dim, dtype):
    queries, keys = (7, 70) if tier.tier == "emulated" else (150, 333)
    q, k, v = attention_inputs(queries, keys, dim, dtype=dtype, group=8 if dim == 1 else 3)
    check(tier, q, k, v)
    check(tier, q, k, v, causal=False, scale=0.5 * dim**-0.5, gate=normal(*q.shape, dtype=dtype, seed=3), gap=1)


@pytest.mark.parametrize(("dim", "group"), [(64, 1), (128, 3), (256, 8), (64, 8), (256, 1)])
def test_lengths_around_the_tiles(tier, dim, group):
    """Each pair is the end of one longer sequence, so one oracle's result serves all."""
    q, k, v = attention_inputs(257, 257, dim, kv_heads=1 if tier.tier == "emulated" else 2, group=group)
    expected, borders = expected_attention(q, k, v), [edge + step for edge in (16, 32, 64, 128) for step in (-1, 0, 1)]
    pairs = [(1, 1), *((1, keys) for keys in borders), (128 // group + 1, 129)]
    if tier.tier != "emulated":
        pairs += [(queries, keys) for queries in borders for keys in (queries, 191, 257)]
    for queries, keys in pairs:
        y = attention(tier, q[keys - queries : keys], k[:keys], v[:keys])
        check_rows(y, expected[keys - queries : keys], TOLERANCE, axes=2)


@pytest.mark.parametrize("causal", [True, False])
def test_several_sequences_and_the_same_bits_twice(tier, causal):
    q, k, v = attention_inputs(47, 66, 32, batch=(3,))
    options = {"causal": causal, "gate": normal(*q.shape, seed=3)}
    assert check(tier, q, k, v, **options).tobytes() == attention(tier, q, k, v, **options).tobytes()


def test_pieces_equal_the_whole(tier):
    q, k, v = attention_inputs(130, 130, 64, kv_heads=1, group=1)
    pieces = [attention(tier, q[start:end], k[:end], v[:end]) for start, end in [(0, 1), (1, 17), (17, 64), (64, 130)]]
    assert error(np.concatenate(pieces), check(tier, q, k, v)) < TOLERANCE / 5


def test_queries_without_keys_give_zeros(tier):
    q, k, v = attention_inputs(150, 5, 16, kv_heads=1, group=2)
    assert not check(tier, q, k, v)[:145].any()
    for causal in (True, False):
        assert not attention(tier, q[:3], k[:0], v[:0], causal=causal).any()


def test_no_queries_and_no_sequences(tier):
    for q, k, v in (attention_inputs(0, 5, 7), attention_inputs(3, 5, 7, batch=(0,))):
        assert attention(tier, q, k, v).shape == q.shape


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_give_the_same_bits(tier, layout):
    q, k, v = attention_inputs(5, 19, 24, batch=(2,))
    gate, arranged = normal(*q.shape, seed=3), LAYOUTS[layout]
    y = attention(tier, *map(arranged, (q, k, v)), gate=arranged(gate))
    assert y.tobytes() == check(tier, q, k, v, gate=gate).tobytes()


def test_keys_shared_by_a_batch(tier):
    q, k, v = attention_inputs(3, 19, 24, batch=(2,))
    check(tier, q, *(np.broadcast_to(x[0], x.shape) for x in (k, v)))


@both_dtypes
@pytest.mark.parametrize("scale", [0, 1e-9, 40])
def test_scores_that_are_all_alike_or_far_apart(tier, scale, dtype):
    check(tier, *attention_inputs(9, 140, 64, kv_heads=1, dtype=dtype), scale=scale)


def test_scores_beyond_fp16_and_far_below_zero(tier):
    q, k, v = attention_inputs(4, 70, 64, kv_heads=1, dtype=np.float16)
    check(tier, 100 * np.abs(q), -100 * np.abs(k), v)


def test_nan_stays_in_its_query_and_its_sequence(tier):
    q, k, v = attention_inputs(9, 20, 24, batch=(3,))
    expected = expected_attention(q, k, v)
    q[0, 4, 1, 0] = v[1, 0, :, :] = expected[0, 4, 1] = expected[1] = np.nan
    y = attention(tier, q, k, v).astype(np.float32)
    assert (np.isnan(y) == np.isnan(expected)).all()
    assert error(np.nan_to_num(y), np.nan_to_num(expected)) < TOLERANCE


@pytest.mark.parametrize(("dim", "group"), [(64, 8), (128, 3), (256, 1)])
@on_real_tiers
def test_a_long_sequence(tier, dim, group):
    q, k, v = attention_inputs(8192, 8192, dim, kv_heads=2 if group == 1 else 1, group=group)
    y = attention(tier, q, k, v)
    assert np.isfinite(y.astype(np.float32)).all()
    for end in (16, 1030, 4104, 8192):
        check_rows(y[end - 16 : end], expected_attention(q[end - 16 : end], k[:end], v[:end]), TOLERANCE, axes=2)
