"""A request gives the same tokens with drafts as without."""

import functools
import itertools

import pytest

import nybble
from nybble.dispatch import choices
from nybble.engine import speculation
from nybble.engine.pools import Window
from nybble.engine.speculation import Policy
from nybble.megakernel.launch import Megakernel
from support.checkpoints import IM_END, write_tokenizer
from support.engine import CONFIGS, HYBRID, ONE_LAYER
from support.families import FAMILIES
from support.models import TINY, arrays_of, random_model, random_tokens
from support.mtp import with_head
from support.replies import SteppedEngine, check_reply, load
from support.scripted import dictate, is_idle

MODELS = {
    "dense": ONE_LAYER,
    "hybrid": CONFIGS[HYBRID],
    "mixture": CONFIGS["all-experts"],
    "windows": FAMILIES["ministral"] | {"sliding_window": 9},
    "gemma4": FAMILIES["gemma4-small"],
    "compressed": FAMILIES["deepseek_v4"] | {"compress_ratios": [4, 128], "num_hidden_layers": 2},
    "indexed": FAMILIES["glm5_next"],
    "latent": FAMILIES["kimi_linear"],
    "wide-heads": ONE_LAYER | {"head_dim": 320, "num_key_value_heads": 1, "max_position_embeddings": 256},
    "longrope": FAMILIES["phi3-longrope"] | {"original_max_position_embeddings": 84},
}
OPTIONS = {
    "greedy": {},
    "sampled": {"temperature": 0.9, "seed": 3, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    "penalties": {"repetition_penalty": 1.4, "presence_penalty": 0.6, "frequency_penalty": 0.5},
    "extras": {"temperature": 1.1, "seed": 4, "logprobs": 2, "logit_bias": {5: 2.0, 7: float("-inf")}},
}


@functools.cache
def oracle_of(name):
    return random_model(MODELS[name])


def loaded(name, device="cpu", **options):
    return nybble.Model.from_arrays(MODELS[name], arrays_of(oracle_of(name)), device=device, **options)


@pytest.fixture
def script(monkeypatch):
    """Gives a function after which every round has 7 drafts, of which so many in turn are those of `truth`."""

    def follow(truth, counts):
        counts = itertools.cycle(counts)

        def drafts(tokens, count):
            right, ahead = next(counts), [*truth[len(tokens) :], *[0] * count][:count]
            return [token if i != right else int(token == 0) for i, token in enumerate(ahead)]

        monkeypatch.setattr(speculation, "ngram_drafts", drafts)
        monkeypatch.setattr(Policy, "drafts", lambda self, tokens, most: most * (len(tokens) >= self.resume_at))
        monkeypatch.setattr(Policy, "pause", lambda self, length: setattr(self, "resume_at", length + 1))

    return follow


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in MODELS for kind in OPTIONS if kind == "penalties" or "index_topk" not in MODELS[name]],
)
def test_the_same_tokens_at_every_number_accepted(script, name, kind):
    """From none to all, twice, over the ends of two pages, past windows and past LongRoPE's short length."""
    prompt, options = random_tokens(MODELS[name], 59), OPTIONS[kind] | {"max_tokens": 73}
    expected = loaded(name, speculate=None).generate(prompt, **options)
    script(prompt + expected.tokens, range(8))
    reply = (model := loaded(name, speculate="ngram")).generate(prompt, **options)
    assert (reply.tokens, expected.drafted) == (expected.tokens, 0)
    assert reply.accepted == 56 or (name == "longrope" and reply.accepted > 40)
    assert model._engine.statistics()[-2:] == (reply.drafted, reply.accepted)
    assert is_idle(model)
    if "top_k" not in options:
        check_reply(oracle_of(name), prompt, options, reply)


@pytest.fixture
def no_rows(monkeypatch):
    """As on the oldest tiers, the megakernel takes one token at a time."""
    monkeypatch.setattr(Megakernel, "for_rows", lambda self, rows: None)


@pytest.mark.parametrize("name", ["dense", "hybrid", "windows"])
def test_rounds_on_a_gpu(device, no_rows, script, name):
    """Near ties may fall either way, so the judge is transformers. The bias keeps the drafts right."""
    prompt, options = random_tokens(MODELS[name], 58), {"max_tokens": 14, "logprobs": 3, "logit_bias": {9: 50.0}}
    script(prompt + [9] * 14, [0, 7, 2])
    reply = (model := loaded(name, "cuda", speculate="ngram")).generate(prompt, **options)
    check_reply(oracle_of(name), prompt, options, reply, "cuda")
    assert reply.accepted == 9
    assert is_idle(model)


@pytest.mark.parametrize("name", ["compressed", "indexed"])
def test_rounds_with_compressed_keys_on_a_gpu(gpu, script, name):
    """A rejected draft ends a group of 128 tokens. Every expert and every key is chosen, so no choice can flip."""
    model, oracle = load(MODELS[name] | {"n_routed_experts": 2, "index_topk": 256}, "cuda", speculate="ngram")
    prompt, options = random_tokens(MODELS[name], 122), {"max_tokens": 14, "logprobs": 3, "logit_bias": {9: 50.0}}
    script(prompt + [9] * 14, [0, 7, 2])
    check_reply(oracle, prompt, options, reply := model.generate(prompt, **options), "cuda")
    assert reply.accepted == 9


@pytest.mark.parametrize("name", ["gemma4", "wide-heads"])
def test_a_dense_model_in_graphs_has_the_same_bits_with_drafts(device, script, name):
    """So "auto" drafts. At this length attention has several splits, which grow within a round."""
    prompt, options = random_tokens(MODELS[name], 122), {"max_tokens": 17, "logprobs": 3, "temperature": 1.0, "seed": 2}
    expected = (plain := loaded(name, "cuda", speculate=None)).generate(prompt, **options)
    script(prompt + expected.tokens, [2, 7, 0, 3])
    reply = loaded(name, "cuda").generate(prompt, **options)
    assert plain.blocks is None
    assert (reply, reply.accepted) == (expected, 12)


def test_rejected_drafts_past_a_window_free_no_page_early(script):
    prompt, options = random_tokens(MODELS["windows"], 60), {"max_tokens": 74, "repetition_penalty": 2.0}
    expected = loaded("windows", speculate=None).generate(prompt, **options)
    model = loaded("windows", speculate="ngram", prefix_cache=True)
    model._backend.chunk_tokens, model._backend.memory.window = 64, Window(9, 64)
    model._engine._reset()
    script(prompt + expected.tokens, [0])
    reply = model.generate(prompt, **options)
    assert (reply.tokens, reply.accepted) == (expected.tokens, 0)
    again = model.generate(prompt + expected.tokens[:70], **options | {"max_tokens": 4})
    assert (again.tokens, again.cached_tokens) == (expected.tokens[70:], 128)


@pytest.mark.parametrize("name", ["dense", "moe"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_same_tokens_with_the_mtp_head(name, options):
    source = with_head(name)
    prompt, options = random_tokens(source.config, 50), options | {"max_tokens": 30}
    plain, model = (
        nybble.Model.from_arrays(source.config, source.arrays, speculate=s, device="cpu") for s in (None, "auto")
    )
    reply = model.generate(prompt, **options)
    assert reply.tokens == plain.generate(prompt, **options).tokens
    assert reply.drafted
    assert is_idle(model)


def test_the_head_drafts_with_the_noise_of_the_true_draw(where, no_rows):
    """At this temperature the noise all but decides, so even a random head is right."""
    source, options = with_head("dense"), {"max_tokens": 14, "temperature": 1e3, "seed": 1}
    plain, model = (
        nybble.Model.from_arrays(source.config, source.arrays, speculate=s, device=where) for s in (None, "mtp")
    )
    reply = model.generate([1, 2, 3], **options)
    assert reply.tokens == plain.generate([1, 2, 3], **options).tokens
    assert reply.accepted == reply.drafted > 8
    assert is_idle(model)


def test_a_stop_token_among_accepted_drafts_ends_the_reply(script):
    prompt, options = [1, 2, 3], {"repetition_penalty": 5.0, "max_tokens": 20}
    tokens = loaded("hybrid", speculate=None).generate(prompt, **options).tokens
    script(prompt + tokens, [7])
    for last in range(1, 11):
        reply = loaded("hybrid").generate(prompt, stop_tokens=[tokens[last]], **options)
        assert (reply.tokens, reply.finish_reason) == (tokens[: tokens.index(tokens[last]) + 1], "stop")


@pytest.mark.parametrize("extra", ["stop", "json_schema"])
def test_stop_strings_and_schemas_within_a_round(tmp_path, script, extra):
    config, folder = TINY["llama3"] | {"eos_token_id": IM_END}, write_tokenizer(tmp_path)
    arrays, options = arrays_of(random_model(config)), {"max_tokens": 30, "temperature": 9.0, "seed": 0}
    plain, model = (
        nybble.Model.from_arrays(config, arrays, device="cpu", tokenizer=folder, speculate=s) for s in (None, "auto")
    )
    options["logit_bias"] = dict.fromkeys(plain.tokenize("abcdefgh"), 300.0)
    whole = plain.generate("Hi", **options)
    options[extra] = whole.text[10:14] if extra == "stop" else {"type": "string", "minLength": 9, "maxLength": 11}
    expected = plain.generate("Hi", **options)
    script(plain.tokenize("Hi") + (whole if extra == "stop" else expected).tokens, [7])
    reply = model.generate("Hi", **options)
    assert (reply, reply.finish_reason) == (expected, "stop")
    assert reply.accepted > 7


def test_rounds_and_launches_of_the_megakernel_take_turns(device, no_rows, monkeypatch):
    """The kernel runs ahead of the host, so where a round falls varies."""
    model, prompt = loaded("hybrid", "cuda", speculate="ngram"), random_tokens(MODELS["hybrid"], 9)
    monkeypatch.setattr(model._backend.decoder, "most_steps", 4)
    monkeypatch.setattr(speculation, "ngram_drafts", lambda tokens, count: [1] * count)
    monkeypatch.setattr(Policy, "drafts", lambda self, tokens, most: min(most, 2) * (len(tokens) % 10 < 6))
    reply = model.generate(prompt, max_tokens=24)
    check_reply(oracle_of("hybrid"), prompt, {}, reply, "cuda")
    assert 2 <= model._engine.statistics().rounds < 16


def test_a_newcomer_ends_the_drafts_and_a_cancel_leaks_nothing():
    source, options = with_head("dense"), {"max_tokens": 99, "temperature": 1e3, "seed": 1}
    model = nybble.Model.from_arrays(source.config, source.arrays, device="cpu")
    engine, memory = SteppedEngine(model._backend, None, False, "auto"), model._backend.memory
    first, second = (engine.request(prompt, model._options(options)) for prompt in ([1, 2, 3], [4, 5]))

    def drafted_after(change):
        change()
        for _ in range(4):
            engine.step()
        return first.drafted

    alone = drafted_after(lambda: engine.submit([first]))
    assert 0 < alone == drafted_after(lambda: engine.submit([second])) < drafted_after(second.cancel)
    drafted_after(first.cancel)
    assert (second.drafted, memory.nbytes) == (0, 0)


@pytest.mark.parametrize("spare_slots", [0, 1])
def test_drafts_take_only_memory_that_is_left(spare_slots):
    """The head's page must give way when the request needs its second."""
    source, options = with_head("dense"), {"max_tokens": 40, "temperature": 1e3, "seed": 1}
    plain = nybble.Model.from_arrays(source.config, source.arrays, device="cpu", speculate=None)
    limit = plain._backend.memory.bytes_for(128) + spare_slots * plain._backend.states.entry_bytes
    model = nybble.Model.from_arrays(source.config, source.arrays, device="cpu", cache_memory=limit)
    reply, prompt = model.generate([1] * 40, **options), [1] * 40
    assert reply.tokens == plain.generate(prompt, **options).tokens
    assert bool(reply.drafted) == bool(spare_slots)
    assert model._engine.statistics().preemptions == 0
    assert is_idle(model)


def test_ngrams_draft_a_copy_and_leave_prose_alone():
    model, passage = loaded("dense"), list(range(100))
    text = [*passage, *range(200, 100, -1), *passage]
    steps = dictate(model, lambda tokens: text[min(len(tokens), len(text) - 1)], drafts=True)
    assert model.generate(passage, max_tokens=100).drafted == 0
    steps.clear()
    reply = model.generate(text[:200], max_tokens=100)
    assert reply.tokens == passage
    assert len(steps) < 30


def test_auto_makes_no_drafts_whose_bits_would_differ(device, monkeypatch):
    def drafted(model):
        reply = model.generate([9] * 20, max_tokens=6, logit_bias={9: 50.0})
        assert reply.tokens == [9] * 6
        return reply.drafted

    assert not drafted(loaded("mixture", "cuda"))
    assert drafted(in_graphs := loaded("wide-heads", "cuda"))
    monkeypatch.setitem(choices.TUNED, (4,), (1, 1))
    assert not drafted(in_graphs)


def speed(per_round, per_draft, right, count=1000):
    """Over that of plain steps, by the policy's own costs, if at each length so many drafts are `right`."""
    policy, tokens, steps = Policy(per_round, per_draft), [0], 0
    while len(tokens) <= count:
        drafts = policy.drafts(tokens, 7)
        assert policy.drafts(tokens, 7) == drafts
        policy.record(drafts, accepted := min(drafts, right(len(tokens))))
        tokens += [0] * (1 + accepted)
        steps += 1 + (per_round + per_draft * drafts if drafts else 0)
    return (len(tokens) - 1) / steps


@pytest.mark.parametrize("costs", [(0, 0.05), (0, 0.15), (0.3, 0.1), (0.2, 0.3)])
def test_the_policy_backs_off_and_comes_back(costs):
    best = 8 / (1 + costs[0] + 7 * costs[1])
    assert speed(*costs, lambda _: 0, count=256) >= 0.98
    assert speed(*costs, lambda _: 7) >= 0.97 * best
    assert speed(*costs, lambda length: 7 * (length > 100), count=2000) >= 0.6 * best


def test_drafts_without_room_leave_the_prefix_cache_alone():
    source, options = with_head("dense"), {"device": "cpu", "prefix_cache": True}
    memory = nybble.Model.from_arrays(source.config, source.arrays, speculate=None, **options)._backend.memory
    limit, prompt = memory.bytes_for(128) + memory.states.entry_bytes, random_tokens(source.config, 100)
    for speculate in (None, "auto"):
        model = nybble.Model.from_arrays(
            source.config, source.arrays, speculate=speculate, cache_memory=limit, **options
        )
        assert [model.generate(prompt, max_tokens=9).cached_tokens for _ in range(2)] == [0, 64]
