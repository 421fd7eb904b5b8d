import json

import anthropic
import pytest

from support.servers import FAIL, NAME, WAIT, WEATHER, asking, call, say

TOOL = {"name": "weather", "description": "Looks outside.", "input_schema": WEATHER}


@pytest.fixture(params=["whole", "streamed"])
def create(request, server):
    def create(script, **fields):
        fields = {"model": NAME, "messages": asking(script), "max_tokens": 500, **fields}
        if request.param == "whole":
            return server.anthropic.messages.create(**fields)
        with server.anthropic.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return create


def test_text_and_usage(create, server):
    message = create("Blå", system="Be brief.")
    usage = message.usage
    assert ([block.text for block in message.content], message.stop_reason) == (["Blå"], "end_turn")
    assert server.prompt().startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert server.prompt().endswith("</think>\n\n")
    counted = server.anthropic.messages.count_tokens(model=NAME, system="Be brief.", messages=asking("Blå"))
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens == len(server.prompt_ids())
    assert usage.output_tokens == 5


def test_a_tool_loop_with_thinking(create, server):
    script, fields = f"<think>Hm.</think>Wait.{call(city='Oslo')}", {"tools": [TOOL], "thinking": {"type": "adaptive"}}
    message = create(script, **fields)
    thinking, text, use = message.content
    assert (thinking.thinking, text.text, use.name, use.input) == ("Hm.", "Wait.", "weather", {"city": "Oslo"})
    assert thinking.signature
    assert message.stop_reason == "tool_use"
    result = {
        "type": "tool_result",
        "tool_use_id": use.id,
        "content": [{"type": "text", "text": say("Oh.")}],
        "is_error": True,
    }
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert create("", messages=[*asking(script), *turns], **fields).content[0].text == "Oh."
    past = '<think>Hm.</think>Wait.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>'
    assert f"{past}\n<|im_start|>tool\nError: " in server.prompt()


@pytest.mark.parametrize(
    ("choice", "count"),
    [
        ({"type": "any"}, 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, 1),
        ({"type": "tool", "name": "weather"}, 1),
        ({"type": "none"}, 0),
    ],
)
def test_tool_choice(create, choice, count):
    message = create(
        call(city="A") * 2, tools=[TOOL], tool_choice=choice, max_tokens=200, extra_body={"temperature": 0}
    )
    assert [block.type for block in message.content].count("tool_use") == count


def test_a_cut_call_is_marked(create):
    message = create(call(city="Oslo"), tools=[TOOL], max_tokens=call(city="Oslo").index("lo"))
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"invalid_json": '{"city": "Os'})


def test_an_eager_tools_input_arrives_while_it_is_written(server):
    script = call(city="Oslo").replace("Oslo", f"Oslo{WAIT}")
    fields = {"model": NAME, "max_tokens": 9999, "tools": [TOOL | {"eager_input_streaming": True}]}
    with server.anthropic.messages.stream(messages=asking(script), **fields) as stream:
        next(event for event in stream if event.type == "input_json")
        server.go()
        assert stream.get_final_message().content[0].input["city"].startswith("Oslo")


@pytest.mark.parametrize(("budget", "thoughts", "tokens"), [(10, "abc", 15), (21, "abcdef", 26), (24, "abcdef", 26)])
def test_thinking_ends_at_its_budget(create, budget, thoughts, tokens):
    message = create("<think>abcdef</think>Yes.", thinking={"type": "enabled", "budget_tokens": budget})
    assert (message.content[0].thinking, message.content[1].text) == (thoughts, "Yes.")
    assert (message.stop_reason, message.usage.output_tokens) == ("end_turn", tokens)


def test_a_schema_holds_after_a_budget(create):
    fields = {"thinking": {"type": "enabled", "budget_tokens": 10, "display": "omitted"}}
    fields["output_config"] = {"format": {"type": "json_schema", "schema": WEATHER}}
    thinking, text = create('<think>abcdef</think>{"city": "Oslo"} and more', **fields).content
    assert (thinking.thinking, json.loads(text.text)) == ("", {"city": "Oslo"})


def test_a_stop_sequence_is_named(create):
    message = create("one two three", stop_sequences=["three", "two"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one ", "stop_sequence", "two")


def test_the_assistants_last_message_is_continued(create):
    messages = [*asking("One, two."), {"role": "assistant", "content": "One,"}]
    assert create("", messages=messages).content[0].text == " two."


def test_what_claude_code_adds_is_taken(server):
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    system = [{"type": "text", "text": "Code.", "cache_control": {"type": "ephemeral"}}]
    body = {"messages": asking("Yes."), "max_tokens": 32000, "system": system, "context_management": edits}
    body |= {"metadata": {"user_id": "a"}, "thinking": {"type": "enabled", "budget_tokens": 31999}}
    assert server.ask("/v1/messages?beta=true", body).json()["content"][0]["text"] == "Yes."


def test_a_failure_in_mid_stream_is_raised(server):
    stream = server.anthropic.messages.create(model=NAME, messages=asking(WAIT + FAIL), max_tokens=9999, stream=True)
    server.go()
    with pytest.raises(anthropic.APIStatusError, match="NaN"):
        list(stream)
