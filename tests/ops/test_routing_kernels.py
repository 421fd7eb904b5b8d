"""The kernels of `route`, `moe_sort`, `moe_combine` and `sigmoid_gate`, on each tier, emulated and real."""

import numpy as np
import pytest

from nybble.dispatch.options import DTYPES
from nybble.ops.routing import route_arguments
from support.experts import F16, F32, expected_combine, expected_gate, expected_route, expected_sort, scattered
from support.frameworks import BF16, normal
from support.kernels import check_rows, on_real_tiers, run_kernels

TOLERANCES = {BF16: 5e-3, F16: 1e-3, F32: 1e-5}
SCORINGS = pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])


def route(device, logits, top_k, **options):
    return run_kernels(device, "route", *route_arguments(logits, top_k, **options))


def check_route(device, logits, top_k, **options):
    (ids, weights), expected = route(device, logits, top_k, **options), expected_route(logits, top_k, **options)
    np.testing.assert_array_equal(ids, expected[0], strict=True)
    np.testing.assert_allclose(weights, expected[1], rtol=2e-5, atol=1e-30)


def check_sort(device, ids, experts):
    for result, expected in zip(
        run_kernels(device, "moe_sort", [ids], [experts]), expected_sort(ids, experts), strict=True
    ):
        np.testing.assert_array_equal(result, expected, strict=True)


def combine(device, y, positions, weights, out_dtype=F32, gap=0):
    return run_kernels(device, "moe_combine", [y, positions, weights], [DTYPES.index(out_dtype.name)], gap=gap)[0]


@SCORINGS
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (5, 5), (32, 32), (33, 2), (128, 8), (513, 16), (1100, 32)])
def test_route(tier, scoring, experts, top_k):
    logits = 3 * normal(5 if tier.tier == "emulated" else 70, experts, dtype=F32)
    check_route(tier, logits, top_k, scoring=scoring)
    check_route(tier, scattered(logits.astype(F16)), top_k, scoring=scoring, renormalize=False)


@SCORINGS
@pytest.mark.parametrize("renormalize", [True, False])
def test_a_bias_changes_the_choice_and_not_the_weights(tier, scoring, renormalize):
    logits, bias = normal(9, 288), scattered((0.05 * normal(288, dtype=F32, seed=1)).astype(F16))
    check_route(tier, logits, 8, scoring=scoring, renormalize=renormalize, bias=bias)
    assert (expected_route(logits, 8, scoring=scoring, bias=bias)[0] != expected_route(logits, 8)[0]).mean() > 0.5


@SCORINGS
def test_ties_go_to_the_lower_id(tier, scoring):
    logits = np.random.default_rng(0).integers(-3, 1, (4, 100)).astype(BF16)
    logits[1], logits[2, :50:3] = 7, -0.0
    check_route(tier, logits, 32, scoring=scoring)
    check_route(tier, logits, 32, scoring=scoring, bias=np.full(100, -0.5, F32))


@SCORINGS
def test_logits_are_ranked_where_their_scores_saturate(tier, scoring):
    logits = np.float32([[100, 300, 200, -np.inf, 0], [-300, 1, -200, -np.inf, -np.inf], [1e30, -1e30, 2e30, 0, 1]])
    check_route(tier, logits, 5, scoring=scoring)


def test_a_table_chooses_the_experts(anywhere):
    logits, tokens = 3 * normal(5, 40, dtype=F32), np.int32([2, -1, 0, 3, 1])
    table, scales = np.int64([[39, 0, 7], [5, 5, 6], [1, 40, -2]]), 1 + np.arange(40, dtype=F32)
    ids, weights = route(anywhere, logits, 3, scoring="sqrt_softplus", table=table, tokens=tokens, scales=scales)
    assert ids.tolist() == [[1, -1, -1], [-1] * 3, [39, 0, 7], [-1] * 3, [5, 5, 6]]
    scores = np.sqrt(np.log1p(np.exp(np.take_along_axis(logits.astype(float), ids, 1)))) * (ids >= 0)
    np.testing.assert_allclose(weights, scores / (scores.sum(1, keepdims=True) + 1e-20) * (1 + ids), rtol=2e-5)


def test_nan_ranks_lowest(tier):
    logits = np.float32([[np.nan, 1, -np.inf, -np.nan, 2], [np.nan] * 5])
    for options in [{}, {"scoring": "sigmoid"}, {"scoring": "sigmoid", "bias": np.full(5, -3, F32)}]:
        assert route(tier, logits, 5, **options)[0].tolist() == [[4, 1, 2, 0, 3], [0, 1, 2, 3, 4]]
    weights = route(tier, logits, 2, scoring="sigmoid")[1]
    np.testing.assert_allclose(weights[:1], expected_route(np.float32([[2, 1]]), 2, scoring="sigmoid")[1], rtol=2e-5)


def test_scores_that_sum_to_zero_give_zeros(tier):
    ids, weights = route(tier, np.float32([[-np.inf, -500, -400]]), 2, scoring="sigmoid")
    assert (ids.tolist(), weights.tolist()) == ([[2, 1]], [[0, 0]])


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(0, 2, 3), (1, 1, 1), (1, 8, 128), (33, 3, 5), (70, 16, 513), (700, 3, 8)]
)
def test_sort(tier, tokens, top_k, experts):
    check_sort(tier, np.random.default_rng(0).integers(-1, experts + 1, (tokens, top_k), np.int32), experts)


@on_real_tiers
@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(8192, 8, 256), (20001, 5, 3), (999, 7, 70000)])
def test_a_long_sort(tier, tokens, top_k, experts):
    check_sort(tier, np.random.default_rng(0).integers(-1, experts + 1, (tokens, top_k), np.int32), experts)


@pytest.mark.parametrize("expert", [0, 7, -1])
def test_sort_of_one_id(tier, expert):
    check_sort(tier, np.full((300, 2), expert, np.int32), 8)


def test_sort_of_wide_and_strided_ids(tier):
    ids = np.random.default_rng(0).integers(0, 6, (40, 3))
    ids[::3, 1] += 2**32
    ids[::4, 2] -= 2**32
    for view in (ids, scattered(ids), ids.T.copy().T, ids[::-1], np.broadcast_to(ids[1], ids.shape)):
        check_sort(tier, view, 6)


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "gap"),
    [(BF16, BF16, 0), (BF16, F32, 8), (F16, F16, 3), (F32, BF16, 1), (F32, F32, 0)],
    ids=str,
)
@pytest.mark.parametrize(("columns", "top_k"), [(1, 1), (77, 3), (264, 16), (2880, 2), (24, 40)])
def test_combine(tier, columns, top_k, dtype, out_dtype, gap):
    y, positions = normal(20, columns, dtype=dtype), np.random.default_rng(0).integers(0, 20, (5, top_k), np.int32)
    weights = normal(5, top_k, dtype=dtype, seed=1)
    out = combine(tier, y, positions, weights, out_dtype, gap)
    check_rows(out, expected_combine(y, positions, weights), TOLERANCES[out_dtype])


def test_positions_out_of_range_add_nothing(tier):
    y, positions = normal(4, 72), np.array([[3, -1], [4, 2**32], [2 - 2**32, 1], [2, 2]])
    y[0], weights = np.nan, np.float32([[1, np.nan], [np.inf, np.nan], [np.nan, 2], [3, 4]])
    out = combine(tier, *map(scattered, (y, positions, weights)))
    check_rows(out, y.astype(float)[[3, 1, 1, 2]] * [[1], [0], [2], [7]], TOLERANCES[F32])
    np.testing.assert_array_equal(combine(tier, y[:0], positions, weights), 0)


def test_combine_sums_in_order(tier):
    y = np.float32([[2.0**24], [1], [-(2.0**24)]]).repeat(8, 1).astype(BF16)
    out = combine(tier, y, np.int32([[0, 1, 1, 2], [1, 1, 0, 2], [0, 1, 2, 1]]), np.ones((3, 4), F32))
    assert out[:, 0].tolist() == [0, 2, 1]


@pytest.mark.parametrize("dtypes", [(BF16, BF16, BF16), (F16, F32, BF16), (F32, F16, F32)], ids=str)
@pytest.mark.parametrize(("columns", "k"), [(1, 1), (77, 333), (2048, 1024)])
def test_sigmoid_gate(tier, columns, k, dtypes):
    y, x = normal(5, columns, dtype=dtypes[0]), normal(5, k, dtype=dtypes[1], seed=1)
    w = (normal(k, dtype=F32, seed=2) * 2 / k**0.5).astype(dtypes[2])
    for arrays, gap in [([y, x, w], 0), ([scattered(y), scattered(x), scattered(w[None])], 3)]:
        (out,) = run_kernels(tier, "sigmoid_gate", arrays, (1,), gap=gap)
        assert out.dtype == y.dtype
        check_rows(out, expected_gate(y, x, w), TOLERANCES[y.dtype])
    addend = normal(5, columns, dtype=dtypes[2], seed=3)
    (out,) = run_kernels(tier, "sigmoid_gate", [y, x, w, scattered(addend)], (1,))
    check_rows(out, expected_gate(y, x, w) + addend.astype(float), TOLERANCES[y.dtype])


def test_sigmoid_gate_of_ready_logits(tier):
    y, logits = normal(5, 72), np.float32([-np.inf, -3, 0.5, 200, np.inf])
    for x in (logits, scattered(logits), logits[:, None], scattered(logits[:, None].astype(BF16))):
        check_rows(run_kernels(tier, "sigmoid_gate", [y, x], (0,))[0], expected_gate(y, logits), TOLERANCES[BF16])


def test_a_gpu_selects_at_most_32_experts(tier):
    with pytest.raises(ValueError, match="top_k is 33, but on a GPU it must be at most 32"):
        route(tier, normal(2, 40), 33)


def test_no_tokens(tier):
    y, none = normal(3, 8), np.zeros((0, 2), np.int32)
    assert [result.shape for result in route(tier, y[:0], 2)] == [(0, 2)] * 2
    assert combine(tier, y, none, none.astype(F32)).shape == (0, 8)
    assert run_kernels(tier, "sigmoid_gate", [y[:0], y[:0], y[0]], (1,))[0].shape == (0, 8)
