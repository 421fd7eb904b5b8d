"""`delta_rule` over a pool of states, as its callers meet it, in every framework."""

import inspect
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import nybble
from support.errors import refused
from support.frameworks import ALL, GPU, SLICEABLE, WRITABLE, NumPy, error, in_each, normal
from support.pools import CHUNKED_SCENARIOS, F16, F32, SCENARIOS, random_call, speculate
from support.sequences import exact, expected_delta_rule


def run(call, framework=None):
    framework = framework or NumPy()
    return [framework.get(result) for result in call.run(nybble.delta_rule, framework)]


def of_transformers(q, k, v, log_decay, beta, state, normalize=True):
    if log_decay.ndim == 2:
        return expected_delta_rule(*(x.astype(F32) for x in (q, k, v, log_decay, beta)), state, normalize=normalize)
    from transformers.models.glm5_next.modeling_glm5_next import recurrent_kimi_delta_attention

    q, k = (np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    inputs = (exact(x)[None] for x in (q, k, v, log_decay, beta))
    y, state = inspect.unwrap(recurrent_kimi_delta_attention)(*inputs, exact(state).mT, True, normalize)
    return y[0].numpy(), state.mT.numpy()


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name):
    call = SCENARIOS[name]()
    call.check(run(call))


@pytest.mark.parametrize("name", CHUNKED_SCENARIOS)
def test_scenario_in_chunks(name):
    """The host goes token by token whatever it is told, and is as exact."""
    call = CHUNKED_SCENARIOS[name]()
    call.having(chunked=False).check(run(call))


@pytest.mark.parametrize("chunked", [False, True])
def test_tiled_heads_equal_transformers_on_heads_put_back_in_groups(chunked):
    call = random_call(5, 1, key_heads=2, group=3, dtype=F32, normalize=True, tiled_heads=True, chunked=chunked)
    (q, k, *others), grouped = call.inputs, [0, 2, 4, 1, 3, 5]
    expected = of_transformers(q, k, *(x[:, grouped] for x in (*others, call.state)))
    for result, values in zip(run(call), expected, strict=True):
        assert error(result[:, grouped], values) < 1e-5


@pytest.mark.parametrize("replay", [False, True], ids=["snapshots", "replay"])
@pytest.mark.parametrize("channels", [False, True], ids=["gdn", "kda"])
def test_rounds_of_speculation_equal_transformers_on_the_accepted_tokens(channels, replay):
    accepted = [(count, 9 - count) for count in range(1, 9)] + [(0, 3), (2, 0)] * replay
    results = speculate(run, replay=replay, channels=channels, room=8, accepted=accepted)
    for start, (*inputs, y), last in zip(*results, strict=True):
        expected, state = of_transformers(*inputs, start[None])
        assert error(y, expected) < 1e-5
        assert error(last, state[0]) < 1e-5


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_raw_gates_equal_the_forget_gate_of_transformers(lower_bound):
    from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextForgetGate

    call = random_call(9, 1, dtype=F32, channels=True, raw=(24,), lower_bound=lower_bound, normalize=True)
    call = call.having(dt_bias=call.options["dt_bias"].ravel())
    config = SimpleNamespace(linear_head_dim=24, linear_num_heads=2, hidden_size=48, linear_lower_bound=lower_bound)
    gate = Glm5NextTextForgetGate(config).requires_grad_(False)
    gate.f_a_proj = gate.f_b_proj = torch.nn.Identity()
    gate.A_log[:], gate.dt_bias[:] = exact(call.options["a_log"]), exact(call.options["dt_bias"])
    q, k, v, raw, beta = call.inputs
    log_decay = gate(exact(raw).view(1, 9, 48))[0].numpy()
    expected = of_transformers(q, k, v, log_decay, exact(beta).sigmoid().numpy(), call.state)
    for results in (run(call), call.expected()):
        for result, values in zip(results, expected, strict=True):
            assert error(result, values) < 1e-5


def test_the_drafts_hold_key_decay_value_and_beta():
    call = random_call(1, 1, room=2, dtype=F32, group=1, channels=True)
    _, k, v, log_decay, beta = (x.ravel() for x in call.inputs)
    np.testing.assert_allclose(run(call)[2][0, 0, 0], [*k, *np.exp(log_decay), *v, *beta], rtol=1e-6)


def test_a_result_beyond_float16_needs_float32():
    call = SCENARIOS["a-state-of-a-million"]()
    assert 1e5 < np.abs(run(call)[0]).max() < np.inf
    assert np.isinf(run(call.having(out_dtype=None))[0]).any()


@in_each(ALL)
@pytest.mark.parametrize("name", ["ragged", "snapshots", "channels-replayed", "replay-of-no-tokens-at-all"])
def test_frameworks(framework, name):
    call = SCENARIOS[name]()
    call.check(run(call, framework))


@in_each(ALL)
@pytest.mark.parametrize("name", ["checkpoints-of-a-ragged-batch", "tiled-heads"])
def test_frameworks_in_chunks(framework, name):
    call = CHUNKED_SCENARIOS[name]()
    call.check(run(call, framework))


@in_each(SLICEABLE)
@pytest.mark.parametrize("chunked", [False, True])
def test_a_pool_may_be_part_of_each_row_of_a_larger_one(framework, chunked):
    call = random_call(6, 3, slots=[2, 0], chunked=chunked)
    wide = framework.put(np.stack([-call.state, call.state], 1))
    slots = framework.put(call.options["slots"])
    y, _ = nybble.delta_rule(*framework.put_all(call.inputs), wide[:, 1], slots=slots, chunked=chunked)
    call.check([framework.get(y), framework.get(wide)[:, 1]])
    np.testing.assert_array_equal(framework.get(wide)[:, 0], -call.state)


@in_each(ALL)
def test_no_state_is_zeros_for_each_sequence(framework):
    for call in (
        random_call(5, 3, offsets=[0, 2, 2, 5]),
        random_call(3, 1, channels=True),
        CHUNKED_SCENARIOS["tokens-of-no-sequence"](),
    ):
        options = {name: framework.put(x) if name == "offsets" else x for name, x in call.options.items()}
        results = nybble.delta_rule(*framework.put_all(call.inputs), **options)
        replace(call, state=np.zeros_like(call.state)).check([*map(framework.get, results)])


@in_each(WRITABLE)
def test_out_and_both_states_are_filled_and_returned(framework):
    call = random_call(4, 2, room=2, accepted=[2, 1], out_dtype="float32")
    out, (state, drafts) = framework.poisoned(4, 2, 6, dtype=F32), framework.put_all(call.states)
    results = nybble.delta_rule(
        *framework.put_all(call.inputs),
        state,
        drafts=drafts,
        accepted=framework.put(call.options["accepted"]),
        out=out,
        stream=framework.new_stream()[0] if framework.on_gpu else None,
    )
    assert list(map(id, results)) == list(map(id, (out, state, drafts)))
    call.check([*map(framework.get, results)])


@in_each(SLICEABLE)
def test_slots_with_gaps_or_in_common_are_refused(framework):
    call = random_call(2, 1, room=2)
    inputs, (state, drafts) = framework.put_all(call.inputs), framework.put_all(call.states)
    with refused("drafts has strides .*, but each slot must be contiguous"):
        nybble.delta_rule(*inputs, state, drafts=framework.put(call.states[1].repeat(2, -1))[..., ::2])
    with refused("overlaps"):
        nybble.delta_rule(*inputs, state, drafts=state.reshape(-1)[: 4 * 55].reshape(drafts.shape))


def floats(*shape):
    return normal(*shape, dtype=F32)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"offsets": (0, 4)}, TypeError, "offsets: got a tuple"),
        ({"offsets": []}, ValueError, "offsets is empty"),
        ({"offsets": [[0, 4]]}, ValueError, "offsets has shape"),
        ({"offsets": floats(3)}, TypeError, "offsets is float32"),
        ({"offsets": [0, 1, 4], "slots": [0]}, ValueError, "slots has shape"),
        ({"slots": [0, 1, 0]}, ValueError, "4 tokens"),
        ({"slots": [[[0]]]}, ValueError, "slots has shape"),
        ({"slots": np.uint8([0, 1])}, TypeError, "slots is uint8"),
        ({"slots": [[0], [1]], "accepted": [1]}, ValueError, "accepted has shape"),
        ({"slots": [0, 1], "accepted": [1, 1]}, ValueError, "accepted needs drafts"),
        ({"checkpoints": [0, 1]}, ValueError, "checkpoints has shape"),
        ({"drafts": floats(2, 2, 3, 54)}, ValueError, "drafts has shape"),
        ({"drafts": floats(2, 2, 9, 55)}, ValueError, "drafts has shape"),
        ({"drafts": floats(1, 2, 3, 55)}, ValueError, "drafts has shape"),
        ({"drafts": normal(2, 2, 3, 55)}, TypeError, "drafts is bfloat16"),
        ({"drafts": floats(2, 2, 3, 55), "slots": [[0], [1]]}, ValueError, "slots has shape .* with drafts"),
        ({"a_log": floats(2)}, ValueError, "dt_bias is None, but a_log and dt_bias must be given together"),
        ({"dt_bias": floats(2)}, ValueError, "a_log is None"),
        ({"a_log": floats(3), "dt_bias": floats(2)}, ValueError, "a_log has shape"),
        ({"a_log": floats(2), "dt_bias": floats(24)}, ValueError, "dt_bias has shape"),
        ({"lower_bound": -5}, ValueError, "lower_bound is given, but needs a_log and dt_bias"),
        ({"a_log": floats(2), "dt_bias": floats(2), "lower_bound": 0}, ValueError, "lower_bound is 0, but must be"),
        ({"a_log": floats(2), "dt_bias": floats(2), "lower_bound": "-5"}, TypeError, "lower_bound is '-5'"),
        ({"tiled_heads": 1}, TypeError, "tiled_heads is 1, but must be True or False"),
        ({"chunked": "yes"}, TypeError, "chunked is 'yes', but must be True or False"),
        ({"chunked": True, "drafts": floats(2, 2, 3, 55)}, ValueError, "chunked is True, but drafts needs"),
        ({"chunked": True, "out_dtype": "float32"}, ValueError, "chunked is True, but out_dtype needs"),
        ({"chunked": True, "slots": [[0], [1]]}, ValueError, "slots has shape .* in chunks"),
        ({"chunked": True, "slots": [0, 1, 0]}, ValueError, "4 tokens"),
        ({"chunked": True, "offsets": []}, ValueError, "offsets is empty"),
        ({"chunked": True, "offsets": [0, 4], "checkpoints": [0, 1]}, ValueError, "checkpoints has shape"),
        ({"chunked": True, "a_log": floats(2)}, ValueError, "dt_bias is None"),
        ({"chunked": True, "a_log": floats(2), "dt_bias": floats(2, 24)}, ValueError, "dt_bias has shape .* in chunks"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype is 'int8'"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_bad_options(options, kind, message):
    with refused(message, kind):
        run(random_call(4, 2).having(**options))


def test_bad_inputs():
    call = random_call(4, 2, channels=True)
    with refused("merge the batch into the tokens"):
        nybble.delta_rule(*(x.reshape(2, 2, *x.shape[1:]) for x in call.inputs), call.state)
    with refused("chunked is True, but lower_bound needs"):
        run(random_call(4, 2, raw=(), lower_bound=-5, chunked=True))
    with refused("offsets need arrays without a batch axis"):
        run(replace(call, inputs=[x[None] for x in random_call(4, 2).inputs]).having(offsets=[0, 4], chunked=True))
    with refused("each slot must be contiguous and apart from the others"):
        nybble.delta_rule(
            *call.inputs, np.lib.stride_tricks.as_strided(call.state, strides=(4, *call.state.strides[1:]))
        )
    with refused("state is None, but slots"):
        nybble.delta_rule(*call.inputs, slots=np.int32([0]))
    with refused("state has shape"):
        nybble.delta_rule(*call.inputs, call.state.swapaxes(2, 3).copy())
    for i, name in enumerate(["q", "k", "v", "log_decay", "beta"]):
        before, x, after = call.inputs[:i], call.inputs[i], call.inputs[i + 1 :]
        with refused("has shape"):
            nybble.delta_rule(*before, x[:2], *after, call.state)
        with refused(f"{name} is int32", TypeError):
            nybble.delta_rule(*before, x.astype(np.int32), *after, call.state)


@in_each(["numpy", *GPU])
def test_only_the_host_takes_long_keys(framework):
    call = random_call(2, 1, 129, channels=True, dtype=F16)
    if framework.on_gpu:
        with refused("a key has 129 elements, but on a GPU at most 128"):
            run(call, framework)
    else:
        call.check(run(call))
