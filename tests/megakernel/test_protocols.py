"""Every way in which a block's warps hand things to each other, in launches that are short enough for racecheck."""

import pytest

import nybble
from nybble.engine.speculation import Policy
from nybble.megakernel.launch import Megakernel
from support.engine import CONFIGS, HYBRID, emulated
from support.families import FAMILIES
from support.low_bit import blocky
from support.models import random_tokens
from support.mtp import with_head
from support.replies import check_reply, load

MODELS = {
    "hybrid": CONFIGS[HYBRID],
    "small-pages": CONFIGS["pages-of-16"],
    "mixture": CONFIGS["all-experts"],
    "sandwich": FAMILIES["gemma3"],
}
OPTIONS = {"max_tokens": 6, "stop_tokens": (), "temperature": 0.8, "seed": 1}
BLOCKS = 3


@pytest.fixture
def launches(monkeypatch):
    """The tokens in a step of each launch."""
    seen, launch = [], Megakernel.launch
    monkeypatch.setattr(Megakernel, "launch", lambda self, of: (seen.append(self.plan.rows.tokens), launch(self, of)))
    return seen


@pytest.mark.parametrize("name", MODELS)
def test_one_token(device, launches, name):
    model, oracle = load(MODELS[name], "cuda", blocks=BLOCKS, speculate=None)
    prompt = random_tokens(MODELS[name], 8 if emulated(device) else 150)
    check_reply(oracle, prompt, OPTIONS, model.generate(prompt, **OPTIONS), "cuda")
    assert set(launches) == {1}


def test_low_bit_weights_and_a_cut_distribution(device, launches):
    """With one candidate, the draw is the greedy one."""
    model, prompt = blocky("nvfp4").model(blocks=BLOCKS, speculate=None), [1, 2, 3, 4]
    greedy = model.generate(prompt, max_tokens=2, stop_tokens=())
    assert model.generate(prompt, **OPTIONS | {"max_tokens": 2}, top_k=1, top_p=0.9).tokens == greedy.tokens
    assert set(launches) == {1}


@pytest.mark.parametrize(("name", "count"), [("hybrid", 3), ("sandwich", 7)])
def test_several_requests(several, launches, name, count):
    model, oracle = load(MODELS[name], "cuda", blocks=BLOCKS, speculate=None)
    prompts = [random_tokens(MODELS[name], 4 + i) for i in range(count)]
    for i, (prompt, reply) in enumerate(zip(prompts, model.generate_batch(prompts, **OPTIONS), strict=True)):
        check_reply(oracle, prompt, OPTIONS | {"seed": 1 + i}, reply, "cuda")
    assert max(launches) > 1


@pytest.mark.parametrize("drafter", ["ngram", "mtp"])
def test_drafts(several, launches, monkeypatch, drafter):
    monkeypatch.setattr(Policy, "drafts", lambda self, tokens, most: 3 * (len(tokens) >= self.resume_at))
    whole = with_head("dense")
    model = nybble.Model.from_arrays(whole.config, whole.arrays, device="cuda", blocks=BLOCKS, speculate=drafter)
    prompt = random_tokens(whole.config, 8)
    check_reply(whole.model, prompt, OPTIONS, model.generate(prompt, **OPTIONS), "cuda")
    assert max(launches) == 4
