"""Where stop strings, budgets, calls and the protocols meet."""

import http.client
import json
import socket
import time

import pytest

from support.command_line import write_chat_model
from support.servers import TOOL, WEATHER, Server, asking, bodies, call, say

CHAT, COMPLETIONS, RESPONSES, MESSAGES = bodies("")
ANTHROPIC_TOOL = {"name": "weather", "input_schema": WEATHER}


def chat(server, script, **fields):
    return server.ask(CHAT, {"messages": asking(script), **fields}).json()["choices"][0]


def message(server, script, **fields):
    return server.ask(MESSAGES, {"messages": asking(script), "max_tokens": 999, **fields}).json()


@pytest.mark.parametrize("fields", [{"stop": "!"}, {"stop": "!", "tool_choice": "none"}])
def test_a_drafted_call_is_not_made_by_a_stop_string(server, fields):
    draft = f"I could {call(city='Oslo')} but no"
    choice = chat(server, f"<think>{draft}!</think>No.", tools=[TOOL], **fields)
    assert (choice["finish_reason"], choice["message"]["reasoning"]) == ("stop", draft)
    assert "tool_calls" not in choice["message"]


@pytest.mark.parametrize(
    "script",
    [call(city="Oslo").removesuffix("}\n</tool_call>"), call(city="Oslo") + call(city="Rome")[:-18]],
    ids=["without its last brace", "before one that is cut off"],
)
def test_a_whole_call_is_one_to_run(server, script):
    assert chat(server, script, tools=[TOOL])["finish_reason"] == "tool_calls"
    reply = message(server, script, tools=[ANTHROPIC_TOOL])
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("tool_use", {"city": "Oslo"})


def test_a_call_with_half_a_character_can_be_sent_back(server):
    function = {"name": "weather", "arguments": '{"city": "\\ud83d"}'}
    earlier = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
    assert server.ask(CHAT, {"messages": [*asking(""), earlier, *asking("Hi")], "tools": [TOOL]}).status == 200


def test_a_stop_string_that_starts_with_a_special_token_does_not_show_it(server):
    assert chat(server, "a<|im_start|>b", stop="<|im_start|>user")["message"]["content"] == "ab"


def test_offsets_ignore_what_a_stop_string_holds_back(server):
    body = {"prompt": say("ab STx c"), "stop": "STOP", "logprobs": 0}
    assert server.ask(COMPLETIONS, body).json()["choices"][0]["logprobs"]["text_offset"][:8] == list(range(8))


@pytest.mark.parametrize(
    ("thoughts", "fields"),
    [("abcdefgh", {"stop_sequences": ["bcX"]}), (call(city="Oslo"), {"tools": [ANTHROPIC_TOOL]})],
)
def test_a_budget_keeps_what_was_held_back(server, thoughts, fields):
    kept = 3 if "stop_sequences" in fields else 20
    thinking = {"type": "enabled", "budget_tokens": len("<think>") + kept}
    first, second = message(server, f"<think>{thoughts}</think>Yes.", thinking=thinking, **fields)["content"]
    assert (first["thinking"], second["text"]) == (thoughts[:kept].rstrip(), "Yes.")


def test_parts_are_joined_alike_in_every_protocol(server):
    def prompt(path, key, kind):
        turns = [{"role": "user", "content": [{"type": kind, "text": text} for text in ("first", "second")]}]
        assert server.ask(path, {key: turns, **({"max_tokens": 1} if path == MESSAGES else {})}).status == 200
        return server.prompt()

    for asked in ((CHAT, "messages", "text"), (MESSAGES, "messages", "text"), (RESPONSES, "input", "input_text")):
        assert "user\nfirst\n\nsecond<|im_end|>" in prompt(*asked)
    turns = [{"role": "assistant", "content": text} for text in ("One.", "Two.")]
    server.ask(RESPONSES, {"input": [*asking(""), *turns, *asking("")]})
    assert "One.\n\nTwo." in server.prompt()


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (COMPLETIONS, "max_completion_tokens", 5),
        (RESPONSES, "max_completion_tokens", 5),
        (RESPONSES, "reasoning_effort", "none"),
        (CHAT, "max_output_tokens", 5),
        (CHAT, "stop_sequences", ["a"]),
        (CHAT, "system", "Be brief."),
        (CHAT, "min_new_tokens", 5),
        (MESSAGES, "response_format", {"type": "json_object"}),
        (MESSAGES, "logprobs", True),
    ],
)
def test_a_field_of_another_protocol_is_refused(server, path, field, value):
    reply = server.ask(path, bodies("", **{field: value})[path])
    assert reply.status == 400
    assert reply.json()["error"]["message"].startswith(f"{field} is ")


def test_harmless_values_pass(server):
    assert chat(server, "Hi", top_p=0, stop="")["message"]["content"] == "Hi"
    assert message(server, "Hi", context_management={"edits": None})["content"][0]["text"] == "Hi"


def test_small_bodies_that_ask_for_much_are_refused(server):
    functions = [{"type": "function", "name": f"f{i}"} for i in range(1000)]
    namespace = {"type": "namespace", "name": "a", "description": "a" * 300_000, "tools": functions}
    for path, body, cause in (
        (RESPONSES, {"input": "", "tools": [namespace]}, "repeat more than"),
        (COMPLETIONS, {"prompt": "a" * 500, "n": 128, "echo": True, "logprobs": 20}, "1,344,000 entries"),
    ):
        reply = server.ask(path, body)
        assert (reply.status, cause in reply.text) == (400, True)


@pytest.mark.parametrize(("size", "status"), [(60 << 10, 200), (70 << 10, 400)])
def test_the_limit_on_headers(server, size, status):
    assert server.ask("/health", padding="a" * size).status == status


@pytest.mark.parametrize("framing", ["length", "late", "chunked"])
@pytest.mark.parametrize("connection", ["Upgrade, HTTP2-Settings", "close, Upgrade"])
def test_an_offer_of_http2_is_declined(server, framing, connection):
    """Java's client makes one with each request."""
    body = json.dumps({"prompt": "Why?"}).encode()
    head = f"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nConnection: {connection}\r\nUpgrade: h2c\r\n"
    head += "HTTP2-Settings: AAMAAABk\r\nContent-Type: application/json\r\n"
    if framing == "chunked":
        parts = [f"{head}Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n".encode() + body + b"\r\n0\r\n\r\n"]
    else:
        parts = [f"{head}Content-Length: {len(body)}\r\n\r\n".encode(), body]
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        for _ in range(1 if "close" in connection else 2):
            for part in parts if framing == "late" else [b"".join(parts)]:
                client.sendall(part)
                time.sleep(0.05)
            (reply := http.client.HTTPResponse(client)).begin()
            assert (reply.status, json.load(reply)) == (200, server.ask("/tokenize", {"prompt": "Why?"}).json())


@pytest.mark.parametrize("start", [b"CONNECT /health", b"GET\x01 /health"])
def test_what_is_no_request_gets_400(server, start):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        client.sendall(start + b" HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 400"


def test_a_template_that_only_drops_old_reasoning_does_not_make_a_model_think(tmp_path):
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}<|im_start|>assistant\n"
    for opening, status in (("", 200), ("<think>", 400)):
        model = write_chat_model(tmp_path / f"model{status}", template + f"{{{{ {json.dumps(opening)} }}}}")
        with Server(tmp_path / f"server{status}", model) as server:
            assert (
                server.ask(CHAT, {"messages": asking("Hi"), "reasoning_effort": "none", "max_tokens": 1}).status
                == status
            )


@pytest.mark.parametrize("path", bodies(""))
def test_an_event_is_one_line_however_a_client_splits_lines(server, path):
    script = "a\x85b\u2028c\u2029d"
    lines = server.ask(path, bodies(script, stream=True)[path]).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    assert set(script) <= set(json.dumps(events, ensure_ascii=False))
