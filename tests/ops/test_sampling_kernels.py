"""The kernels of the sampling ops and of `DraftVocabulary`, on each tier, emulated and real."""

from functools import partial
from itertools import product as combinations

import numpy as np
import pytest

from nybble.ops.sample import sample_arguments
from nybble.ops.sampling import indexed_arguments
from support import draws, sampling
from support.cases_sampling import BAD_IDS, DRAWS, EXACT_HEADS, MERGES, RANKINGS, UPDATES, exponential, integers
from support.experts import F16, F32, scattered
from support.frameworks import BF16, normal
from support.kernels import HOST, both_dtypes, on_real_tiers, run_kernels
from support.sampling import LINEAR, check_head, check_indexed, check_sample, check_topk
from support.tiers import REAL
from support.weights import FORMATS, k_multiple, random_weight

# The emulator has a matmul for each of these. Its two tiers take a dtype each.
EMULATED = ["bf16", "nvfp4", "mxfp4", "fp8-block", "gptq-act-order", "Q8_0", "Q2_K", "Q6_K", "IQ4_XS", "IQ3_S", "IQ1_M"]
TIERS_AND_FORMATS = [
    *combinations(["emulated-90"], EMULATED, [BF16]),
    *combinations(["emulated-80"], EMULATED, [F16]),
    *(pytest.param(*case, marks=pytest.mark.gpu) for case in combinations(REAL, FORMATS, [BF16, F16])),
]


@pytest.fixture
def run(tier):
    return partial(run_kernels, tier)


@pytest.mark.parametrize("case", RANKINGS)
def test_topk(run, case):
    check_topk(run, *RANKINGS[case])


@on_real_tiers
@pytest.mark.parametrize(
    ("rows", "width", "k", "dtype"),
    [(1, 248320, 1, F32), (2, 248320, 20, BF16), (1, 1_000_003, 512, F32), (8, 62080, 64, F16), (3000, 64, 20, F32)],
    ids=str,
)
def test_topk_of_many(run, rows, width, k, dtype):
    check_topk(run, normal(rows, width, dtype=dtype), k)


@on_real_tiers
@pytest.mark.parametrize("k", [20, 512])
def test_topk_of_long_rows_that_rise_fall_or_stay(run, k):
    ramp = np.arange(70001, dtype=F32)
    check_topk(run, np.stack([ramp, -ramp, 0 * ramp, ramp % 1024]), k)
    check_topk(run, 0 * ramp[None], k, np.arange(70001)[::-1])
    check_topk(run, 0 * ramp[None], k, np.full(70001, 3))


@pytest.mark.parametrize("tier", ["emulated-75"], indirect=True)
def test_topk_in_the_shorter_chunks_of_turing(run):
    check_topk(run, np.zeros((1, 5000), F32), 20)
    check_topk(run, normal(1, 33000, dtype=F32), 512)  # three levels


@pytest.mark.parametrize(("tier", "name", "dtype"), TIERS_AND_FORMATS, indirect=["tier"], ids=str)
def test_every_format(tier, run, name, dtype):
    emulated = tier.tier == "emulated"
    n, at_least = (101, 200) if emulated else (701, 600)
    k = -(-at_least // k_multiple(name)) * k_multiple(name)
    (w, values), x = random_weight(name, n, k), normal(17, k, dtype=dtype)
    for m, count in [(2, 2)] if emulated else [(1, 20), (8, 1), (17, 5)]:
        check_head(run, LINEAR, x[:m], w, values, count, vocab_size=n - 2, first_id=9)
    check_indexed(run, x[: 2 if emulated else 8], w, values, integers(0, n + 18, 9 if emulated else 200), first_id=9)


@pytest.mark.parametrize(
    ("k", "x_dtype", "dtype"),
    [(1, BF16, BF16), (333, BF16, F16), (520, BF16, F32), (520, BF16, F16), (520, F16, F16), (16392, BF16, BF16)],
    ids=str,
)
def test_indexed_logits_of_an_array(run, k, x_dtype, dtype):
    x, matrix = normal(2, k, dtype=x_dtype), (normal(11, k, dtype=F32, seed=1) / k**0.5).astype(dtype)
    for view in (np.asarray, scattered):
        check_indexed(run, x, view(matrix), matrix.astype(F32), np.array([4, 5, 15, 16, *BAD_IDS[:4]]), first_id=5)


def test_indexed_logits_of_an_empty_shard(run):
    check_indexed(run, normal(2, 64), normal(0, 64), np.zeros((0, 64)), np.array([0, 5]))


@pytest.mark.parametrize("case", EXACT_HEADS)
def test_head_topk_of_exact_logits(run, case):
    sampling.check_exact_head(run, **EXACT_HEADS[case])


def test_head_topk_of_strided_tokens(run):
    check_head(run, LINEAR, scattered(normal(9, 144)), *random_weight("nvfp4", 70, 144), 1)


@on_real_tiers
@both_dtypes
def test_head_topk_of_any_number_of_tokens(run, dtype):
    (w, values), x = random_weight("nvfp4", 3000, 256), normal(300, 256, dtype=dtype)
    for m in [1, 7, 8, 9, 16, 33, 65, 129, 300]:
        check_head(run, LINEAR, x[:m], w, values, 20 if m % 2 else 1)


@on_real_tiers
@pytest.mark.parametrize(
    ("name", "n", "k"), [("nvfp4", 1000, 5120), ("int4", 70000, 32), ("fp8", 248320, 32), ("nvfp4", 530000, 16)]
)
def test_large_heads(run, name, n, k):
    """Each has another size of group."""
    (w, values), x = random_weight(name, n, k), normal(8, k)
    for m, count in [(1, 1), (2, 512), (8, 20)]:
        check_head(run, LINEAR, x[:m], w, values, count, vocab_size=n - 250, first_id=62080)
    check_indexed(run, x, w, values, integers(0, n, 8, 64, dtype=np.int64))


@both_dtypes
def test_indexed_logits_of_strided_arrays(run, dtype):
    x, ids = normal(3, 333, dtype=dtype), integers(0, 20, 3, 5)
    check_indexed(run, scattered(x), *random_weight("bf16", 20, 333), scattered(ids))


def test_ids_out_of_range_give_zero(run):
    (w, values), x = random_weight("nvfp4", 20, 64), normal(2, 64)
    check_indexed(run, x, w, values, np.array([2, 3, 22, 23, 3, *BAD_IDS]), first_id=3)
    x[0] = np.nan
    assert not run("indexed_logits", *indexed_arguments(x, w, np.int32([-1, 20])))[0].any()


def test_indexed_logits_of_nothing(run):
    (w, values), x, ids = random_weight("nvfp4", 20, 64), normal(3, 64), integers(0, 20, 3, 5)
    check_indexed(run, x[:0], w, values, ids[:0])
    check_indexed(run, x, w, values, ids[:, :0])


@pytest.mark.parametrize("case", DRAWS)
def test_sample(run, case):
    check_sample(run, **DRAWS[case])


@on_real_tiers
@pytest.mark.parametrize(("rows", "width", "top_k"), [(2, 248320, 20), (1, 248320, 512), (100, 80, 20)])
def test_sample_of_many(run, rows, width, top_k):
    logits, options = 3 * normal(rows, width, dtype=F32), {"top_k": top_k, "top_p": 0.95, "temperature": 0.8}
    check_sample(run, logits, noise=exponential(rows, width), **options)
    check_sample(run, logits, seed=2**64 - 1, positions=np.arange(rows), **options)


@pytest.mark.parametrize("case", draws.DRAWS)
def test_sample_with_more_options(run, case):
    draws.check_draws(run, **draws.DRAWS[case])


@pytest.mark.parametrize("width", [4096, 16383, 20001])
def test_sample_from_rows_that_take_several_blocks_or_rounds(run, width):
    draws.check_draws(run, **draws.everything(2, width, top_k=np.int32([0, 300]), logprobs=2))


@on_real_tiers
def test_sample_from_a_large_vocabulary(run):
    options = draws.everything(3, 248320, top_k=np.int32([0, 3000, 0]), logprobs=20, min_p=np.float32([0, 0, 0.01]))
    first, second = (draws.check_draws(run, **options | {"top_p": np.float32([1, 0.5, 0.7])}) for _ in range(2))
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]


@on_real_tiers
def test_frequencies(run):
    sampling.check_frequencies(run, top_k=np.full(6000, 5), seed=np.arange(6000), positions=np.full(6000, 9))
    sampling.check_frequencies(run, noise=exponential(6000, 6))
    sampling.check_frequencies(run, seed=3, positions=np.arange(6000))


@pytest.mark.parametrize("case", UPDATES)
def test_draft_update(run, case):
    sampling.check_updates(run, *UPDATES[case])


@pytest.mark.parametrize("case", MERGES)
def test_draft_merge(run, case):
    sampling.check_merge(run, *MERGES[case])


@pytest.mark.parametrize("width", [5, 9000])
def test_a_masked_or_broken_row_gives_no_token(run, width):
    logits = np.full((4, width), -np.inf, F32)
    logits[1:, 2], logits[2, -1], logits[3, -1] = 0.5, np.nan, np.inf
    for each in run, partial(run_kernels, HOST):
        tokens, _, probabilities = each("sample", *sample_arguments(logits, top_k=3, seed=1, positions=np.arange(4)))
        assert tokens.tolist() == [-1, 2, -1, -1]
        assert probabilities.sum(1).tolist() == [0, 1, 0, 0]
