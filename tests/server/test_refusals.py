"""Bad input, callers who may not pass, and overload."""

import http.client
import socket

import anthropic
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.servers import NAME, WAIT, WEATHER, asking, bodies, finish

CHAT, COMPLETIONS, RESPONSES, MESSAGES = PATHS = list(bodies(""))
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        *[(path, {"temperature": -1}, "temperature is -1") for path in PATHS],
        *[(path, {"top_p": "1"}, "top_p is invalid") for path in PATHS],
        *[(path, {"guided_regex": "a"}, "guided_regex is 'a'") for path in PATHS],
        *[(path, {"model": None}, "missing required field `model`") for path in PATHS],
        (CHAT, {"messages": []}, "messages is empty"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "must be text"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, "function_call"),
        (CHAT, {"n": 129}, "n is invalid"),
        (CHAT, {"max_tokens": 0}, "max_tokens is invalid"),
        (CHAT, {"stop": ["a"] * 65}, "stop is invalid"),
        (CHAT, {"stop": "a" * 257}, "stop is invalid"),
        (CHAT, {"logit_bias": {"a": 1}}, "a key of logit_bias"),
        (CHAT, {"top_logprobs": 2}, "logprobs must be true"),
        (CHAT, {"functions": [{"name": "a"}]}, "functions"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (CHAT, with_schema(nested(200)), "nested"),
        (CHAT, with_schema(WEATHER) | {"ignore_eos": True}, "ignore_eos"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * (1 << 20)}]}, "bytes > 1048576"),
        (COMPLETIONS, {"prompt": ""}, "prompt is empty"),
        (COMPLETIONS, {"prompt": []}, "prompt is empty"),
        (COMPLETIONS, {"prompt": [1, 263]}, "prompt[1] is 263"),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, "the limit is 1,024"),
        (COMPLETIONS, {"suffix": "a"}, "suffix"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs is invalid"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "tools[0].type"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0].type"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
    ],
)
def test_a_bad_field_is_named(server, path, fields, words):
    reply = server.ask(path, bodies("", stream=True)[path] | fields)
    error = reply.json()["error"]
    assert (reply.status, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]
    assert set(error) == ({"type", "message"} if path == MESSAGES else {"type", "message", "param", "code"})


def test_fields_that_do_nothing_pass(server):
    idle = {"min_tokens": 0, "best_of": 1, "separate_reasoning": True, "functions": [], "audio": None, "user": "a"}
    assert server.ask(CHAT, bodies("", **idle)[CHAT]).status == 200


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"a": "\xff"}', b'{"a": "\\ud800"}', b'{"a": NaN}', b"[" * 100_000], ids=range(7)
)
def test_a_body_that_is_no_json_object(server, body):
    assert server.ask(CHAT, body).status == 400


_KEYS = [
    "type",
    "role",
    "content",
    "text",
    "name",
    "function",
    "parameters",
    "arguments",
    "id",
    "schema",
    "tools",
    "format",
]
_WORDS = [
    "",
    "user",
    "assistant",
    "tool",
    "text",
    "function",
    "namespace",
    "json_schema",
    "tool_use",
    "enabled",
    "object",
]
_VALUES = st.recursive(
    st.sampled_from([None, True, -1, 1, 2**70, 0.5, 1e308, *_WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=4),
    max_leaves=6,
)
_FIELDS = [
    "messages",
    "input",
    "prompt",
    "system",
    "tools",
    "tool_choice",
    "response_format",
    "text",
    "thinking",
    "seed",
]
_FIELDS += ["stop", "logit_bias", "max_tokens", "top_k", "temperature", "stop_token_ids", "chat_template_kwargs", "n"]


@settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(path=st.sampled_from(PATHS), field=st.sampled_from(_FIELDS), value=_VALUES)
def test_no_value_makes_the_server_fail(server, path, field, value):
    assert server.ask(path, bodies("")[path] | {field: value}).status in (200, 400)


def test_a_large_body_is_refused_unread(server):
    reply = server.ask(MESSAGES, b"", content_length=str((16 << 20) + 1))
    assert (reply.status, reply.json()["error"]["type"]) == (413, "request_too_large")
    assert server.ask(CHAT, iter([b" " * (1 << 20)] * 17)).status == 413


def test_a_body_of_countless_arrays_is_refused_before_it_is_decoded(server):
    assert server.ask(CHAT, bodies("")[CHAT] | {"metadata": [[]] * 999_000}).status == 200
    assert server.ask(CHAT, bodies("")[CHAT] | {"metadata": [[]] * 1_000_000}).status == 413


def test_endless_headers_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nx: ".ljust((64 << 10) + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_unknown_routes(server):
    assert server.ask("/v1/embeddings", {}).json()["error"]["type"] == "not_found_error"
    assert server.ask(CHAT).status == 405


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"origin": "http://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"content_type": "text/plain"}, 415),
        ({"content_type": None}, 415),
        ({"content_type": "application/json; charset=utf-8"}, 200),
    ],
)
def test_web_pages_cannot_call(server, headers, status):
    assert server.ask(CHAT, bodies("")[CHAT], **headers).status == status


def test_an_allowed_page_can(guarded):
    origin = "http://localhost:3000"
    preflight = http.client.HTTPConnection("127.0.0.1", guarded.port)
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight.request("OPTIONS", CHAT, headers={"origin": origin, **asked})
    for reply in (finish(preflight), guarded.ask(CHAT, bodies("")[CHAT], origin=origin)):
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, origin)
    assert guarded.ask(CHAT, bodies("")[CHAT], origin="http://localhost:3001").status == 403


@pytest.mark.parametrize("key", [None, "Bearer", "Bearer firs", "Bearer first second", "Basic first", "Bearer é"])
def test_all_but_health_and_load_need_a_key(guarded, key):
    posts = [*PATHS, "/v1/messages/count_tokens", "/tokenize", "/detokenize"]
    assert {guarded.ask(path, {}, authorization=key).status for path in posts} == {401}
    gets = ["/v1/models", f"/v1/models/{NAME}", "/metrics", "/tokenizer_info", "/health/../metrics"]
    assert {guarded.ask(path, authorization=key).status for path in gets} == {401}
    assert {guarded.ask(path, authorization=key).status for path in ("/health", "/get_load")} == {200}


def test_the_sdks_send_their_keys(guarded):
    assert guarded.anthropic.messages.create(model=NAME, messages=asking("Hi"), max_tokens=5).content[0].text == "Hi"
    with pytest.raises(anthropic.AuthenticationError):
        guarded.anthropic.with_options(api_key="third").models.list()
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.with_options(api_key="third").models.list()


def test_keys_and_salts_share_no_prefixes(guarded):
    def cached(key, **fields):
        reply = guarded.ask(
            CHAT, {"messages": asking("A secret. " * 9), "max_tokens": 1, **fields}, authorization=f"Bearer {key}"
        )
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached("first"), cached("second"), cached("first", cache_salt="a")] == [False] * 3
    assert [cached("first"), cached("second"), cached("first", cache_salt="a")] == [True] * 3


def test_a_full_server_says_so(guarded):
    assert guarded.ask(CHAT, bodies("", n=5)[CHAT]).status == 400
    held = [guarded.send(CHAT, bodies(WAIT, n=3)[CHAT])]
    guarded.wait_for_load(3)
    assert guarded.ask(CHAT, bodies("", n=2)[CHAT]).status == 429
    held.append(guarded.send(CHAT, bodies(WAIT)[CHAT]))
    guarded.wait_for_load(4)
    for path, body in bodies("", stream=True).items():
        reply = guarded.ask(path, body)
        assert (reply.status, reply.headers["retry-after"], reply.json()["error"]["type"]) == (
            429,
            "1",
            "rate_limit_error",
        )
    for connection in held:
        connection.close()
    guarded.wait_for_load(0)
    assert guarded.ask(CHAT, bodies("", n=4)[CHAT]).status == 200
