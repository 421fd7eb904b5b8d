import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import nybble
from nybble.frameworks import torch as adapter
from nybble.ops.linear import arguments
from support.errors import refused
from support.frameworks import TORCH, error, gate_rows_first, in_each, normal, product, swiglu
from support.gradients import expected_gradient
from support.weights import random_weight

N, K = 48, 256
TOLERANCE = 5e-3


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def weight(framework, name="nvfp4", n=N, k=K, seed=0):
    w, values = random_weight(name, n, k, seed)
    return framework.weight(w), values


@in_each(TORCH)
def test_only_calls_that_torch_must_see_go_through_the_custom_op(framework, monkeypatch):
    x, (w, _), calls = framework.put(normal(3, K)), weight(framework), []
    nybble.linear(x, w)  # registers the op
    op = torch.ops.nybble.call
    monkeypatch.setattr(torch.ops.nybble, "call", lambda name, *others: calls.append(name) or op(name, *others))
    nybble.linear(x, w)
    with torch.no_grad():
        nybble.linear(x.requires_grad_(), w)
    assert calls == []
    nybble.linear(x, w)
    assert calls == ["linear"]


@in_each(TORCH)
def test_without_the_exchange_api(framework, monkeypatch):
    monkeypatch.setattr(adapter, "HAS_EXCHANGE_API", False)
    x, (w, values), out = normal(K, 3), weight(framework), framework.poisoned(3, N)
    nybble.linear(framework.put(x).T, w, out=out)
    for y in (out, nybble.linear(framework.put(x).T, w)):
        assert error(framework.get(y), product(x.T, values)) < TOLERANCE
    assert adapter.view(out).address == out.data_ptr()


@in_each(TORCH)
def test_inference_mode(framework):
    x, (w, values) = normal(3, K), weight(framework)
    with torch.inference_mode():
        out = torch.full((3, N), torch.nan, device=framework.device)
        nybble.linear(framework.put(x), w, out=out)
    assert error(framework.get(out), product(x, values)) < TOLERANCE


@in_each(TORCH)
def test_inductor_compiles_a_whole_graph(framework):
    (gated, first), (down, second) = weight(framework, "int4", 2 * K), weight(framework, "Q6_K")

    # On a GPU this mode also captures a CUDA graph, which the third call replays.
    @torch.compile(fullgraph=True, mode="reduce-overhead" if framework.on_gpu else None)
    def mlp(x):
        return nybble.linear(nybble.linear(x, gated, activation="swiglu"), down)

    for seed in range(4):
        x = normal(3, K, seed=seed)
        assert error(framework.get(mlp(framework.put(x))), product(swiglu(product(x, first)), second)) < 2 * TOLERANCE


@in_each(TORCH)
def test_one_compiled_graph_serves_all_batch_sizes_and_like_weights(framework):
    counter = CompileCounterWithBackend("aot_eager")
    layer = torch.compile(lambda x, w: nybble.linear(x, w) + 0, fullgraph=True, backend=counter)
    for seed, rows in enumerate([2, 5, 40]):
        x, (w, values) = normal(rows, K), weight(framework, seed=seed)
        tensor = framework.put(x)
        torch._dynamo.mark_dynamic(tensor, 0)
        assert error(framework.get(layer(tensor, w)), product(x, values)) < TOLERANCE
    assert counter.frame_count == 1


@in_each(["torch"])
def test_compiled_with_every_size_dynamic_and_every_option(framework):
    x, bias, (w, values) = normal(2, 3, K), normal(N, seed=1), weight(framework)
    out = framework.poisoned(2, 3, N // 2, dtype=np.float32)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def layer(x, bias, out):
        nybble.linear(x, [w], bias, activation="swiglu", out_dtype=torch.float32, out=out)

    layer(framework.put(x), framework.put(bias), out)
    assert error(framework.get(out), swiglu(product(x, values) + bias.astype(np.float64))) < 1e-5


@in_each(["torch"])
def test_dynamo_is_never_led_into_sys_modules(framework):
    """torch 2.11 walks all of it, and fails if that imports a module, as it may in a process's first compilation."""
    (w, _), communicator = weight(framework), nybble.Communicator(lambda item: [item], device="cpu")

    def step(x):
        packed = nybble.quantize_activations(nybble.rms_norm(x, eps=1e-5), "nvfp4")
        return communicator.all_gather(nybble.linear(packed, w))

    guards = [guard.name for guard in torch._dynamo.explain(step)(framework.put(normal(3, K))).out_guards]
    assert [name for name in guards if "nybble" in name]
    assert [name for name in guards if "sys.modules" in name] == []


@in_each(["torch"])
def test_the_custom_op_keeps_torchs_rules(framework):
    x, (w, _) = framework.put(normal(3, K, dtype=np.float32)).requires_grad_(), weight(framework)
    nybble.linear(x, w)
    arrays, integers = arguments(x, w, None, "swiglu", None, 2)
    results = torch.library.opcheck(torch.ops.nybble.call, ("linear", arrays, list(integers)))
    assert set(results.values()) == {"SUCCESS"}


@in_each(["torch"])
def test_meta_tensors_give_shapes(framework):
    x = torch.empty(2, 3, K, dtype=torch.float16, device="meta")
    y = nybble.linear(x, weight(framework)[0].to(x), activation="swiglu")
    assert (y.shape, y.dtype, y.device) == ((2, 3, N // 2), x.dtype, x.device)


@in_each(TORCH)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_gradient_with_respect_to_x(framework, activation, compiled):
    (gate, first), (up, second) = weight(framework), weight(framework, "gptq-act-order")
    x, bias, dy = normal(2, 3, K), normal(2 * N, seed=1), normal(2, 3, N if activation else 2 * N, seed=2)

    def layer(x, bias):
        return nybble.linear(x, [gate, up], bias, activation=activation)

    tensor = framework.put(x).requires_grad_()
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(tensor, framework.put(bias))
    y.backward(framework.put(dy))
    expected = expected_gradient(x, np.concatenate([first, second]), bias, dy, activation)
    assert error(framework.get(tensor.grad), expected) < 2 * TOLERANCE


@in_each(TORCH)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradient_with_eight_rows_of_the_gate_and_of_up_in_turn(framework, compiled):
    x, bias, dy, (w, values) = normal(2, 3, K), normal(N, seed=1), normal(2, 3, N // 2, seed=2), weight(framework)

    def layer(x, bias):
        return nybble.linear(x, w, bias, activation="swiglu", order="interleaved_8", input_format="fp16")

    tensor, rows = framework.put(x).requires_grad_(), gate_rows_first(N)
    y = torch.compile(layer, fullgraph=True, backend="aot_eager", disable=not compiled)(tensor, framework.put(bias))
    y.backward(framework.put(dy))
    assert (
        error(framework.get(tensor.grad), expected_gradient(x, values[rows], bias[rows], dy, "swiglu")) < 2 * TOLERANCE
    )


@in_each(["torch"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_tensor_as_the_weight(framework, compiled):
    x, matrix, dy = (normal(*shape, dtype=np.float32, seed=shape[0]) for shape in [(3, K), (N, K), (3, N)])
    tensor, layer = (
        framework.put(x).requires_grad_(),
        torch.compile(nybble.linear, fullgraph=True, dynamic=True, backend="aot_eager", disable=not compiled),
    )
    y = layer(tensor, framework.put(matrix))
    y.backward(framework.put(dy))
    assert error(framework.get(y), product(x, matrix)) < 1e-6
    assert error(framework.get(tensor.grad), product(dy, matrix.T)) < 1e-6
    with refused("only with respect to x", TypeError):
        nybble.linear(tensor, framework.put(matrix).requires_grad_()).sum().backward()


@in_each(["torch"])
def test_second_derivatives_with_respect_to_x(framework):
    x, (w, values) = normal(K, dtype=np.float32), weight(framework)

    def hessian(layer):
        return torch.autograd.functional.hvp(lambda x: layer(x).sum(), framework.put(x), torch.ones(K))[1]

    gate, up = torch.from_numpy(values).chunk(2)
    expected = hessian(lambda x: torch.nn.functional.silu(gate @ x) * (up @ x))
    assert error(hessian(lambda x: nybble.linear(x, w, activation="swiglu")), expected) < 1e-5


@in_each(["torch"])
def test_other_derivatives_are_refused(framework):
    x, bias, (w, _) = framework.put(normal(3, K)), framework.put(normal(N)).requires_grad_(), weight(framework)
    y = nybble.linear(x, w, bias)
    with refused("only with respect to x", TypeError):
        y.sum().backward()
    with forward_ad.dual_level(), refused("no forward-mode derivative", TypeError):
        nybble.linear(forward_ad.make_dual(x, x), w)
    with refused("no forward-mode derivative", TypeError):
        torch.func.jvp(lambda x: nybble.linear(x, w), (x,), (x,))


@in_each(["torch"])
def test_vmap(framework):
    x, (w, values) = normal(2, K, 3, dtype=np.float32), weight(framework)
    rows = torch.vmap(torch.vmap(lambda row: nybble.linear(row, w), 1))(framework.put(x))
    assert error(rows, product(x.swapaxes(1, 2), values)) < 1e-5
    biases = normal(N, 2, dtype=np.float32)
    rows = torch.vmap(lambda bias: nybble.linear(framework.put(x[0, :, 0]), w, bias), 1)(framework.put(biases))
    assert error(rows, product(x[0, :, 0], values) + biases.T) < 1e-5


@in_each(["torch"])
def test_autograd_notices_that_out_was_overwritten(framework):
    out, scale = framework.put(normal(3, N)), torch.ones(1, requires_grad=True)
    loss = (out * scale).sum()
    nybble.linear(framework.put(normal(3, K)), weight(framework)[0], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@in_each(["torch"])
def test_torchs_functions_say_what_to_do_with_a_weight(framework):
    with refused("torch's linear takes no Weight; use nybble.linear", TypeError):
        torch.nn.functional.linear(framework.put(normal(3, K)), weight(framework)[0])


@in_each(TORCH)
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_gradients_through_torch_func(framework, activation):
    x, (w, values) = normal(3, K), weight(framework)
    exact = torch.from_numpy(x.astype(np.float64)).requires_grad_()
    h = exact @ torch.from_numpy(values.astype(np.float64)).T
    (torch.nn.functional.silu(h[:, : N // 2]) * h[:, N // 2 :] if activation else h).sum().backward()

    def total(x):
        return nybble.linear(x, w, activation=activation, out_dtype="float32").sum()

    for gradient in (torch.func.grad(total), torch.vmap(torch.func.grad(total)), torch.func.jacrev(total)):
        assert error(framework.get(gradient(framework.put(x))), exact.grad) < 2 * TOLERANCE
    with refused("a gradient only with respect to x", TypeError):
        torch.func.grad(lambda bias: nybble.linear(framework.put(x), w, bias).sum())(framework.put(normal(N)))
