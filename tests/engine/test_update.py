"""New weights in place of the old."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import nybble
from nybble.engine import eager
from support.engine import CONFIGS, HYBRID, ONE_LAYER, ONE_MOE_LAYER, prefilled
from support.errors import refused
from support.gguf_models import write_gguf
from support.models import arrays_of, oracle_logits, random_model, random_tokens, relative_error
from support.replies import check_reply

UP = "model.layers.0.mlp.up_proj.weight"


def load(config, seed=0, device="cpu", **options):
    return nybble.Model.from_arrays(config, arrays_of(random_model(config, seed)), device=device, **options)


def behaviour(model):
    """Through graphs, the megakernel and the scheduler."""
    context, logits = prefilled(model, [5, 4, 3, 2, 1])
    return logits, context.step(7), model.generate([1, 2, 3, 4], max_tokens=3).tokens


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy, jnp.asarray], ids=["torch", "numpy", "jax"])
@pytest.mark.parametrize("name", [HYBRID, "qwen3_moe"])
def test_the_model_becomes_the_new_one(name, convert):
    model, oracle = load(CONFIGS[name], prefix_cache=True), random_model(CONFIGS[name], 1)
    prompt, options = random_tokens(CONFIGS[name], 100), {"max_tokens": 3, "logprobs": 1}
    assert [model.generate(prompt, **options).cached_tokens for _ in range(2)] == [0, 64]
    model.update({name: convert(array) for name, array in oracle.state_dict().items()})
    reply = model.generate(prompt, **options)
    assert reply.cached_tokens == 0
    check_reply(oracle, prompt, options, reply)


@pytest.mark.parametrize(("name", "format"), [(HYBRID, None), ("granitemoe", None), ("llama3", "fp8")])
def test_on_a_gpu_it_is_in_place_and_as_if_loaded_anew(device, name, format):
    def arrays(seed, scale):
        stored = partial(nybble.quantize, format=format) if format else lambda x: x
        floats = arrays_of(random_model(CONFIGS[name], seed))
        return {key: stored(x * scale) if x.ndim > 1 else x for key, x in floats.items()}

    def make(*which):
        return nybble.Model.from_arrays(CONFIGS[name], arrays(*which), device="cuda")

    model = make(0, 2**-9)  # so that the gains change too
    behaviour(model)
    captured = dict(model._backend.graphs._captured)
    model.update(arrays(1, 1))
    np.testing.assert_equal(behaviour(model), behaviour(make(1, 1)))
    assert model._backend.graphs._captured == captured


def check_quantizing(place):
    model = load(ONE_LAYER, 0, place, quantize="fp8")
    model.update({name: array.to(place) for name, array in arrays_of(random_model(ONE_LAYER, 1)).items()})
    np.testing.assert_equal(behaviour(model), behaviour(load(ONE_LAYER, 1, place, quantize="fp8")))


def test_new_weights_are_quantized_as_the_old_were():
    check_quantizing("cpu")


def test_a_gpu_quantizes_them_from_its_own_memory(any_gpu):
    check_quantizing("cuda")


def one_by_one(arrays):
    """As checkpoints store experts, and with the prefix of a multimodal model."""
    result = {}
    for name, array in arrays.items():
        name = name.replace("model.", "model.language_model.", 1)
        stem, _, part = name.rpartition(".")
        if part not in ("gate_up_proj", "down_proj"):
            result[name] = array
            continue
        stacks = dict(zip(("gate", "up"), array.chunk(2, 1), strict=True)) if "up" in part else {"down": array}
        result |= {f"{stem}.{i}.{kind}_proj.weight": x for kind, stack in stacks.items() for i, x in enumerate(stack)}
    return result


@pytest.mark.parametrize("is_first", [True, False])
def test_names_and_experts_may_come_in_another_form(is_first):
    config = CONFIGS["qwen3_5_moe"]
    old, new = (arrays_of(random_model(config, seed)) for seed in range(2))
    model = nybble.Model.from_arrays(config, one_by_one(old) if is_first else old, device="cpu")
    model.update(new if is_first else one_by_one(new))
    assert relative_error(behaviour(model)[0], oracle_logits(random_model(config, 1), [5, 4, 3, 2, 1])[-1]) < 1e-3


def test_a_state_dict_updates_a_saved_model(tmp_path):
    random_model(ONE_MOE_LAYER).save_pretrained(tmp_path)
    model, oracle = nybble.load(tmp_path, device="cpu"), random_model(ONE_MOE_LAYER, 1)
    model.update(oracle.state_dict())
    assert relative_error(behaviour(model)[0], oracle_logits(oracle, [5, 4, 3, 2, 1])[-1]) < 1e-3


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda arrays: arrays.pop(UP), ValueError, f"tensor {UP} is missing"),
        (lambda arrays: arrays.update({UP: torch.zeros(3, 3)}), ValueError, r"has shape \[3, 3\]"),
        (lambda arrays: arrays.update({UP: arrays[UP].int()}), TypeError, "has dtype int32"),
        (lambda arrays: arrays.update({UP: nybble.quantize(arrays[UP], "int8")}), ValueError, "is a Weight in int8"),
        (lambda arrays: arrays.update({"lm_head.weight": torch.zeros(263, 120)}), ValueError, "head is tied"),
    ],
)
def test_a_bad_tensor_changes_nothing(change, error, message):
    config = ONE_LAYER | {"tie_word_embeddings": True}
    model, arrays = load(config), arrays_of(random_model(config, 1))
    before = behaviour(model)
    change(arrays)
    with refused(message, error):
        model.update(arrays)
    np.testing.assert_equal(behaviour(model), before)


def test_a_gguf_model_is_refused(tmp_path):
    write_gguf(tmp_path / "model.gguf", ONE_LAYER, arrays := arrays_of(random_model(ONE_LAYER)))
    with refused("a model from a GGUF file cannot be updated"):
        nybble.load(tmp_path / "model.gguf", device="cpu").update(arrays)


def test_half_an_update_answers_nothing(monkeypatch):
    def fail(*_):
        raise MemoryError

    model, arrays = load(ONE_LAYER), arrays_of(random_model(ONE_LAYER, 1))
    context = model.context()
    with monkeypatch.context() as patch:
        patch.setattr(eager, "load_on_host", fail)
        with pytest.raises(MemoryError):
            model.update(arrays)
    for call in (model.context, partial(context.step, 1), lambda: model.generate([1])):
        with refused("failed halfway", RuntimeError):
            call()
    model.update(arrays)
    np.testing.assert_equal(behaviour(model), behaviour(load(ONE_LAYER, 1)))


def test_each_request_gets_the_weights_of_the_last_update_before_it():
    model, go = load(ONE_LAYER), threading.Event()
    forward, options = model._backend.forward, {"max_tokens": 5, "logprobs": 0}
    model._backend.forward = lambda *arguments: go.wait() and forward(*arguments)
    streams, updates = [model.stream([1, 2], **options)], []
    with ThreadPoolExecutor() as pool:
        for seed in (1, 2, 3):
            updates.append(pool.submit(model.update, arrays_of(random_model(ONE_LAYER, seed))))
            while len(model._engine._pauses) < seed:
                time.sleep(0.001)
            streams.append(model.stream([1, 2], **options))
        go.set()
    assert [update.result() for update in updates] == [None] * 3
    for seed, stream in enumerate(streams):
        assert (list(stream), len(stream.reply.tokens)) == ([], 5)
        check_reply(random_model(ONE_LAYER, seed), [1, 2], options, stream.reply)


def check_an_update_within_a_call(place, call):
    """Just after the context has found its caches to be fresh."""
    model = load(ONE_LAYER, 0, place)
    context, _ = prefilled(model, [1, 2])
    check = context._sequence.check

    def then_update():
        del context._sequence.check
        check()
        model.update(arrays_of(random_model(ONE_LAYER, 1)))

    context._sequence.check = then_update
    with refused("weights have been updated since this context", RuntimeError):
        call(context)


CALLS = {
    "step": lambda context: context.step(3),
    "decode": lambda context: context.decode(3, stop_tokens=()),
    "copy": lambda context: context.copy().step(3),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_context_gives_nothing_from_two_sets_of_weights(call):
    check_an_update_within_a_call("cpu", CALLS[call])


@pytest.mark.parametrize("call", CALLS)
def test_nor_does_it_on_a_gpu(device, call):
    check_an_update_within_a_call("cuda", CALLS[call])


def test_a_context_waits_for_an_update_that_has_begun(monkeypatch):
    model, inside, go = load(ONE_LAYER), threading.Event(), threading.Event()
    reload, empty, oracle = model._backend.reload, model.context(), random_model(ONE_LAYER, 1)
    monkeypatch.setattr(model._backend, "reload", lambda values: (inside.set(), go.wait(), reload(values)))
    with ThreadPoolExecutor() as pool:
        pool.submit(model.update, arrays_of(oracle))
        inside.wait()
        steps = [pool.submit(empty.step, 3), pool.submit(lambda: model.context().step(3))]
        time.sleep(0.05)
        go.set()
    for step in steps:
        assert relative_error(step.result(), oracle_logits(oracle, [3])[-1]) < 1e-3


def test_a_context_from_before_must_be_reset():
    model = load(ONE_LAYER)
    (old, _), empty = prefilled(model, [1, 2]), model.context()
    model.update(arrays_of(oracle := random_model(ONE_LAYER, 1)))
    for call in (old.copy, partial(old.step, 1), partial(old.decode, 1)):
        with refused("weights have been updated since this context", RuntimeError):
            call()
    old.reset()
    for context in (old, empty):
        context.step(3)
        assert relative_error(context.copy().step(4), oracle_logits(oracle, [3, 4])[-1]) < 1e-3


def test_ctrl_c_while_an_update_waits_changes_nothing():
    model, go, arrays = load(ONE_LAYER), threading.Event(), arrays_of(random_model(ONE_LAYER, 1))
    forward, options = model._backend.forward, {"max_tokens": 30, "logprobs": 0}

    def interrupt_the_update(*arguments):
        if not go.is_set():
            while not model._engine._pauses:
                time.sleep(0.001)
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            go.wait()
        return forward(*arguments)

    model._backend.forward, inherited = interrupt_the_update, signal.signal(signal.SIGINT, signal.default_int_handler)
    stream = model.stream([1, 2], **options)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.update(arrays)
    finally:
        signal.signal(signal.SIGINT, inherited)
        go.set()
    model.update(arrays)
    assert (list(stream), len(stream.reply.tokens)) == ([], 30)
    check_reply(random_model(ONE_LAYER), [1, 2], options, stream.reply)
    check_reply(random_model(ONE_LAYER, 1), [1, 2], options, model.generate([1, 2], **options))
