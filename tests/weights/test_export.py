"""Exports, slices, joins and copies lose nothing."""

import copy
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble import Weight
from support.errors import refused
from support.exports import assert_values, plain, stored_bytes
from support.weights import FORMATS, GGUF_FORMATS, k_multiple, random_stored, random_weight

few = settings(max_examples=5, derandomize=True, deadline=None, database=None)
ORDERED = [name for name in FORMATS if "act-order" in name]


@pytest.mark.parametrize("name", FORMATS)
@few
@given(n=st.integers(1, 140), k=st.integers(129, 800))
def test_an_export_is_what_was_imported(name, n, k):
    stored = random_stored(name, n, k + -k % k_multiple(name))
    export = stored.weight().export()
    expected = dict(stored.arguments)
    if name == "fp8" and n == 1:  # one row's scale is the tensor's
        expected["scales"] = expected["scales"].reshape(())
    assert {key: plain(export[key]) for key in expected} == {key: plain(value) for key, value in expected.items()}
    options = json.loads(json.dumps({key: value for key, value in export.items() if not isinstance(value, np.ndarray)}))
    assert_values(Weight.from_export(export | options), stored.values)
    assert_values(stored.importer(**{key: export[key] for key in export.keys() - {"format", "shape"}}), stored.values)


@pytest.mark.parametrize("name", FORMATS)
def test_writing_to_an_export_leaves_the_weight_alone(name):
    weight, values = random_weight(name, 9, 256)
    before = stored_bytes(weight)
    for value in weight.export().values():
        if isinstance(value, np.ndarray):
            value[...] = 0
    assert stored_bytes(weight) == before
    assert_values(weight, values)


@pytest.mark.parametrize("name", FORMATS)
@few
@given(rows=st.lists(st.integers(0, 150), min_size=2, max_size=2, unique=True).map(sorted))
def test_rows_are_cut_anywhere(name, rows):
    weight, values = random_weight(name, 150, 256)
    part = weight.slice(0, *rows)
    assert_values(part, values[slice(*rows)])
    assert_values(Weight.from_export(part.export()), values[slice(*rows)])


@pytest.mark.parametrize("name", FORMATS)
def test_columns_are_cut_between_groups(name):
    k = 1536 + k_multiple(name)  # where the format allows it, the last group is short
    weight, values = random_weight(name, 11, k)
    for start, stop in [(0, 768), (768, 1536), (768, k), (1536, k)]:
        part = weight.slice(-1, start, stop)
        assert_values(part, values[:, start:stop])
        assert_values(Weight.from_export(part.export()), values[:, start:stop])


@pytest.mark.parametrize("name", ORDERED)
@pytest.mark.parametrize("columns", [(0, 128), (128, 256), (8, 16), (40, 248)])
def test_a_shard_of_an_act_order_weight_touches_every_group(name, columns):
    weight, values = random_weight(name, 16, 256)
    part = weight.slice(1, *columns)
    assert_values(part, values[:, slice(*columns)])
    assert_values(Weight.from_export(part.export()), values[:, slice(*columns)])


@pytest.mark.parametrize("name", ["bf16", "fp8", "int4-channel"])
def test_columns_without_groups_are_cut_anywhere(name):
    weight, values = random_weight(name, 5, 300)
    assert_values(Weight.from_export(weight.slice(1, 3, 140).export()), values[:, 3:140])


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_gguf_columns_are_cut_inside_blocks(name):
    weight, values = random_weight(name, 9, 768)
    for start, stop in [(0, 128), (128, 384), (0, 203), (192, 768), (77, 78), (259, 601)]:
        part, own = weight.slice(1, start, stop), values[:, start:stop]
        assert_values(part, own)
        assert_values(pickle.loads(pickle.dumps(part)), own)
        assert_values(part.slice(1, own.shape[1] // 3, own.shape[1]), own[:, own.shape[1] // 3 :])
        assert_values(Weight.concat([part, part.slice(0, 2, 5)]), own[[*range(9), 2, 3, 4]])
        assert_values(Weight.from_export(Weight.concat([part, part], axis=-3).export()), np.stack([own, own]))


def test_cuts_at_other_places_of_a_block_are_not_joined():
    weight, _ = random_weight("Q4_K", 8, 512)
    for axis in (-2, -3):
        with refused("one order of columns"):
            Weight.concat([weight.slice(1, 8, 72), weight.slice(1, 16, 80)], axis)
        with refused("cut inside its blocks"):
            Weight.concat([weight.slice(1, 0, 256), weight.slice(1, 128, 384)], axis)
    with refused("ascending"):
        Weight.from_export(weight.slice(1, 8, 10).export() | {"columns": np.int32([9, 8])})


@pytest.mark.parametrize("name", FORMATS)
def test_a_rank_takes_any_runs_of_columns(name):
    weight, values = random_weight(name, 5, 768)
    for columns in (np.r_[20:140, 400:520], np.r_[128:256, 512:640], np.r_[3:10], np.r_[:256, 512:768]):
        assert_values(weight._take(1, columns), values[:, columns])


@pytest.mark.parametrize("name", FORMATS)
def test_whole_tiles_and_blocks_of_a_stack_are_taken_as_they_lie(name):
    weight, values = random_weight(name, 29, 1536)
    stack, rows = Weight.concat([weight, weight], axis=-3), np.r_[:8, 16:24]
    part = stack._take(1, rows)._take(2, np.r_[768:1536])
    for each in (part, Weight.from_export(part.export())):
        assert_values(each, np.stack([values[rows, 768:]] * 2))


@pytest.mark.parametrize(("name", "step"), [("nvfp4", 16), ("mxfp4", 32), ("awq", 128), ("fp8-block", 128)])
def test_a_group_is_not_cut(name, step):
    weight, _ = random_weight(name, 8, 512)
    for columns in [(step // 2, 512), (0, step // 2)]:
        with refused(f"cut a group.*multiples of {step}$"):
            weight.slice(1, *columns)


@pytest.mark.parametrize("name", FORMATS)
def test_joins_keep_each_parts_scales(name):
    seeds = [0, 0, 0] if name in ORDERED else [0, 1, 2]
    weights, values = zip(*(random_weight(name, 13, 256, seed) for seed in seeds), strict=True)
    rows = Weight.concat([weights[0], weights[1].slice(0, 2, 7), weights[2]])
    stack = Weight.concat([Weight.concat(weights[:2], axis=-3), weights[2]], axis=-3)
    cases = [
        (rows, np.concatenate([values[0], values[1][2:7], values[2]])),
        (stack, np.stack(values)),
        (stack.slice(0, 1, 3), np.stack(values[1:])),
        (Weight.concat([stack, stack.slice(1, 4, 6)]), np.stack(values)[:, [*range(13), 4, 5]]),
    ]
    for weight, expected in cases:
        assert_values(weight, expected)
        assert_values(Weight.from_export(weight.export()), expected)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (("Q4_K", 8, 256), ("Q6_K", 8, 256), r"weights\[1\] is Q6_K.*weights\[0\] is Q4_K"),
        (("int4", 8, 256), ("int4-g32", 8, 256), "groups of 32.*groups of 128"),
        (("fp8", 8, 256), ("fp8-block", 8, 256), "groups of 128"),
        (("gptq", 8, 256), ("gptq-8bit-v2", 8, 256), "8 bits, version 2.*4 bits, version 1"),
        (("nvfp4", 8, 256), ("nvfp4", 8, 128), r"shape \(.*8, 128\)"),
        (("gptq", 8, 256), ("gptq-act-order", 8, 256), "another g_idx"),
        (("gptq-act-order", 8, 256, 0), ("gptq-act-order", 8, 256, 1), "another g_idx"),
    ],
)
@pytest.mark.parametrize("axis", [-2, -3])
def test_unlike_weights_are_not_joined(first, second, message, axis):
    with refused(message):
        Weight.concat([random_weight(*first)[0], random_weight(*second)[0]], axis)


@pytest.mark.parametrize("name", FORMATS)
def test_pickles_and_copies(name):
    weight, values = random_weight(name, 9, 256)
    for other in (pickle.loads(pickle.dumps(weight)), copy.copy(weight), copy.deepcopy(weight)):
        assert_values(other, values)
        assert stored_bytes(other) == stored_bytes(weight)
