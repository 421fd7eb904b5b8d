import json

import openai
import pytest
from pydantic import BaseModel

from support.servers import FAIL, FILLER, NAME, TOOL, WAIT, asking, call, eventually, say


@pytest.fixture(params=["whole", "streamed"])
def create(request, server):
    """Gives the SDK's completion, whichever way it came."""

    def create(script, **fields):
        fields = {"model": NAME, "messages": asking(script), **fields}
        if request.param == "whole":
            return server.openai.chat.completions.create(**fields)
        with server.openai.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            list(stream)
            return stream.current_completion_snapshot

    return create


def test_reasoning_content_and_usage(create, server):
    completion = create("<think>Hm.</think>\n\nBlå 🌧")
    (choice,), usage = completion.choices, completion.usage
    assert (choice.message.reasoning_content, choice.message.reasoning) == ("Hm.", "Hm.")
    assert (choice.message.content, choice.finish_reason, completion.model) == ("Blå 🌧", "stop", NAME)
    assert usage.completion_tokens == len("<think>Hm.</think>\n\nBlå 🌧".encode()) + 1
    assert usage.completion_tokens_details.reasoning_tokens == len("<think>Hm.</think>")
    assert usage.prompt_tokens == len(server.prompt_ids()) == usage.total_tokens - usage.completion_tokens


def test_a_tool_loop(create, server):
    script = f"{call(city='Oslo')}\n{call(city='Rome')}"
    (choice,) = create(script, tools=[TOOL]).choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [(each.function.name, json.loads(each.function.arguments)) for each in calls] == [
        ("weather", {"city": "Oslo"}),
        ("weather", {"city": "Rome"}),
    ]
    results = [
        {"role": "tool", "tool_call_id": each.id, "content": text}
        for each, text in zip(calls, ["Rain", "Sun"], strict=True)
    ]
    messages = [*asking(script), choice.message.model_dump(), *reversed(results), *asking("Pack a coat.")]
    assert create("", messages=messages, tools=[TOOL]).choices[0].message.content == "Pack a coat."
    assert (
        '{"city": "Rome"}}</tool_call><|im_end|>\n<|im_start|>tool\nRain<|im_end|>\n<|im_start|>tool\nSun'
        in server.prompt()
    )


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({}, 2),
        ({"parallel_tool_calls": False}, 1),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, 1),
        ({"tool_choice": "none"}, 0),
    ],
)
def test_the_request_bounds_the_calls(create, fields, count):
    message = create(call(city="A") * 2, tools=[TOOL], max_tokens=200, temperature=0, **fields).choices[0].message
    assert len(message.tool_calls or []) == count


def test_a_call_can_be_required(create):
    bare = {"type": "function", "function": {"name": "ring"}}
    (choice,) = create("No.", tools=[bare], tool_choice="required", reasoning_effort="none", seed=1).choices
    assert {(each.function.name, each.function.arguments) for each in choice.message.tool_calls} == {("ring", "{}")}


def test_a_stop_string_within_a_call_leaves_it_unfinished(create):
    assert create(call(city="Oslo"), tools=[TOOL], stop="sl").choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("fields", "content", "reason"),
    [
        ({"stop": ["three", " two"]}, "one", "stop"),
        ({"max_tokens": 5}, "one t", "length"),
        ({"max_completion_tokens": 2, "max_tokens": 5}, "on", "length"),
        ({"max_tokens": 10**9, "stop": None, "extra_body": {"unheard_of": 1}}, "one two three", "stop"),
        ({"max_tokens": 15, "extra_body": {"ignore_eos": True}}, "one two three", "length"),
        (
            {"max_tokens": 14, "extra_body": {"ignore_eos": True, "skip_special_tokens": False}},
            "one two three<|im_end|>",
            "length",
        ),
        ({"extra_body": {"stop_token_ids": [ord("w") - ord("!")]}}, "one t", "stop"),
    ],
)
def test_endings(create, fields, content, reason):
    (choice,) = create("one two three", **fields).choices
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_a_reply_has_no_cap_of_its_own(server):
    completion = server.openai.chat.completions.create(model=NAME, messages=asking("ab" * 550))
    assert completion.choices[0].message.content == "ab" * 550


def test_several_choices(create):
    completion = create("Yes.", n=3)
    assert [(choice.index, choice.message.content) for choice in completion.choices] == list(enumerate(["Yes."] * 3))
    assert completion.usage.completion_tokens == 15


def test_logprobs_spell_out_the_reply(create):
    entries = create("aé", logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["a", "bytes:\\xc3", "bytes:\\xa9"]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "aé"
    assert [top.logprob for top in entries[0].top_logprobs] == pytest.approx([0, -50], abs=1e-4)


def test_the_sdk_parses_structured_output(server):
    class Place(BaseModel):
        city: str

    messages = asking('<think>Hm.</think>{"city": "Oslo"} and more')
    completion = server.openai.chat.completions.parse(model=NAME, messages=messages, response_format=Place)
    assert completion.choices[0].message.parsed == Place(city="Oslo")


def test_the_last_message_can_be_continued(create):
    messages = [*asking("One, two."), {"role": "assistant", "content": "One,"}]
    completion = create("", messages=messages, extra_body={"continue_final_message": True})
    assert completion.choices[0].message.content == " two."


def test_the_frame_of_a_stream(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    reply = server.ask("/v1/chat/completions", {"messages": asking("Hi"), "stream": True, "stream_options": options})
    first, *middle, last = reply.events()
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert reply.text.endswith("}\n\ndata: [DONE]\n\n")
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert (middle[-1]["choices"][0]["finish_reason"], middle[-1]["usage"]["completion_tokens"]) == ("stop", 3)
    assert (last["choices"], last["id"]) == ([], first["id"])


def test_text_arrives_while_the_reply_goes_on(server):
    with server.openai.chat.completions.create(model=NAME, messages=asking(f"A{WAIT}"), stream=True) as stream:
        assert next(text for chunk in stream if (text := chunk.choices[0].delta.content)).rstrip(FILLER) == "A"
        assert server.metric("vllm:num_requests_running") == 1


def test_a_failure_has_a_status_until_the_stream_begins(create):
    with pytest.raises(openai.InternalServerError, match="NaN"):
        create(FAIL)


def test_a_failure_in_mid_stream_is_raised(server):
    stream = server.openai.chat.completions.create(model=NAME, messages=asking(f"{WAIT}{FAIL}"), stream=True)
    server.go()
    with pytest.raises(openai.APIError, match="NaN"):
        list(stream)
    eventually(lambda: "nybble: a reply failed: the model produced NaN" in server.log())
    assert say(f"{WAIT}{FAIL}") not in server.log()


def test_models(server):
    assert [(model.id, model.max_model_len) for model in server.openai.models.list()] == [(NAME, 32768)]
    assert [model.id for model in server.anthropic.models.list()] == [server.openai.models.retrieve(NAME).id]
    with pytest.raises(openai.NotFoundError) as refusal:
        server.openai.chat.completions.create(model="other", messages=asking(""))
    assert refusal.value.code == "model_not_found"
