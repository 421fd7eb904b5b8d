"""The formats whose markers are special tokens, through each protocol."""

import json

import pytest

from support.checkpoints import write_json, write_model
from support.dialects import QUESTION, TEMPLATES, answered, text_of, thought, written
from support.models import TINY, arrays_of, random_model
from support.servers import NAME, TOOL, WEATHER, Server

OSLO = {"city": "Oslo"}
THINKING = {"model": NAME, "max_tokens": 300, "thinking": {"type": "adaptive"}}
ANTHROPIC_TOOL = {"name": "weather", "input_schema": WEATHER}


@pytest.fixture(scope="module", params=["mistral", "gemma", "harmony", "glm"])
def server(request, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("model"), TINY["llama"] | {"vocab_size": 777}
    write_model(folder, config | {"max_position_embeddings": 2048}, arrays_of(random_model(config)))
    text_of(request.param)._tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>", "chat_template": TEMPLATES[request.param]})
    with Server(tmp_path_factory.mktemp("server"), folder) as server:
        server.family, server.thoughts = request.param, thought(request.param, "Hm.")
        server.calling = server.thoughts + written(request.param, ("weather", OSLO))
        yield server


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_chat_calls_and_then_answers(server, choice):
    server.will_reply(server.calling, server.thoughts + answered(server.family, "Snow."))
    with server.openai.chat.completions.stream(
        model=NAME,
        messages=QUESTION,
        tools=[TOOL | {"function": TOOL["function"] | {"strict": True}}],
        tool_choice=choice,
    ) as stream:
        (reply,) = stream.get_final_completion().choices
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.reasoning_content) == ("tool_calls", "Hm.")
    assert (call.function.name, json.loads(call.function.arguments), reply.message.content) == ("weather", OSLO, "")

    chat = [*QUESTION, reply.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "-3"}]
    whole = server.openai.chat.completions.create(model=NAME, messages=chat, tools=[TOOL])
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("Snow.", "stop")
    assert (
        0
        < whole.usage.completion_tokens_details.reasoning_tokens
        <= len(text_of(server.family).encode(server.thoughts))
    )
    assert server.prompt().index("Oslo") < server.prompt().index("-3")


def test_responses_follow_a_schema_after_the_reasoning(server):
    server.will_reply(server.thoughts + answered(server.family, json.dumps(OSLO)), server.calling)
    wanted = {"format": {"type": "json_schema", "name": "place", "schema": WEATHER}}
    response = server.openai.responses.create(model=NAME, input="Why?", text=wanted)
    assert (response.output[0].content[0].text, json.loads(response.output_text)) == ("Hm.", OSLO)

    tool = {"type": "function", **TOOL["function"]}
    _, call = server.openai.responses.create(model=NAME, input="Why?", tools=[tool]).output
    assert (call.name, json.loads(call.arguments)) == ("weather", OSLO)


def test_messages_stream_thinking_and_a_call(server):
    server.will_reply(server.calling)
    with server.anthropic.messages.stream(**THINKING, messages=QUESTION, tools=[ANTHROPIC_TOOL]) as stream:
        thoughts, call = stream.get_final_message().content
    assert (thoughts.thinking, call.name, call.input) == ("Hm.", "weather", OSLO)


def test_a_budget_ends_the_reasoning(server):
    text, answer = text_of(server.family), "final<|message|>Yes." if server.family == "harmony" else "Yes."
    server.will_reply(thought(server.family, "~" * 100), answer)
    budget = {"thinking": {"type": "enabled", "budget_tokens": 30}}
    thoughts, said = server.anthropic.messages.create(**THINKING | budget, messages=QUESTION).content
    opening = len(text.encode(thought(server.family, "~").partition("~")[0]))
    assert (thoughts.thinking, said.text) == ("~" * (30 - opening), "Yes.")


def test_thinking_is_turned_off_only_where_it_can_be(server):
    server.will_reply(answered(server.family, "Yes."))
    reply = server.ask("/v1/chat/completions", {"messages": QUESTION, "reasoning_effort": "none"})
    if server.family == "harmony":
        assert (reply.status, "no switch" in reply.text) == (400, True)
    else:
        assert reply.json()["choices"][0]["message"]["content"] == "Yes."
