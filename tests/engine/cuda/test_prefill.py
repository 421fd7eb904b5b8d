"""The prefill on small models, and its hand-overs to and from the decode kernel."""

import signal
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import nybble
from nybble.engine.cuda import prefill, sequence
from support.accuracy import Case
from support.engine import CONFIGS, HYBRID, case, emulated, prefilled, whole_case
from support.models import random_model


@pytest.fixture
def launches(monkeypatch):
    """The number of tokens in each launch of the prefill."""
    counts, launch = [], prefill.Prefill.launch
    monkeypatch.setattr(prefill.Prefill, "launch", lambda self, f: counts.append(f["tokens"]) or launch(self, f))
    return counts


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers(device, name, launches):
    whole, tokens = whole_case(name, device)
    whole.check(whole.model().context(len(tokens) + 30).prefill(tokens, all_logits=True))
    assert launches == ([] if name == "qwen3_5-ratio2" else [len(tokens)])  # its keys have 20 dimensions


@pytest.mark.parametrize("name", ["pages-of-16", "group-of-12"])
def test_pieces_of_any_size(device, name, launches):
    long = case(name, 210 if emulated(device) else 2300)
    ends = [0, 1, 6, 7, 9, 73, 74, 78, 143, len(long.tokens) - 2, len(long.tokens)]
    context = long.model().context(len(long.tokens))
    long.check(np.concatenate([context.prefill(long.tokens[a:b], all_logits=True) for a, b in pairwise(ends)]))
    assert launches == [5, 64, 4, 65, 65 if emulated(device) else 2155]


def test_a_long_prompt_goes_in_chunks(device, monkeypatch, launches):
    monkeypatch.setattr(prefill, "_MOST_TOKENS", 64)
    monkeypatch.setattr(sequence, "_ALL_LOGITS_BYTES", 4 * 259 * 65)
    source = case(HYBRID)
    context, last = prefilled(source.model(), source.tokens)
    assert launches == [64, 6]
    context.reset()
    rows = context.prefill(source.tokens, all_logits=True)
    assert launches[2:] == [64, 1, 5]
    source.check(rows)
    source.check(np.vstack([rows[:-1], last]))
    assert context.decode(1) == [rows[-1].argmax()]


def test_bits_do_not_depend_on_the_capacity_or_on_earlier_prompts(device):
    source = case("qwen3")
    arrays = {name: array.clone() for name, array in source.arrays.items()}
    arrays["model.embed_tokens.weight"][7, 3] = float("nan")
    model, tokens = nybble.Model.from_arrays(source.config, arrays, device="cuda"), [1, 2, 3, 4, 5]
    context, expected = prefilled(model, tokens, capacity=4096)
    with pytest.raises(RuntimeError, match="NaN"):
        context.prefill([7] * 9)
    context.reset()
    np.testing.assert_array_equal(context.prefill(tokens), expected)
    np.testing.assert_array_equal(prefilled(model, tokens, capacity=5)[1], expected)


@pytest.mark.parametrize(("a_log", "length"), [(4.0, 64), (-14.0, 256)], ids=["forgets-at-once", "never-forgets"])
def test_extreme_decays(device, a_log, length):
    model = random_model(CONFIGS[HYBRID])
    model.model.layers[0].linear_attn.A_log.fill_(a_log)
    extreme = Case.of(CONFIGS[HYBRID], model, [7] * (64 if emulated(device) else length))
    extreme.check(extreme.model().context(length).prefill(extreme.tokens, all_logits=True))


def test_a_copy_with_another_capacity(device):
    source = case(HYBRID)
    context, _ = prefilled(source.model(), source.tokens[:5], capacity=6)
    np.testing.assert_array_equal(context._sequence.copy(500).append([9], False), context.step(9))


def test_an_interrupt_during_a_launch_leaves_a_consistent_context(device, monkeypatch, request):
    # A process that was started in the background ignores the signal.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )

    def interrupted(self, fields):
        end = launch(self, fields)
        signal.raise_signal(signal.SIGINT)
        return end

    monkeypatch.setattr(prefill, "_MOST_TOKENS", 64)
    source, launch = case(HYBRID), prefill.Prefill.launch
    model = source.model()
    context = model.context(100)
    with monkeypatch.context() as patch:
        patch.setattr(prefill.Prefill, "launch", interrupted)
        with pytest.raises(KeyboardInterrupt):
            context.prefill(source.tokens)
    assert len(context) == 64
    np.testing.assert_array_equal(context.step(9), prefilled(model, source.tokens[:64])[0].step(9))
