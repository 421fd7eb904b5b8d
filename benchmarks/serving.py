"""The processor time that `nybble serve` itself takes, for each request and for each streamed event.

Run from the repository's root: python -m benchmarks.serving

The tokenizer and chat template are the model's. Its forward is replaced by one that always gives the same word, so no
GPU is needed. benchmarks/clients.py measures a model's speed through the server.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from nybble import cli
from nybble.cli import options

PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
PROMPT = "The sky is blue, since air scatters light. " * 49  # about 520 tokens with a template


def serve_scripted(source: str) -> None:
    model = options.load_model(source, device="cpu", prefix_cache=True)
    logits = np.zeros((256, model._architecture.vocab_size), np.float32)
    logits[:, model.tokenize(" word")[-1]] = 50
    model._backend.forward = lambda segments, *_: logits[: len(segments)]
    options.load_model = lambda *_, **__: model
    cli.main(["serve", "--model", source, "--name", "m", "--port", "0"])


def start(*arguments: str) -> tuple[subprocess.Popen[str], int]:
    """A server that is ready, and its port."""
    process = subprocess.Popen([sys.executable, "-m", *arguments], stderr=subprocess.PIPE, text=True)
    for line in process.stderr:
        if ready := re.match(r"Serving .*:(\d+)$", line):
            return process, int(ready[1])
    raise RuntimeError("the server did not start")


def http_process(server: int) -> int:
    """The server's child that is a fork of it."""
    children = Path(f"/proc/{server}/task/{server}/children").read_text().split()
    commands = {int(pid): Path(f"/proc/{pid}/cmdline").read_bytes() for pid in (*children, server)}
    return next(pid for pid, command in commands.items() if command == commands[server])


def seconds_of(pid: int) -> np.ndarray:
    """The processor time of the HTTP process's event loop, and of its other threads."""
    threads = {int(task.name): task / "schedstat" for task in Path(f"/proc/{pid}/task").iterdir()}
    seconds = {tid: int(path.read_text().split()[0]) / 1e9 for tid, path in threads.items()}
    return np.array([seconds.pop(pid), sum(seconds.values())])


async def ask(port: int, path: str, tokens: int) -> int:
    """The number of events in the answer."""
    fields: dict[str, Any] = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": tokens}
    if path == "/v1/completions":
        fields = {"prompt": PROMPT, "max_tokens": tokens}
    elif path == "/v1/responses":
        fields = {"input": PROMPT, "max_output_tokens": tokens}
    body = json.dumps({"model": "m", "stream": True, "temperature": 0, **fields})
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-type: application/json\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
    answer = await reader.read()
    writer.close()
    assert answer.startswith(b"HTTP/1.1 200"), answer
    return answer.count(b"data: ")


async def measure(pid: int, port: int, path: str, clients: int, tokens: int) -> str:
    async def run(rounds: int, count: int, tokens: int) -> tuple[np.ndarray, int]:
        await asyncio.sleep(0.2)
        before = seconds_of(pid)
        events = [sum(await asyncio.gather(*(ask(port, path, tokens) for _ in range(count)))) for _ in range(rounds)]
        await asyncio.sleep(0.2)
        return (seconds_of(pid) - before) / (rounds * count), sum(events) // (rounds * count)

    await run(1, clients, 1)
    alone, _ = await run(200, 1, 1)
    (short, few), (long, many) = await run(3, clients, 1), await run(1, clients, tokens)
    streaming = (long[0] - short[0]) * 1e6
    return (
        f"{path:<22}{alone[0] * 1e6:>10.0f}{alone[1] * 1e6:>10.0f}"
        f"{streaming / (many - few):>10.1f}{streaming / (tokens - 1):>10.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--scripted", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.scripted:
        serve_scripted(given.model)

    for _ in range(3):
        began = time.perf_counter()
        process, _ = start("nybble", "serve", "--model", given.model, "--port", "0")
        print(f"The real model is ready after {time.perf_counter() - began:.2f} s")
        with process:
            process.terminate()

    process, port = start("benchmarks.serving", "--model", given.model, "--scripted")
    with process:
        try:
            time.sleep(3)  # for the vocabulary of grammars
            print(f"{'Microseconds':<22}{'A request':>20}{'Event loop, for':>20}")
            print(f"{'':<22}{'loop':>10}{'threads':>10}{'an event':>10}{'a token':>10}")
            for path in PATHS:
                print(
                    asyncio.run(measure(http_process(process.pid), port, path, given.clients, given.tokens)), flush=True
                )
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
