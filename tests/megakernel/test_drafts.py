"""Drafting, verifying and rolling back within a launch of the megakernel."""

import functools
from collections import Counter

import numpy as np
import pytest
import torch

import nybble
from nybble.engine.drafters import ngram_drafts
from nybble.engine.speculation import Policy, Speculator
from nybble.layers import draft_vocabulary
from nybble.megakernel.rows import RowStepper
from support.engine import CONFIGS, HYBRID, ONE_LAYER, emulated
from support.families import FAMILIES
from support.low_bit import blocky
from support.models import arrays_of, random_model, random_tokens, relative_error
from support.mtp import with_head
from support.replies import noise
from support.scripted import is_idle

MODELS = {
    "hybrid": CONFIGS[HYBRID],
    "pages-of-16": CONFIGS["pages-of-16"],
    "group-of-12": CONFIGS["group-of-12"],
    "group-of-3": ONE_LAYER | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 128},
    "windows": FAMILIES["gemma3"],
    "longrope": FAMILIES["phi3-longrope"] | {"original_max_position_embeddings": 200},
}
OPTIONS = {
    "greedy": {"repetition_penalty": 30.0},
    "sampled": {"temperature": 3.0, "seed": 3, "top_k": 200, "top_p": 0.95, "repetition_penalty": 1.3},
}


@functools.cache
def arrays(name):
    return arrays_of(random_model(MODELS[name]))


def loaded(name, speculate, **options):
    if name not in MODELS:
        return blocky(name).model(speculate=speculate, **options)
    return nybble.Model.from_arrays(MODELS[name], arrays(name), device="cuda", speculate=speculate, **options)


def logits_of(model, rows):
    return np.stack(model._backend.fetch(model._backend.decoder.logits[row] for row in rows)())


@pytest.fixture
def always(monkeypatch):
    """Gives a function after which every round has so many drafts. It returns how many each round accepts."""

    def draft(count):
        accepted = []
        monkeypatch.setattr(Policy, "drafts", lambda self, tokens, most: count * (len(tokens) >= self.resume_at))
        monkeypatch.setattr(Speculator, "record", lambda self, request, drafted, hits: accepted.append(hits))
        return accepted

    return draft


def planted(truth, start, count):
    """`start` tokens in which n-gram lookup finds 0, 1, 2 ... right drafts in turn, as far as there is room."""
    history, at, right = [], start, 0
    while at + count + 1 < len(truth) and len(history) + right + 3 <= start:
        history += [*truth[at - 1 : at + 1 + right], int(truth[at + 1 + right] == 0)]
        at, right = at + 1 + right, (right + 1) % (count + 1)
    return [0] * (start - len(history)) + history


def plant(monkeypatch, history):
    """The kernel's lookup sees this in place of the prompt."""
    place = RowStepper._place_history
    monkeypatch.setattr(
        RowStepper, "_place_history", lambda self, t, steps: place(self, [*history, *t[len(history) :]], steps)
    )


def check_same_bits(monkeypatch, always, name, prompt, count, options, **load):
    """The last tokens run without drafts, so their logits depend on all that the rounds have left in the caches."""
    expected = (plain := loaded(name, None, **load)).generate(prompt, **options)
    history, accepted = planted(prompt + expected.tokens, len(prompt), count), always(count)
    with monkeypatch.context() as patch:
        plant(patch, history)
        reply = (model := loaded(name, "ngram", **load)).generate(prompt, **options)
    assert reply.tokens == expected.tokens
    assert is_idle(model)
    if reply.finish_reason == "length":
        np.testing.assert_array_equal(logits_of(model, [0]), logits_of(plain, [0]))
    return [*history, *expected.tokens], accepted


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", [*MODELS, "nvfp4", "gguf", "act-order"])
def test_the_same_bits_at_every_number_accepted(several, monkeypatch, always, name, options):
    """Across the ends of pages, past a window, and past LongRoPE's short length."""
    if emulated(several) and (name not in MODELS or (options == "greedy") != (name == "pages-of-16")):
        pytest.skip("the emulator is too slow for all")
    count = 7 if name in ("hybrid", "group-of-3") else 3
    length, tokens = (115, 48 if count == 7 else 22) if emulated(several) else (1000, 700)
    prompt = np.random.default_rng(0).integers(30, size=190 if name == "longrope" else length).tolist()
    history, accepted = check_same_bits(
        monkeypatch, always, name, prompt, count, OPTIONS[options] | {"max_tokens": tokens}
    )
    if name != "longrope":  # which reads its tokens again
        assert set(accepted) == set(range(count + 1))
        at = len(prompt) + 1
        for hits in accepted:  # the kernel's lookup is the host's
            drafts = ngram_drafts(history[:at], count) or history[at - 1 : at] * count
            assert [*np.equal(drafts, history[at : at + count]), False].index(False) == hits
            at += 1 + hits


@pytest.mark.parametrize("blocks", [1, 5])
def test_the_same_bits_in_several_rounds_of_attention(several, monkeypatch, always, blocks):
    """With one split, a token and its drafts may lie in two of its tiles, and in two of its rounds."""
    if emulated(several):
        several.multiprocessors = 5
    options = OPTIONS["sampled"] | {"max_tokens": 20 if emulated(several) else 700}
    prompt = random_tokens(MODELS["pages-of-16"], 186)
    assert any(check_same_bits(monkeypatch, always, "pages-of-16", prompt, 3, options, blocks=blocks)[1])


@pytest.mark.parametrize("device", ["emulated-80"], indirect=True)
def test_the_same_bits_without_tma_and_with_chunks_in_parts(device, monkeypatch, always):
    prompt, options = random_tokens(MODELS["hybrid"], 57), OPTIONS["sampled"] | {"max_tokens": 18}
    assert any(check_same_bits(monkeypatch, always, "hybrid", prompt, 5, options)[1])


def test_a_stop_token_among_accepted_drafts_ends_the_reply(several, monkeypatch, always):
    prompt, options = random_tokens(MODELS["hybrid"], 60), OPTIONS["greedy"] | {"max_tokens": 16}
    tokens = loaded("hybrid", None).generate(prompt, **options).tokens
    for last in (5,) if emulated(several) else range(1, 12):
        history, _ = check_same_bits(
            monkeypatch, always, "hybrid", prompt, 3, options | {"stop_tokens": [tokens[last]]}
        )
        assert history[len(prompt) :] == tokens[: tokens.index(tokens[last]) + 1]


def test_a_rejected_draft_that_gives_nan_harms_nothing(several, monkeypatch, always):
    prompt, options, weights = [1, 2, 3, 4, 5, 6], OPTIONS["greedy"] | {"max_tokens": 9}, dict(arrays("group-of-3"))
    tokens = loaded("group-of-3", None).generate(prompt, **options).tokens
    assert 200 not in tokens
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].index_fill(0, torch.tensor(200), np.nan)
    model, accepted = nybble.Model.from_arrays(MODELS["group-of-3"], weights, device="cuda"), always(3)
    plant(monkeypatch, [tokens[0], 200, tokens[1], tokens[2], 200, 200])
    assert model.generate(prompt, **options).tokens == tokens
    assert accepted[:2] == [0, 1]


@pytest.mark.parametrize(("name", "count"), [("dense", 3), ("dense", 5), ("many-tokens", 2)])
def test_the_mtp_head_has_the_logits_of_transformers(several, monkeypatch, always, name, count):
    """Within 1.5 times the error of its own bf16. Here the noise all but decides, so drafts are right."""
    if emulated(several):
        several.multiprocessors = 4
    source, ours, exact, rounded = with_head(name), [], [], []
    ids, decode = np.concatenate(draft_vocabulary(source.config["vocab_size"])), RowStepper.decode
    plain, model = (
        nybble.Model.from_arrays(source.config, source.arrays, device="cuda", speculate=s) for s in (None, "auto")
    )

    def observed(self, megakernel, rows, steps, drafts):
        """A launch leaves the logits of its last round's passes."""
        tokens, accepted, hits = list(rows[0].tokens), 0, 0
        for report in decode(self, megakernel, rows, steps, drafts):
            tokens.append(report.token)
            accepted, hits = hits, (hits + 1) * report.was_drafted
            yield report
        logits = logits_of(model, [count + 1 + accepted, *range(2 * count + 2, 3 * count + 1)])[:, ids]
        scores = [row + 1e3 * noise(1, len(tokens) + i, ids[-1] + 1)[ids] for i, row in enumerate(logits[:-1])]
        drafted = [int(ids[row.argmax()]) for row in scores]
        ours.append(logits)
        exact.append(source.draft_logits(tokens, drafted)[:, ids])
        rounded.append(source.in_bf16().draft_logits(tokens, drafted)[:, ids])

    always(count)
    monkeypatch.setattr(RowStepper, "decode", observed)
    for length, steps in ((58, count + 3), (4, count + 2), (9, 2), (40, 90))[: 2 if emulated(several) else None]:
        prompt = random_tokens(source.config, length, length)
        options = {"max_tokens": steps + count + 1, "temperature": 1e3, "seed": 1}
        reply = model.generate(prompt, **options)
        assert reply.tokens == plain.generate(prompt, **options).tokens
        assert reply.accepted
    assert relative_error(ours, exact) < 1.5 * relative_error(rounded, exact)
    assert is_idle(model)


def test_the_same_tokens_when_the_mtp_head_is_sometimes_right(several, always):
    source, accepted = with_head("dense"), always(3)
    options = {"max_tokens": 14 if emulated(several) else 3000, "temperature": 3.0, "seed": 2, "top_p": 0.9}
    plain, model = (
        nybble.Model.from_arrays(source.config, source.arrays, device="cuda", speculate=s) for s in (None, "auto")
    )
    assert model.generate([1, 2, 3, 4], **options).tokens == plain.generate([1, 2, 3, 4], **options).tokens
    np.testing.assert_array_equal(logits_of(model, [0]), logits_of(plain, [0]))
    assert len(Counter(accepted)) >= (2 if emulated(several) else 4)


def test_auto_begins_to_draft_when_the_reply_repeats_itself(several):
    prompt, options = [5, 6, 7, 8], {"max_tokens": 40 if emulated(several) else 2000, "temperature": 0.0}
    tied = ONE_LAYER | {"tie_word_embeddings": True}
    weights = arrays_of(random_model(tied))
    weights["model.embed_tokens.weight"].mul_(16)  # so that a token's likeliest successor is itself
    plain, model = (nybble.Model.from_arrays(tied, weights, device="cuda", speculate=s) for s in (None, "auto"))
    reply = model.generate(prompt, **options)
    assert reply.tokens == plain.generate(prompt, **options).tokens
    assert reply.drafted >= reply.accepted > len(reply.tokens) // 4


@pytest.mark.parametrize("options", [OPTIONS["greedy"], OPTIONS["sampled"] | {"top_k": 5000}], ids=OPTIONS)
@pytest.mark.parametrize("speculate", ["ngram", "mtp"])
def test_ten_thousand_tokens_up_to_a_stop(gpu, monkeypatch, always, speculate, options):
    if not gpu.kernels.has_bf16:
        pytest.skip("this tier runs one token in a step")
    source, count = with_head("many-tokens"), 7 if speculate == "ngram" else 3
    plain, model = (
        nybble.Model.from_arrays(source.config, source.arrays, device="cuda", speculate=s) for s in (None, speculate)
    )
    prompt, options = random_tokens(source.config, 15000), options | {"max_tokens": 10100}
    tokens = plain.generate(prompt, **options).tokens
    end = next(i for i in range(10000, 10100) if tokens[i] not in tokens[:i])
    accepted = always(count)
    plant(monkeypatch, planted(prompt + tokens, len(prompt), count))
    reply = model.generate(prompt, stop_tokens=[tokens[end]], **options)
    assert (reply.tokens, reply.finish_reason) == (tokens[: end + 1], "stop")
    assert len(accepted) > 1000
    assert speculate == "mtp" or set(accepted) == set(range(count + 1))
