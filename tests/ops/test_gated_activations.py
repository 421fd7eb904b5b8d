"""GeGLU, gpt-oss's experts, grouped routing and sandwich norms: the reference, and the kernels of each tier."""

import numpy as np
import pytest
import torch

import nybble
from nybble.ops import activations, norms, routing
from nybble.ops.linear import arguments
from nybble.ops.moe import moe_arguments
from support import rows
from support.errors import refused
from support.experts import F16, F32, TOLERANCE, expected_route, expected_swiglu, random_layer, scattered
from support.frameworks import BF16, error, normal, product
from support.kernels import HOST, both_dtypes, check_rounded_once, check_rows, run_kernels
from support.rows import run_on, varied
from support.weights import random_weight

each_path = pytest.mark.parametrize("path", [1, 2], ids=["direct", "sorted"])


@both_dtypes
@pytest.mark.parametrize("order", activations.ORDERS)
@pytest.mark.parametrize("width", [5, 64, 2100])
def test_geglu(anywhere, order, width, dtype):
    x = varied(3, 2 * width, dtype=dtype)
    y = run_on(anywhere, activations, nybble.geglu, x, order=order, gap=3)
    check_rounded_once(y, expected_swiglu(x.astype(float), order, activation="geglu"), slack=1e-9)


def test_geglu_of_two_arrays_and_extreme_gates(anywhere):
    gate = np.float32([[-1e30, -40, -5, -0.0, 1e-3, 5, 40, 1e30]]).astype(BF16)
    y = run_on(anywhere, activations, nybble.geglu, gate, scattered(np.full(gate.shape, 0.5, F32)))
    check_rounded_once(y, expected_swiglu(np.hstack([gate, [[0.5] * 8]]).astype(float), activation="geglu"), 1e-9)


@pytest.mark.parametrize(
    ("parts", "order"),
    [([48], "gate_up"), ([48], "interleaved_8"), ([22], "gate_up"), ([13, 13], "gate_up")],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 70])
def test_linear_with_geglu(anywhere, parts, order, tokens):
    weights, values = zip(*map(random_weight, ["nvfp4", "bf16"], parts, [128, 128]), strict=True)
    x, bias = normal(tokens, 128), normal(sum(parts), dtype=F32, seed=1)
    (y,) = run_kernels(anywhere, "linear", *arguments(x, list(weights), bias, "geglu", None, 2, order), gap=2)
    check_rows(y, expected_swiglu(product(x, np.concatenate(values)) + bias, order, activation="geglu"), TOLERANCE)


@pytest.mark.parametrize(
    ("parts", "order"), [([48], "gate_up"), ([48], "interleaved_8"), ([13, 13], "gate_up")], ids=str
)
def test_linear_with_a_limit(anywhere, parts, order):
    weights, values = zip(*map(random_weight, ["nvfp4", "bf16"], parts, [128, 128]), strict=True)
    x = normal(5, 128)
    (y,) = run_kernels(anywhere, "linear", *arguments(x, list(weights), None, "swiglu", None, 2, order, 0.5))
    check_rows(y, expected_swiglu(product(x, np.concatenate(values)), order, 0.5), TOLERANCE)


def test_the_gradient_stops_at_the_limit():
    (w, values), x = random_weight("nvfp4", 32, 64), normal(3, 64, dtype=F32)
    ours, theirs = (torch.tensor(x, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float64))
    nybble.linear(ours, w.to(ours), activation="swiglu", limit=0.5).square().sum().backward()
    gate, up = (theirs @ torch.tensor(values, dtype=torch.float64).T).chunk(2, -1)
    (torch.nn.functional.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)).square().sum().backward()
    assert error(ours.grad.numpy(), theirs.grad.numpy()) < 1e-5


def test_the_gradient_of_geglu():
    (w, values), x = random_weight("nvfp4", 32, 64), normal(3, 64, dtype=F32)
    ours, theirs = (torch.tensor(x, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float64))
    nybble.linear(ours, w.to(ours), activation="geglu").square().sum().backward()
    gate, up = (theirs @ torch.tensor(values, dtype=torch.float64).T).chunk(2, -1)
    (torch.nn.functional.gelu(gate, approximate="tanh") * up).square().sum().backward()
    assert error(ours.grad.numpy(), theirs.grad.numpy()) < 1e-5


def check_moe(device, layer, path=0, chunk=0, **options):
    layer = layer if device is HOST else layer.on(device)
    (y,) = run_kernels(device, "moe", *moe_arguments(*layer.arguments, path=path, chunk=chunk, **options), gap=3)
    check_rows(y, layer.expected(**options), TOLERANCE)


@pytest.mark.parametrize(("format", "scales"), [("int8", None), ("int8", [0.5, 0.02]), ("q8_1", None)], ids=str)
def test_moe_with_integer_input(anywhere, format, scales):
    """Outliers that the weights ignore make the rounding of the other columns coarse enough to see."""
    layer = random_layer(5, 128, 40, experts=2, gate_up="bf16", down="bf16", dtype=np.float16)
    values = layer.gate_up_values * (np.arange(128) % 32 > 0)
    layer = layer._replace(gate_up=nybble.Weight.from_dense(values.astype(BF16)), gate_up_values=values)
    layer.x[:, ::32] = 50
    options = {"input_format": format, "input_scales": scales and tuple(np.float32(scales)[:, None])}
    assert error(layer.expected(), layer.expected(**options)) > 10 * TOLERANCE
    check_moe(anywhere, layer, **options)
    packed = layer.packed(format)
    (y,) = run_kernels(anywhere, "moe", *moe_arguments(*packed.arguments), casts=False)
    check_rows(y, packed.expected(), 3 * TOLERANCE)  # a 16-bit error in h can move it by a whole level
    layer.x[1, 77] = np.nan
    (y,) = run_kernels(anywhere, "moe", *moe_arguments(*layer.arguments, **options))
    assert np.isnan(y).all(axis=1).tolist() == [False, True, False, False, False]


def biases_for(layer, gate=np.s_[::2], up=np.s_[1::2]):
    experts, hidden, width = layer.down_values.shape
    both = normal(experts, 2 * width, dtype=F32, seed=5)
    return both[:, gate], both[:, up], normal(experts, hidden, seed=6)


@each_path
@pytest.mark.parametrize("order", [*activations.ORDERS, "interleaved_8"])
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "swiglu_oai"])
def test_experts_with_biases(anywhere, path, order, activation):
    layer = random_layer(5, 64, 48)
    layer.ids[1, 0], layer.ids[3, 1] = -1, 3
    check_moe(anywhere, layer, path, order=order, activation=activation, limit=1.5, biases=biases_for(layer))


@pytest.mark.parametrize("parts", [np.s_[:48, 48:], np.s_[1::2, ::2]], ids=["halves", "up-first"])
def test_other_cuts_of_one_matrix_of_biases(anywhere, parts):
    layer = random_layer(5, 64, 48)
    check_moe(anywhere, layer, 1, biases=biases_for(layer, *parts))


@each_path
def test_a_pair_of_odd_width_in_several_passes(anywhere, path):
    layer = random_layer(7, 64, 21, gate_up=("nvfp4", "bf16"), down="bf16")
    check_moe(anywhere, layer, path, 3, activation="geglu")
    check_moe(anywhere, layer, path, 3, biases=biases_for(layer), addend=scattered(normal(7, 64, dtype=F32, seed=7)))


@each_path
def test_an_addend(anywhere, path):
    check_moe(anywhere, random_layer(3, 1056, 16), path, addend=normal(3, 1056, seed=7))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "top_k"), [(12, 1, 1, 3), (12, 4, 2, 6), (256, 8, 4, 8), (640, 32, 3, 20)]
)
def test_grouped_routing(anywhere, scoring, has_bias, experts, groups, top_groups, top_k):
    logits, (bias, scales) = normal(9, experts, dtype=F32), normal(2, experts, dtype=F32, seed=1)
    options = {"scoring": scoring, "scales": scales, "groups": groups, "top_groups": top_groups}
    options["bias"] = bias / (10 if scoring == "sigmoid" else experts) if has_bias else None
    ids, weights = run_on(anywhere, routing, nybble.route, logits, top_k, **options)
    expected = expected_route(logits, top_k, **options)
    np.testing.assert_array_equal(ids, expected[0])
    np.testing.assert_allclose(weights, expected[1], rtol=1e-5)


def test_equal_groups_go_to_the_lower_and_nan_ranks_lowest(anywhere):
    logits = np.float32([[1, 1, 1, 1, 1, 1], [np.nan, 9, 0, 0, 0, 1], [np.nan] * 6])
    ids, _ = run_on(anywhere, routing, nybble.route, logits, 2, scoring="sigmoid", groups=3)
    assert ids.tolist() == [[0, 1], [5, 4], [0, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"groups": 5}, "groups is 5"), ({"groups": 12}, "two or more"), ({"groups": 6}, "hold 3 experts")],
)
def test_bad_groups_are_refused(options, message):
    with refused(message):
        nybble.route(normal(2, 12), 3, **options)


@pytest.mark.parametrize("shape", [(1, 7), (9, 72), (2, 3, 1152), (2, 9000)], ids=str)
@pytest.mark.parametrize("absent", [(), ("weight", "scale"), ("post_weight",), ("x", "post_weight", "weight")], ids=str)
def test_sandwich_norm(anywhere, shape, absent):
    weights = {"post_weight": normal(shape[-1], seed=2), "weight": normal(shape[-1], dtype=F32, seed=3)}
    inputs = {"x": varied(*shape, dtype=BF16), "scale": np.float16([0.3]), **weights} | dict.fromkeys(absent)
    inputs |= {"residual": normal(*shape, dtype=F32, seed=1), "eps": 0.01, "offset": 1.0}
    results = run_on(anywhere, norms, nybble.sandwich_norm, **inputs, out_dtype=F16, gap=1)
    assert [result.dtype for result in results] == [F16, F32]
    for result, expected in zip(results, rows.expected_sandwich(**inputs), strict=True):
        check_rounded_once(result, expected, slack=1e-5)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_soft_cap(anywhere, dtype):
    x = 30 * varied(3, 2500, dtype=F32)
    x[0, :3] = np.inf, -np.inf, 0
    y = run_on(anywhere, activations, nybble.soft_cap, x := x.astype(dtype), 30.0, gap=1)
    check_rounded_once(y, 30 * np.tanh(x.astype(float) / 30), slack=30e-6)
