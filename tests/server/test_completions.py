"""Completions, sampling and the tokenizer's routes, mostly with the random model's own logits."""

import openai
import pytest
import torch
from transformers import AutoTokenizer

import nybble
from nybble.engine.defaults import Defaults
from nybble.server import chat, messages
from nybble.server.served import ServedModel
from support.command_line import write_chat_model
from support.models import TINY, random_model
from support.servers import NAME, asking, say

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the SDK calls completions

PROMPTS = [[5, 80, 33, 7, 101, 64, 9], list(range(1, 90))]


@pytest.fixture(scope="module")
def oracle():
    return random_model(TINY["llama"])


@pytest.fixture(scope="module")
def model(unscripted):
    return nybble.load(unscripted.model, device="cpu")


@pytest.mark.parametrize("most", [0, 1])
def test_prompts_are_scored_as_transformers_does(unscripted, oracle, most):
    body = {"prompt": PROMPTS, "echo": True, "logprobs": 2, "max_tokens": most, "temperature": 0}
    for _ in ("afresh", "with the prompts in the prefix cache"):
        reply = unscripted.ask("/v1/completions", body).json()
        for ids, choice in zip(PROMPTS, reply["choices"], strict=True):
            expected, got = oracle(torch.tensor([ids])).logits[0].log_softmax(-1), choice["logprobs"]
            own = [*expected[range(len(ids) - 1), ids[1:]].tolist(), *[expected[-1].max().item()] * most]
            assert got["token_logprobs"][1:] == pytest.approx(own, abs=1e-3)
            best = [max(top.values()) for top in got["top_logprobs"][1:]]
            assert best == pytest.approx(expected.max(-1).values[: len(own)].tolist(), abs=1e-3)
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (96, 2 * most)


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_has_offsets(server, stream):
    prompt = f"é {say('ok')}"
    reply = server.ask("/v1/completions", {"prompt": prompt, "echo": True, "logprobs": 0, "stream": stream})
    choices = [event["choices"][0] for event in (reply.events() if stream else [reply.json()])]
    assert "".join(choice["text"] for choice in choices) == f"{prompt}ok"
    assert [offset for choice in choices for offset in choice["logprobs"]["text_offset"]] == [
        0,
        *range(len(prompt) + 3),
    ]
    assert choices[-1]["finish_reason"] == "stop"


def test_the_sdk_gets_each_prompts_choices_in_order(server):
    fields = {"model": NAME, "prompt": [say("a"), say("b" * 20)], "n": 2}
    choices = server.openai.completions.create(**fields).choices
    assert [(choice.text, choice.finish_reason) for choice in choices] == [("a", "stop")] * 2 + [
        ("b" * 16, "length")
    ] * 2
    texts = [""] * 4
    # The SDK's types leave out the null that OpenAI itself sends as finish_reason.
    for chunk in openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").completions.create(**fields, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in choices]


def test_greedy_text_is_that_of_transformers(unscripted, oracle):
    ids = oracle.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=8, do_sample=False, eos_token_id=None)[0, 7:]
    body = {"prompt": PROMPTS[0], "temperature": 0, "max_tokens": 8, "skip_special_tokens": False}
    expected = AutoTokenizer.from_pretrained(unscripted.model).decode(ids)
    assert unscripted.ask("/v1/completions", body).json()["choices"][0]["text"] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 3.0},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.9},
        {"repetition_penalty": 0.2},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -2.0},
        {"logit_bias": {40: 9.0}},
        {"seed": 8},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_overrides_the_models_default(unscripted, model, fields):
    usual = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "seed": 7, "max_tokens": 24}
    expected = model.generate("Hello", **usual | fields).text
    assert expected != model.generate("Hello", **usual).text
    body = {"prompt": "Hello", "seed": 7, "max_tokens": 24, "skip_special_tokens": False, **fields}
    assert unscripted.ask("/v1/completions", body).json()["choices"][0]["text"] == expected


def test_choices_differ(unscripted):
    choices = unscripted.openai.completions.create(model=NAME, prompt="Hello", n=3, seed=-1).choices
    assert len({choice.text for choice in choices}) == 3


@pytest.mark.parametrize(
    ("values", "temperature"),
    [
        ({}, 1.0),
        ({"temperature": 0.6}, 0.6),
        ({"do_sample": False, "temperature": 0.6}, 0.0),
        ({"do_sample": True}, 1.0),
    ],
)
def test_the_default_temperature(model, values, temperature):
    assert ServedModel(model, NAME, Defaults(values)).defaults["temperature"] == temperature


def test_the_cache_bounds_the_context(unscripted):
    context = unscripted.openai.models.retrieve(NAME).max_model_len
    assert 0 < context <= (1 << 20) // (2 * 2 * 5 * 16 * 4) + 1  # layers, keys and values, heads, width, float32
    usage = unscripted.openai.completions.create(model=NAME, prompt=[1] * (context - 3), max_tokens=9999).usage
    assert usage.total_tokens == context
    assert (
        unscripted.ask("/v1/completions", {"prompt": [1] * context}).json()["error"]["code"]
        == "context_length_exceeded"
    )


def test_thinking_that_cannot_be_turned_off_is_refused(tmp_path):
    write_chat_model(tmp_path, "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}<think>")
    served = ServedModel(nybble.load(tmp_path, device="cpu"), NAME, Defaults({}))
    with pytest.raises(ValueError, match="no switch"):
        chat.create(served, {"model": NAME, "messages": asking(""), "reasoning_effort": "none"}, "")
    assert messages.count_tokens(served, {"model": NAME, "messages": asking("")}, "") == {
        "input_tokens": len("@@<think>")
    }


def test_the_tokenizers_routes(unscripted):
    tokenizer, text = AutoTokenizer.from_pretrained(unscripted.model), "Blå<|im_end|>"
    ids = unscripted.ask("/tokenize", {"prompt": text, "add_special_tokens": False}).json()["tokens"]
    assert ids == tokenizer.encode(text)
    assert unscripted.ask("/detokenize", {"tokens": ids}).json() == {"prompt": text}
    expected = tokenizer.apply_chat_template(asking(""), add_generation_prompt=True)["input_ids"]
    assert unscripted.ask("/tokenize", {"messages": asking("")}).json()["tokens"] == expected
    assert unscripted.ask("/tokenizer_info").json().get("eos_token") == tokenizer.eos_token
