"""Several tokens in a step of the megakernel: of several requests, and of drafts. All goes through `generate_batch`.

Run from the repository's root: python -m benchmarks.drafts [PATTERN] [--real MODEL]...

Random weights give only the cost of a round, since they say nothing of how often a real head's drafts are right.
"""

import argparse
import re
import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.batches import PROMPT, random_prompt
from benchmarks.models import random_model
from tests.support.shapes import LLAMA_3_2_1B, QWEN3_5_0_8B, QWEN3_5_9B

import nybble
from nybble.engine.decoder import Decoder
from nybble.engine.speculation import Policy
from nybble.runtime import driver

TOKENS, LONG_REPLY, REQUESTS = 256, 1024, (2, 4, 8)
ROWS = [  # each ends with the number of runs whose median counts
    ("Qwen3.5-0.8B", QWEN3_5_0_8B, "bf16", 3),
    ("Qwen3.5-0.8B", QWEN3_5_0_8B, "nvfp4", 3),
    ("Llama-3.2-1B", LLAMA_3_2_1B, "bf16", 3),
    ("Qwen3.5-9B", QWEN3_5_9B, "nvfp4", 1),
]
CODE = Path(__file__).with_suffix(".txt").read_text("utf-8")
TASKS = {
    "editing code": [
        f"Here is a Python file.\n\n```python\n{CODE}```\n\n{change} Reply with the whole file."
        for change in (
            "Rename the class `Inventory` to `Warehouse`.",
            "Rename the argument `amount` to `count`.",
            "Raise `RuntimeError` wherever it raises `ValueError`.",
        )
    ],
    "open prose": [
        "Write a short story about a lighthouse keeper.",
        "Explain why the seasons change.",
        "What should I think about before moving to another country?",
    ],
}


def decoding(model: nybble.Model, requests: int, tokens: int, runs: int, **options: Any) -> tuple[float, nybble.Reply]:
    """The seconds that so many tokens take after the first, and one of the replies."""

    def run(count: int) -> tuple[float, nybble.Reply]:
        prompts, began = [random_prompt(PROMPT) for _ in range(requests)], time.perf_counter()
        replies = model.generate_batch(prompts, max_tokens=count, stop_tokens=(), progress=False, **options)
        return time.perf_counter() - began, replies[0]

    run(24)
    times, replies = zip(*(run(1 + tokens) for _ in range(runs)), strict=True)
    return statistics.median(times) - statistics.median(run(1)[0] for _ in range(runs)), replies[0]


def report_requests(model: nybble.Model, step: float, runs: int) -> None:
    def ratio(requests: int) -> str:
        return f"{decoding(model, requests, TOKENS, runs)[0] / TOKENS / step:.2f}"

    chosen = [ratio(count) for count in REQUESTS]
    with mock.patch.object(Decoder, "takes", lambda _, tokens, drafter=None: tokens == 1):
        graphs = [ratio(count) for count in REQUESTS]
    print(f"  a step of {REQUESTS} requests: {', '.join(chosen)}; from graphs {', '.join(graphs)}")


def report_rounds(model: nybble.Model, drafter: str, count: int, step: float, runs: int) -> None:
    """A high temperature keeps random weights from repeating themselves, which would make n-gram drafts right."""
    with mock.patch.object(Policy, "drafts", return_value=count):
        seconds, reply = decoding(model, 1, TOKENS, runs, temperature=0.0 if drafter == "MTP" else 1e3, seed=0)
    rounds, counts = TOKENS - reply.accepted, f"{reply.accepted} of {reply.drafted} accepted"
    print(f"  a round of {count} {drafter} drafts ({counts}): {seconds / rounds / step:.2f}")


def report_random(config: dict[str, Any], format: str, runs: int) -> None:
    plain = random_model(config, format)[0]
    step = decoding(plain, 1, TOKENS, runs)[0] / TOKENS
    print(f"  a step of one request takes {1e6 * step:.0f} us, and in that unit:")
    report_requests(plain, step, runs)
    lengths = (TOKENS, LONG_REPLY) if runs > 1 else (TOKENS,)
    alone = [decoding(plain, 1, tokens, runs)[0] for tokens in lengths]
    del plain
    model = random_model(config, format, speculate="ngram")[0]
    for count in (n for n in (3, 7) if model._backend.decoder.takes(1 + n, "ngram")):
        report_rounds(model, "n-gram", count, step, runs)
    if "linear_num_key_heads" in config:
        model = random_model(config, format, speculate="auto")[0]
        for count in (1, 3):
            report_rounds(model, "MTP", count, step, runs)
        for tokens, expected in zip(lengths, alone, strict=True):
            seconds, reply = decoding(model, 1, tokens, runs)
            counts = f"{reply.accepted} of {reply.drafted} accepted"
            print(f'  speed of "auto" over {tokens} tokens ({counts}), over that without: {expected / seconds:.3f}')


def report_real(source: str) -> None:
    """Whole greedy replies, their prompts included."""
    models = [nybble.load(source, speculate=speculate) for speculate in (None, "auto")]

    def timed(model: nybble.Model, prompt: str) -> tuple[float, nybble.Reply]:
        began = time.perf_counter()
        reply = model.generate([{"role": "user", "content": prompt}], max_tokens=600)
        return time.perf_counter() - began, reply

    for task, prompts in TASKS.items():
        for prompt in prompts:
            runs = [[timed(model, prompt) for model in models] for _ in range(4)][1:]
            without, drafting = (statistics.median(run[i][0] for run in runs) for i in range(2))
            (_, expected), (_, reply) = runs[0]
            assert reply.tokens == expected.tokens
            counts = f"{len(reply.tokens)} tokens, {reply.accepted} of {reply.drafted} drafts accepted"
            rates = f"{len(reply.tokens) / drafting:,.0f} against {len(reply.tokens) / without:,.0f} tokens/s"
            print(f"  {task}: {counts}, {rates}: {without / drafting:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the names of the models to measure")
    parser.add_argument("--real", action="append", default=[], help="an instruct model, for n-gram drafts on real text")
    arguments = parser.parse_args()
    print(driver.Device.get(0).name)
    for name, config, format, runs in ROWS:
        if re.search(arguments.only, label := f"{name}, {format}"):
            print(label, flush=True)
            report_random(config, format, runs)
    for source in arguments.real:
        print(source)
        report_real(source)


if __name__ == "__main__":
    main()
