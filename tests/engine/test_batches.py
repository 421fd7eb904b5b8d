"""Several sequences in one step, and the pools that they share."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import nybble
from nybble.engine.batching import BatchShape, Segment
from nybble.layers import Mlp
from nybble.models.registry import FAMILIES
from support.accuracy import Case
from support.engine import CONFIGS, HYBRID, case, prefilled
from support.models import arrays_of, oracle_logits, random_model, random_tokens, relative_error

# The new tokens of each sequence in each step: prompts, a chunk beside decoding, and decoding alone, twice.
STEPS = [(66, 3, 1), (1, 62, 1), (1, 1, 1), (1, 1, 1)]


def run_together(model, texts, fetch):
    """The logits of every sequence's tokens. Their pages interleave."""
    backend, rows = model._backend, [[] for _ in texts]
    pages, slots = backend.pages.take(2 * len(texts), "a test"), backend.states.take(len(texts), "a test")
    for slot in slots:
        backend.states.zero(slot)
    for counts in STEPS:
        segments = [
            Segment(text[len(own) : len(own) + count], len(own), pages[i :: len(texts)][::-1], slots[i])
            for i, (text, own, count) in enumerate(zip(texts, rows, counts, strict=True))
        ]
        logits = iter(fetch(backend.forward(segments, True)))
        for own, count in zip(rows, counts, strict=True):
            own += [next(logits) for _ in range(count)]
    return [np.stack(own) for own in rows]


@pytest.mark.parametrize("name", [HYBRID, "llama3"])
def test_a_batch_on_the_cpu(name):
    oracle, texts = random_model(CONFIGS[name]), [random_tokens(CONFIGS[name], 70, seed) for seed in range(3)]
    model = nybble.Model.from_arrays(CONFIGS[name], arrays_of(oracle), device="cpu")
    for text, logits in zip(texts, run_together(model, texts, np.array), strict=True):
        assert max(map(relative_error, logits, oracle_logits(oracle, text))) < 1e-3


@pytest.mark.parametrize("name", [HYBRID, "llama3"])
def test_a_batch_on_a_gpu(device, name):
    def fetch(logits):
        device.download(rows := np.empty(logits.shape, np.float32), logits.address)
        return rows

    oracle = random_model(CONFIGS[name])
    cases = [Case.of(CONFIGS[name], oracle, random_tokens(CONFIGS[name], 70, seed)) for seed in range(3)]
    for own, logits in zip(cases, run_together(cases[0].model(), [own.tokens for own in cases], fetch), strict=True):
        own.check(logits)


def test_the_indices_of_a_padded_decode_step():
    segments = [Segment([7], 64, [5, 2, 9], 3), Segment([8], 63, [4, 6], 0)]
    tokens, positions, cache_slots = [7, 8, -1], [64, 63, -1], [2 * 64, 4 * 64 + 63, -1]
    outputs, offsets, lengths, state_slots, table = [0, 1, -1], [0, 1, 2, 2], [65, 64, 0], [3, 0, -1], [5, 2, -1, -1, 4]
    expected = tokens + positions + outputs + offsets + lengths + state_slots + cache_slots + table
    assert BatchShape(3, 3, 4, False, False).pack(segments).tolist() == expected


def test_a_context_reuses_the_pages_and_the_state_of_a_dead_one(device):
    model, tokens = case(HYBRID).model(), case(HYBRID).tokens[:5]
    pages, states = model._backend.pages, model._backend.states
    first, kept = prefilled(model, tokens[::-1], capacity=130)[0], prefilled(model, tokens, capacity=6)
    taken = first._sequence._pages.copy()
    del first
    assert (pages.used, states.used) == (1, 1)
    second, logits = prefilled(model, tokens, capacity=200)
    assert second._sequence._pages == [*taken, 4]
    np.testing.assert_array_equal(logits, kept[1])
    np.testing.assert_array_equal(second.step(9), kept[0].step(9))
    del second, kept
    assert (pages.used, states.used, pages._region.nbytes, states._region.nbytes) == (0, 0, 0, 0)


def test_contexts_on_the_cpu_decode_in_turns_while_the_pools_move():
    oracle, tokens = random_model(CONFIGS[HYBRID]), random_tokens(CONFIGS[HYBRID], 70)
    model = nybble.Model.from_arrays(CONFIGS[HYBRID], arrays_of(oracle), device="cpu")
    expected, contexts = oracle_logits(oracle, tokens), []
    for turn in range(70):
        contexts += [model.context()] if turn % 20 == 0 else []
        for context in contexts:
            position = len(context)
            assert relative_error(context.step(tokens[position]), expected[position]) < 1e-3


def test_a_layer_with_a_forward_of_its_own_decodes_from_graphs(device, monkeypatch):
    @dataclass
    class Subclass(Mlp):
        def __call__(self, x, batch):
            calls.append(len(x))
            return super().__call__(x, batch)

    def describe(decoder):
        model = family.describe(decoder)
        layers = (replace(each, mlp=Subclass(each.mlp.gate_up, each.mlp.down)) for each in model.layers)
        return replace(model, layers=tuple(layers))

    family, calls = FAMILIES["llama"], []
    monkeypatch.setitem(FAMILIES, "llama", family._replace(describe=describe))
    source = case("llama")
    model = source.model()
    assert model._backend.declined == "the megakernel has no phases for Subclass"
    context = model.context(8)
    source.check(
        np.vstack([context.prefill(source.tokens[:5], all_logits=True), *map(context.step, source.tokens[5:8])])
    )
    assert calls == [16, 16, 1, 1]  # each layer's forward, once for each graph
