"""`compress_kv` and `layer_norm`, which make an indexer's keys: on the host, and on each tier, emulated and real."""

import numpy as np
import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4

import nybble
from nybble.ops import norms
from support.compression import F32, Sequences, expected_layer_norm, native_call
from support.experts import F16, scattered
from support.frameworks import BF16, normal
from support.kernels import HOST, check_rounded_once, on_real_tiers, run_kernels

KINDS = {
    "mean": {"gated": False, "options": {"rotary_scale": 1.25}},
    "gated": {"dim": 33, "rotated": 0, "dtype": F16, "options": {"norm_weight": None}},
    "overlapping": {"dim": 40, "overlap": True},
    "one-token": {"ratio": 1, "overlap": True, "dtype": F32},
    "longer-than-a-page": {"ratio": 18, "page_size": 6, "overlap": True, "rotated": 24},
}


def compress(device, batch, starts, ends, cache, state, **options):
    return run_kernels(device, "compress_kv", *batch.arguments(starts, ends, cache, state, **options))


def check_cache(cache, expected):
    check_rounded_once(cache, expected, slack=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_sequences_in_any_steps(anywhere, kind):
    batch = Sequences((45, 3, 38), **KINDS[kind])
    (cache, state), starts = batch.empty(), (0, 0, 0)
    for ends in [(1, 0, 19), (2, 3, 20), (7, 3, 21), (44, 3, 36), batch.lengths]:
        written, cache, state = compress(anywhere, batch, starts, ends, cache, state, padding=9)
        tokens = [(i, position) for i in range(3) for position in range(starts[i], ends[i])]
        assert written.tolist() == [batch.slot(*token) for token in tokens] + [-1] * 9
        check_cache(cache, batch.expected(ends))
        starts = ends
    if anywhere is not HOST:
        assert cache.tobytes() == compress(anywhere, batch, (0, 0, 0), ends, *batch.empty())[1].tobytes()


@pytest.mark.parametrize("overlap", [False, True])
def test_against_deepseek_v4_in_transformers(overlap):
    batch = Sequences((23,), overlap=overlap, rotated=0, dtype=F32, options={"norm_weight": None})
    cache = compress(HOST, batch, (0,), (23,), *batch.empty())[1]
    tensors = map(torch.from_numpy, (batch.x, batch.gates, batch.options["position_bias"], np.arange(24)[None]))
    expected = modeling_deepseek_v4.compress_kv(*tensors, overlap_groups=int(overlap))[0][0, :5]
    np.testing.assert_allclose(cache[batch.table[0]].reshape(-1, batch.dim)[:5], expected, atol=1e-5)


def test_resuming_from_checkpoints_and_snapshots(anywhere):
    """Each saved state must lead to the same rows, which the first pass is kept from writing."""
    batch = Sequences((24, 24), overlap=True)
    cache, state = batch.empty(9)
    checkpoints, snapshots = np.int32([[9, 8], [-1, 0]]), np.int32([[1, 2, 3, 4], [0, -1, 6, 7]])
    state = compress(anywhere, batch, (0, 0), (14, 6), cache, state, slots=np.int64([1, 0]), checkpoints=checkpoints)[2]
    state = compress(anywhere, batch, (14, 6), (18, 10), cache, state, slots=snapshots, offsets=None)[2]
    assert np.isnan(state[5]).all()
    for starts, slots in [((10, 7), (8, 0)), ((15, 9), (1, 6)), ((16, 10), (2, 7)), ((18, 10), (4, 7))]:
        after = compress(anywhere, batch, starts, (24, 24), cache, state, slots=np.int32(slots))[1]
        check_cache(after, batch.expected() - batch.expected(starts))


def test_what_is_out_of_range_is_skipped(anywhere):
    batch = Sequences((20, 20, 20))
    expected, (cache, state) = batch.expected((16, 0, 16)), batch.empty()
    batch.table = np.stack([batch.table[:, 0], [-1, 0, 99]], axis=1, dtype=np.int32)
    for table in (batch.table, batch.table[:, :1]):
        batch.table = table
        results = compress(anywhere, batch, (0, 0, 0), batch.lengths, cache, state, slots=np.int32([0, 3, 2]))
        assert (results[0] >= 0).sum() == 8
        check_cache(results[1], expected)
        assert np.isnan(results[2][1]).all()


def test_gates_far_apart(anywhere):
    batch = Sequences((8,), rotated=0, dtype=F32, options={"norm_weight": None})
    batch.gates[0, :, :] = np.float32([-np.inf, 1e4, -1e4, 0, -3e4, -2e4, -np.inf, -1e4])[:, None]
    cache = compress(anywhere, batch, (0,), (8,), *batch.empty())[1]
    check_cache(cache[batch.table[0, 0], :2], batch.x[0, [1, 7]])


@on_real_tiers
@pytest.mark.parametrize(("dim", "ratio"), [(512, 4), (512, 128), (128, 4), (1024, 2)])
def test_published_sizes(tier, dim, ratio):
    batch = Sequences((700, *range(90, 130)), dim, ratio, 64, overlap=ratio < 128, rotated=64)
    middle = tuple(length - 1 - length // 3 * (length % 2) for length in batch.lengths)
    results = compress(tier, batch, [0] * 41, middle, *batch.empty())
    check_cache(compress(tier, batch, middle, batch.lengths, *results[1:])[1], batch.expected())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ratio": 3}, "ratio is 3, but must divide page_size, 16"),
        ({"ratio": 8}, r"cache has shape \[2, 4, 6\], but .* here \[any, 2, 6\]"),
        ({"overlap": True}, "cache has shape"),
        ({"gates": np.ones((5, 5), F32)}, "gates has shape"),
        ({"position_bias": np.ones((2, 6), F32)}, "position_bias has shape"),
        ({"rotary": np.ones(4, F32)}, "only 3 pairs"),
        ({"slots": np.int32([0, 1])}, "slots has shape"),
        ({"offsets": np.int32([0, 2, 5])}, "offsets has shape"),
    ],
)
def test_refusals(change, message):
    arrays = np.ones((5, 6), F32), np.zeros((2, 4, 6), F32), np.zeros((1, 1, 3, 6), F32), np.int32([[1]]), np.int32([5])
    with pytest.raises(ValueError, match=message):
        nybble.compress_kv(*arrays, **{"ratio": 4, "page_size": 16} | change)


@pytest.mark.parametrize(("columns", "dtype"), [(1, F32), (13, F16), (128, BF16), (1030, F32)])
def test_layer_norm(anywhere, columns, dtype):
    x, weight, bias = normal(2, 3, columns, dtype=F32), normal(columns, seed=1), normal(columns, dtype=F32, seed=2)
    for arrays in [(scattered((x + 100).astype(dtype)), weight, bias), (x.astype(dtype), None, bias), (x, weight)]:
        (y,) = run_kernels(anywhere, "layer_norm", *native_call(norms, norms.layer_norm, *arrays, eps=0.1), gap=3)
        check_rounded_once(y, expected_layer_norm(*arrays, eps=0.1), slack=1e-4)
