import itertools

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from transformers.models.qwen4_exp import modeling_qwen4_exp as hf

import nybble
from nybble.reference import ngram as reference
from support.errors import refused
from support.frameworks import in_each
from support.ngram import EOS, oracle, random_batch

SMALL = {"multipliers": [3, 5, 7], "sizes": [11, 13], "eos": EOS}


def native(tokens, offsets, history, **hash):
    return nybble.ngram_ids(tokens, offsets=offsets, history=history, **hash)


def specified(tokens, offsets, history, multipliers, sizes, eos):
    return reference.ngram_ids(tokens, offsets, history, list(map(int, multipliers)), list(map(int, sizes)), eos)


both = pytest.mark.parametrize("compute", [native, specified])


@both
@pytest.mark.parametrize(("ngram_size", "heads", "layer"), [(3, 8, 0), (3, 8, 2), (2, 1, 0), (5, 3, 1)])
def test_ragged_batches_match_transformers(compute, ngram_size, heads, layer):
    model, batch = oracle(ngram_size, heads, layer=layer), random_batch([0, 1, 2, 0, 50, 3], context=ngram_size - 1)
    ids = compute(*batch, **model.hash)
    assert ids.dtype == np.int32
    assert_array_equal(ids, model.ids(*batch))


@both
def test_an_end_of_text_at_every_place_in_the_window(compute):
    windows = np.int32(list(itertools.product([EOS, 11], [EOS, 222], [EOS, 3333])))
    batch = windows[:, 2], np.arange(9), windows[:, :2]
    assert_array_equal(compute(*batch, **oracle().hash), oracle().ids(*batch))


@both
def test_products_wrap_and_negative_hashes_have_positive_remainders(compute):
    model, (tokens, offsets, history) = oracle(), random_batch([40])
    tokens = tokens.astype(np.int64) * 1_000_003
    assert (tokens * int(model.hash["multipliers"][0]) < 0).any()
    assert_array_equal(compute(tokens, offsets, history, **model.hash), model.ids(tokens, offsets, history))


@both
def test_the_full_sized_table(compute):
    sizes = [hf._find_nth_prime_after(20_000_000 - 1, head + 1) for head in range(16)]
    multipliers = [23703573157769, 20109073645365, 8052911324071]
    ids = compute(np.int32([3]), np.int32([0, 1]), np.int32([[1, 2]]), multipliers=multipliers, sizes=sizes, eos=EOS)
    assert (sum(sizes), ids[0, 0], ids[0, 8]) == (320001446, 14605717, 161523077)


@both
def test_placeholders_count_as_zero_and_padding_reads_row_zero(compute):
    ids = compute(np.int32([5, -1, 6, 9, 9]), np.int32([0, 3]), np.int32([[4, -2]]), **oracle().hash)
    assert_array_equal(ids[:3], oracle().ids([5, 0, 6], history=[[4, 0]]))
    assert_array_equal(ids[3:], np.zeros((2, 16)))


def test_defaults_strides_and_out():
    model, (tokens, offsets, history) = oracle(), random_batch([4, 5])
    assert_array_equal(nybble.ngram_ids(tokens[::-2], **model.hash), model.ids(tokens[::-2]))
    assert_array_equal(native(tokens, offsets, None, **model.hash), model.ids(tokens, offsets))
    assert_array_equal(native(tokens, None, history[0], **model.hash), model.ids(tokens, None, history[:1]))
    assert nybble.ngram_ids(tokens[:0], **model.hash).shape == (0, 16)
    assert native(tokens[:0], offsets[:1], history[:0], **model.hash).shape == (0, 16)
    out = np.full((9, 16), -1, np.int32)
    assert native(tokens, offsets.repeat(2)[::2], np.asfortranarray(history), **model.hash, out=out) is out
    assert_array_equal(out, model.ids(tokens, offsets, history))


@in_each(["torch", "jax", "dlpack"])
def test_frameworks(framework):
    batch = random_batch([4, 5])
    assert_array_equal(framework.get(native(*framework.put_all(batch), **oracle().hash)), oracle().ids(*batch))


@pytest.mark.parametrize("compiler", ["jax", "torch"])
def test_compiled(compiler):
    hash = {name: np.asarray(value).tolist() for name, value in oracle().hash.items()}

    def compute(*batch):
        return native(*batch, **hash) + 1

    if compiler == "jax":
        compiled, put = jax.jit(compute), lambda array: jax.device_put(array, jax.devices("cpu")[0])
    else:
        compiled, put = torch.compile(compute, fullgraph=True, backend="aot_eager"), torch.from_numpy
    for lengths in ([4, 5], [2, 3, 6]):
        batch = random_batch(lengths)
        assert_array_equal(compiled(*map(put, batch)), oracle().ids(*batch) + 1)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"tokens": [1, 2]}, TypeError, "tokens: got a list"),
        ({"tokens": np.zeros(4, np.float32)}, TypeError, "tokens is float32"),
        ({"tokens": np.zeros((2, 2), int)}, ValueError, r"tokens has shape \[2, 2\]"),
        ({"offsets": np.int32([])}, ValueError, r"offsets has shape \[0\]"),
        ({"offsets": np.int32([1, 4])}, ValueError, "offsets starts at 1"),
        ({"offsets": np.int32([0, 3, 2, 4])}, ValueError, r"offsets\[2\] is 2 after 3"),
        ({"offsets": np.int64([0, 2**40])}, ValueError, "but tokens has only 4"),
        ({"history": np.zeros((2, 2), int)}, ValueError, r"history has shape \[2, 2\], but needs \[1, 2\]"),
        ({"history": np.zeros(2, bool)}, TypeError, "history is bool"),
        ({"multipliers": [3]}, ValueError, "multipliers has 1 entries"),
        ({"multipliers": [3, 5, 2**63]}, ValueError, r"multipliers\[2\] is"),
        ({"multipliers": np.ones(3)}, TypeError, r"multipliers\[0\] is 1.0"),
        ({"multipliers": 3}, TypeError, "multipliers is 3"),
        ({"sizes": []}, ValueError, "sizes has 0 heads"),
        ({"sizes": [5, 7, 11]}, ValueError, "need a multiple of 2"),
        ({"sizes": [5, 0]}, ValueError, r"sizes\[1\] is 0"),
        ({"sizes": [2**31, 1]}, ValueError, "more than 2.31 rows"),
        ({"eos": None}, TypeError, "eos is None"),
        ({"out": np.zeros((4, 3), np.int32)}, ValueError, "out has shape"),
    ],
)
def test_bad_input(change, kind, message):
    with refused(message, kind):
        nybble.ngram_ids(**{"tokens": np.arange(4)} | SMALL | change)
