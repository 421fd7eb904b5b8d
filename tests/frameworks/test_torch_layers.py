"""nybble.torch."""

import copy
import io
import json

import numpy as np
import pytest
import safetensors.torch
import torch

import nybble
from nybble.torch import Linear, swap_linears
from support.errors import refused
from support.frameworks import TORCH, Torch, error, in_each, normal, product
from support.models import random_model, random_tokens
from support.weights import random_stored, random_weight

N, K = 48, 256
TOLERANCE = 5e-3
HOST = Torch("cpu")
LLAMA = {
    "model_type": "llama",
    "vocab_size": 203,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "attention_bias": True,
    "eos_token_id": None,
}


def layer(name="nvfp4", seed=0, **options):
    """A layer on the CPU, and the function that it should be."""
    (w, values), bias = random_weight(name, N, K, seed), normal(N, seed=seed + 1)
    return Linear(w, HOST.put(bias), **options), lambda x: product(x, values) + bias.astype(np.float64)


def mlp(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(K, 64), torch.nn.ReLU(), torch.nn.Linear(64, N, bias=False))


def check(framework, module, expected):
    x = normal(3, K)
    assert error(framework.get(module(framework.put(x))), expected(x)) < TOLERANCE


@in_each(TORCH)
def test_a_layer_follows_its_module_and_keeps_its_format(framework):
    module, expected = layer()
    check(framework, module.to(framework.device, torch.float32), expected)
    check(HOST, module.cpu().bfloat16(), expected)
    assert "in_features=256, out_features=48, bias=True, format='nvfp4'" in repr(module)


@in_each(TORCH)
def test_autocast(framework):
    (module, expected), x = layer(), normal(3, K)
    with torch.autocast(framework.device, torch.float16):
        y = module.to(framework.device)(framework.put(x).float())
    assert y.dtype == torch.float16
    assert error(framework.get(y), expected(x)) < TOLERANCE


@in_each(TORCH)
@pytest.mark.parametrize(
    "name", ["bf16", "nvfp4", "fp4", "mxfp8", "fp8-block", "int4", "awq", "gptq-act-order", "Q4_K"]
)
def test_state_dict_round_trips_through_safetensors(framework, name):
    (source, expected), target = layer(name), layer("int8", seed=5)[0].to(framework.device)
    saved = safetensors.torch.save(source.to(framework.device).state_dict())
    target.load_state_dict(safetensors.torch.load(saved))
    check(framework, target, expected)
    assert safetensors.torch.save(target.state_dict()) == saved


def test_the_state_dict_of_the_first_release_still_loads():
    options = b'{"format": "nvfp4", "shape": [1, 16]}'
    state = {
        "weight.codes": torch.tensor([[0x21, 0x43, 0x65, 0x07, 0xA9, 0xCB, 0xED, 0x0F]], dtype=torch.uint8),
        "weight.scales": torch.tensor([[0x40]], dtype=torch.uint8),  # 2 in E4M3
        "weight.global_scale": torch.tensor(0.25),
        "weight.options": torch.tensor(list(options), dtype=torch.uint8),
        "bias": torch.tensor([10.0]),
    }
    module = Linear(nybble.Weight.from_dense(torch.zeros(1, 16)), torch.zeros(1))
    module.load_state_dict(state)
    e2m1 = [0.5, 1, 1.5, 2, 3, 4, 6, 0]
    assert module(torch.eye(16)).flatten().tolist() == [10 + sign * code / 2 for sign in (1, -1) for code in e2m1]
    assert module.state_dict().keys() == state.keys()


def test_whole_modules_can_be_saved_and_copied():
    (module, expected), file = layer(), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    check(HOST, torch.load(file, weights_only=False), expected)
    check(HOST, copy.deepcopy(module), expected)


def as_bytes(options):
    return torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight.options": None}, r"Missing key.*weight.options"),
        ({"weight.scales": None}, "cannot load weight: export has the entries"),
        ({"weight.global_scale": None}, "cannot load weight: export has the entries"),
        ({"weight.extra": torch.zeros(1)}, "cannot load weight: export has the entries"),
        ({"weight.options": torch.tensor([255, 0], dtype=torch.uint8)}, "cannot load weight"),
        ({"weight.options": as_bytes([1])}, "cannot load weight"),
        ({"weight.options": "nvfp4"}, "cannot load weight"),
        ({"weight.options": as_bytes({"format": "fp3"})}, "cannot load weight: the export's format"),
    ],
)
def test_a_damaged_state_dict_leaves_the_weight(change, message):
    module, expected = layer()
    state = {**layer(seed=5)[0].state_dict(), "bias": module.bias, **change}
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict({key: value for key, value in state.items() if value is not None})
    check(HOST, module, expected)


@pytest.mark.parametrize(
    ("name", "lost"), [("int4-g32", "zero_points"), ("gptq-act-order", "g_idx"), ("Q4_K", "scale")]
)
def test_a_state_dict_that_lost_an_optional_array_is_refused(name, lost):
    stored = random_stored(name, N, K)
    module = Linear(stored.importer(**stored.arguments | ({"scale": 0.5} if lost == "scale" else {})))
    state = module.state_dict()
    del state[f"weight.{lost}"]
    with pytest.raises(RuntimeError, match=f"saved with weight.{lost}, which is missing"):
        module.load_state_dict(state, strict=False)


def test_state_dicts_of_other_layers_are_refused():
    module = Linear(random_weight("int4", N, K)[0])
    with pytest.raises(RuntimeError, match=r"it has shape \(8, 256\), but the layer needs \(48, 256\)"):
        module.load_state_dict(Linear(random_weight("int4", 8, K)[0]).state_dict())
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"weight"'):
        module.load_state_dict(torch.nn.Linear(K, N, bias=False).state_dict())


def test_bad_layers():
    w = random_weight("nvfp4", N, K)[0]
    with refused("weight is a Tensor", TypeError):
        Linear(torch.zeros(N, K))
    with refused("must be one matrix"):
        Linear(nybble.quantize(normal(2, N, K), "int4"))
    with refused("bias is a ndarray", TypeError):
        Linear(w, normal(N))
    with refused(r"bias has shape \[3\]"):
        Linear(w, torch.zeros(3))
    with refused("input_format is 'int3', but must be"):
        Linear(w, input_format="int3")


def test_swap_quantizes_all_but_the_skipped_layers():
    model, x = mlp(), torch.from_numpy(normal(3, K, dtype=np.float32))
    expected = model(x).detach()
    assert swap_linears(model, "int8", skip="2", group_size=32) is model
    assert [type(module) for module in model[::2]] == [Linear, torch.nn.Linear]
    assert model[0].weight.export()["group_size"] == 32
    assert 0 < error(model(x).detach(), expected) < 1e-2


def test_swap_takes_ready_weights():
    model, (w, values) = mlp(), random_weight("Q4_K", 64, K)
    bias = model[0].bias.detach().numpy()
    swap_linears(model, {"0.weight": w, "2.weight": torch.zeros(N, 64)})
    assert type(model[2]) is torch.nn.Linear
    check(HOST, model[0], lambda x: product(x, values) + bias)


def test_swap_keeps_shared_layers_shared_and_leaves_subclasses():
    shared = torch.nn.Linear(32, 32)
    model = torch.nn.ModuleList([shared, shared, torch.nn.MultiheadAttention(32, 2)]).eval()
    swap_linears(model, "mxfp4")
    assert model[0] is model[1]
    assert not model[0].training
    assert isinstance(model[2].out_proj, torch.nn.Linear)


@in_each(TORCH)
def test_a_swapped_transformer_layer_runs(framework):
    """In evaluation, torch's own layer looks for a fused path, which would read the weights as tensors."""
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, dtype=torch.bfloat16).eval()
    x = framework.put(normal(2, 3, 64))
    with torch.no_grad():
        expected = framework.get(model.to(framework.device)(x))
        assert error(framework.get(swap_linears(model, "int8")(x)), expected) < 2e-2


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"weights": "int3"}, ValueError, "cannot swap the layer 0: format"),
        ({"weights": 4}, TypeError, "weights is 4"),
        ({"weights": {}}, ValueError, "no layer was swapped"),
        ({"weights": {}, "group_size": 32}, ValueError, "quantized already"),
        ({"weights": "int4", "skip": "lm_head"}, ValueError, "matches none"),
        ({"weights": "int4", "skip": "*"}, ValueError, "no layer was swapped"),
        ({"weights": "nvfp4"}, ValueError, "cannot swap the layer 2: .*NaN"),
    ],
)
def test_a_failed_swap_changes_nothing(arguments, kind, message):
    model = mlp().requires_grad_(False)
    model[2].weight[0, 0] = torch.nan
    with refused(message, kind):
        swap_linears(model, **arguments)
    assert type(model[0]) is torch.nn.Linear


def test_an_adapter_learns_through_frozen_layers():
    frozen = swap_linears(mlp(), "nvfp4")
    adapter, x = torch.nn.Linear(K, K), torch.randn(16, K)
    dense = mlp()
    for i in (0, 2):
        dense[i].weight.data = nybble.dequantize(frozen[i].weight)
    actual, expected = (torch.autograd.grad(m(adapter(x)).square().sum(), adapter.weight)[0] for m in (frozen, dense))
    assert error(actual, expected) < 1e-5
    assert not any(parameter.requires_grad for parameter in frozen.parameters())


@in_each(TORCH)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_swapped_model_generates_as_with_dequantized_weights(framework, compiled):
    dense = random_model(LLAMA)
    model = swap_linears(copy.deepcopy(dense), "nvfp4")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Linear)}
    assert len(layers) == 2 * 7 + 1
    for name, module in layers.items():
        dense.get_submodule(name).weight.data = nybble.dequantize(module.weight)
    # In float32 the greedy tokens are the same. In float16 each is the oracle's choice, or all but ties with it.
    dtype, tolerance = (torch.float16, 1e-2) if framework.on_gpu else (torch.float32, 1e-5)
    model.to(framework.device, dtype)
    options = {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    if compiled:
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
        options |= {"cache_implementation": "static", "disable_compile": True}
    prompt = torch.tensor([random_tokens(LLAMA, 5)])

    result = model.generate(prompt.to(framework.device), **options)
    tokens, logits = result.sequences.cpu(), torch.cat(result.logits).float().cpu()
    expected = dense(tokens[:, :-1]).logits[0, 4:]
    assert error(logits, expected) < tolerance
    assert (expected.amax(1) - expected[range(8), tokens[0, 5:]]).max() <= 10 * tolerance
    if not framework.on_gpu:
        assert tokens.tolist() == dense.generate(prompt, max_new_tokens=8, do_sample=False).tolist()


@in_each(TORCH)
def test_a_layer_on_the_meta_device_loads(framework):
    source, expected = layer()
    state = source.to(framework.device).state_dict()
    assigned, emptied = layer(seed=1)[0].to("meta"), layer(seed=1)[0].to("meta").to_empty(device=framework.device)
    assigned.load_state_dict(state, assign=True)
    emptied.load_state_dict(state)
    check(framework, assigned, expected)
    check(framework, emptied, expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_mapping_brings_its_biases(device):
    (w, values), bias = random_weight("nvfp4", N, K), normal(N, seed=1)
    model = torch.nn.Sequential(torch.nn.Linear(K, N, device=device))
    if device == "meta":
        with refused("its bias is on the meta device"):
            swap_linears(model, {"0.weight": w})
    swap_linears(model, {"0.weight": w, "0.bias": bias})
    check(HOST, model, lambda x: product(x, values) + bias.astype(np.float64))


def test_skip_takes_only_names():
    with refused("skip has 0", TypeError):
        swap_linears(mlp(), "int8", skip=[0])
