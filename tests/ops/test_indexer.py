"""`select_keys`: its reference, and its kernels on each tier, emulated and real."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4IndexerScorer
from transformers.models.qwen4_exp.modeling_qwen4_exp import select_compression_indices

import nybble
from nybble.ops import indexer
from support.frameworks import BF16, normal
from support.indexer import expected_slots, select_inputs
from support.kernels import on_real_tiers
from support.rows import run_on

RESULTS = ("groups", "tokens", "tokens_and_tail")


def selected(device, inputs):
    return run_on(device, indexer, nybble.select_keys, **inputs)


def check(device, inputs):
    np.testing.assert_array_equal(selected(device, inputs), expected_slots(**inputs))


@pytest.mark.parametrize("tail", [False, True])
def test_it_selects_what_transformers_does(tail):
    tokens, heads, dim, ratio, k = 61, 16, 8, 4, 5
    q, keys, x = (
        normal(*shape, dtype=np.float32, seed=len(shape))
        for shape in ((tokens, heads, dim), (16, dim), (1, tokens, 1, 6))
    )
    torch.manual_seed(0)
    scorer = DeepseekV4IndexerScorer(
        SimpleNamespace(index_head_dim=dim, index_n_heads=heads, hidden_size=6)
    ).requires_grad_(False)
    hidden = torch.tensor(x[:, :, 0])
    scores = scorer(torch.tensor(q[None]), torch.tensor(keys[None]), hidden)
    theirs = select_compression_indices(scores, torch.arange(tokens + 1)[None], k * ratio, ratio, include_tail=tail)
    ours = nybble.select_keys(
        *(q, keys[None], np.int32([[0]]), np.int32([tokens]), k),
        weights=scorer.weights_proj(hidden)[0].numpy(),
        ratio=ratio,
        result=RESULTS[1 + tail],
    )
    np.testing.assert_array_equal(np.sort(ours), np.sort(theirs[0].numpy().clip(-1)))


@pytest.mark.parametrize("result", RESULTS)
def test_a_ragged_batch_with_padding(anywhere, result):
    inputs = select_inputs([150, 0, 9, 2, 27], [2, 0, 3, 4, 7], 5) | {"result": result}
    inputs["offsets"][-1] -= 2
    check(anywhere, inputs)


@pytest.mark.parametrize(
    ("heads", "dim", "ratio", "dtype"),
    [(1, 8, 1, BF16), (9, 72, 3, np.float16), (64, 128, 4, BF16), (16, 256, 32, BF16)],
)
def test_sizes(anywhere, heads, dim, ratio, dtype):
    check(anywhere, select_inputs([75 * ratio + 1], [2], 33, heads=heads, dim=dim, ratio=ratio, dtype=dtype))


def test_equal_scores_keep_the_earliest_groups(anywhere):
    inputs = select_inputs([1200], [1], 70)
    inputs["q"][:] = 0
    groups = np.arange(70)
    np.testing.assert_array_equal(selected(anywhere, inputs)[0], inputs["page_table"][0, groups // 4] * 4 + groups % 4)


def test_all_groups_are_listed_without_a_look_at_the_keys(anywhere):
    inputs = select_inputs([700, 127, 128], [3, 1, 1], None, ratio=128, page_size=64, dim=512) | {"weights": None}
    check(anywhere, inputs)


def test_defaults_and_strided_arrays(anywhere):
    inputs = select_inputs([90, 50], [2, 2], 4, dim=64) | {"weights": None}
    inputs |= {"q": inputs["q"][..., 3:35], "key_cache": inputs["key_cache"][..., 8:40]}
    own = inputs | {"offsets": None, "page_size": None, "page_table": inputs["page_table"].astype(np.int64)}
    np.testing.assert_array_equal(selected(anywhere, own), expected_slots(**inputs))


def test_a_page_out_of_range_ranks_last(anywhere):
    inputs = select_inputs([48], [1], 9)
    first, _, last, _ = inputs["page_table"][0] * 4
    inputs["page_table"][0, 1] = 99
    expected = [*range(first, first + 4), -1, *range(last, last + 4)]
    np.testing.assert_array_equal(selected(anywhere, inputs), [expected])


def test_tokens_take_turns_with_the_scratch(tier):
    inputs = select_inputs([5000], [9], 20, ratio=64, page_size=4096)
    wide = np.broadcast_to(inputs["page_table"][:, :1], (1, 2**17))  # room for the scores of four tokens
    check(tier, inputs | {"page_table": wide, "lengths": np.int32([4000])})


@on_real_tiers
@pytest.mark.parametrize(("heads", "dim"), [(4, 128), (16, 256), (64, 128)])
@pytest.mark.parametrize(
    ("lengths", "queries"), [([70001], [1]), ([2300, 5000, 9], [300, 40, 9]), ([3000] * 40, [1] * 40)]
)
def test_published_sizes(tier, heads, dim, lengths, queries):
    inputs = select_inputs(lengths, queries, 512, heads=heads, dim=dim, page_size=64)
    check(tier, inputs | {"result": "tokens_and_tail"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 0}, "k is 0"),
        ({"page_size": 17}, "a row for every 4 of a page's 17 tokens"),
        ({"result": "rows"}, "result is 'rows'"),
        ({"offsets": None}, "cannot share equally"),
        ({"weights": np.ones((3, 5), np.float32)}, r"weights has shape \[3, 5\]"),
        ({"key_cache": np.ones((9, 4, 16), BF16)}, "key_cache has shape"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        nybble.select_keys(**select_inputs([20, 20], [1, 2], 2) | change)
