import pytest
from pydantic import BaseModel

from support.servers import FAIL, NAME, WAIT, WEATHER, asking, call, say

TOOL = {"type": "function", "name": "weather", "parameters": WEATHER}
SCRIPT = f"<think>Hm.</think>Wait.{call(city='Oslo')}"


@pytest.fixture(params=["whole", "streamed"])
def create(request, server):
    def create(script, **fields):
        fields = {"model": NAME, "input": say(script), **fields}
        if request.param == "whole":
            return server.openai.responses.create(**fields)
        with server.openai.responses.stream(**fields) as stream:
            return list(stream)[-1].response

    return create


def test_a_tool_loop_with_reasoning(create, server):
    response = create(SCRIPT, tools=[TOOL])
    thoughts, _, made = response.output
    assert (thoughts.content[0].text, response.output_text, response.status) == ("Hm.", "Wait.", "completed")
    assert (made.name, made.arguments, made.status) == ("weather", '{"city": "Oslo"}', "completed")
    assert response.usage.output_tokens == len(SCRIPT) + 1
    assert response.usage.output_tokens_details.reasoning_tokens == len("<think>Hm.</think>")
    result = {"type": "function_call_output", "call_id": made.call_id, "output": say("Rain.")}
    assert create("", input=[*asking(SCRIPT), *response.output, result], tools=[TOOL]).output_text == "Rain."
    past = '<think>Hm.</think>Wait.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>'
    assert f"{past}\n<|im_start|>tool\n" in server.prompt()


def test_the_events_are_in_order(server):
    events = list(server.openai.responses.create(model=NAME, input=say(SCRIPT), tools=[TOOL], stream=True))
    names = [event.type.removeprefix("response.") for event in events]

    def item(stream, *, has_part=True):
        inner = [f"{stream}.delta", f"{stream}.done"]
        return [
            "output_item.added",
            *(["content_part.added", *inner, "content_part.done"] if has_part else inner),
            "output_item.done",
        ]

    items = [*item("reasoning_text"), *item("output_text"), *item("function_call_arguments", has_part=False)]
    assert [name for i, name in enumerate(names) if name != names[i - 1]] == [
        "created",
        "in_progress",
        *items,
        "completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert all(event.item_id == output[event.output_index].id for event in events if hasattr(event, "item_id"))


def test_instructions_and_developer_messages_are_one_system_message(create, server):
    parts = [{"role": "developer", "content": [{"type": "input_text", "text": text}]} for text in "BC"]
    create("", instructions="A", input=[*parts, *asking("")], reasoning={"effort": "none"}, store=False)
    assert server.prompt().startswith("<|im_start|>system\nA\n\nB\n\nC<|im_end|>")
    assert server.prompt().endswith("</think>\n\n")


@pytest.mark.parametrize("most", [10, 21, len(SCRIPT) - 18])
def test_a_cut_item_is_incomplete(create, most):
    response = create(SCRIPT, tools=[TOOL], max_output_tokens=most)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed"] * (len(response.output) - 1) + ["incomplete"]


def test_a_named_function_is_called_once(create):
    response = create(call(city="A") * 2, tools=[TOOL], tool_choice={"type": "function", "name": "weather"})
    assert [item.type for item in response.output] == ["function_call"]


def test_the_sdk_parses_structured_output(server):
    class Place(BaseModel):
        city: str

    response = server.openai.responses.parse(model=NAME, input=say('{"city": "Oslo"} and more'), text_format=Place)
    assert response.output_parsed == Place(city="Oslo")


def test_a_failure_in_mid_stream_is_an_event(server):
    stream = server.openai.responses.create(model=NAME, input=say(WAIT + FAIL), stream=True)
    server.go()
    last = list(stream)[-1]
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
