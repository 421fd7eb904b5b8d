"""The megakernel on small models: emulated everywhere, and on each tier where there is a GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import nybble
from nybble.engine import gpu as engine
from nybble.layers import Sampling
from nybble.megakernel import launch as launching
from nybble.megakernel import stepper
from nybble.megakernel.plan import Plan
from nybble.runtime import driver
from support.accuracy import Case
from support.engine import CONFIGS, HYBRID, case, emulated, prefilled, whole_case
from support.models import random_model


@pytest.fixture(autouse=True)
def _prompts_go_through_the_megakernel(monkeypatch):
    monkeypatch.setattr(engine, "_SHORT_PROMPT", 1 << 30)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers(device, name):
    whole = whole_case(name, emulated(device))
    model = whole.model()
    assert model.blocks
    whole.check(model.context(100).prefill(whole.tokens, all_logits=True))


@pytest.mark.parametrize("name", ["pages-of-16", "pages-of-32"])
def test_every_length_across_pages_splits_and_rounds(device, name):
    """A split's first page, its second, and its second round each begin at some length; so does the cache's end."""
    long = case(name, 210 if emulated(device) else 2300)
    for blocks in (1, 2) if emulated(device) else (1, 7, None):
        long.check(long.model(blocks=blocks).context(len(long.tokens)).prefill(long.tokens, all_logits=True))


@pytest.mark.parametrize(("a_log", "length"), [(4.0, 64), (-14.0, 256)], ids=["forgets-at-once", "never-forgets"])
def test_extreme_decays(device, a_log, length):
    model = random_model(CONFIGS[HYBRID])
    model.model.layers[0].linear_attn.A_log.fill_(a_log)
    extreme = Case.of(CONFIGS[HYBRID], model, [7] * (16 if emulated(device) else length))
    extreme.check(extreme.model().context(length).prefill(extreme.tokens, all_logits=True))


def test_a_ring_of_two_slots(device):
    device.shared_memory = 40 * 1024
    for name in ("pages-of-16", "qwen3_5_moe"):
        whole = whole_case(name, emulated(device))
        model, tokens = whole.model(), whole.tokens[: 18 if emulated(device) else None]
        assert model._backend.megakernel.plan.slots == 2
        whole.check(model.context(len(tokens) + 30).prefill(tokens, all_logits=True))


@pytest.mark.parametrize("name", [HYBRID, "llama", "qwen3_5_moe"])
def test_any_grid(device, name):
    if emulated(device):
        device.multiprocessors, device.shared_memory = 13, 55 * 1024
    whole = whole_case(name, emulated(device))
    tokens = whole.tokens[: 6 if emulated(device) else None]
    for blocks in (1, 7, device.multiprocessors - 1):
        model = whole.model(blocks=blocks)
        assert (model.blocks, model.max_blocks) == (blocks, device.multiprocessors)
        whole.check(model.context(len(tokens) + 30).prefill(tokens, all_logits=True))


def test_a_grid_that_cannot_be_resident_is_refused(device):
    with pytest.raises(ValueError, match=f"blocks is {device.multiprocessors + 1}, but at most"):
        case("llama").model(blocks=device.multiprocessors + 1)


def test_beside_a_display_launches_are_short_and_give_the_same_tokens(device, monkeypatch):
    def run():
        context = model.context(30)
        logits = context.prefill(case(HYBRID).tokens[:5], all_logits=True)
        tokens = context.copy().decode(8, **options)
        return logits.tolist(), tokens, context.decode(8, stop_tokens=tokens[3:4], **options), len(context)

    model, options = case(HYBRID).model(), {"temperature": 3.0, "repetition_penalty": 5.0, "seed": 1}
    expected, launch, steps = run(), model._backend.megakernel.launch, []
    monkeypatch.setattr(
        model._backend.megakernel, "launch", lambda fields: steps.append(fields["steps"]) or launch(fields)
    )
    device.has_watchdog = True
    for seconds, sizes in (0, [1] * 17), (1e9, [1, 2, 2, 1, 2, 4, 1, 1, 2, 4]):  # too slow a GPU, and a quick one
        monkeypatch.setattr(stepper, "_WATCHED_SECONDS", seconds)
        steps.clear()
        assert run() == expected
        assert steps == sizes


def test_bits_do_not_depend_on_launches_or_capacity(device, monkeypatch):
    model, tokens = case(HYBRID).model(), case(HYBRID).tokens[:9]
    whole = model.context(100).prefill(tokens, all_logits=True)
    stepped = model.context(4096)
    np.testing.assert_array_equal([stepped.step(token) for token in tokens], whole)
    np.testing.assert_array_equal(model.context(9).prefill(tokens), whole[-1])
    monkeypatch.setattr(engine, "_ALL_LOGITS_BYTES", 4 * whole[0].nbytes)
    np.testing.assert_array_equal(model.context(9).prefill(tokens, all_logits=True), whole)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_stored_type_gives_the_same_weights(device, dtype):
    source = case(HYBRID)
    narrow = {name: array.to(dtype) for name, array in source.arrays.items()}
    wide = {name: array.float() for name, array in narrow.items()}
    models = [nybble.Model.from_arrays(source.config, arrays, device="cuda") for arrays in (narrow, wide)]
    np.testing.assert_array_equal(*(prefilled(model, source.tokens[:2])[1] for model in models))


def test_reset_and_copy(device):
    model, tokens = case(HYBRID).model(), case(HYBRID).tokens
    context, expected = prefilled(model, tokens[:3])
    twin = context.copy()
    after = context.step(5)
    np.testing.assert_array_equal(twin.copy().step(5), after)
    assert twin.decode(1) == [expected.argmax()]
    context.reset()
    np.testing.assert_array_equal(context.prefill(tokens[:3]), expected)


def test_nan_is_an_error_and_a_reset_clears_it(device):
    source = case("qwen3_5-ratio2")
    arrays = {name: array.clone() for name, array in source.arrays.items()}
    arrays["model.embed_tokens.weight"][7, 3] = float("nan")
    context, expected = prefilled(nybble.Model.from_arrays(source.config, arrays, device="cuda"), [1, 2])
    with pytest.raises(RuntimeError, match="NaN"):
        context.prefill([7, 3, 4])
    for options in ({}, {"temperature": 1.0, "top_k": 5, "top_p": 0.5}):
        with pytest.raises(RuntimeError, match="NaN"):
            context.copy().decode(4, **options)
    context.reset()
    np.testing.assert_array_equal(context.prefill([1, 2]), expected)


def test_decode_stops_at_a_stop_token_and_at_the_capacity(device):
    model, prompt, options = case(HYBRID).model(), case(HYBRID).tokens[:2], {"temperature": 3.0, "seed": 1}
    start, _ = prefilled(model, prompt, capacity=8)
    free = start.copy().decode(100, **options)
    assert len(set(free)) == len(free) == 6
    for count in (1, 3):
        context = start.copy()
        assert context.decode(6, stop_tokens=[free[5], free[count - 1]], **options) == free[:count]
        assert len(context) == 2 + count
        np.testing.assert_array_equal(context.step(9), prefilled(model, [*prompt, *free[:count], 9])[1])


def test_tokens_stream_while_the_kernel_runs_and_closing_cancels_it(device):
    model = case("llama").model()
    context, _ = prefilled(model, [1], capacity=60000)
    running = context._sequence.decode(59000, Sampling(), frozenset())
    first = [next(running) for _ in range(3)]
    running.close()
    held = context._sequence.tokens
    assert held[:4] == [1, *first]
    assert len(held) < 50000
    np.testing.assert_array_equal(context.copy().step(9), prefilled(model, [*held, 9])[1])


def test_an_interrupt_just_after_the_launch_leaves_a_consistent_context(device, monkeypatch):
    def interrupted(self, fields):
        launch(self, fields)
        raise KeyboardInterrupt

    model, launch = case(HYBRID).model(), launching.Megakernel.launch
    context, _ = prefilled(model, [1], capacity=60000)
    with monkeypatch.context() as patch:
        patch.setattr(launching.Megakernel, "launch", interrupted)
        with pytest.raises(KeyboardInterrupt):
            context.decode(59000, stop_tokens=())
    held = list(context._sequence.tokens)
    assert 1 < len(held) < 50000
    np.testing.assert_array_equal(context.step(9), prefilled(model, [*held, 9])[1])


def test_two_engines_on_two_streams_both_finish(gpu, monkeypatch):
    """Each wants every multiprocessor, so they would wait for each other for ever if both were half resident."""
    first = prefilled(case(HYBRID).model(), [1], capacity=3000)[0]
    other = driver.Device(gpu.index, gpu.tier)
    other.shared_memory = gpu.shared_memory
    monkeypatch.setattr(driver.Device, "get", lambda index: other)
    second = prefilled(case(HYBRID).model(), [1], capacity=3000)[0]
    expected = first.copy().decode(2000)
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(lambda context: [t for _ in range(100) for t in context.decode(20)], (first, second))
        assert list(runs) == [expected, expected]


def test_a_wait_with_no_writer_ends_in_an_error(device, monkeypatch):
    def forgetful(plan):
        ranges = whole(plan)
        ranges["count"][0, 1] -= 1  # nobody embeds these columns
        return ranges

    whole = Plan.ranges
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "ranges", forgetful)
        patch.setattr(launching, "_PATIENCE", 256)
        broken = case("pages-of-32").model(blocks=2)
    with pytest.raises(RuntimeError, match="gave up waiting"):
        broken.context(5000).prefill([1] * 5000)
    case("llama").check(case("llama").model().context(4).prefill(case("llama").tokens[:4], all_logits=True))


def test_models_in_two_threads_take_turns(device):
    models = [case(HYBRID).model(), case("llama").model()] * 2
    steps = 3 if emulated(device) else 1000
    results = [None] * len(models)

    def run(index):
        context, _ = prefilled(models[index], [1], capacity=steps + 1)
        results[index] = [context.decode(1)[0] for _ in range(steps)]

    threads = [threading.Thread(target=run, args=(index,)) for index in range(len(models))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [prefilled(model, [1], capacity=steps + 1)[0].decode(steps) for model in models]


@pytest.mark.parametrize("then", ["decode", "prefill"])
def test_an_interrupt_while_a_launch_is_settled_cannot_overrun_the_caches(device, monkeypatch, then):
    def interrupted(self):
        if self._running:
            raise KeyboardInterrupt

    context, _ = prefilled(case("llama").model(), [1], capacity=5)
    with monkeypatch.context() as patch:
        patch.setattr(stepper.Stepper, "settle", interrupted)
        with pytest.raises(KeyboardInterrupt):
            context.decode(3, stop_tokens=())
    if then == "decode":
        assert len(context.decode(4, stop_tokens=())) == 1
    else:
        with pytest.raises(ValueError, match="cannot append 4 tokens"):
            context.prefill([1] * 4)
