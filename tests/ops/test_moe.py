"""The public functions for mixtures of experts: their options on the host, each framework, and bad input."""

import dataclasses
from dataclasses import replace
from functools import partial
from itertools import product as combinations

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import nybble
from nybble.frameworks.torch import share
from support import experts
from support.errors import refused
from support.experts import F16, F32, SCALE_KINDS, TOLERANCE, given_scales, random_layer, scattered
from support.frameworks import BF16, JAX, TORCH, WRITABLE, error, in_each, normal
from support.kernels import check_rows
from support.weights import E4M3, random_stored

HIDDEN, WIDTH = 144, 48
PACKINGS = [("fp8", "rows"), *combinations(["mxfp8", "nvfp4"], ["rows", "128x4"])]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def put(framework, tree):
    return jax.tree.map(framework.put, tree)


def check_moe(layer, **options):
    layer.checker(**options)(nybble.moe(*layer.arguments, **options))


@pytest.mark.parametrize("limit", [None, 0.7])
@pytest.mark.parametrize(
    ("gate_up", "order"),
    [("fp8-block", "gate_up"), ("gptq-act-order", "up_gate"), ("int4", "interleaved"), (("Q4_K", "IQ1_M"), "gate_up")],
    ids=str,
)
def test_float32_is_not_rounded(gate_up, order, limit):
    layer = random_layer(9, 256, 37, gate_up=gate_up, down="fp8", dtype=F32)
    layer.ids[:2] = [[0, -1], [3, -1]]
    y = nybble.moe(*map(scattered, layer.arguments[:3]), *layer.arguments[3:], order=order, limit=limit)
    assert y.dtype == F32
    check_rows(y, layer.expected(order=order, limit=limit), 1e-6)


def test_eight_rows_of_the_gate_and_of_up_in_turn():
    layer = random_layer(9, HIDDEN, WIDTH, dtype=F32)
    check_rows(nybble.moe(*layer.arguments, order="interleaved_8"), layer.expected(order="interleaved_8"), 1e-6)
    with refused("this order needs a multiple of 16 rows"):
        nybble.moe(*random_layer(9, HIDDEN, 12, down="bf16").arguments, order="interleaved_8")


@in_each(["numpy", "torch", "jax", "dlpack"])
@pytest.mark.parametrize("order", ["gate_up", "interleaved_8"])
def test_float32_arrays_serve_as_weights_on_the_host(framework, order):
    layer, offsets = random_layer(9, HIDDEN, WIDTH, dtype=F32), np.int32([0, 2, 2, 8])
    x, ids, weights, gate_up, down = framework.put_all([*layer.arguments[:3], layer.gate_up_values, layer.down_values])
    y = nybble.moe(x, ids, weights, gate_up, down, order=order)
    check_rows(framework.get(y), layer.expected(order=order), 1e-6)
    options = {"activation": "swiglu", "order": order}
    h = nybble.grouped_linear(x, gate_up, framework.put(offsets), **options)
    assert error(framework.get(h), experts.expected_grouped(layer.x, layer.gate_up_values, offsets, **options)) < 1e-6


def test_arrays_and_weights_in_one_layer():
    layer = random_layer(9, HIDDEN, WIDTH, dtype=F32)
    gate, up = np.split(layer.gate_up_values, 2, axis=1)
    for weights in [((gate, nybble.Weight.from_dense(up)), layer.down), (layer.gate_up, layer.down_values)]:
        check_rows(nybble.moe(*layer.arguments[:3], *weights), layer.expected(), 1e-6)
    with refused("must be a stack of experts"):
        nybble.moe(*layer.arguments[:4], layer.down_values[0])


def test_the_parts_make_the_whole():
    layer = random_layer(9, HIDDEN, WIDTH)
    layer.ids[4, 0] = -1
    offsets, sources, positions = nybble.moe_sort(layer.ids, 3)
    h = nybble.grouped_linear(layer.x, layer.gate_up, offsets, gather=sources, activation="swiglu", limit=2)
    y = nybble.moe_combine(nybble.grouped_linear(h, layer.down, offsets), positions, layer.weights)
    layer.checker(limit=2)(y)
    assert y.tobytes() == nybble.moe(*layer.arguments, limit=2).tobytes()


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    ("format", "kind"), [("mxfp8", "own"), *combinations(["fp8", "nvfp4"], SCALE_KINDS)], ids=lambda value: value
)
def test_input_formats(format, kind, dtype):
    layer = random_layer(30, 77, 37, experts=7, gate_up="bf16", down="bf16", dtype=dtype)
    layer.x[1], layer.x[2, :32] = 0, 0
    options = {"input_format": format, "input_scales": given_scales(format, kind, 7), "limit": 3}
    check_moe(layer, **options)
    layer.x[3, -1] = np.nan
    assert np.isnan(nybble.moe(*layer.arguments, **options).astype(F32)).sum(1).tolist() == [0, 0, 0, 77] + [0] * 26


def test_fp8_experts():
    check_moe(random_layer(30, 400, WIDTH), expert_format="fp8")


@pytest.mark.parametrize("packing", PACKINGS, ids="-".join)
def test_packed_input(packing):
    layer = random_layer(140, HIDDEN, WIDTH)
    check_moe(layer.packed(*packing))
    y = nybble.moe(*layer.tokens(slice(0)).packed(*packing).arguments, input_format=packing[0])
    assert (y.shape, y.dtype) == ((0, HIDDEN), BF16)


@pytest.mark.parametrize("scale", [None, 0, 1e-42, np.inf, np.nan])
def test_a_global_scale_that_is_missing_or_bad_counts_as_one(scale):
    layer = random_layer(9, HIDDEN, WIDTH).packed("nvfp4")
    x = replace(layer.x, global_scale=scale if scale is None else np.float32([scale]))
    check_moe(layer._replace(x=x, x_values=layer.x_values / layer.x.global_scale))


@pytest.mark.parametrize(
    ("format", "codes", "scales"),
    [
        ("fp8", "float8_e4m3fn", "float32"),
        ("mxfp8", "float8_e4m3fn", "float8_e8m0fnu"),
        ("nvfp4", "float4_e2m1fn_x2", "float8_e4m3fn"),
    ],
)
def test_packed_input_in_a_frameworks_own_dtypes(format, codes, scales):
    layer = random_layer(9, HIDDEN, WIDTH).packed(format)
    for convert, module in [(np.asarray, ml_dtypes), (jax.numpy.asarray, ml_dtypes), (share, torch)]:
        x, *others = jax.tree.map(convert, layer.arguments)
        typed = {
            field: getattr(x, field).view(getattr(module, name))
            for field, name in [("codes", codes), ("scales", scales)]
            if hasattr(module, name)
        }
        layer.checker()(np.asarray(nybble.moe(replace(x, **typed), *others, out_dtype="float32")))


def test_the_tensors_of_a_cutlass_moe():
    """As vLLM hands them to FlashInfer. A gscale is the reciprocal of an input's global scale, and an alpha is the
    product of the input's and the weight's."""
    count, rng = 3, np.random.default_rng(0)
    layer = random_layer(9, HIDDEN, WIDTH).packed("nvfp4", "128x4")
    a1, a1_scales, a1_gscale = layer.x.codes, layer.x.scales, np.full(count, 1 / layer.x.global_scale)
    a2_gscale = rng.uniform(200, 600, count).astype(F32)

    def tensors(n, k, gscale):
        stored = [random_stored("nvfp4", n, k, seed) for seed in range(count)]
        codes, scales, scale_2 = (np.stack([s.arguments[name] for s in stored]) for name in stored[0].arguments)
        swizzled = np.stack([experts.tiled(matrix, 0) for matrix in scales]).view(E4M3)
        return codes, swizzled, scale_2 / gscale, np.stack([s.values for s in stored])

    w1, w1_scales, g1_alphas, first = tensors(2 * WIDTH, HIDDEN, a1_gscale)
    w2, w2_scales, g2_alphas, second = tensors(HIDDEN, WIDTH, a2_gscale)

    gate_up = nybble.Weight.from_nvfp4(w1, w1_scales, g1_alphas, scale_layout="128x4")
    down = nybble.Weight.from_nvfp4(w2, w2_scales, g2_alphas * a2_gscale, scale_layout="128x4")
    x = nybble.Activations("nvfp4", a1, a1_scales, scale_layout="128x4")
    options = {"order": "up_gate", "input_scales": (None, 1 / a2_gscale)}
    y = nybble.moe(x, layer.ids, layer.weights, gate_up, down, **options)
    layer._replace(gate_up_values=first, down_values=second).checker(**options)(y)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("options", [{}, {"renormalize": False}, {"bias": normal(40, seed=1)}], ids="".join)
def test_route(scoring, options):
    logits = np.round(3 * normal(30, 40, dtype=F32)).astype(BF16)  # with many ties
    logits[0, :3] = (0, 0, -np.inf) if "bias" in options else (100, 200, -np.inf)
    ids, weights = nybble.route(logits, 9, scoring=scoring, **options)
    expected = experts.expected_route(logits, 9, scoring=scoring, **options)
    np.testing.assert_array_equal(ids, expected[0])
    np.testing.assert_allclose(weights, expected[1], rtol=1e-6, atol=1e-30)
    assert (ids.dtype, weights.dtype) == (np.int32, F32)


def test_route_with_nan_and_with_scores_of_zero():
    ids, weights = nybble.route(np.float32([[np.nan, -np.inf, -500, np.nan]]), 2, scoring="sigmoid")
    assert (ids.tolist(), weights.tolist()) == ([[2, 1]], [[0, 0]])


def test_indices_out_of_range():
    ids = np.array([[2, -1], [2**32, 0], [3, 2], [2 - 2**32, 2]])
    results = [result.tolist() for result in nybble.moe_sort(ids, 3)]
    assert results == [[0, 1, 1, 4], [1, 0, 2, 3, -1, -1, -1, -1], [[1, -1], [-1, 0], [-1, 2], [-1, 3]]]
    weights = np.where((ids >= 0) & (ids < 3), 2, np.nan).astype(F32)
    assert nybble.moe_combine(np.float32([[1], [10], [100]]), ids, weights).tolist() == [[200], [2], [200], [200]]
    x, (w, values), gather = (
        normal(4, 16, dtype=F32),
        experts.random_stack("nvfp4", 3, 8, 16),
        np.int32([1, -1, 4, 3, 0]),
    )
    for offsets in np.int32([[1, 2, 2, 4], [-5, 1, 3, 99]]):
        expected = experts.expected_grouped(x, values, offsets, gather=gather)
        check_rows(nybble.grouped_linear(x, w, offsets, gather=gather), expected, 1e-6)


def test_no_tokens():
    layer = random_layer(0, HIDDEN, WIDTH)
    results = [*nybble.route(layer.x, 2), *block(*block_arguments(layer))]
    assert [len(result) for result in results] == [0] * 5
    assert nybble.moe_sort(layer.ids, 3)[0].tolist() == [0] * 4


def block_arguments(layer):
    return layer.x, layer.gate_up, layer.down, normal(len(layer.x), 3, seed=5)


def block(x, gate_up, down, logits):
    """Every op: a layer whole, the same in parts, and a gate."""
    ids, weights = nybble.route(logits, 2)
    offsets, sources, positions = nybble.moe_sort(ids, 3)
    h = nybble.grouped_linear(x, gate_up, offsets, gather=sources, activation="swiglu", limit=2.0)
    parts = nybble.moe_combine(nybble.grouped_linear(h, down, offsets), positions, weights)
    return nybble.moe(x, ids, weights, gate_up, down, limit=2.0), parts, nybble.sigmoid_gate(x, logits[:, 0])


def check_block(framework, run, tokens, seed=0):
    layer = random_layer(tokens, HIDDEN, WIDTH, seed=seed)
    *_, logits = arguments = block_arguments(layer)
    whole, parts, gated = map(framework.get, run(*put(framework, arguments)))
    ids, weights = experts.expected_route(logits, 2)
    check = layer._replace(ids=ids, weights=weights).checker(limit=2)
    check(whole)
    check(parts)
    check_rows(gated, experts.expected_gate(layer.x, logits[:, 0]), TOLERANCE)


@in_each(["numpy", *TORCH, *JAX, "cupy"])
def test_every_op_in_every_framework(framework):
    check_block(framework, block, 9)


@in_each(JAX)
def test_jit(framework):
    check_block(framework, jax.jit(block), 9)


@in_each(TORCH)
@pytest.mark.parametrize("dynamic", [None, True])
def test_one_compiled_graph_serves_all_numbers_of_tokens(framework, dynamic):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend=counter)
    counts = []
    for tokens in (5, 7, 11, 40):
        check_block(framework, compiled, tokens)
        counts.append(counter.frame_count)
    assert counts[-1] == counts[0 if dynamic else 1]


@in_each([*TORCH, *JAX])
@pytest.mark.parametrize("packing", [("fp8", "rows"), ("nvfp4", "128x4")], ids="-".join)
def test_activations_are_a_pytree(framework, packing):
    layer = random_layer(9, HIDDEN, WIDTH).packed(*packing)
    x, *others = put(framework, layer.arguments)
    is_torch = isinstance(x.codes, torch.Tensor)
    compile = partial(torch.compile, fullgraph=True, backend="aot_eager") if is_torch else jax.jit
    check = layer.checker()
    check(framework.get(compile(nybble.moe)(x, *others)))
    made_inside = compile(
        lambda codes: nybble.moe(nybble.Activations(x.format, codes, *x._arrays[1:], packing[1]), *others)
    )
    check(framework.get(made_inside(x.codes)))

    both = replace(x, codes=framework.put(np.stack([np.zeros_like(layer.x.codes), layer.x.codes])))
    axes = replace(x, codes=0, scales=None, global_scale=None)
    zeros, y = framework.get((torch if is_torch else jax).vmap(lambda x: nybble.moe(x, *others), (axes,))(both))
    check(y)
    assert not zeros.any()


@in_each(WRITABLE)
def test_out(framework):
    layer, offsets = random_layer(9, HIDDEN, WIDTH), np.int32([0, 4, 4, 8])
    stream = {"stream": framework.stream} if hasattr(framework, "stream") else {}
    for op, arguments, expected in [
        (nybble.moe, layer.arguments, layer.expected()),
        (nybble.moe, layer.packed("nvfp4").arguments, layer.packed("nvfp4").expected()),
        (nybble.moe_combine, layer.arguments[:3], experts.expected_combine(*layer.arguments[:3])),
        (
            nybble.grouped_linear,
            (layer.x, layer.gate_up, offsets),
            experts.expected_grouped(layer.x, layer[5], offsets),
        ),
        (nybble.sigmoid_gate, (layer.weights, layer.weights[:, 0]), experts.expected_gate(layer[2], layer[2][:, 0])),
    ]:
        out = framework.poisoned(*expected.shape, dtype=F32)
        assert op(*put(framework, arguments), out=out, **stream) is out
        assert error(framework.get(out), expected) < TOLERANCE


def test_there_is_no_gradient():
    layer = random_layer(3, HIDDEN, WIDTH, dtype=F32)
    x, *others = jax.tree.map(share, layer.arguments)
    with refused("moe has no gradient", TypeError):
        nybble.moe(x.requires_grad_(), *others).sum().backward()
    with refused("route has no gradient", TypeError):
        jax.grad(lambda logits: nybble.route(logits, 2)[1].sum())(layer.x)


def test_activations_are_frozen_and_check_their_strings():
    x = experts.random_packed("fp8", 3, 32)[0]
    with pytest.raises(dataclasses.FrozenInstanceError):
        x.format = "nvfp4"
    for change, message in [
        ({"format": "int4"}, "format is 'int4', but must be 'fp8', 'mxfp8', 'nvfp4', 'int8' or 'q8_1'"),
        ({"scale_layout": "swizzled"}, "scale_layout is 'swizzled'"),
        ({"scale_layout": "128x4"}, "'fp8' has no tiles"),
    ]:
        with refused(message):
            replace(x, **change)


def test_bad_input_to_moe():
    layer, one = random_layer(5, HIDDEN, WIDTH), np.ones(1, F32)
    x, ids, weights, gate_up, down = layer.arguments
    fp8, mxfp8, fp4 = (layer.packed(format).x for format in experts.INPUT_FORMATS)
    good = {"x": x, "topk_ids": ids, "topk_weights": weights, "gate_up": gate_up, "down": down}
    half, matrix = gate_up.slice(1, 0, WIDTH), nybble.quantize(x, "nvfp4")
    for change, message in [
        ({"x": x[None]}, r"x has shape \[1, 5, 144\]"),
        ({"x": x[:, 1:]}, r"x has shape \[5, 143\].*144"),
        ({"topk_ids": ids[1:]}, r"topk_ids has shape \[4, 2\]"),
        ({"topk_ids": ids[:, :0]}, "top_k must be at least 1"),
        ({"topk_weights": weights[:, :1]}, r"topk_weights has shape \[5, 1\]"),
        ({"gate_up": matrix}, "must be a stack of experts"),
        ({"gate_up": gate_up.slice(1, 0, 95)}, "even number of rows"),
        ({"gate_up": [half] * 3}, "gate_up has 3 items"),
        ({"gate_up": (half, gate_up)}, "two alike"),
        ({"gate_up": (half, half), "order": "up_gate"}, r"always \(gate, up\)"),
        ({"down": down.slice(0, 0, 2)}, r"down has shape \[2, 144, 48\]"),
        ({"order": "gate"}, "order is 'gate', but must be 'gate_up', 'up_gate', 'interleaved' or 'interleaved_8'"),
        ({"order": one}, "order is array"),
        *(({"limit": limit}, "limit is .*, but must be above 0") for limit in (0, -1, np.nan, 1e300)),
        ({"input_format": "int4"}, "input_format is 'int4'"),
        ({"expert_format": "nvfp4"}, "expert_format is 'nvfp4'"),
        ({"input_scales": (one, None)}, "needs the input_format 'fp8', 'int8' or 'nvfp4', not None"),
        ({"input_scales": (None, one), "x": mxfp8}, "not 'mxfp8'"),
        ({"input_scales": (None, np.ones(2, F32)), "input_format": "fp8"}, r"input_scales\[1\] has shape \[2\]"),
        ({"input_scales": (one, None), "x": fp4}, "carry their own scales"),
        ({"input_format": "fp8", "x": fp4}, "input_format is 'fp8', but x is 'nvfp4'"),
        ({"x": replace(fp8, global_scale=one)}, "'fp8' takes none"),
        ({"x": replace(fp8, scales=fp8.scales[1:])}, r"x.scales has shape \[4\]"),
        ({"x": replace(fp4, codes=fp8.codes)}, r"x.codes has shape \[5, 144\]"),
        ({"x": replace(fp4, scales=mxfp8.scales)}, r"x.scales has shape \[5, 5\]"),
        ({"x": replace(fp4, scale_layout="128x4")}, "1536 contiguous bytes"),
        ({"x": replace(fp4, global_scale=np.ones(3, F32))}, r"x.global_scale has shape \[3\]"),
        ({"out": np.empty((5, 143), BF16)}, "out has shape"),
        ({"out": x}, "out overlaps an input"),
    ]:
        with refused(f"moe: .*{message}"):
            nybble.moe(**good | change)
    for change, message in [
        ({"x": x.tolist()}, "x: got a list"),
        ({"x": x.astype(float)}, "x is float64"),
        ({"x": replace(fp4, codes=None)}, "x.codes: got a NoneType"),
        ({"x": replace(fp4, global_scale=1.0)}, "x.global_scale: got a float"),
        ({"x": replace(mxfp8, scales=mxfp8.scales.view(E4M3))}, "x.scales is float8_e4m3fn"),
        ({"topk_ids": ids.astype(np.int16)}, "topk_ids is int16"),
        ({"topk_ids": torch.tensor(ids)}, "another input is of torch"),
        ({"topk_weights": ids}, "topk_weights is int32"),
        ({"gate_up": layer.gate_up_values.astype(F16)}, "gate_up is a ndarray, but must be a Weight"),
        ({"down": [down]}, "down is a list"),
        ({"limit": "10"}, "limit is '10'"),
        ({"input_scales": one, "input_format": "fp8"}, "must be a pair"),
        ({"input_scales": (0.5, None), "input_format": "fp8"}, r"input_scales\[0\]: got a float"),
        ({"input_scales": (one.astype(F16), None), "input_format": "fp8"}, r"input_scales\[0\] is float16"),
        ({"out_dtype": "int8"}, "out_dtype is 'int8'"),
    ]:
        with refused(f"moe: .*{message}", TypeError):
            nybble.moe(**good | change)


def test_bad_input_to_the_parts():
    x, ids, weights, w, _ = random_layer(5, HIDDEN, WIDTH).arguments
    offsets, logits = np.int32([0, 1, 2, 5]), x[:, :4]
    route, sort, grouped = nybble.route, nybble.moe_sort, partial(nybble.grouped_linear, x)
    for call, message, kind in [
        (partial(route, logits, 0), "top_k is 0", ValueError),
        (partial(route, logits, 5), "from 1 to 4", ValueError),
        (partial(route, x, 145), "from 1 to 144", ValueError),
        (partial(route, logits, 2.0), "top_k is 2.0", TypeError),
        (partial(route, logits[0], 2), r"logits has shape \[4\]", ValueError),
        (partial(route, ids, 2), "logits is int32", TypeError),
        (partial(route, logits, 2, scoring="tanh"), "scoring is 'tanh'", ValueError),
        (partial(route, logits, 2, renormalize=1), "renormalize is 1", TypeError),
        (partial(route, logits, 2, bias=x[0]), r"bias has shape \[144\]", ValueError),
        (partial(sort, ids, 0), "experts is 0", ValueError),
        (partial(sort, ids, 2**70), "experts is", ValueError),
        (partial(sort, ids[0], 3), r"topk_ids has shape \[2\]", ValueError),
        (partial(sort, weights, 3), "topk_ids is float32", TypeError),
        (partial(grouped, w, offsets[1:]), r"offsets has shape \[3\]", ValueError),
        (partial(grouped, w, offsets.astype(np.int64)), "offsets is int64", TypeError),
        (partial(grouped, w, offsets.tolist()), "offsets: got a list", TypeError),
        (partial(grouped, w, offsets, gather=ids), r"gather has shape \[5, 2\]", ValueError),
        (partial(grouped, w, offsets, activation="gelu"), "activation is 'gelu'", ValueError),
        (partial(grouped, w, offsets, limit=7), "must be 'swiglu'", ValueError),
        (partial(grouped, w, offsets, order="up_gate"), "must be 'swiglu'", ValueError),
        (partial(grouped, (w, w), offsets), "must be 'swiglu'", ValueError),
        (partial(nybble.moe_combine, x, ids, weights[1:]), r"topk_weights has shape \[4, 2\]", ValueError),
        (partial(nybble.moe_combine, x, weights, weights), "positions is float32", TypeError),
        (partial(nybble.sigmoid_gate, x, x), r"x has shape \[5, 144\]", ValueError),
        (partial(nybble.sigmoid_gate, x, x, x), r"w has shape \[5, 144\]", ValueError),
        (partial(nybble.sigmoid_gate, x, x[:, 0], addend=x[:4]), r"addend has shape \[4, 144\]", ValueError),
        (partial(nybble.sigmoid_gate, x, x, w), "w: got a Weight", TypeError),
    ]:
        with refused(message, kind):
            call()
