"""Several sequences in one step of the megakernel."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from nybble.megakernel.launch import Megakernel
from support.accuracy import Case
from support.engine import CONFIGS, HYBRID, emulated, whole_case
from support.families import FAMILIES
from support.low_bit import MIXTURES, blocky
from support.models import random_tokens
from support.replies import check_reply, load, run_together
from support.scripted import is_idle
from support.tiers import REAL
from support.weights import FORMATS

WITH_ROWS = [tier for tier in REAL if tier not in ("sm_75", "sm_70")]
DENSE = [name for name in CONFIGS if "moe" not in name and "experts" not in name and not name.startswith("wid")]


@functools.cache
def family(name):
    return Case.random(FAMILIES[name], 150)


def check_rows(case, model, starts, steps):
    """Each sequence has a different start of the case's tokens, and gets the next few."""
    decoder, logits = model._backend.decoder, case.logits.copy()
    contexts = [model.context(start + steps) for start in starts]
    for context, start in zip(contexts, starts, strict=True):
        if start:
            context.prefill(case.tokens[:start])
    assert decoder.takes(len(starts))
    for step in range(steps):
        positions = [start + step for start in starts]
        segments = [
            c._sequence._segment([case.tokens[at]])._replace(start=at)
            for c, at in zip(contexts, positions, strict=True)
        ]
        rows = decoder.step(segments, [])
        logits[positions] = model._backend.fetch(rows[i] for i in range(len(starts)))()
    taken = sorted({start + step for start in starts for step in range(steps)})
    Case(**vars(case) | {"logits": case.logits[taken]}).check(logits[taken])


@pytest.mark.parametrize("name", DENSE)
def test_rows_match_transformers(several, name):
    case = whole_case(name, emulated(several))
    model = case.model()
    for starts in ([63, 5, 0], [9, 62, 0, 31, 15, 40, 47, 22])[: 1 + (not emulated(several) or name == HYBRID)]:
        check_rows(case, model, starts, 2 if emulated(several) else 6)


@pytest.mark.parametrize("name", ["qwen2-yarn-window", "ministral3", "gemma2", "gemma3", "llama-biases-linear"])
def test_the_options_of_other_families(several, name):
    check_rows(family(name), family(name).model(), [127, 3, 63, 90, 18], 2 if emulated(several) else 20)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("emulated", name) for name in MIXTURES),
        *(pytest.param(tier, n, marks=pytest.mark.gpu) for n in [*FORMATS, *MIXTURES] for tier in WITH_ROWS),
    ],
    indirect=["device"],
)
def test_every_format(several, name):
    check_rows(blocky(name), blocky(name).model(), [0, 8, 16, 24, 32], 1 if emulated(several) else 8)


def test_any_grid(several):
    if emulated(several):
        several.multiprocessors = 13
    case = whole_case(HYBRID, emulated(several))
    for blocks in (1, 7, several.multiprocessors - 1):
        check_rows(case, case.model(blocks=blocks), [63, 5, 0, 20], 1 if emulated(several) else 5)


def test_requests_draw_their_own_tokens_and_end_on_their_own(several, monkeypatch):
    sizes, launch = [], Megakernel.launch
    monkeypatch.setattr(
        Megakernel, "launch", lambda self, f: sizes.append((self.plan.rows.tokens, f["steps"])) or launch(self, f)
    )
    model, oracle = load(CONFIGS[HYBRID], "cuda", speculate=None)
    asked = [
        (random_tokens(CONFIGS[HYBRID], 61, 0), {"max_tokens": 9}),
        (random_tokens(CONFIGS[HYBRID], 5, 1), {"max_tokens": 7, "temperature": 1.0, "seed": 1}),
        (random_tokens(CONFIGS[HYBRID], 9, 2), {"max_tokens": 9, "repetition_penalty": 4.0}),
    ]
    replies = run_together(model, asked)
    assert sizes == [(3, 6), (2, 2)]
    for (prompt, options), reply in zip(asked, replies, strict=True):
        assert len(reply.tokens) == options["max_tokens"]
        check_reply(oracle, prompt, options, reply, "cuda")

    tokens = replies[2].tokens
    asked[2][1]["stop_tokens"] = [tokens[3]]
    assert run_together(model, asked)[2].tokens == tokens[: tokens.index(tokens[3]) + 1]
    assert is_idle(model)


def test_several_with_a_stop_string_go_step_by_step(several):
    """Or how far the kernel had run ahead of that string would change the others' rounding."""
    model = load(CONFIGS["llama"], "cuda")[0]
    rows = [SimpleNamespace(request=model._request([1], {}), length=1) for _ in range(2)]
    assert model._engine._launches.takes(rows)
    rows[0].request.options = replace(rows[0].request.options, stop=("end",))
    assert [model._engine._launches.takes(rows[:count]) for count in (1, 2)] == [True, False]


def test_one_long_sequence_among_short_ones_is_left_to_graphs(several):
    decoder = load(CONFIGS["llama"], "cuda")[0]._backend.decoder  # with 640 bytes for a token
    assert [decoder.suits(each) for each in ([60000] * 8, [9, 60000], [9] * 7 + [60000])] == [True, True, False]


def test_a_nan_within_a_launch_fails_that_request_alone(several):
    config, prompts, options = CONFIGS["qwen3_5-ratio2"], [[1, 2, 3, 4], [5, 6, 7, 8]], {"max_tokens": 6}
    first, second = load(config, "cuda")[0].generate_batch(prompts, **options)
    poison = first.tokens[2]
    assert poison not in [*prompts[0], *prompts[1], *second.tokens, *first.tokens[:2]]
    model, oracle = load(config, "cuda", lambda arrays: arrays["model.embed_tokens.weight"][poison].fill_(np.nan))
    failed, spared = model.generate_batch(prompts, **options)
    assert (failed.tokens, failed.finish_reason, spared.finish_reason) == (first.tokens[:3], "error", "length")
    check_reply(oracle, prompts[1], options, spared, "cuda")
    assert is_idle(model)


def test_a_mixture_and_the_oldest_tiers_take_one_token(device):
    assert not load(CONFIGS["granitemoe"], "cuda")[0]._backend.decoder.takes(2)
    assert load(CONFIGS["llama"], "cuda")[0]._backend.decoder.takes(2) == device.kernels.has_bf16


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 1, "min_p": 0.1}], ids=["alike", "unlike"])
def test_two_requests_of_a_mixture_take_turns(device, monkeypatch, options):
    positions, launch, config = [], Megakernel.launch, CONFIGS["granitemoe"]
    monkeypatch.setattr(
        Megakernel, "launch", lambda self, f: positions.append(f["sequences"][0]["position"]) or launch(self, f)
    )
    model, oracle = load(config, "cuda", speculate=None)
    asked = [(random_tokens(config, n, n), {"max_tokens": 4} | own) for n, own in [(63, {}), (5, options)]]
    replies = run_together(model, asked)
    assert positions[:6] == [63, 5, 64, 6, 65, 7]
    for (prompt, own), reply in zip(asked, replies, strict=True):
        assert len(reply.tokens) == 4
        check_reply(oracle, prompt, own, reply, "cuda")
    assert is_idle(model)
