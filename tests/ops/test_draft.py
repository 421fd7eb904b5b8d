"""`DraftVocabulary`: the host against oracles, each framework, and bad input."""

import copy
import pickle

import jax
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import nybble
from nybble import DraftVocabulary
from nybble.dispatch import call
from support import sampling
from support.cases_sampling import MERGES, UPDATES, distinct, exponential, integers
from support.errors import refused
from support.experts import random_stack
from support.frameworks import ALL, JAX, TORCH, in_each, normal, product
from support.weights import FORMATS, random_weight

SHARD, TAIL, K = range(1000, 1200), 8, 6
W, VALUES = random_weight("nvfp4", len(SHARD), 64)
BASE = SHARD.start + distinct(len(SHARD), 21)
X, NONE = normal(3, 64), np.full(TAIL, -1, np.int32)


def new_vocabulary(head=W):
    return DraftVocabulary(head, BASE, tail_size=TAIL, first_id=SHARD.start)


def visits_of(step):
    return integers(990, 1210, 2, seed=step), integers(990, 1210, 3, seed=100 + step)


def advance(vocabulary, x, observed, candidates):
    vocabulary = vocabulary.update(observed, candidates)
    return vocabulary, vocabulary.topk(x, K)


def check_ranking(framework, results, tail):
    values, ids, noise_index = map(framework.get, results)
    tokens = np.concatenate([np.sort(BASE), tail[tail >= 0]])
    slack = sampling.LINEAR if framework.on_gpu else sampling.EXACT
    sampling.assert_best(values, ids, product(X, VALUES[tokens - SHARD.start]), slack, tokens)
    np.testing.assert_array_equal(tokens[noise_index], ids, strict=True)


def check_steps(framework, step):
    vocabulary, tail = new_vocabulary(framework.weight(W)), NONE
    for visits in map(visits_of, range(4)):
        vocabulary, results = step(vocabulary, *framework.put_all([X, *visits]))
        tail = sampling.expected_tail(tail, visits, BASE, SHARD)
        check_ranking(framework, results, tail)
        assert np.isin(framework.get(results[1]), tail).any()


@pytest.mark.parametrize("case", UPDATES)
def test_update(case):
    sampling.check_updates(call, *UPDATES[case])


@pytest.mark.parametrize("case", MERGES)
def test_merge(case):
    sampling.check_merge(call, *MERGES[case])


def test_observed_ids_come_before_candidates():
    vocabulary = DraftVocabulary(W, [3, 1], tail_size=4)
    assert vocabulary.update(np.int32([7, 3, 5, -1]), np.int64([200, 9, 7])) is vocabulary
    assert vocabulary.tail.tolist() == [5, 9, 7, -1]
    assert vocabulary.update(np.int32([2, 4])).tail.tolist() == [9, 7, 2, 4]


@pytest.mark.parametrize("name", FORMATS)
def test_the_base_is_an_exact_copy(name):
    (w, _), ids, x = random_weight(name, 136, 256), distinct(136, 19), normal(2, 256)
    values, best, _ = DraftVocabulary(w, ids).topk(x, 19)
    assert (np.sort(best) == np.sort(ids)).all()
    np.testing.assert_array_equal(values, nybble.indexed_logits(x, w, best))


def test_ties_go_to_the_lower_id_and_missing_places_are_marked():
    vocabulary = DraftVocabulary(nybble.Weight.from_dense(np.ones((9, 4), np.float32)), [8, 2, 5], tail_size=3)
    values, ids, noise_index = vocabulary.update(np.int32([6, 0])).topk(np.ones((1, 4), np.float32), 6)
    assert (ids.tolist(), noise_index.tolist()) == ([[0, 2, 5, 6, 8, -1]], [[4, 0, 1, 3, 2, -1]])
    assert values.tolist() == [[4, 4, 4, 4, 4, -np.inf]]


def test_shards_draw_what_the_whole_would():
    shards = [DraftVocabulary(W.slice(0, i, i + 100), range(i, i + 100, 9), first_id=i, tail_size=9) for i in (0, 100)]
    visits, noise = np.int32([150, 4, 199, 9, 5, 101]), exponential(3, 2 * (12 + 9))
    results = [shard.update(visits).topk(X, K) for shard in shards]
    assert [shard.tail[:4].tolist() for shard in shards] == [[4, 5, -1, -1], [150, 101, -1, -1]]
    values, ids, noise_index = map(np.hstack, zip(*results, strict=True))
    noise_index[:, K:] += 12 + 9
    drawn = nybble.sample(values, top_k=K, ids=ids, noise=noise, noise_index=noise_index)
    tokens = np.int32([*range(0, 100, 9), 4, 5, *[-1] * 7, *range(100, 200, 9), 150, 101, *[-1] * 7])
    sampling.assert_drawn(drawn, sampling.expected_sample(product(X, VALUES[tokens]), top_k=K, ids=tokens, noise=noise))


@in_each(ALL)
def test_every_framework(framework):
    check_steps(framework, advance)


@in_each(JAX)
def test_jit(framework):
    check_steps(framework, jax.jit(advance))


@in_each(JAX)
def test_jax_leaves_the_old_vocabulary_as_it_was(framework):
    old, visits = new_vocabulary(framework.weight(W)), visits_of(0)
    new = old.update(*framework.put_all(visits))
    expected = sampling.expected_tail(NONE, visits, BASE, SHARD)
    sampling.assert_equal(map(framework.get, (old.tail, new.tail)), (NONE, expected))


@in_each(TORCH)
def test_torch_compile(framework):
    torch.compiler.reset()
    check_steps(framework, torch.compile(advance, fullgraph=True, backend="aot_eager"))


@in_each(["torch-gpu", "cupy"])
def test_a_replayed_graph_goes_on_learning(framework):
    vocabulary, tail, results = new_vocabulary(framework.weight(W)), NONE, []
    x, *buffers = framework.put_all([X, NONE[:2], NONE[:3]])
    advance(vocabulary, x, *buffers)
    replay = framework.capture(framework.new_stream()[0], lambda: results.extend(advance(vocabulary, x, *buffers)[1]))
    for visits in map(visits_of, range(3)):
        for buffer, array in zip(buffers, visits, strict=True):
            buffer[...] = framework.put(array)
            framework.get(buffer)  # waits for the copy
        replay()
        tail = sampling.expected_tail(tail, visits, BASE, SHARD)
        check_ranking(framework, results, tail)


@in_each(["torch"])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v)), lambda v: tree_map_only(torch.Tensor, torch.clone, v)],
    ids=["deepcopy", "pickle", "pytree"],
)
def test_a_copy_has_a_tail_of_its_own(framework, duplicate):
    vocabulary = new_vocabulary(framework.weight(W)).update(*framework.put_all(visits_of(0)))
    other = duplicate(vocabulary)
    vocabulary.update(*framework.put_all(visits_of(1)))
    tail = sampling.expected_tail(NONE, visits_of(0), BASE, SHARD)
    np.testing.assert_array_equal(framework.get(other.tail), tail)
    check_ranking(framework, other.topk(framework.put(X), K), tail)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"head": VALUES}, TypeError, "head is a ndarray, but must be a Weight"),
        ({"head": random_stack("nvfp4", 2, 8, 64)[0]}, ValueError, r"head has shape \(2, 8, 64\)"),
        ({"base_ids": []}, ValueError, r"base_ids has shape \(0,\)"),
        ({"base_ids": np.int32([[1]])}, ValueError, r"base_ids has shape \(1, 1\)"),
        ({"base_ids": np.float32([1])}, TypeError, "base_ids is float32"),
        ({"base_ids": {1}}, TypeError, "base_ids is a set"),
        ({"base_ids": [1, 2.5]}, TypeError, r"base_ids\[1\] is 2.5"),
        ({"base_ids": [1, 2**70]}, ValueError, r"base_ids\[1\] is \d+, but must be from 0 to 199"),
        (
            {"base_ids": np.array([1, 2**32 + 2])},
            ValueError,
            "holds 4294967298, but the head has the ids from 0 to 199",
        ),
        ({"base_ids": np.int32([5, 9]), "first_id": 6}, ValueError, "base_ids holds 5"),
        ({"base_ids": [4, 1, 4, 4]}, ValueError, r"base_ids repeats \[4\]"),
        ({"tail_size": 0}, ValueError, "tail_size is 0, but must be from 1 to 1024"),
        ({"tail_size": 1025}, ValueError, "tail_size is 1025"),
        ({"first_id": -1}, ValueError, "first_id is -1"),
    ],
)
def test_bad_arguments(change, kind, message):
    with refused(message, kind):
        DraftVocabulary(**{"head": W, "base_ids": [1]} | change)


@pytest.mark.parametrize(
    ("visits", "kind", "message"),
    [
        (([1001],), TypeError, "observed: got a list"),
        ((np.float32([1001]),), TypeError, "observed is float32"),
        ((np.int32([[1001]]),), ValueError, "observed has shape"),
        ((np.int32([1001]), np.int32([[1002]])), ValueError, "candidates has shape"),
        ((torch.tensor([1001]),), TypeError, "another input is of torch"),
    ],
)
def test_a_bad_update_changes_nothing(visits, kind, message):
    vocabulary = new_vocabulary()
    with refused(message, kind):
        vocabulary.update(*visits)
    assert (vocabulary.tail == -1).all()
