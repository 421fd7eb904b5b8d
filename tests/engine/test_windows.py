"""Sequences that outgrow a sliding window, whose old pages are freed, or the short length of LongRoPE."""

import numpy as np
import pytest

from nybble.engine import gpu as engine
from nybble.engine.pools import Window
from nybble.layers import attention
from support.accuracy import Case
from support.engine import emulated
from support.families import FAMILIES
from support.models import oracle_logits, random_tokens, relative_error
from support.replies import check_reply, load, run_together

SLIDING, MIXED = FAMILIES["mistral"] | {"num_hidden_layers": 1}, FAMILIES["ministral"]
LONGROPE = FAMILIES["phi3-longrope"]  # its short length is 100


def with_small_steps(config, device="cpu", **options):
    model, oracle = load(config, device, **options)
    backend = model._backend
    backend.chunk_tokens, backend.memory.window = 64, Window(config["sliding_window"], 64)
    model._engine._reset()
    return model, oracle


def check_last(logits, oracle, tokens):
    assert relative_error(logits, oracle_logits(oracle, tokens)[-1]) < 1e-4


@pytest.mark.parametrize("config", [SLIDING, MIXED], ids=["all-layers", "some-layers"])
def test_a_context_goes_round_a_few_pages(config):
    (model, oracle), tokens = with_small_steps(config), random_tokens(config, 700)
    context = model.context()
    context.prefill(tokens[:333])
    twin = context.copy()
    check_last(context.prefill(tokens[333:]), oracle, tokens)
    check_last([twin.step(token) for token in tokens[333:400]][-1], oracle, tokens[:400])
    assert model._backend.window_pages.used == 2 * (3 if config is SLIDING else 4)
    del context, twin
    assert model._backend.memory.nbytes == 0


def test_an_interrupted_prefill_that_has_overwritten_its_window(monkeypatch):
    (model, oracle), tokens = with_small_steps(SLIDING), random_tokens(SLIDING, 600)
    context, calls, attend = model.context(), iter(range(6, -1, -1)), attention.paged_attention
    context.prefill(tokens[:90])

    def interrupted(*arguments, **options):
        if not next(calls, 1):
            raise KeyboardInterrupt
        return attend(*arguments, **options)

    monkeypatch.setattr(attention, "paged_attention", interrupted)
    with pytest.raises(KeyboardInterrupt):
        context.prefill(tokens[::-1])
    check_last(context.step(tokens[90]), oracle, tokens[:91])


def test_a_request_needs_memory_only_for_its_window(where):
    model, oracle = with_small_steps(SLIDING, where)
    memory, prompt = model._backend.memory, random_tokens(SLIDING, 570)
    memory.limit = 3 * memory.window_pages.entry_bytes
    reply = model.generate(prompt, max_tokens=12)
    assert len(reply.tokens) == 12
    check_reply(oracle, prompt, {}, reply, where)
    memory.limit -= 1
    with pytest.raises(MemoryError, match="cache_memory"):
        model.generate(prompt, max_tokens=12)


def test_prefix_hits_past_a_window(where):
    model, oracle = with_small_steps(MIXED, where, prefix_cache=True)
    first, other = random_tokens(MIXED, 660), random_tokens(MIXED, 20, seed=1)

    def cached(prompt):
        check_reply(oracle, prompt, {"logprobs": 1}, reply := model.generate(prompt, max_tokens=2, logprobs=1), where)
        return reply.cached_tokens

    assert cached(first) == 0
    assert model._backend.window_pages.used <= 3  # of its ten
    assert cached(first + other) == 640
    assert cached(first[:630] + other) == 576  # as a chat's next turn, without the end of the last prompt
    assert cached(first[:200] + other) == 0  # its window has been freed, and is now kept
    assert cached(first[:200] + other[::-1]) == 192


def test_longrope_reads_a_context_again_as_it_grows():
    (model, oracle), tokens = with_small_steps(LONGROPE), random_tokens(LONGROPE, 300)
    context = model.context()
    context.prefill(tokens[:98])
    for end in (99, 100, 101, 102, 300):
        check_last(context.copy().step(7), oracle, [*tokens[: len(context)], 7])
        check_last(context.prefill(tokens[len(context) : end]), oracle, tokens[:end])
    context.reset()
    check_last(context.prefill(tokens[:50]), oracle, tokens[:50])


def test_replies_that_outgrow_longropes_short_length(where):
    """Each token is that of transformers for the sequence so far, alone, in a batch and from a context."""
    model, oracle = load(LONGROPE, where, prefix_cache=True)
    tokens, options = random_tokens(LONGROPE, 120), {"max_tokens": 6, "logprobs": 1}
    prompts = [tokens[:97], tokens[:100], tokens[:70], tokens]
    replies = [model.generate(prompts[0], **options), *run_together(model, [(each, options) for each in prompts])]
    for prompt, reply in zip([prompts[0], *prompts], replies, strict=True):
        check_reply(oracle, prompt, options, reply, where)
    assert [reply.cached_tokens for reply in replies] == [0, 64, 64, 64, 64]

    check_reply(oracle, tokens[:96], {}, alone := model.generate(tokens[:96], max_tokens=8), where)
    context = model.context(110)
    context.prefill(tokens[:96])
    alone.tokens[:] = context.decode(8)
    assert len(context) == 104
    check_reply(oracle, tokens[:96], {}, alone, where)


@pytest.mark.parametrize(("head_dim", "window"), [(256, 40), (256, 16), (128, 5), (16, 64)])
def test_the_megakernel_at_every_length_past_a_window(device, monkeypatch, head_dim, window):
    """A split's oldest tile leaves the window as its newest grows, and the context goes round its ring of pages."""
    monkeypatch.setattr(engine, "_SHORT_PROMPT", 1 << 30)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": head_dim, "intermediate_size": 8}
    case = Case.random(SLIDING | heads | {"sliding_window": window}, 140 if emulated(device) else 700)
    model = case.model()
    model._backend.memory.window = Window(window, 1)
    case.check(np.stack(model.context(len(case.tokens)).prefill(case.tokens, all_logits=True)))
