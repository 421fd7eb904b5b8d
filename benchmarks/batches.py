"""Decode speed of batches through `generate_batch`, on random weights, beside vLLM on its dummy weights.

Run from the repository's root: python -m benchmarks.batches [PATTERN] [--vllm] [--plot FILE.svg]

Every request has its own random prompt of 520 tokens. Decode is the difference between a run that generates 257 tokens
for each and one that generates 1, so it includes the scheduler and, for nybble alone, the detokenizer.
The last column is the rate of prefill, from the shorter run of the largest batch.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from benchmarks import plots, vllm_models
from benchmarks.models import MX_EXPERTS, random_model
from tests.support.shapes import GPT_OSS_20B, LLAMA_3_2_1B, QWEN3_5_0_8B, QWEN3_5_9B, QWEN3_5_35B_A3B
from tokenizers import Tokenizer, decoders, models

import nybble
from nybble.runtime import driver

PROMPT, TOKENS = 520, 256
AHEAD = [("a long reply", PROMPT, 1024), ("a prompt of 32,768 tokens", 32768, 1)]
BATCHES = (1, 2, 4, 8, 16, 64, 256)
ROWS = [  # each ends with the number of runs whose median counts
    ("Qwen3.5-0.8B", QWEN3_5_0_8B, "bf16", 3),
    ("Llama-3.2-1B", LLAMA_3_2_1B, "bf16", 3),
    ("Qwen3.5-9B", QWEN3_5_9B, "nvfp4", 1),
    ("Qwen3.5-35B-A3B", QWEN3_5_35B_A3B, "nvfp4", 1),
    ("gpt-oss-20b", GPT_OSS_20B, MX_EXPERTS, 3),
]

Generate = Callable[[list[list[int]], int], list[int]]
"""From prompts and a number of tokens, to the length of each reply."""

_RANDOM = np.random.default_rng(0)


class Rates(NamedTuple):
    """Tokens a second in all."""

    decode: dict[int, float]  # for each size of batch
    prefill: float | None = None


def random_prompt(length: int) -> list[int]:
    return _RANDOM.integers(1000, 40000, length).tolist()


def measure(generate: Generate, runs: int, sizes: Sequence[int] = BATCHES) -> Rates:
    def seconds(batch: int, tokens: int) -> float:
        prompts, began = [random_prompt(PROMPT) for _ in range(batch)], time.perf_counter()
        assert generate(prompts, tokens) == [tokens] * batch
        return time.perf_counter() - began

    decode = {}
    for batch in sizes:
        for tokens in (2 + batch // 4, 1):  # to warm up, first long enough for all requests to be running at once
            seconds(batch, tokens)
        long, short = (statistics.median(seconds(batch, tokens) for _ in range(runs)) for tokens in (TOKENS + 1, 1))
        decode[batch] = batch * TOKENS / (long - short)
    return Rates(decode, batch * PROMPT / short)


def own(model: nybble.Model) -> Generate:
    def generate(prompts: list[list[int]], tokens: int) -> list[int]:
        replies = model.generate_batch(prompts, max_tokens=tokens, stop_tokens=(), progress=False)
        assert all(reply.text for reply in replies)
        return [len(reply.tokens) for reply in replies]

    return generate


def spread_routing(model: Any) -> None:
    """vLLM's dummy weights are so small that its routers would send all tokens to the same experts."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
        elif re.search(r"\.(gate|router)\.weight$", name):
            parameter.data.normal_(0, 30)


def peer(source: str, **overrides: Any) -> Generate:
    """vLLM without its prefix cache."""
    os.environ.update(vllm_models.ENVIRONMENT)
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # to pickle a function for its own worker
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": 8448, "max_num_seqs": max(BATCHES), "gpu_memory_utilization": 0.7} | overrides
    hybrid = {"language_model_only": True, "gdn_prefill_backend": "triton"}  # its default compiles for minutes
    llm = LLM(source, load_format="dummy", skip_tokenizer_init=True, enable_prefix_caching=False, **sizes, **hybrid)
    llm.apply_model(spread_routing)

    def generate(prompts: list[list[int]], tokens: int) -> list[int]:
        options = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        # It compiles kernels for each new shape of step. If the requests all arrive at once, the shapes repeat.
        llm.sleep(level=0)
        llm.enqueue([{"prompt_token_ids": prompt} for prompt in prompts], options, use_tqdm=False)
        llm.wake_up(["scheduling"])
        return [len(reply.outputs[0].token_ids) for reply in llm.wait_for_completion(use_tqdm=False)]

    return generate


def _measure_peer(source: str, runs: int, sizes: Sequence[int], overrides: dict[str, Any]) -> Rates:
    return measure(peer(source, **overrides), runs, sizes)


def peer_rates(name: str, runs: int, sizes: Sequence[int] = BATCHES, **overrides: Any) -> Rates:
    """In a process of its own, whose memory is all given back."""
    with vllm_models.folder(name) as source, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure_peer, source, runs, sizes, overrides).result()


def first_token_milliseconds(model: nybble.Model, ahead: list[int], max_tokens: int) -> list[float]:
    """Of a short request that comes at nine moments after another. Three rounds before those capture the graphs."""
    for _ in range(2):
        began = time.perf_counter()
        model.generate(ahead, max_tokens=max_tokens, stop_tokens=())
    whole, waits = time.perf_counter() - began, []
    for share in (0.1, 0.5, 0.9, *np.linspace(0.1, 0.9, 9)):
        with model.stream(ahead, max_tokens=max_tokens, stop_tokens=()):
            time.sleep(share * whole)
            began = time.perf_counter()
            with model.stream(random_prompt(32), max_tokens=8, stop_tokens=()) as short:
                next(short)
                waits.append(1e3 * (time.perf_counter() - began))
    return waits[3:]


def with_tokenizer(config: dict[str, Any], format: str) -> nybble.Model:
    """Each token is a word of a few letters."""
    tokenizer = Tokenizer(models.BPE({f"\u0120{token:x}": token for token in range(config["vocab_size"])}, []))
    tokenizer.decoder = decoders.ByteLevel()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        return random_model(config, format, tokenizer=folder)[0]


def report(label: str, rates: Rates) -> dict[int, float]:
    figures = filter(None, [*rates.decode.values(), rates.prefill])
    print(f"{label:<32}", *(f"{rate:>7,.0f}" for rate in figures), flush=True)
    return rates.decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the names of the models to measure")
    parser.add_argument("--vllm", action="store_true", help="also measure vLLM")
    parser.add_argument("--plot", type=Path, help="tokens/s for each user against tokens/s in all; needs matplotlib")
    arguments = parser.parse_args()
    card, curves = driver.Device.get(0).name, {}
    print(f"{card}\n{'tokens/s at a batch of':<32}", *(f"{batch:>7}" for batch in BATCHES), "prefill")
    for name, config, format, runs in (row for row in ROWS if re.search(arguments.only, row[0])):
        model, label = with_tokenizer(config, format), f"{name}, {format}"
        curves[label] = {"nybble": report(label, measure(own(model), runs))}
        for cause, length, tokens in AHEAD if config is QWEN3_5_0_8B else ():
            waits = first_token_milliseconds(model, random_prompt(length), tokens)
            print(f"  first token behind {cause}: {statistics.median(waits):.1f} ms, at most {max(waits):.1f}")
        del model
        if arguments.vllm:
            curves[label]["vLLM"] = report("  vLLM", peer_rates(name, runs))
    if arguments.plot:
        plots.draw_batches(card, curves, arguments.plot)


if __name__ == "__main__":
    main()
