"""`nybble serve` under guidellm's clients, beside the engine alone and `vllm serve`, on random weights.

Run from the repository's root, after `pip install guidellm`: python -m benchmarks.clients [--vllm]

The model has the shapes of Qwen3.5-0.8B in bf16, and SmolLM3's tokenizer, filled up to that vocabulary. Each client
streams one greedy chat completion after another. Every row runs twice, and the first time only warms the server up.
Random weights soon repeat themselves, so drafts are off.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import urlopen

from benchmarks import vllm_models
from benchmarks.loading import write
from huggingface_hub import snapshot_download
from tests.support.shapes import QWEN3_5_0_8B

import nybble

NAME, CONFIG, TOKENIZER = "Qwen3.5-0.8B", QWEN3_5_0_8B, "HuggingFaceTB/SmolLM3-3B"
PROMPT, TOKENS, PORT = 520, 256, 8123
SCHEMA = {"name": "strings", "schema": {"type": "array", "items": {"type": "string"}, "minItems": 200}}


class Row(NamedTuple):
    label: str
    clients: int
    requests: int
    fields: dict[str, Any]


ROWS = [
    Row("1", 1, 16, {}),
    Row(
        "1, with a schema",
        1,
        6,
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}, "ignore_eos": False},
    ),
    Row("64", 64, 256, {}),
    Row("256", 256, 768, {}),
]


def write_model(folder: Path) -> None:
    snapshot_download(TOKENIZER, allow_patterns=["tokenizer*", "chat_template.jinja"], local_dir=folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    special, vocabulary = (
        {each["content"]: each["id"] for each in tokenizer["added_tokens"]},
        tokenizer["model"]["vocab"],
    )
    vocabulary |= special
    vocabulary |= {f"\u0120w{token:x}zq": token for token in range(len(vocabulary), CONFIG["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    write(folder, CONFIG | {"eos_token_id": special["<|im_end|>"]})


class Prompts:
    """Of random words, each one token, so that no prefix cache helps."""

    def __init__(self, model: nybble.Model) -> None:
        pieces = (model.detokenize([token]) for token in range(1000, 30000))
        self._words = [piece for piece in pieces if piece[:1] == " " and piece[1:].isalpha() and piece.isascii()]
        self._count = PROMPT - len(model.tokenize([{"role": "user", "content": ""}]))

    def new(self) -> str:
        return "".join(random.choices(self._words, k=self._count))


def engine_rate(model: nybble.Model, prompts: Prompts, clients: int) -> float:
    for _ in range(2):
        batch = [model.tokenize([{"role": "user", "content": prompts.new()}]) for _ in range(clients)]
        began = time.perf_counter()
        model.generate_batch(batch, max_tokens=TOKENS, stop_tokens=(), progress=False)
    return clients * TOKENS / (time.perf_counter() - began)


@contextmanager
def serving(command: list[str]) -> Iterator[float]:
    """Yields the seconds until it was ready."""
    began = time.perf_counter()
    with subprocess.Popen([*command, "--port", str(PORT)], stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{PORT}/health"):
                    break
                time.sleep(0.1)
            else:
                raise RuntimeError(f"{command[0]} did not start")
            yield time.perf_counter() - began
        finally:
            server.terminate()


def under_clients(folder: Path, prompts: Prompts, row: Row) -> tuple[float, float]:
    """Tokens a second, and the median milliseconds to a first token."""
    data, report = folder / "prompts.jsonl", folder / "report.json"
    lines = (json.dumps({"prompt": prompts.new(), "output_tokens_count": TOKENS}) for _ in range(row.requests))
    data.write_text("\n".join(lines))
    extras = {"body": {"temperature": 0, **row.fields}}
    options = {
        "backend": json.dumps({"kind": "openai_http", "target": f"http://127.0.0.1:{PORT}", "extras": extras}),
        "tokenizer": f"kind=huggingface_auto,model={folder}",
        "data": f"kind=json_file,path={data}",
        "profile": f"kind=concurrent,streams={row.clients}",
        "constraint": f"kind=max_requests,count={row.requests}",
        "output": f"kind=json,path={report}",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(["guidellm", "run", *flags, "--disable-console-interactive"], check=True, stdout=subprocess.DEVNULL)
    metrics = json.loads(report.read_bytes())["benchmarks"][0]["metrics"]
    if (done := metrics["request_totals"]["successful"]) != row.requests:
        raise RuntimeError(f"only {done} of {row.requests} requests succeeded")
    rates, waits = (metrics[name]["successful"] for name in ("output_tokens_per_second", "time_to_first_token_ms"))
    return rates["mean"], waits["median"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", action="store_true", help="also measure vLLM")
    with_vllm = parser.parse_args().vllm
    with tempfile.TemporaryDirectory() as path, vllm_models.folder(NAME) as peer:
        write_model(folder := Path(path))
        prompts = Prompts(model := nybble.load(folder, speculate=None))
        alone = {clients: engine_rate(model, prompts, clients) for clients in {row.clients for row in ROWS}}
        del model
        servers = {"nybble": [sys.executable, "-m", "nybble", "serve", "--model", path, "--speculate=none"]}
        if with_vllm:
            dummy = ["--load-format=dummy", "--language-model-only", "--gdn-prefill-backend=triton"]
            sizes = ["--max-model-len=8448", "--max-num-seqs=256"]
            servers["vLLM"] = ["vllm", "serve", peer, f"--tokenizer={path}", *sizes, *dummy]
            os.environ.update(vllm_models.ENVIRONMENT)
        print(f"{'Server':<8}{'Clients':<18}{'Tokens/s':>9}{'Of the engine':>15}{'First token, ms':>17}")
        for name, command in servers.items():
            with serving(command) as seconds:
                print(f"{name:<8}was ready after {seconds:.1f} s", flush=True)
                for row in ROWS:
                    _, (rate, wait) = (under_clients(folder, prompts, row) for _ in range(2))
                    print(
                        f"{name:<8}{row.label:<18}{rate:>9,.0f}{rate / alone[row.clients]:>15.0%}{wait:>17.1f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
