"""A Weight's leaves, saved without their tree and restored into another, as orbax and Equinox do.

A file in data/ is never rewritten. It holds the leaves and the values of `random_weight(name, 2, 256)` in every format:
leaves0.npz from the first release, which did not mark them, and the others from the release that began their version.
Formats that came later have a further file.
"""

import pickle
from functools import cache
from itertools import permutations
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils import _pytree

import nybble
from nybble.weights import Weight, marks
from support.errors import refused
from support.exports import assert_values
from support.frameworks import error, normal, product
from support.weights import FORMATS, QUANTIZED, hard_matrix, layout_of, random_weight

OTHER_KIND = "these leaves come from another kind of Weight"


@cache
def stored(version):
    """{name: (leaves, values)}"""
    arrays = {}
    for path in Path(__file__).parent.glob(f"data/leaves{version}*.npz"):
        with np.load(path) as file:
            arrays |= file
    names = {key.split()[0] for key in arrays}
    return {n: ([arrays[k] for k in arrays if k[:-1] == f"{n} "], arrays[f"{n} values"]) for n in sorted(names)}


@cache
def template(name):
    return random_weight(name, 2, 256, seed=1)[0]


def restore(leaves, like):
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def outline(leaves):
    return [(leaf.shape, leaf.dtype) for leaf in leaves]


def look_alikes(version):
    """The pairs of formats whose arrays a library could not tell apart."""
    outlines = {name: outline(leaves) for name, (leaves, _) in stored(version).items()}
    return [(a, b) for a, b in permutations(outlines, 2) if outlines[a] == outlines[b]]


@pytest.mark.parametrize("version", [0, 1])
def test_stored_leaves(version):
    assert len(stored(version)) >= 40
    for name, (leaves, values) in stored(version).items():
        paths, fresh = zip(*jax.tree.leaves_with_path(template(name)), strict=True)
        assert [key.key for (key,) in paths] == list(range(len(leaves)))  # orbax names its arrays by these
        assert outline(fresh) == outline(leaves)
        weight = restore(leaves, template(name))
        assert_values(weight, values)
        assert_values(pickle.loads(pickle.dumps(weight)), values)


def test_the_version_that_is_written_has_stored_leaves_of_every_format():
    for name in FORMATS:
        leaves, _ = stored(marks.VERSION)[name]
        written = jax.tree.leaves(Weight.from_export(restore(leaves, template(name)).export()))
        assert all(map(np.array_equal, written, leaves)), name


@pytest.mark.parametrize("version", [0, 1])
def test_restored_in_jax_and_then_jitted(version):
    (leaves, values), x = stored(version)["mxfp4"], normal(3, 256, dtype=np.float32)
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    abstract = {name: jax.eval_shape(lambda w: w, template(name)) for name in ("mxfp4", "int4")}
    assert error(jax.jit(nybble.linear)(x, restore(leaves, abstract["mxfp4"])), product(x, values)) < 1e-5
    with refused(OTHER_KIND + r" than int4 \(groups of 128, bfloat16 scales\) of shape \(2, 256\)"):
        restore(leaves, abstract["int4"])
    with refused(OTHER_KIND):
        restore(leaves, jax.jit(lambda w: w)(template("int4")))
    with refused(OTHER_KIND):
        jax.jit(lambda x: nybble.linear(x, restore(leaves, abstract["int4"])))(x)


@pytest.mark.parametrize("version", [0, 1])
def test_restored_inside_jit(version):
    (leaves, values), x = stored(version)["mxfp4"], normal(3, 256, dtype=np.float32)
    layer = jax.jit(lambda x, leaves, name: nybble.linear(x, restore(leaves, template(name))), static_argnums=2)
    assert error(layer(x, leaves, "mxfp4"), product(x, values)) < 1e-5
    with pytest.raises(jax.errors.JaxRuntimeError, match=OTHER_KIND):
        layer(x, leaves, "int4").block_until_ready()


def test_leaves_in_the_tree_of_another_format_are_refused_or_right():
    pairs = look_alikes(1)
    assert {("mxfp4", "int4"), ("bf16", "fp16"), ("int4-g32", "Q4_1")} < set(pairs)
    for saved, name in pairs:
        leaves, values = stored(1)[saved]
        if {saved, name} == {"fp8", "fp8-tensor"}:  # one kind of Weight
            assert_values(restore(leaves, template(name)), values)
        else:
            with refused(OTHER_KIND):
                restore(leaves, template(name))


def test_unmarked_leaves_are_known_by_their_scales():
    # These keep like scales in the same bytes, or have none.
    twins = [{"bf16", "fp16"}, {"iq2_s", "iq2_xs"}, {"q4_1", "e2m1_fp16_16"}]
    for saved, name in look_alikes(0):
        (leaves, values), layouts = stored(0)[saved], {layout_of(saved), layout_of(name)}
        if len(layouts) == 1:
            assert_values(restore(leaves, template(name)), values)
        elif layouts not in twins:
            with refused(OTHER_KIND):
                restore(leaves, template(name))


def test_other_groups_and_shapes_are_refused():
    matrix = normal(8, 256)
    leaves = jax.tree.leaves(nybble.quantize(matrix, "int8", group_size=32))
    for other in (matrix, 64), (matrix[:7], 32), (matrix[:, :250], 32):
        with refused(OTHER_KIND):
            restore(leaves, nybble.quantize(other[0], "int8", group_size=other[1]))


def test_leaves_from_a_later_release():
    data, factors = (leaf.copy() for leaf in jax.tree.leaves(template("nvfp4")))
    factors.view(np.uint32)[0, 1] += 1
    with refused(f"have version {marks.VERSION + 1}, but this nybble reads {marks.VERSION}"):
        restore([data, factors], template("nvfp4"))


@pytest.mark.parametrize("format", QUANTIZED)
def test_quantized_and_imported_weights_take_each_others_leaves(format):
    weight = nybble.quantize(hard_matrix(19, 256), format)
    imported = Weight.from_export(weight.export())
    assert_values(restore(jax.tree.leaves(weight), imported), nybble.dequantize(weight))
    assert_values(restore(jax.tree.leaves(imported), weight), nybble.dequantize(weight))


def test_torchs_pytree():
    weights = {name: template(name).to(torch.empty(0)) for name in ("mxfp4", "int4")}
    leaves, values = stored(1)["mxfp4"]
    leaves = [torch.tensor(leaf) for leaf in leaves]
    assert_values(_pytree.tree_unflatten(leaves, _pytree.tree_structure(weights["mxfp4"])), values)
    with refused(OTHER_KIND):
        _pytree.tree_unflatten(leaves, _pytree.tree_structure(weights["int4"]))


def test_leaves_that_are_filled_in_place_are_not_exported():
    weight = jax.tree.map(np.zeros_like, template("int4"))
    for target, leaf in zip(jax.tree.leaves(weight), stored(1)["mxfp4"][0], strict=True):
        target[...] = leaf
    with refused(OTHER_KIND):
        weight.export()


@pytest.mark.parametrize("fill", [jnp.zeros_like, jnp.ones_like, jnp.shape, jnp.sum, np.float32, lambda _: object()])
def test_a_tree_may_hold_anything_else(fill):
    assert jax.tree.map(fill, template("mxfp4")).format == "mxfp4"


def test_calls_do_not_wait_for_their_weights(monkeypatch):
    weight, checks = jax.device_put(template("nvfp4")), []
    monkeypatch.setattr(Weight, "_check", lambda weight, read: checks.append(weight))
    step = jax.jit(lambda w: w)
    for _ in range(3):
        weight = jax.tree.map(lambda leaf: leaf, step(weight))
    assert jax.tree.structure(weight) == jax.tree.structure(template("nvfp4"))
    assert not checks
    jax.tree.map(jnp.copy, weight)
    assert len(checks) == 1


@pytest.mark.parametrize("name", ["nvfp4", "fp8", "gptq-act-order", "Q4_K"])
@pytest.mark.parametrize("stack", [np.stack, jnp.stack], ids=["numpy", "jax"])
def test_stacked_weights_are_pickled(name, stack):
    def stacked(weights):
        return jax.tree.map(lambda *leaves: stack(leaves), *weights)

    weights, values = zip(*(random_weight(name, 9, 256, seed) for seed in range(4)), strict=True)
    experts = [Weight.concat([weight, weight], axis=-3) for weight in weights]
    cases = [
        (stacked(weights), 3, values[3]),
        (stacked([stacked(weights[:2]), stacked(weights[2:])]), (1, 0), values[2]),
        (stacked(experts), 1, np.stack([values[1]] * 2)),
    ]
    for before, index, expected in cases:
        after = pickle.loads(pickle.dumps(before))
        assert jax.tree.structure(after) == jax.tree.structure(before)
        for ours, theirs in zip(*map(jax.tree.leaves, (after, before)), strict=True):
            assert type(ours) is type(theirs)
            np.testing.assert_array_equal(ours, theirs, strict=True)
        assert_values(jax.tree.map(lambda leaf, index=index: leaf[index], after), expected)
