import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import nybble
from nybble.dispatch import choices
from nybble.ops.linear import arguments
from support.errors import refused
from support.frameworks import BF16, JAX, error, gate_rows_first, in_each, normal, product, swiglu
from support.gradients import expected_gradient
from support.weights import random_weight

N, K = 48, 256
TOLERANCE = 5e-3


def weight(framework, name="nvfp4", n=N, k=K, seed=0):
    w, values = random_weight(name, n, k, seed)
    return framework.weight(w), values


def stacked(framework, count, n):
    weights, values = zip(*(weight(framework, n=n, seed=seed) for seed in range(count)), strict=True)
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *weights), values


@in_each(JAX)
def test_jit_takes_a_weight_as_an_argument_and_traces_once(framework):
    traces = []

    @jax.jit
    def layer(x, w):
        traces.append(w.format)
        return -nybble.linear(2 * x, w)

    x = normal(3, K)
    for seed in range(2):
        w, values = weight(framework, "gptq-act-order", seed=seed)
        assert error(framework.get(layer(framework.put(x), w)), -2 * product(x, values)) < TOLERANCE
    assert traces == ["gptq"]


@in_each(JAX)
def test_jit_closes_over_a_weight(framework):
    x, (w, values) = normal(3, K), weight(framework)
    y = jax.jit(lambda x: nybble.linear(x.T, w))(framework.put(x.T))
    assert error(framework.get(y), product(x, values)) < TOLERANCE


@in_each(JAX)
def test_scan_over_layers(framework):
    x, (weights, matrices) = normal(3, K), stacked(framework, 3, K)

    def layer(x, w):
        return (nybble.linear(x, w),) * 2

    ys = framework.get(jax.jit(lambda x, ws: jax.lax.scan(layer, x, ws)[1])(framework.put(x), weights))
    for before, after, values in zip([x, *ys[:-1]], ys, matrices, strict=True):
        assert error(after, product(before, values)) < TOLERANCE


@in_each(JAX)
def test_vmap_over_x(framework):
    x, (w, values) = normal(2, K, 3), weight(framework)
    mapped = jax.vmap(jax.vmap(lambda row: nybble.linear(row, w, activation="swiglu"), 1))
    assert error(framework.get(mapped(framework.put(x))), swiglu(product(x.swapaxes(1, 2), values))) < 2 * TOLERANCE
    assert "scan" not in str(jax.make_jaxpr(mapped)(framework.put(x)))  # all rows go in one call


@in_each(JAX)
def test_vmap_over_weights_and_biases(framework):
    x, biases, (weights, matrices) = normal(3, K), normal(2, N, dtype=np.float32), stacked(framework, 2, N)
    y = jax.vmap(nybble.linear, (None, 0, 0))(framework.put(x), weights, framework.put(biases))
    expected = [product(x, values) + bias for values, bias in zip(matrices, biases, strict=True)]
    assert error(framework.get(y), expected) < TOLERANCE


@in_each(JAX)
def test_shard_map_over_rows_of_x(framework):
    mesh, x, (w, values) = Mesh(framework.devices[:2], "rows"), normal(4, K), random_weight("nvfp4", N, K)
    sharded = jax.device_put(x, NamedSharding(mesh, P("rows")))
    layer = jax.shard_map(nybble.linear, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
    assert error(framework.get(jax.jit(layer)(sharded, w.to(sharded))), product(x, values)) < TOLERANCE

    def total(x, w):
        return jax.lax.psum(nybble.linear(x, w, out_dtype="float32").sum(0), "rows")

    summed = jax.jit(jax.shard_map(total, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P()))
    assert error(framework.get(summed(sharded, w.to(sharded))), product(x, values).sum(0)) < TOLERANCE


@in_each(JAX)
def test_shard_map_over_weights(framework):
    mesh = Mesh(framework.devices[:2], "outputs")
    x, (weights, matrices) = normal(3, K), stacked(framework, mesh.size, N)

    def layer(x, ws):
        return nybble.linear(x, jax.tree.map(lambda array: array[0], ws))

    split = jax.shard_map(layer, mesh=mesh, in_specs=(P(), P("outputs")), out_specs=P(None, "outputs"))
    y = jax.jit(split)(x, jax.device_put(weights, NamedSharding(mesh, P("outputs"))))
    assert error(framework.get(y), product(x, np.concatenate(matrices))) < TOLERANCE


@in_each(["jax"])
@pytest.mark.parametrize("sharded", [False, True])
def test_for_a_gpu_it_lowers_to_one_custom_call_and_no_callback(framework, sharded):
    mesh, w = Mesh(framework.devices, "rows"), random_weight("nvfp4", N, K)[0]
    layer = jax.shard_map(nybble.linear, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
    traced = jax.jit(layer if sharded else nybble.linear).trace(normal(4, K), w)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @nybble") == 1
    assert "callback" not in text


@in_each(JAX)
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_gradient_with_respect_to_x(framework, activation):
    (gate, first), (up, second) = weight(framework), weight(framework, "Q4_K")
    x, bias, dy = normal(2, 3, K), normal(2 * N, seed=1), normal(2, 3, N if activation else 2 * N, seed=2)

    def loss(x, weights, bias, dy):
        return (nybble.linear(x, weights, bias, activation=activation) * dy).sum()

    expected = expected_gradient(x, np.concatenate([first, second]), bias, dy, activation)
    arguments = framework.put(x), [gate, up], framework.put(bias), framework.put(dy)
    for transform in (jax.grad(loss), jax.vmap(jax.grad(jax.checkpoint(loss)), (0, None, None, 0))):
        dx = framework.get(jax.jit(transform)(*arguments))
        assert dx.dtype == BF16
        assert error(dx, expected) < 2 * TOLERANCE


@in_each(JAX)
def test_gradient_with_eight_rows_of_the_gate_and_of_up_in_turn(framework):
    x, bias, dy, (w, values) = normal(2, 3, K), normal(N, seed=1), normal(2, 3, N // 2, seed=2), weight(framework)

    def loss(x, w):
        return (nybble.linear(x, w, framework.put(bias), activation="swiglu", order="interleaved_8") * dy).sum()

    expected = expected_gradient(x, values[gate_rows_first(N)], bias[gate_rows_first(N)], dy, "swiglu")
    for each in [w] if framework.on_gpu else [w, framework.put(values)]:
        assert error(framework.get(jax.jit(jax.grad(loss))(framework.put(x), each)), expected) < 2 * TOLERANCE


@in_each(["jax"])
def test_gradient_inside_shard_map(framework):
    mesh, (w, values) = Mesh(framework.devices, "rows"), random_weight("nvfp4", N, K)
    layer = jax.shard_map(nybble.linear, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
    dx = jax.jit(jax.grad(lambda x, w: layer(x, w).sum()))(normal(4, K, dtype=np.float32), w)
    assert error(dx, np.ones((4, N)) @ values) < 1e-5


@in_each(["jax"])
def test_other_derivatives_are_refused(framework):
    x, bias, (w, _) = framework.put(normal(3, K)), framework.put(normal(N)), weight(framework)
    with refused("only with respect to x", TypeError):
        jax.grad(lambda bias: nybble.linear(x, w, bias).sum())(bias)
    with refused("only with respect to x", TypeError):
        jax.grad(lambda w: nybble.linear(x, w).sum(), allow_int=True)(w)
    with refused("dequantize has no gradient", TypeError):
        jax.grad(lambda w: nybble.dequantize(w).sum(), allow_int=True)(w)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: nybble.linear(x, w), (x,), (x,))


@in_each(["jax"])
def test_bad_arguments_are_refused_while_tracing(framework):
    x, (w, _) = framework.put(normal(3, K)), weight(framework)
    with pytest.raises(ValueError, match=r"x has shape \[3, 255\]"):
        jax.jit(nybble.linear).trace(x[:, 1:], w)
    with refused("JAX takes no out=", TypeError):
        nybble.linear(x, w, out=framework.poisoned(3, N))
    with refused("the arrays inside a Weight have been changed"):
        nybble.linear(x, jax.tree.map(lambda array: array.astype(BF16), w))


@in_each(["jax"])
def test_large_arrays_do_not_stall_the_callback(framework):
    """JAX copies these on threads of its own, for which a callback must not wait in vain."""
    x, (w, values) = normal(256, 1024), weight(framework, "int8", 1024, 1024)
    ys = [jax.jit(lambda x, w: nybble.linear(-x, w))(framework.put(x), w) for _ in range(6)]
    assert error(framework.get(ys[-1]), -product(x, values)) < TOLERANCE


def test_a_tuned_choice_follows_the_rows_of_the_whole_vmap(monkeypatch):
    w = random_weight("nvfp4", N, K)[0].to(jnp.zeros(1))
    integers = arguments(None, w, None, None, None, 0)[1]
    monkeypatch.setattr(choices, "TUNED", {choices.problem(1, integers): (1, 7), choices.problem(64, integers): (4, 5)})
    mapped = jax.jit(jax.vmap(nybble.linear, (0, None))).trace(jnp.ones((64, K), BF16), w)
    assert "[0, 0, 0, 0, 4, 5," in mapped.lower(lowering_platforms=("cuda",)).as_text()
