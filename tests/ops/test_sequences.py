"""`attention`, `delta_rule` and `causal_conv` as their callers meet them, in every framework."""

import numpy as np
import pytest

import nybble
from support.errors import refused
from support.frameworks import ALL, BF16, GPU, JAX, SLICEABLE, WRITABLE, Foreign, NumPy, error, in_each, normal
from support.sequences import (
    ATTENTION,
    CAUSAL_CONV,
    DELTA_RULE,
    attention_inputs,
    conv_inputs,
    delta_inputs,
    each_family,
    each_recurrence,
    expected_attention,
)


def first(results):
    return results[0] if isinstance(results, tuple) else results


@in_each(ALL)
@each_family
@pytest.mark.parametrize(("batch", "dtype"), [((), BF16), ((3,), np.float16)], ids=["one-bf16", "batch-fp16"])
def test_defaults_and_options(framework, family, batch, dtype):
    arrays = family.inputs(7, batch=batch, dtype=dtype)
    for options in ({}, family.options):
        family.check(framework, family.function(*framework.put_all(arrays), **options), arrays, **options)


@each_family
@pytest.mark.parametrize("tokens", [1, 300])
def test_float32_on_the_host(family, tokens):
    arrays = family.inputs(tokens, batch=(2,), dtype=np.float32)
    for options in ({}, family.options):
        results = family.function(*NumPy().put_all(arrays), **options)
        family._replace(tolerance=1e-5).check(NumPy(), results, arrays, **options)


@in_each(ALL)
def test_attention_with_a_gate_and_more_queries_than_keys(framework):
    (q, k, v), gate = attention_inputs(7, 4, 21), normal(7, 6, 21, seed=3)
    y = framework.get(nybble.attention(*framework.put_all([q, k, v]), gate=framework.put(gate)))
    assert error(y, expected_attention(q, k, v, gate=gate)) < ATTENTION.tolerance
    assert not y[:3].any()
    assert not framework.get(nybble.attention(*framework.put_all([q, k[:0], v[:0]]), causal=False)).any()


@in_each(ALL)
@each_family
@pytest.mark.parametrize(("tokens", "batch"), [(0, ()), (0, (2,)), (3, (0,))], ids=str)
def test_no_tokens(framework, family, tokens, batch):
    arrays = family.inputs(tokens, batch=batch)
    results = family.function(*framework.put_all(arrays))
    assert framework.get(first(results)).shape == arrays[family.like].shape
    if family is not ATTENTION:
        assert framework.get(results[1]).tobytes() == arrays[-1].tobytes()


@in_each(ALL)
def test_one_tap_has_an_empty_state(framework):
    arrays = conv_inputs(5, 8, 1)
    for count in (2, 3):
        y, state = nybble.causal_conv(*framework.put_all(arrays[:count]))
        assert error(framework.get(y), arrays[0].astype(float) * arrays[1].T.astype(float)) < CAUSAL_CONV.tolerance
        assert framework.get(state).shape == (1, 8, 0)


@in_each(ALL)
@each_recurrence
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_pieces_from_no_state_equal_the_whole_from_zeros(framework, family, batch):
    *inputs, state = family.inputs(9, batch=batch)
    expected, expected_state = family.oracle(*inputs, np.zeros_like(state))
    state, pieces = None, []
    for piece in (range(2), range(2, 3), range(3, 9)):
        cut = [x.take(piece, len(batch)) if i in family.per_token else x for i, x in enumerate(inputs)]
        y, state = family.function(*framework.put_all(cut), state)
        pieces.append(framework.get(y))
    assert error(np.concatenate(pieces, len(batch)), expected) < family.tolerance
    assert error(framework.get(state), expected_state) < family.tolerance


@in_each(WRITABLE)
@each_family
def test_out_and_state_are_filled_and_returned(framework, family):
    arrays = family.inputs(5)
    given, out = framework.put_all(arrays), framework.poisoned(*arrays[family.like].shape)
    stream = framework.new_stream()[0] if framework.on_gpu else None
    results = family.function(*given, out=out, stream=stream)
    assert first(results) is out
    assert family is ATTENTION or results[1] is given[-1]
    family.check(framework, results, arrays)


@in_each(SLICEABLE)
@each_recurrence
def test_a_slice_of_a_pool_is_updated_and_the_other_slots_stay(framework, family):
    arrays = family.inputs(5, batch=(2,))
    before = np.concatenate([-arrays[-1][:1], arrays[-1], -arrays[-1][1:]])
    pool = framework.put(before)
    y, _ = family.function(*framework.put_all(arrays[:-1]), pool[1:3])
    family.check(framework, (y, pool[1:3]), arrays)
    assert framework.get(pool)[::3].tobytes() == before[::3].tobytes()


@in_each(SLICEABLE)
def test_a_layer_on_columns_of_one_projection(framework):
    """The convolution's rows hold q, k and v, each with two heads of 20."""
    x, weight, history = conv_inputs(6, 120)
    *_, log_decay, beta, state = delta_inputs(6, 20, 20, group=1)
    wide = framework.poisoned(6, 123)
    filtered, _ = nybble.causal_conv(*framework.put_all([x, weight, history]), activation="silu", out=wide[:, 1:121])
    parts = [filtered.reshape(6, 3, 2, 20)[:, i] for i in range(3)]
    results = nybble.delta_rule(*parts, *framework.put_all([log_decay, beta, state]), normalize=True)
    wide = framework.get(wide)
    assert error(wide[:, 1:121], CAUSAL_CONV.oracle(x, weight, history, activation="silu")[0]) < CAUSAL_CONV.tolerance
    assert np.isnan(wide[:, [0, 121, 122]].astype(np.float32)).all()
    parts = wide[:, 1:121].reshape(6, 3, 2, 20).swapaxes(0, 1)
    DELTA_RULE.check(framework, results, [*parts, log_decay, beta, state], normalize=True)


@in_each(ALL)
@each_recurrence
def test_bad_states(framework, family):
    *inputs, state = family.inputs(5)
    with refused("state is bfloat16, but must be float32", TypeError):
        family.function(*framework.put_all([*inputs, state.astype(BF16)]))
    for wrong in (state[0], np.concatenate([state, state]), state.swapaxes(-1, -2)):
        with refused(r"state has shape .*, but must be \[slots, .*here \[1, "):
            family.function(*framework.put_all([*inputs, wrong]))
    with refused("state: got a list", TypeError):
        family.function(*framework.put_all(inputs), [0.0])


@in_each(SLICEABLE)
@each_recurrence
def test_a_slot_with_gaps_is_refused(framework, family):
    *inputs, state = family.inputs(5)
    with refused("state has strides .*, but each slot must be contiguous"):
        family.function(*framework.put_all(inputs), framework.put(state.repeat(2, -1))[..., ::2])


@in_each(SLICEABLE)
def test_a_state_that_overlaps_is_refused(framework):
    x, _, state = conv_inputs(3, 8)
    memory = framework.put(normal(60, dtype=np.float32))
    with refused("state overlaps another input"):
        nybble.causal_conv(framework.put(x), memory[:32].reshape(8, 4), memory[31:55].reshape(state.shape))
    with refused("out overlaps an input"):
        out = memory[:12].view(framework.put(x).dtype).reshape(x.shape)
        nybble.causal_conv(framework.put(x), memory[40:56].reshape(8, 2), memory[11:19].reshape(1, 8, 1), out=out)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign], ids=["numpy", "dlpack"])
def test_a_read_only_state_is_refused(wrap):
    x, weight, state = conv_inputs(5, 8, dtype=np.float16)
    state.flags.writeable = False
    for given in (state, wrap(state)):
        with refused("state is read-only"):
            nybble.causal_conv(wrap(x), wrap(weight), given)


def test_a_state_that_numpy_would_have_to_copy_is_refused():
    x, weight, state = conv_inputs(5, 8)
    with refused("state is read-only or byte-swapped"):
        nybble.causal_conv(x, weight, state.astype(">f4"))
    with refused("state is not aligned"):
        nybble.causal_conv(x, weight, np.zeros(state.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(state.shape))


@in_each(JAX)
def test_a_state_of_jax_is_not_written_through_dlpack(framework):
    x, weight, state = framework.put_all(conv_inputs(5, 8))
    with refused("state is read-only"):
        nybble.causal_conv(Foreign(x), Foreign(weight), state)


@in_each(WRITABLE)
@each_recurrence
def test_a_refused_call_leaves_the_state(framework, family):
    arrays = family.inputs(5)
    given = framework.put_all(arrays)
    with refused(r"out has shape \[5\], but needs \[5, "):
        family.function(*given, out=framework.poisoned(5), stream=0 if framework.on_gpu else None)
    assert framework.get(given[-1]).tobytes() == arrays[-1].tobytes()


@in_each(["numpy", "torch", "jax", "dlpack", "torch-gpu"])
@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (ATTENTION, {0: (5, 24)}, r"q has shape \[5, 24\], but needs \[tokens, heads, dim\] or \[batch, tokens"),
        (ATTENTION, {0: (1, 5, 6, 24)}, "need the same batch and head size"),
        (ATTENTION, {0: (2, 5, 6, 24), 1: (1, 8, 2, 24)}, "need the same batch and head size"),
        (ATTENTION, {0: (5, 6, 16)}, "need the same batch and head size"),
        (ATTENTION, {0: (5, 3, 24)}, "q has 3 heads, but needs a multiple of k's 2"),
        (ATTENTION, {1: (8, 0, 24)}, "k has shape .*only its batch and its tokens may be empty"),
        (ATTENTION, {2: (7, 2, 24)}, r"v has shape \[7, 2, 24\], but needs \[8, 2, 24\], like k"),
        (DELTA_RULE, {1: (5, 2, 16)}, r"k has shape \[5, 2, 16\], but needs \[5, 2, 24\], like q"),
        (DELTA_RULE, {2: (4, 4, 16)}, "need the same batch and tokens"),
        (DELTA_RULE, {2: (5, 2, 4, 16)}, "need the same batch and tokens"),
        (DELTA_RULE, {2: ()}, r"v has shape \[\], but needs \[tokens, heads, value\]"),
        (DELTA_RULE, {2: (5, 3, 16)}, "v has 3 heads, but needs a multiple of k's 2"),
        (DELTA_RULE, {3: (5, 24)}, r"log_decay has shape \[5, 24\], but needs \[5, 4\]"),
        (DELTA_RULE, {4: (5, 2)}, r"beta has shape \[5, 2\], but needs \[5, 4\]"),
        (CAUSAL_CONV, {0: (40,)}, r"x has shape \[40\], but needs \[tokens, channels\]"),
        (CAUSAL_CONV, {1: (40, 1, 4)}, r"weight has shape \[40, 1, 4\], but needs \[40, taps\]"),
        (CAUSAL_CONV, {1: (4, 40)}, r"weight has shape \[4, 40\], but needs \[40, taps\]"),
        (CAUSAL_CONV, {1: (40, 0)}, "at least one tap"),
    ],
    ids=lambda value: getattr(value, "name", None) or (str(value).replace(" ", "") if isinstance(value, dict) else ""),
)
def test_bad_shapes(framework, family, changes, message):
    arrays = framework.put_all([np.ones(changes.get(i, x.shape), x.dtype) for i, x in enumerate(family.inputs(5))])
    for given in [arrays] if family is ATTENTION else [arrays, arrays[:-1]]:
        with refused(message):
            family.function(*given)


@in_each(ALL)
@each_family
def test_bad_dtypes(framework, family):
    arrays = family.inputs(5)
    for i, array in enumerate(arrays):
        with refused("is int32, but must be", TypeError):
            family.function(*framework.put_all([*arrays[:i], array.astype(np.int32), *arrays[i + 1 :]]))
    if family is not CAUSAL_CONV:
        with refused("v is float16, but must be bfloat16 like q", TypeError):
            family.function(*framework.put_all([*arrays[:2], arrays[2].astype(np.float16), *arrays[3:]]))


@pytest.mark.parametrize(
    ("family", "options", "kind", "message"),
    [
        (ATTENTION, {"scale": -1}, ValueError, "scale is -1, but must be from 0"),
        (ATTENTION, {"scale": float("nan")}, ValueError, "scale is nan"),
        (ATTENTION, {"causal": "no"}, TypeError, "causal is 'no', but must be True or False"),
        (ATTENTION, {"gate": 1.0}, TypeError, "gate: got a float"),
        (ATTENTION, {"gate": normal(5, 6, 1)}, ValueError, r"gate has shape \[5, 6, 1\], but needs \[5, 6, 24\]"),
        (ATTENTION, {"gate": np.ones((5, 6, 24), "f4")}, TypeError, "gate is float32, but must be bfloat16 like q"),
        (DELTA_RULE, {"scale": "1"}, TypeError, "scale is '1', but must be a number"),
        (DELTA_RULE, {"scale": float("inf")}, ValueError, "scale is inf"),
        (DELTA_RULE, {"normalize": None}, TypeError, "normalize is None"),
        (CAUSAL_CONV, {"activation": "relu"}, ValueError, "activation is 'relu'"),
        (CAUSAL_CONV, {"stream": 0}, ValueError, "the arrays are on the CPU"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_bad_options(family, options, kind, message):
    with refused(message, kind):
        family.function(*family.inputs(5), **options)


@each_recurrence
def test_a_stream_needs_a_state(family):
    with refused("stream= needs a state"):
        family.function(*family.inputs(5)[:-1], stream=0)


@in_each(["torch", "jax", "cupy"])
def test_a_state_of_another_framework(framework):
    x, weight, state = conv_inputs(5, 8)
    with refused("another input is of NumPy", TypeError):
        nybble.causal_conv(framework.put(x), framework.put(weight), state)


@in_each(["numpy", *GPU])
@pytest.mark.parametrize(
    ("family", "arrays", "kind", "message"),
    [
        (ATTENTION, attention_inputs(2, 2, 257), ValueError, "a GPU takes at most 256 elements in a head"),
        (DELTA_RULE, delta_inputs(2, 129, 8), ValueError, "a GPU takes at most 128 elements in a key"),
        (CAUSAL_CONV, conv_inputs(2, 8, 5), ValueError, "a GPU takes at most 4 taps"),
        (CAUSAL_CONV, conv_inputs(2, 8, dtype=np.float32), TypeError, "x is float32.*cast it first"),
    ],
    ids=["head", "key", "taps", "float32"],
)
def test_what_only_the_host_takes(framework, family, arrays, kind, message):
    if framework.on_gpu:
        with refused(message, kind):
            family.function(*framework.put_all(arrays))
    else:
        family.check(framework, family.function(*framework.put_all(arrays)), arrays)
