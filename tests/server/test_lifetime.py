"""Starting, stopping, waiting on clients, and the metrics."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from itertools import islice

import pytest

from support.command_line import run_command
from support.servers import FILLER, NAME, WAIT, Server, asking, bodies, eventually, finish

CHAT, COMPLETIONS, RESPONSES, MESSAGES = bodies("")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--api-key", ""], "API key must be"),
        (["--allow-origin", "*"], "is no origin"),
    ],
)
def test_unsafe_flags_are_refused_before_loading(capsys, monkeypatch, tmp_path, flags, words):
    monkeypatch.delenv("NYBBLE_API_KEY", raising=False)
    status, _, error = run_command(capsys, "serve", "--model", tmp_path, "--port", 0, *flags)
    assert status == 1
    assert words in error


def test_other_commands_do_without_the_servers_libraries():
    script = "import sys, nybble.cli; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "nybble.cli.serve" in modules
    assert not modules & {"msgspec", "prometheus_client", "starlette", "uvicorn"}


def test_a_taken_port_is_refused_before_loading(capsys, server, tmp_path):
    status, _, error = run_command(capsys, "serve", "--model", tmp_path, "--port", server.port)
    assert (status, error) == (1, f"nybble: cannot listen on '127.0.0.1', port {server.port}: Address already in use\n")


def test_sigterm_drains(tmp_path, checkpoint):
    with Server(tmp_path, checkpoint, "--drain-seconds", 600, "--no-think", "--allow-host", "box") as server:
        assert server.ask("/health", host="Box:80").status == 200
        held = [server.send(CHAT, bodies(f"{WAIT}Done.", stream=stream)[CHAT]) for stream in (False, True)]
        server.wait_for_load(2)
        assert server.prompt().endswith("</think>\n\n")
        server.process.terminate()
        eventually(lambda: not server.accepts_connections())
        server.go()
        whole, streamed = map(finish, held)
        assert whole.json()["choices"][0]["message"]["content"].lstrip(FILLER) == "Done."
        assert streamed.events()[-1]["choices"][0]["finish_reason"] == "stop"
        assert server.process.wait() == 0


def test_draining_has_a_deadline(tmp_path, checkpoint):
    with Server(tmp_path, checkpoint, "--drain-seconds", 0) as server:
        whole = server.send(CHAT, bodies(WAIT)[CHAT])
        streams = [server.send(path, body).getresponse() for path, body in bodies(WAIT, stream=True).items()]
        server.wait_for_load(5)
        server.process.terminate()
        assert finish(whole).status == 503
        assert all(b"the server is shutting down" in stream.read() for stream in streams)
        assert server.process.wait() == 0


@pytest.mark.parametrize("order", [1, -1])
def test_ctrl_c_reaches_both_processes_and_drains(tmp_path, checkpoint, order):
    with Server(tmp_path, checkpoint, "--drain-seconds", 600) as server:
        held = server.send(CHAT, bodies(f"{WAIT}Done.")[CHAT])
        server.wait_for_load(1)
        for process in (int((tmp_path / "http.pid").read_text()), server.process.pid)[::order]:
            os.kill(process, signal.SIGINT)
            eventually(lambda: not server.accepts_connections())
        server.go()
        assert finish(held).json()["choices"][0]["message"]["content"].endswith("Done.")
        assert server.process.wait() == 130


@pytest.mark.parametrize("victim", ["engine", "http"])
def test_neither_process_outlives_the_other(tmp_path, checkpoint, victim):
    with Server(tmp_path, checkpoint) as server:
        held = server.send(CHAT, bodies(WAIT)[CHAT])
        server.wait_for_load(1)
        os.kill(int((tmp_path / "http.pid").read_text()) if victim == "http" else server.process.pid, signal.SIGKILL)
        with pytest.raises(ConnectionError):
            finish(held)
        assert server.process.wait() == (1 if victim == "http" else -signal.SIGKILL)
        eventually(lambda: not server.accepts_connections())
        assert ("HTTP process ended with status -9" in server.log()) == (victim == "http")


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, checkpoint):
    limits = {"connection._PATIENCE": 1, "endpoint._KEEP_ALIVE": 0.05}
    with Server(tmp_path_factory.mktemp("server"), checkpoint, constants=limits) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "tool", "sign"),
    [
        (CHAT, {"function": {"name": "a"}}, b": keep-alive\n"),
        (MESSAGES, {"name": "a", "input_schema": {}}, b"event: ping\n"),
        (RESPONSES, {"type": "function", "name": "a"}, b"event: response.in_progress\n"),
    ],
)
def test_a_silent_stream_gives_signs_of_life(impatient, path, tool, sign):
    draft = f"<think><tool_call>{WAIT}"  # held back until it is known whether the reasoning closes
    body = bodies(draft, stream=True, tools=[tool], chat_template_kwargs={"enable_thinking": True})[path]
    with closing(impatient.send(path, body)) as connection:
        signs = (line for line in connection.getresponse() if line == sign or FILLER.encode() in line)
        assert list(islice(signs, 3)) == [sign] * 3


def test_a_request_that_never_arrives_is_dropped(impatient):
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n"
    connections = {
        part: socket.create_connection(("127.0.0.1", impatient.port)) for part in ("", head[:30], head + "{")
    }
    for part, connection in connections.items():
        connection.sendall(part.encode())
    for connection in connections.values():
        with connection:
            assert connection.recv(1) == b""
    impatient.wait_for_load(0)


def test_a_refused_request_does_not_keep_its_connection(impatient):
    connection = impatient.send(CHAT, b"", content_length="2", content_type="text/plain")
    refusal = connection.getresponse()
    refusal.read()
    connection.sock.sendall(b"{}")
    assert (refusal.status, connection.sock.recv(1)) == (415, b"")
    connection.close()


def test_a_reader_that_has_stopped_is_dropped(impatient):
    impatient.wait_for_load(0)
    connection = impatient.send(CHAT, bodies(WAIT, stream=True, logprobs=True, top_logprobs=20, n=4)[CHAT])
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    connection.sock.recv(1)
    generated = impatient.metric("vllm:generation_tokens_total")
    impatient.wait_for_load(0)
    assert impatient.metric("vllm:generation_tokens_total") - generated < 4 * 30_000
    connection.close()


def test_metrics_count_what_happened(server):
    def readings():
        counters = [
            "prompt_tokens",
            "generation_tokens",
            "prefix_cache_queries",
            "prefix_cache_hits",
            "num_preemptions",
        ]
        timers = ["time_to_first_token", "e2e_request_latency", "request_queue_time", "request_time_per_output_token"]
        names = [f"{name}_total" for name in counters] + [f"{name}_seconds_count" for name in timers]
        values = [server.metric(f"vllm:{name}", model_name=NAME, engine="0") for name in names]
        return values + [server.metric("vllm:request_success_total", finished_reason=why) for why in ("stop", "length")]

    before, messages = readings(), asking("Count these words, please, and these too.")
    usages = [server.openai.chat.completions.create(model=NAME, messages=messages, max_tokens=n).usage for n in (99, 7)]
    server.wait_for_load(0)
    read, hits = 2 * len(server.prompt_ids()), usages[1].prompt_tokens_details.cached_tokens
    assert hits > 0
    assert [new - old for new, old in zip(readings(), before, strict=True)] == [
        read,
        42 + 7,
        read,
        hits,
        0,
        2,
        2,
        2,
        2,
        1,
        1,
    ]


def test_metrics_follow_a_running_stream(server):
    names = "vllm:generation_tokens_total", "vllm:inter_token_latency_seconds_count", "vllm:kv_cache_usage_perc"
    before = list(map(server.metric, names))
    connection = server.send(CHAT, bodies(WAIT, stream=True)[CHAT])
    eventually(lambda: all(server.metric(name) > old for name, old in zip(names, before, strict=True)))
    assert server.metric("vllm:num_requests_running") == 1
    connection.close()


def test_each_process_has_its_metrics(server):
    started = [server.metric(f"{prefix}process_start_time_seconds") for prefix in ("", "http_")]
    assert started[0] < started[1]


def test_health_fails_with_the_device(tmp_path, checkpoint):
    with Server(tmp_path, checkpoint) as server:
        assert server.ask("/health").status == 200
        (tmp_path / "broken").touch()
        server.ask("/v1/chat/completions", {"messages": asking("Hi")})
        assert server.ask("/health").status == 503


def test_metrics_count_drafts(unscripted):
    def readings():
        return [
            unscripted.metric(f"vllm:spec_decode_num_{n}_total") for n in ("drafts", "accepted_tokens", "draft_tokens")
        ]

    before = readings()
    unscripted.openai.completions.create(model=NAME, prompt=[9] * 20, max_tokens=20, logit_bias={"9": 100})
    unscripted.wait_for_load(0)
    rounds, accepted, drafted = (new - old for new, old in zip(readings(), before, strict=True))
    assert 0 < rounds < accepted == drafted < 20
