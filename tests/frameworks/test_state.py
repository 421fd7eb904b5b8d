"""Ops over sequences, and their states, under torch's and JAX's transforms and in CUDA graphs."""

import gc
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from cuda.bindings import driver as cu
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import nybble
from nybble.frameworks import torch as adapter
from nybble.ops.conv import causal_conv_arguments
from support.errors import refused
from support.frameworks import JAX, STREAMED, TORCH, cuda, error, in_each
from support.pools import SCENARIOS, Call
from support.sequences import ATTENTION, CAUSAL_CONV, DELTA_RULE, each_family, each_recurrence


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def axes(family, arrays):
    """For vmap over a batch: only the convolution's weight is shared."""
    return tuple(None if family is CAUSAL_CONV and i == 1 else 0 for i in range(len(arrays)))


@in_each(TORCH)
@each_family
def test_one_compiled_graph_serves_all_lengths(framework, family):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(partial(family.function, **family.options), fullgraph=True, backend=counter)
    for tokens in (5, 9, 70):
        arrays = family.inputs(tokens)
        given = framework.put_all(arrays)
        for i in family.per_token:
            torch._dynamo.mark_dynamic(given[i], 0)
        results = compiled(*given)
        assert family is ATTENTION or results[1] is given[-1]
        family.check(framework, results, arrays, **family.options)
    assert counter.frame_count == 1


@in_each(["torch"])
@each_recurrence
def test_compiled_with_every_size_dynamic_and_no_state(framework, family):
    *inputs, state = family.inputs(5, batch=(3,))
    out = framework.poisoned(*inputs[family.like].shape)
    compiled = torch.compile(family.function, fullgraph=True, dynamic=True, backend="aot_eager")
    results = compiled(*framework.put_all(inputs), out=out, **family.options)
    assert results[0] is out
    family.check(framework, results, [*inputs, np.zeros_like(state)], **family.options)


@in_each(["torch"])
def test_a_compiled_function_takes_one_scale_after_another(framework):
    arrays, compiled = ATTENTION.inputs(5), torch.compile(nybble.attention, fullgraph=True, backend="aot_eager")
    for scale in (0.1, 0.3, 0.05, 1):
        ATTENTION.check(framework, compiled(*framework.put_all(arrays), scale=scale), arrays, scale=scale)


@in_each(["torch"])
def test_inductor_keeps_reads_and_updates_of_a_state_in_order(framework):
    x, weight, first = CAUSAL_CONV.inputs(4)

    @torch.compile(fullgraph=True)
    def twice(x, weight, state):
        before = state + 0
        nybble.causal_conv(x[:2], weight, state)  # only its update is used
        return before, nybble.causal_conv(x[2:], weight, state)[0]

    given = framework.put_all([x, weight, first])
    before, y = twice(*given)
    expected, last = CAUSAL_CONV.oracle(x, weight, first)
    assert error(framework.get(y), expected[2:]) < CAUSAL_CONV.tolerance
    np.testing.assert_array_equal(framework.get(before), first)
    np.testing.assert_array_equal(framework.get(given[-1]), last)


@in_each(["torch"])
def test_compiled_code_updates_a_slice_of_a_pool(framework):
    *inputs, state = arrays = CAUSAL_CONV.inputs(4)
    pool = framework.put(np.concatenate([-state, state]))
    step = torch.compile(lambda *a: nybble.causal_conv(*a[:2], a[2][1:])[0], fullgraph=True, backend="aot_eager")
    y = step(*framework.put_all(inputs), pool)
    CAUSAL_CONV.check(framework, (y, pool[1:]), arrays)
    np.testing.assert_array_equal(framework.get(pool[:1]), -state)


@in_each(TORCH)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_autograd_notices_that_a_state_was_updated(framework, compiled):
    x, weight, state = framework.put_all(CAUSAL_CONV.inputs(4))
    loss = (state * torch.ones_like(state, requires_grad=True)).sum()
    torch.compile(nybble.causal_conv, fullgraph=True, backend="aot_eager", disable=not compiled)(x, weight, state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@in_each(TORCH)
@pytest.mark.parametrize("mode", ["inference", "no-grad", "no-exchange-api"])
def test_torchs_modes(framework, mode, monkeypatch):
    arrays = CAUSAL_CONV.inputs(4)
    if mode == "no-exchange-api":
        monkeypatch.setattr(adapter, "HAS_EXCHANGE_API", False)
    with torch.inference_mode() if mode == "inference" else torch.no_grad():
        x, weight, state = framework.put_all(arrays)
        y, _ = nybble.causal_conv(x, torch.nn.Parameter(weight), state)
    CAUSAL_CONV.check(framework, (y, state), arrays)


@in_each(["torch"])
def test_the_custom_op_keeps_torchs_rules(framework):
    x, weight, state = framework.put_all(CAUSAL_CONV.inputs(4))
    nybble.causal_conv(x, weight)  # registers the op
    arrays, integers = causal_conv_arguments(x, weight)
    results = torch.library.opcheck(torch.ops.nybble.update, ("causal_conv", arrays, [state], list(integers)))
    assert set(results.values()) == {"SUCCESS"}


@in_each(["torch"])
def test_meta_tensors_give_shapes(framework):
    *inputs, state = (tensor.to("meta") for tensor in framework.put_all(DELTA_RULE.inputs(5, batch=(2,))))
    for result, like in zip(nybble.delta_rule(*inputs), (inputs[2], state), strict=True):
        assert (result.shape, result.dtype, result.device) == (like.shape, like.dtype, like.device)
    with refused("state has shape"):
        nybble.delta_rule(*inputs, state[:1])


@in_each(["torch"])
@each_family
def test_torch_gives_no_gradient(framework, family):
    for i in (0, -1):
        given = framework.put_all(family.inputs(5))
        given[i].requires_grad_()
        with refused(f"{family.name} has no gradient", TypeError):
            family.function(*given)[0].sum().backward()


@in_each(TORCH)
@each_family
def test_torch_vmap(framework, family):
    arrays = family.inputs(5, batch=(3,))
    given = framework.put_all(arrays)
    if family is ATTENTION:
        family.check(framework, torch.vmap(family.function)(*given), arrays)
        return
    y, _ = torch.vmap(family.function, axes(family, arrays))(*given[:-1], given[-1][:, None])
    family.check(framework, (y, given[-1]), arrays)
    with refused("vmap must map over it too"):
        torch.vmap(family.function, (*axes(family, arrays)[:-1], None))(*given[:-1], given[-1][:1])


@in_each(JAX)
@each_recurrence
def test_jax_keeps_a_state_unless_it_is_donated(framework, family):
    arrays = family.inputs(5)
    *inputs, state = framework.put_all(arrays)
    for function in (family.function, jax.jit(family.function)):
        family.check(framework, function(*inputs, state), arrays)
        assert framework.get(state).tobytes() == arrays[-1].tobytes()

    donating = jax.jit(family.function, donate_argnums=len(inputs)).lower(*inputs, state).compile()
    state = jnp.copy(state)  # on the host, the first may still be NumPy's memory
    address = state.unsafe_buffer_pointer()
    results = donating(*inputs, state)
    family.check(framework, results, arrays)
    assert state.is_deleted()
    if framework.on_gpu:
        assert results[1].unsafe_buffer_pointer() == address
        assert not re.search(r"f32\[1,\S* copy(-start)?\(", donating.as_text())


@in_each(["jax"])
@each_recurrence
def test_for_a_gpu_the_state_is_aliased_in_one_custom_call(framework, family):
    arrays = family.inputs(5)
    text = jax.jit(family.function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @nybble") == 1
    assert "callback" not in text
    assert f"output_tuple_indices = [2], operand_index = {len(arrays) - 1}," in text


@in_each(JAX)
@each_recurrence
def test_jax_scan_carries_the_state(framework, family):
    arrays = family.inputs(12)
    *inputs, state = framework.put_all(arrays)

    def step(state, pieces):
        return family.function(*(pieces.get(i, x) for i, x in enumerate(inputs)), state)[::-1]

    pieces = {i: inputs[i].reshape(4, 3, *inputs[i].shape[1:]) for i in family.per_token}
    state, ys = jax.jit(partial(jax.lax.scan, step))(state, pieces)
    family.check(framework, (jnp.concatenate(ys), state), arrays)


@in_each(JAX)
@each_family
def test_jax_vmap(framework, family):
    arrays = family.inputs(5, batch=(3,))
    given = framework.put_all(arrays)
    if family is ATTENTION:
        family.check(framework, jax.vmap(family.function)(*given), arrays)
        return
    y, states = jax.vmap(family.function, axes(family, arrays))(*given[:-1], given[-1][:, None])
    family.check(framework, (y, states[:, 0]), arrays)
    y, states = jax.jit(jax.vmap(family.function, axes(family, arrays[:-1])))(*given[:-1])  # from one state of zeros
    family.check(framework, (y, states[:, 0]), [*arrays[:-1], np.zeros_like(arrays[-1])])


@in_each(JAX)
def test_jax_shard_map_over_sequences(framework):
    arrays, mesh = DELTA_RULE.inputs(5, batch=(2,)), Mesh(framework.devices[:2], "batch")
    split = jax.jit(jax.shard_map(nybble.delta_rule, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))
    given = jax.device_put(arrays, NamedSharding(mesh, P("batch")))
    DELTA_RULE.check(framework, split(*given), arrays)
    DELTA_RULE.check(framework, split(*given[:-1]), [*arrays[:-1], np.zeros_like(arrays[-1])])


@in_each(["jax"])
@each_family
def test_jax_gives_no_gradient(framework, family):
    def total(*arrays):
        return jax.tree.leaves(family.function(*arrays))[-1].sum()

    arrays = framework.put_all(family.inputs(5))
    for i in (0, len(arrays) - 1):
        with refused(f"{family.name} has no gradient", TypeError):
            jax.grad(total, i)(*arrays)


@in_each(STREAMED)
@each_recurrence
def test_each_replay_of_a_graph_advances_the_state(framework, family):
    arrays, (stream, _) = family.inputs(2, dtype=np.float16), framework.new_stream()
    (*inputs, state), out = framework.put_all(arrays), framework.poisoned(*arrays[family.like].shape, dtype=np.float16)

    def step():
        framework.run_on(stream, family.function, *inputs, state, out=out)

    step()
    cuda(cu.cuCtxSynchronize)
    gc.collect()  # nothing may be freed during a capture
    replay = framework.capture(stream, step)
    for _ in range(3):
        arrays[-1] = framework.get(state)
        replay()
        family.check(framework, (out, state), arrays)


def replay_step(inputs, state, drafts, options, out=None):
    return nybble.delta_rule(*inputs, state, drafts=drafts, out=out, **options)


def replay_arguments(framework, call):
    options = {name: framework.put(x) if isinstance(x, np.ndarray) else x for name, x in call.options.items()}
    return framework.put_all(call.inputs), framework.put(call.state), options.pop("drafts"), options


@in_each(TORCH)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_two_states_under_torch_compile(framework, dynamic):
    call, backend = SCENARIOS["channels-replayed"](), "aot_eager" if dynamic or framework.on_gpu else "inductor"
    given = replay_arguments(framework, call)
    y, state, drafts = torch.compile(replay_step, fullgraph=True, dynamic=dynamic, backend=backend)(*given)
    assert state is given[1]
    assert drafts is given[2]
    call.check([*map(framework.get, (y, state, drafts))])


@in_each(["torch"])
def test_a_wrong_out_leaves_the_states_of_a_call_that_torch_sees(framework):
    call = SCENARIOS["replay"]()
    given = replay_arguments(framework, call)
    with FlopCounterMode(display=False), refused(r"out is torch.bfloat16\[5\], but must be"):
        replay_step(*given, out=framework.poisoned(5))
    assert [framework.get(state).tobytes() for state in given[1:3]] == [state.tobytes() for state in call.states]


@in_each([*TORCH, *JAX])
def test_two_states_under_vmap(framework):
    first = SCENARIOS["replay"]()
    second = Call(first.inputs, -first.state, first.options).having(drafts=first.states[1][::-1])
    inputs, *_, options = replay_arguments(framework, first)
    states = [framework.put(np.stack(pair)) for pair in zip(first.states, second.states, strict=True)]
    vmap = torch.vmap if isinstance(inputs[0], torch.Tensor) else jax.vmap
    results = [*map(framework.get, vmap(partial(replay_step, inputs, options=options))(*states))]
    for i, call in enumerate((first, second)):
        call.check([result[i] for result in results])


@in_each(JAX)
def test_jax_takes_two_donated_states(framework):
    call = SCENARIOS["replay"]()
    inputs, *states, options = replay_arguments(framework, call)
    step, states = jax.jit(replay_step, donate_argnums=(1, 2)), [*map(jnp.copy, states)]
    text = step.trace(inputs, *states, options).lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"output_tuple_indices = \[(\d)\], operand_index = (\d+),", text) == [("1", "8"), ("2", "9")]
    addresses = {state.unsafe_buffer_pointer() for state in states}
    results = step(inputs, *states, options)
    call.check([*map(framework.get, results)])
    assert all(state.is_deleted() for state in states)
    assert not framework.on_gpu or {state.unsafe_buffer_pointer() for state in results[1:]} == addresses
