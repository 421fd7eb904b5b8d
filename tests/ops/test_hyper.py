"""`hyper_mix` and `mhc` against transformers, and as their callers meet them in every framework."""

from importlib import import_module
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import nybble
from support.errors import refused
from support.frameworks import ALL, BF16, GPU, JAX, TORCH, WRITABLE, NumPy, error, in_each, normal
from support.hyper import HyperMix, Mhc
from support.pools import F16, F32
from support.weights import random_weight

each_op = pytest.mark.parametrize("Layer", [HyperMix, Mhc])
FUNCTIONS = {HyperMix: nybble.hyper_mix, Mhc: nybble.mhc}


def placed(framework, layer):
    def put(x):
        if isinstance(x, tuple):
            return tuple(map(put, x))
        return framework.weight(x) if isinstance(x, nybble.Weight) else framework.put(x) if hasattr(x, "shape") else x

    return put(tuple(layer.arguments)), {name: put(x) for name, x in layer.options.items()}


def fetched(framework, results):
    return [None if result is None else framework.get(result) for result in results]


def check(framework, layer, function=None):
    arguments, options = placed(framework, layer)
    results = (function or FUNCTIONS[type(layer)])(*arguments, **options)
    layer.check(fetched(framework, results))
    assert framework.get(arguments[0]).tobytes() == layer.arrays[0].tobytes()
    return arguments, results


def module_of(model, name, **config):
    classes = import_module(f"transformers.models.{model}.modeling_{model}")
    return getattr(classes, name)(SimpleNamespace(hc_mult=4, hc_count=4, hidden_size=32, **config)).requires_grad_(
        False
    )


def through_a_decoder_layer(model, name, streams, **parts):
    """The layer's own `forward`, with a sine for its first block and a cosine for its second."""
    cls = getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)
    layer = cls.__new__(cls)
    torch.nn.Module.__init__(layer)
    layer.layer_type = layer.block_type = "linear_attention"
    layer.linear_attn = layer.self_attn = lambda hidden_states, **_: hidden_states.sin()
    vars(layer).update(mlp=torch.cos, ple=None, **parts)
    return layer(streams[None], None)


def test_hyper_mix_equals_a_decoder_layer_of_transformers_and_its_last_mixer():
    layers = [
        HyperMix(5, dtype=F32, formats=formats, inject=inject, block=False)
        for formats, inject in [(["fp32"] * 3, "rows"), (["fp8"] * 3, "pair"), (["nvfp4"] * 3, None)]
    ]
    modules = [module_of("qwen4_exp", "Qwen4ExpTextGatedResidual", hc_lowrank=16, rms_norm_eps=0.1) for _ in layers]
    modules[2].block_inject_weight = None
    for layer, module in zip(layers, modules, strict=True):
        down = np.concatenate(layer.values[:-1])
        for parameter, values in zip(
            module.parameters(), [layer.arrays[1], down[:16], layer.values[-1], down[16:]], strict=False
        ):
            parameter[:] = torch.from_numpy(values)
    residual = layers[0].arrays[0]
    parts = {"attn_hyper_connection": modules[0], "mlp_hyper_connection": modules[1]}
    expected = through_a_decoder_layer(
        "qwen4_exp", "Qwen4ExpTextDecoderLayer", torch.tensor(residual).flatten(1), **parts
    )

    y = logits = None
    for layer, block in zip(layers, [np.sin, np.cos, np.asarray], strict=True):
        x, logits, residual = nybble.hyper_mix(residual, *layer.arguments[1:], y=y, logits=logits, eps=0.1)
        y = block(x)
    assert logits is None
    assert error(residual.reshape(expected.shape), expected) < 1e-5
    assert error(x, modules[2](expected)[0]) < 1e-5


def connection_of(model, name, layer, iterations):
    module = module_of(model, name, hc_sinkhorn_iters=iterations, hc_eps=0.01, rms_norm_eps=0.2)
    module.fn[:], module.base[:], module.scale[:] = map(torch.from_numpy, layer.arrays[1:4])
    return module, lambda x: torch.rms_norm(x, [32], torch.from_numpy(layer.arrays[4]), 0.3)


@pytest.mark.parametrize("iterations", [1, 2, 20])
def test_mhc_equals_deepseek_of_transformers(iterations):
    layer = Mhc(5, dtype=F32, block=False, iterations=iterations, sinkhorn_eps=0.01, rms_eps=0.2, norm_eps=0.3)
    module, norm = connection_of("deepseek_v4", "DeepseekV4HyperConnection", layer, iterations)
    post, comb, mixed = module(torch.from_numpy(layer.arrays[0])[None])
    for result, expected in zip(check(NumPy(), layer)[1], [norm(mixed), post, comb], strict=False):
        assert error(result, expected[0]) < 1e-5


def test_mhc_equals_a_decoder_layer_of_transformers():
    layer = Mhc(5, dtype=F32)
    module, norm = connection_of("glm5_next", "Glm5NextTextHyperConnection", layer, 20)
    parts = {"attn_hc": module, "ffn_hc": module, "input_layernorm": norm, "post_attention_layernorm": norm}
    residual, *parameters = layer.arrays
    expected, _ = through_a_decoder_layer("glm5_next", "Glm5NextTextDecoderLayer", torch.tensor(residual), **parts)

    y = post = comb = None
    for block in [np.sin, np.cos, np.asarray]:
        options = {"y": y, "post": post, "comb": comb, "sinkhorn_eps": 0.01, "rms_eps": 0.2, "norm_eps": 0.3}
        x, post, comb, residual = nybble.mhc(residual, *parameters, **options)
        y = block(x)
    assert error(residual, expected[0]) < 1e-5


@each_op
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_the_reference_rounds_where_the_oracle_does(Layer, dtype):
    layer = Layer(9, 3, 40, dtype=dtype)
    results, expected = check(NumPy(), layer)[1], layer.expected()
    for i in (0, -1):
        assert (results[i] == expected[i].astype(dtype)).mean() > 0.98


def test_one_norm_serves_all_streams_and_mhc_scales_post():
    layer = HyperMix(3)
    layer.arrays[1] = layer.arrays[1][:32]
    check(NumPy(), layer)
    check(NumPy(), Mhc(3, post_scale=0.5))


@in_each(ALL)
@each_op
def test_frameworks(framework, Layer):
    check(framework, Layer(3, dtype=F16))
    check(framework, Layer(0))
    arguments, results = check(framework, Layer(3, block=False))
    assert results[-1] is arguments[0]


@in_each(ALL)
def test_no_injection_rows_give_no_logits(framework):
    assert check(framework, HyperMix(3, inject=None))[1][1] is None


@in_each(WRITABLE)
@each_op
def test_out(framework, Layer):
    layer, out = Layer(3), framework.poisoned(3, 32)
    arguments, options = placed(framework, layer)
    if "CudaPython" in type(framework).__name__:
        options["stream"] = framework.stream
    results = FUNCTIONS[Layer](*arguments, **options, out=out)
    assert results[0] is out
    layer.check(fetched(framework, results))


def bare(Layer, tokens):
    """Its native op has outputs without elements."""
    return Layer(tokens, block=False, **({"inject": None} if Layer is HyperMix else {}))


@in_each(TORCH)
@each_op
@pytest.mark.parametrize("make", [bare, lambda Layer, tokens: Layer(tokens)], ids=["bare", "full"])
def test_one_compiled_graph_serves_all_numbers_of_tokens(framework, Layer, make):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(FUNCTIONS[Layer], fullgraph=True, backend=counter)
    for tokens in (3, 7):
        layer = make(Layer, tokens)
        arguments, options = placed(framework, layer)
        for x in (arguments[0], *options.values()):
            torch._dynamo.mark_dynamic(x, 0)
        layer.check(fetched(framework, compiled(*arguments, **options)))
    assert counter.frame_count == 1


@in_each([*TORCH, *JAX])
@each_op
def test_vmap_and_jit(framework, Layer):
    layer = bare(Layer, 6)
    (residual, *parameters), _ = placed(framework, layer)

    def first(residual):
        return FUNCTIONS[Layer](residual, *parameters)[0]

    mapped = torch.vmap(first) if isinstance(residual, torch.Tensor) else jax.jit(jax.vmap(first))
    assert error(framework.get(mapped(residual.reshape(2, 3, 4, 32))).reshape(6, 32), layer.expected()[0]) < 5e-3


def weight(n, k):
    return random_weight("bf16", n, k)[0]


@pytest.mark.parametrize(
    ("Layer", "changes", "kind", "message"),
    [
        (HyperMix, {0: normal(3, 128)}, ValueError, "residual has shape"),
        (HyperMix, {0: normal(3, 16, 8)}, ValueError, "residual has shape"),
        (HyperMix, {0: np.ones((3, 4, 32), np.int32)}, TypeError, "residual is int32"),
        (HyperMix, {1: normal(64)}, ValueError, "norm_weight has shape"),
        (HyperMix, {1: None}, TypeError, "norm_weight: got a NoneType"),
        (HyperMix, {2: normal(20, 128)}, TypeError, "down is a ndarray, but must be a Weight"),
        (HyperMix, {2: [weight(16, 128)]}, ValueError, "down has 1 items"),
        (HyperMix, {2: weight(19, 128)}, ValueError, "down has shape"),
        (HyperMix, {2: weight(20, 64)}, ValueError, "down has shape"),
        (HyperMix, {2: (weight(16, 128), weight(3, 128))}, ValueError, "inject has shape"),
        (HyperMix, {2: (weight(20, 128), weight(4, 128))}, ValueError, "down has shape"),
        (HyperMix, {2: nybble.Weight.from_dense(normal(2, 20, 128))}, ValueError, "down has shape"),
        (HyperMix, {3: weight(64, 16)}, ValueError, "up has shape"),
        (HyperMix, {"y": normal(3, 31)}, ValueError, "y has shape"),
        (HyperMix, {"y": None}, ValueError, "y is None, but y and logits must be given together"),
        (HyperMix, {"logits": normal(3, 5)}, ValueError, "logits has shape"),
        (HyperMix, {"eps": -1}, ValueError, "eps is -1"),
        (Mhc, {0: normal(3, 9, 32)}, ValueError, "residual has shape"),
        (Mhc, {1: normal(128, 24)}, ValueError, "weight has shape"),
        (Mhc, {1: weight(24, 128)}, TypeError, "weight: got a Weight"),
        (Mhc, {2: normal(16)}, ValueError, "base has shape"),
        (Mhc, {3: normal(2)}, ValueError, "scale has shape"),
        (Mhc, {3: np.int32([1, 1, 1])}, TypeError, "scale is int32"),
        (Mhc, {4: normal(128)}, ValueError, "norm_weight has shape"),
        (Mhc, {"y": normal(2, 32)}, ValueError, "y has shape"),
        (Mhc, {"post": normal(3, 3)}, ValueError, "post has shape"),
        (Mhc, {"comb": normal(3, 16)}, ValueError, "comb has shape"),
        (Mhc, {"comb": None}, ValueError, "comb is None, but y and post and comb must be given together"),
        (Mhc, {"iterations": 0}, ValueError, "iterations is 0"),
        (Mhc, {"iterations": 2.0}, TypeError, "iterations is 2.0"),
        (Mhc, {"rms_eps": float("nan")}, ValueError, "rms_eps is nan"),
        (Mhc, {"post_scale": "2"}, TypeError, "post_scale is '2'"),
    ],
    ids=lambda value: str(*value) if isinstance(value, dict) else getattr(value, "__name__", ""),
)
def test_bad_input(Layer, changes, kind, message):
    layer = Layer(3)
    arguments = [changes.get(i, x) for i, x in enumerate(layer.arguments)]
    with refused(message, kind):
        FUNCTIONS[Layer](*arguments, **layer.options | {k: x for k, x in changes.items() if isinstance(k, str)})


@in_each(GPU)
@each_op
def test_a_gpu_refuses_float32(framework, Layer):
    with refused("residual is float32", TypeError):
        check(framework, Layer(3, dtype=F32))
