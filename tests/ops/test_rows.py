"""`rms_norm`, `swiglu` and `quantize_activations` on the host. The kernels' tests run here on the references."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm, Qwen3_5RMSNormGated

import nybble
from ops.test_rows_kernels import *  # noqa: F403
from support import rows
from support.errors import refused
from support.experts import F16, F32, random_layer
from support.frameworks import ALL, BF16, JAX, WRITABLE, error, in_each, normal
from support.kernels import HOST, check_rounded_once
from support.rows import QUANTIZINGS, check_refusals
from support.weights import E4M3


@pytest.fixture
def tier():
    return HOST


@torch.no_grad()
def test_norms_are_those_of_qwen3_5():
    x, gate, weight = normal(5, 4, 24, dtype=F32), normal(5, 4, 24, dtype=F32, seed=1), normal(24, dtype=F32, seed=2)
    plain, gated = Qwen3_5RMSNorm(24, 0.1), Qwen3_5RMSNormGated(24)
    plain.weight[:] = gated.weight[:] = torch.tensor(weight)
    assert error(nybble.rms_norm(x, weight, eps=0.1, offset=1), plain(torch.tensor(x))) < 1e-6
    assert error(nybble.rms_norm(x, weight, gate=gate), gated(torch.tensor(x), torch.tensor(gate))) < 1e-6


def test_the_clamp_is_that_of_deepseek_v4():
    x = 8 * normal(7, 96, dtype=F32)
    expected = DeepseekV4Experts._apply_gate(SimpleNamespace(limit=10.0, act_fn=F.silu), torch.tensor(x))
    assert error(nybble.swiglu(x, limit=10), expected) < 1e-6 < 0.1 < error(nybble.swiglu(x), expected)


def test_codes_are_those_of_torch_and_gguf():
    from gguf import GGMLQuantizationType, quants

    x, scale = rows.varied(9, 256, dtype=F32), np.float32([2**-5])
    codes = nybble.quantize_activations(x, "fp8", scale=scale).codes
    np.testing.assert_array_equal(
        codes, (torch.tensor(x) * 32).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    )
    # Q8_0 is Q8_1 without the sums.
    blocks = nybble.quantize_activations(x, "q8_1").codes.reshape(9, 8, 36)
    np.testing.assert_array_equal(
        np.delete(blocks, [2, 3], 2).reshape(9, -1), quants.quantize(x, GGMLQuantizationType.Q8_0)
    )


@pytest.mark.parametrize("name", ["fp8-static", "fp8-rows", "mxfp8", "mxfp8-tiles", "nvfp4", "nvfp4-static-tiles"])
def test_moe_takes_what_it_would_round_itself(name):
    layer, options = random_layer(9, 144, 48), QUANTIZINGS[name]
    scales = {"input_scales": (options["scale"], None)} if "scale" in options else {}
    expected = nybble.moe(*layer.arguments, input_format=options["format"], **scales)
    assert (
        nybble.moe(nybble.quantize_activations(layer.x, **options), *layer.arguments[1:]).tobytes()
        == expected.tobytes()
    )


def test_moe_refuses_the_other_kinds():
    x, *others = random_layer(9, 160, 48).arguments
    for name, message in [
        ("int8-64", r"x.scales has shape \[9, 3\]"),
        ("fp8-128", r"x.scales has shape \[9, 2\]"),
        ("fp8-64-capped-columns", "x.scale_layout is 'columns', but must be 'rows' or '128x4'"),
        ("fp8-128-exponents", "x.scale_layout is 'exponents'"),
    ]:
        with refused(f"moe: {message}"):
            nybble.moe(nybble.quantize_activations(x, **QUANTIZINGS[name]), *others)


def block(x, weight, residual):
    y, residual = nybble.rms_norm(x, weight, residual=residual)
    return y, residual, nybble.swiglu(y, limit=2.0), nybble.swiglu(y, limit=2.0, format="fp8", group_size=16)


def check_block(framework, function, tokens=5):
    x, weight, residual = normal(tokens, 96), normal(96, seed=1), normal(tokens, 96, dtype=F32, seed=2)
    y, total, h, packed = jax.tree.map(framework.get, function(*framework.put_all([x, weight, residual])))
    np.testing.assert_array_equal(total, rows.expected_sum(x, residual))
    check_rounded_once(y, rows.expected_norm(total, weight))
    check_rounded_once(h, rows.expected_swiglu(y, limit=2), slack=1e-11)
    rows.check_quantized(packed, h, "fp8", group_size=16)


@in_each([name for name in ALL if name not in ("dlpack", "cuda-python")])
def test_in_each_framework(framework):
    check_block(framework, block)


@in_each([name for name in ALL if name not in ("dlpack", "cuda-python")])
def test_signed_codes_cross_every_framework(framework):
    x = np.arange(-127, 128).astype(BF16)[None]
    codes = framework.get(nybble.quantize_activations(framework.put(x), "int8").codes)
    np.testing.assert_array_equal(codes, x.astype(np.int8), strict=True)


@in_each(JAX)
def test_under_jit(framework):
    check_block(framework, jax.jit(block, donate_argnums=2))


@in_each(["torch"])
def test_under_torch_compile(framework):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for tokens in (5, 7, 9):
            check_block(framework, compiled, tokens)


@pytest.mark.parametrize("name", ["fp8-128-exponents", "nvfp4", "mxfp8-tiles"])
def test_one_compiled_quantizer_serves_any_number_of_tokens(name):
    torch.compiler.reset()
    options = QUANTIZINGS[name]
    compiled = torch.compile(lambda x: nybble.quantize_activations(x, **options), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for tokens in (5, 7, 131):
            x = normal(tokens, 160, dtype=F16)
            rows.check_quantized(jax.tree.map(np.asarray, compiled(torch.tensor(x))), x, **options)


@in_each([name for name in WRITABLE if name != "cuda-python"])
def test_out_and_the_residual_are_written_in_place(framework):
    x, start = normal(3, 16), normal(3, 16, seed=1)
    residual, out, half = framework.put(start), framework.poisoned(3, 16), framework.poisoned(3, 8)
    y, total = nybble.rms_norm(framework.put(x), residual=residual, out=out)
    assert y is out
    assert total is residual
    assert nybble.swiglu(framework.put(x), out=half) is half
    check_rounded_once(framework.get(out), rows.expected_norm(rows.expected_sum(x, start)))
    check_rounded_once(framework.get(half), rows.expected_swiglu(x))


def test_bad_norms():
    x = normal(3, 16)
    values = [
        ({"x": x[0, 0, ...]}, "x is a single number"),
        ({"weight": x[0, 1:]}, r"weight has shape \[15\]"),
        ({"gate": x[1:]}, r"gate has shape \[2, 16\]"),
        ({"residual": normal(3, 8)}, r"residual has shape \[3, 8\]"),
        ({"residual": normal(3, 32)[:, ::2]}, "residual"),
        ({"residual": x}, "overlaps"),
        ({"out": normal(3, 8)}, "out has shape"),
        ({"gate_activation": "gelu"}, "gate_activation is 'gelu', but must be 'silu' or 'sigmoid'"),
        ({"offset": 1, "weight": None}, "offset is 1, but there is no weight"),
        ({"offset": np.nan}, "offset is nan"),
        *(({"eps": eps}, "eps is .*, but must be from 0") for eps in (-1, np.nan, 1e300)),
    ]
    types = [
        ({"x": x.tolist()}, "x: got a list"),
        ({"x": x.astype(float)}, "x is float64"),
        ({"weight": np.ones(16, np.int32)}, "weight is int32"),
        ({"weight": torch.ones(16)}, "another input is of torch"),
        ({"residual": 0}, "residual: got a int"),
        ({"eps": None}, "eps is None"),
    ]
    check_refusals(nybble.rms_norm, {"x": x, "weight": normal(16)}, values, types)


def test_bad_swiglus():
    x, counts = normal(2, 3, 16), np.int32([1, 2])
    values = [
        ({"x": x[..., 1:]}, "even"),
        ({"up": x[..., :8]}, r"up has shape \[2, 3, 8\]"),
        ({"up": x, "order": "up_gate"}, "with up, x is the gate alone"),
        ({"order": "gate"}, "order is 'gate'"),
        ({"limit": 0}, "limit is 0, but must be above 0"),
        ({"row_weights": normal(6)}, r"row_weights has shape \[6\]"),
        ({"counts": counts[:1]}, r"counts has shape \[1\]"),
        ({"x": x[0, :2], "counts": counts}, "x has shape"),
        ({"group_size": 8}, "group_size is given, but needs a format"),
        ({"scale_layout": "128x4"}, "scale_layout is given, but needs a format"),
        ({"format": "fp8", "out": normal(2, 3, 8)}, "leave out out="),
        ({"format": "fp4"}, "swiglu: format is 'fp4'"),
    ]
    types = [
        ({"up": x.astype(float)}, "up is float64"),
        ({"counts": counts.astype(F32)}, "counts is float32"),
        ({"counts": [1, 2]}, "counts: got a list"),
        ({"limit": "10"}, "limit is '10'"),
    ]
    check_refusals(nybble.swiglu, {"x": x}, values, types)


def test_bad_quantizings():
    x, one = normal(3, 64), np.ones(1, F32)
    values = [
        ({"format": None}, "format is None, but must be 'fp8', 'mxfp8', 'nvfp4', 'int8' or 'q8_1'"),
        ({"format": "q8_1", "x": x[:, :40]}, "32"),
        ({"format": "nvfp4", "x": x[:, 1:]}, "even|multiple of 2"),
        ({"group_size": 96}, "group_size is 96, but must be a power of two"),
        ({"group_size": 512}, "group_size is 512, but must be from 8 to 256"),
        ({"group_size": 32, "format": "mxfp8"}, "group_size is given, but is only for 'fp8' and 'int8'"),
        ({"power_of_two": True, "scale": one}, "power_of_two is given, but is only .* without a scale"),
        ({"scale_limit": -1}, "scale_limit is -1"),
        ({"scale": one, "format": "mxfp8"}, "'mxfp8' takes none"),
        ({"scale": np.ones(3, F32)}, r"scale has shape \[3\]"),
        ({"scale_layout": "128x4"}, "'fp8' has no tiles"),
        ({"scale_layout": "columns"}, "needs a group_size"),
        ({"scale_layout": "exponents", "format": "nvfp4"}, "'nvfp4' has no exponents"),
        ({"scale_layout": "columns", "group_size": 32, "x": x[0]}, "needs a matrix"),
        ({"x": x[:, :0]}, "x has no columns"),
    ]
    types = [
        ({"x": x.astype(E4M3)}, "x is float8"),
        ({"scale": 0.5}, "scale: got a float"),
        ({"scale": one.astype(BF16)}, "scale is bfloat16"),
        ({"group_size": 32.0}, "group_size is 32.0"),
        ({"power_of_two": 1}, "power_of_two is 1"),
    ]
    check_refusals(nybble.quantize_activations, {"x": x, "format": "fp8"}, values, types)
    with refused("Activations: scale_layout is 'columns', but 'q8_1' has no columns"):
        replace(nybble.quantize_activations(x, "q8_1"), scale_layout="columns")
