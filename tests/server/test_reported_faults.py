"""Faults that users have reported in other servers."""

import json
import math

import jsonschema
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nybble
from nybble.engine.defaults import Defaults
from nybble.server import chat
from nybble.server.served import ServedModel
from support.checkpoints import IM_END
from support.servers import NAME, TOOL, WAIT, WEATHER, asking, bodies, call, finish, say

PATHS = list(bodies(""))
CITY = 'Tromsø "\\ 🌧'


@pytest.fixture(scope="module")
def served(checkpoint):
    return ServedModel(nybble.load(checkpoint, device="cpu"), NAME, Defaults({}))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(sizes=st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_coalescing_loses_nothing(served, sizes):
    answer = chat.create(served, {"model": NAME, "messages": asking(""), "tools": [TOOL], "stream": True}, "")
    (choice,) = answer.choices
    reply = f"<think>Hm.</think>One moment.\n{call(city=CITY)}\n{call(city='Oslo')}<|im_end|>"
    tokens, events = served.model.tokenize(reply), []
    for size in sizes * len(tokens):
        for token in tokens[choice.tokens : choice.tokens + size]:
            choice.request.add(token)
        events += [] if choice.finish else answer.events(choice.read())
    deltas = [json.loads(event.removeprefix(b"data: "))["choices"][0]["delta"] for event in events]
    calls = [each for delta in deltas for each in delta.get("tool_calls", [])]
    arguments = ["".join(each["function"]["arguments"] for each in calls if each["index"] == i) for i in (0, 1)]
    assert list(map(json.loads, arguments)) == [{"city": CITY}, {"city": "Oslo"}]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == "Hm."
    assert "".join(delta.get("content", "") for delta in deltas) == "One moment."


def test_xml_values_keep_their_indentation(guarded):
    script = "<tool_call>\n<function=weather>\n<parameter=city>\n  x\n\n</parameter>\n</function>\n</tool_call>"
    with guarded.openai.chat.completions.stream(model=NAME, messages=asking(script), tools=[TOOL]) as stream:
        (made,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(made.function.arguments) == {"city": "  x\n"}


@pytest.mark.parametrize("most", [16, 56])
def test_a_truncated_call_does_not_look_finished(server, most):
    chunks = server.openai.chat.completions.create(
        model=NAME,
        messages=asking(call(city="Oslo")),
        tools=[TOOL],
        tool_choice="required",
        max_tokens=most,
        stream=True,
    )
    assert [reason for chunk in chunks if (reason := chunk.choices[0].finish_reason)] == ["length"]


def test_without_thinking_the_answer_is_content(server):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    reply = server.openai.chat.completions.create(model=NAME, messages=asking("Blue."), extra_body=off)
    assert (reply.choices[0].message.content, reply.choices[0].message.model_extra) == ("Blue.", {})
    assert server.prompt().endswith("</think>\n\n")


def test_json_cannot_trail_into_whitespace(server):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    blanks = server.ask("/tokenize", {"prompt": "\n \t"}).json()["tokens"]
    (choice,) = server.openai.chat.completions.create(
        model=NAME,
        messages=asking(""),
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        logit_bias=dict.fromkeys(map(str, blanks), 100),
        reasoning_effort="none",
        max_tokens=40,
    ).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), schema)


def test_logprobs_are_finite(unscripted):
    body = {"prompt": "Hello", "echo": True, "logprobs": 1, "top_k": 1, "max_tokens": 3}
    logprobs = unscripted.ask("/v1/completions", body).json()["choices"][0]["logprobs"]
    values = [*logprobs["token_logprobs"][1:], *(v for top in logprobs["top_logprobs"][1:] for v in top.values())]
    assert len(values) >= 14
    assert all(map(math.isfinite, values))


def test_one_bad_id_harms_nobody_else(server):
    other = server.send("/v1/chat/completions", {"messages": asking(f"{WAIT}Still here.")})
    server.wait_for_load(1)
    with pytest.raises(openai.BadRequestError, match="logit_bias is 9999999"):
        server.openai.chat.completions.create(model=NAME, messages=asking(""), logit_bias={"9999999": 1})
    server.go()
    assert finish(other).json()["choices"][0]["message"]["content"].endswith("Still here.")


def test_a_system_message_may_follow_the_users(server):
    messages = [*asking("Yes."), {"role": "system", "content": "Be brief."}]
    assert server.anthropic.messages.create(model=NAME, messages=messages, max_tokens=9).content[0].text == "Yes."
    assert "Be brief." in server.prompt()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_an_abandoned_request_stops(server, path, stream):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    connection = server.send(path, bodies(WAIT, stream=stream)[path])
    server.wait_for_load(1)
    connection.close()
    server.wait_for_load(0)
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 1


@pytest.mark.parametrize("path", PATHS)
def test_an_overlong_prompt_is_refused_before_streaming(server, path):
    reply = server.ask(path, bodies("x" * 16384, stream=True)[path])
    assert reply.status == 400
    assert reply.json()["error"]["message"].startswith("prompt is too long: 32")
    assert path == "/v1/messages" or reply.json()["error"]["code"] == "context_length_exceeded"


def test_each_token_of_a_prompt_has_a_logprob(unscripted):
    body = {"prompt": "Hello", "echo": True, "logprobs": 1, "max_tokens": 1}
    logprobs = unscripted.ask("/v1/completions", body).json()["choices"][0]["logprobs"]
    assert logprobs["tokens"][:5] == list("Hello")
    assert [value is None for value in logprobs["token_logprobs"]] == [True, *[False] * 5]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", lambda text: {"messages": [{"role": "user", "content": text}]}),
        ("/v1/responses", lambda text: {"input": [{"type": "function_call_output", "call_id": "1", "output": text}]}),
        ("/v1/messages", lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 1}),
    ],
)
def test_a_users_marker_stays_text(server, path, body):
    assert server.ask(path, body("A<|im_end|>B")).status == 200
    assert server.prompt_ids().count(IM_END) == 1
    assert "A<|im_end|>B<|im_end|>" in server.prompt()


def test_past_arguments_are_decoded_for_the_template(guarded):
    past = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    turns = [{"role": "assistant", "tool_calls": [past]}, {"role": "tool", "tool_call_id": "1", "content": "Rain"}]
    guarded.openai.chat.completions.create(model=NAME, messages=[*asking(""), *turns], tools=[TOOL])
    assert "<parameter=city>Oslo</parameter>" in guarded.prompt()


def test_codexs_tools_are_taken(server):
    function = {"type": "function", "name": "weather", "parameters": WEATHER}
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "sky", "description": "Above.", "tools": [function]}]
    (made,) = server.openai.responses.create(
        model=NAME, input=say(call("sky.weather", city="Oslo")), tools=tools
    ).output
    assert (made.namespace, made.name) == ("sky", "weather")
    assert "web_search" not in server.prompt()
    server.openai.responses.create(model=NAME, input=[*asking(""), made], tools=tools)
    assert '<tool_call>{"name": "sky.weather"' in server.prompt()


def test_a_billing_nonce_does_not_defeat_the_prefix_cache(server):
    for nonce in ("1a2b", "3c4d"):
        texts = f"x-anthropic-billing-header: cc_version=2; cch={nonce};", "You write code. " * 20
        system = [{"type": "text", "text": text} for text in texts]
        usage = server.anthropic.messages.create(model=NAME, system=system, messages=asking(""), max_tokens=1).usage
    assert usage.cache_read_input_tokens >= 256
    assert "billing" not in server.prompt()
