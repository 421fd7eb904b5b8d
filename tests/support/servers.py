"""A server in a process of its own, and scripts for its model."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

NAME = "tiny"
WAIT = "\x01"  # in a script: say FILLER until `Server.go`
FAIL = "\x02"  # in a script: give NaN logits
FILLER, NO_THINKING = "~", "<think>\n\n</think>\n\n"
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Looks outside.", "parameters": WEATHER}}


def say(script):
    """Text for a prompt, which makes the scripted model reply with `script`."""
    return f"@{script.encode().hex()}@"


def asking(script):
    return [{"role": "user", "content": say(script)}]


def call(name="weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def bodies(script, **fields):
    """For each path that generates, the least body that gets `script` as its reply."""
    return {
        "/v1/chat/completions": {"messages": asking(script), **fields},
        "/v1/completions": {"prompt": say(script), "max_tokens": 30_000, **fields},
        "/v1/responses": {"input": say(script), **fields},
        "/v1/messages": {"messages": asking(script), "max_tokens": 30_000, **fields},
    }


def eventually(condition):
    """The first true value of `condition()`. The limit is only there so that a failure ends."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        return json.loads(self.text)

    def events(self):
        return [json.loads(data) for data in re.findall(r"^data: (\{.*)\n\n", self.text, re.MULTILINE)]


class Server:
    def __init__(self, folder, model, *flags, scripted=True, key=None, constants=None):
        """`constants` replace those of `nybble.server`, to shorten its time limits."""
        self.folder, self.key = folder, key
        folder.mkdir(exist_ok=True)
        command = (
            ["-m", "support.scripted_server", folder, json.dumps(constants or {})] if scripted else ["-m", "nybble"]
        )
        command += ["serve", "--model", model, "--name", NAME, "--port", 0, "--device", "cpu", *flags]
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": ":".join(paths), "NYBBLE_API_KEY": key or ""}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen([sys.executable, *map(str, command)], stderr=log, env=environment)

    def __enter__(self):
        try:
            eventually(lambda: "Serving" in self.log() or self.process.poll() is not None)
            assert self.process.poll() is None, self.log()
        except BaseException:
            self.process.kill()
            raise
        self.port = int(eventually(lambda: re.search(r":(\d+)\n", self.log()))[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log(), self.log()

    @cached_property
    def openai(self):
        from openai import OpenAI

        strict = {"max_retries": 0, "_strict_response_validation": True}
        return OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", **strict)

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic

        strict = {"max_retries": 0, "_strict_response_validation": True}
        return Anthropic(base_url=self.url, api_key=self.key or "none", **strict)

    def log(self):
        return (self.folder / "log").read_text()

    def send(self, path, body=None, **headers):
        """A connection with a request on it, which is a POST if it has a body. A header of None is left out."""
        body = {"model": NAME} | body if isinstance(body, dict) else body
        usual = {"content-type": "application/json", "authorization": self.key and f"Bearer {self.key}"}
        headers = usual | {name.replace("_", "-"): value for name, value in headers.items()}
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, {k: v for k, v in headers.items() if v})
        return connection

    def ask(self, path, body=None, **headers):
        return finish(self.send(path, body, **headers))

    def accepts_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.ask("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        (value,) = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value

    def wait_for_load(self, count):
        """Until so many requests are in the server, and in its engine."""
        eventually(lambda: self.ask("/get_load").json() == {"load": count})
        eventually(lambda: sum(self.metric(f"vllm:num_requests_{s}") for s in ("running", "waiting")) == count)

    def go(self):
        (self.folder / "go").touch()

    def will_reply(self, *replies):
        """To the next requests that the engine gets, one at a time, in place of scripts."""
        (self.folder / "replies.json").write_text(json.dumps(replies))

    def prompt_ids(self):
        """Of the last request."""
        return json.loads((self.folder / "prompt.json").read_text())

    def prompt(self):
        return self.ask("/detokenize", {"tokens": self.prompt_ids()}).json()["prompt"]

    def census(self):
        (path := self.folder / "census.json").unlink(missing_ok=True)
        self.process.send_signal(signal.SIGUSR1)
        eventually(lambda: self.ask("/health") and path.exists())
        return json.loads(path.read_text())


def finish(connection):
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())
    finally:
        connection.close()
