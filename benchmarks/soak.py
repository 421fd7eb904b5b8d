"""Decodes the same tokens again and again beside a process that keeps the GPU busy, and fails on any change or leak.

Run from the repository's root: python -m benchmarks.soak

The model has one layer of each kind with the shapes of Qwen3.5-0.8B, in NVFP4 and on every multiprocessor. So a token
has every kind of hand-off, and a million take minutes. A context, batches of 4 and 7, and both drafters take turns.
"""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

from benchmarks.models import random_model
from tests.support.shapes import QWEN3_5_0_8B

import nybble
from nybble.engine.speculation import Policy
from nybble.runtime import driver

ROUND = 1000
LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "vocab_size": 4096}
BUSY = """
import torch
x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
def work(): return [x @ x for _ in range(50)][-1].sum().item()
work(), work(), print(flush=True)
while True: work()
"""


@contextmanager
def busy_neighbor() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            yield
            if process.poll() is not None:
                raise SystemExit("the other process did not last")
        finally:
            process.kill()


def in_context(context: nybble.Context, seed: int) -> object:
    context.reset()
    context.prefill(range(1, 40))
    return context.decode(ROUND, stop_tokens=(), temperature=seed, top_p=0.95, seed=seed), context.step(0).tobytes()


def in_requests(model: nybble.Model, requests: int, drafts: int, seed: int) -> object:
    options = {"max_tokens": ROUND // requests + 1, "temperature": 3 * seed, "top_p": 0.95, "seed": seed}

    def always(*_: object) -> int:  # a Mock would keep its calls, which looks like a leak
        return drafts

    with mock.patch.object(Policy, "drafts", always):
        replies = model.generate_batch([range(1, 40 + i) for i in range(requests)], stop_tokens=(), **options)
    if any(reply.error or bool(reply.drafted) != bool(drafts) for reply in replies):
        raise SystemExit(f"a reply failed, or made no drafts: {replies[0].error}")
    return [reply.tokens for reply in replies]


def soak(tokens: int) -> tuple[int, int]:
    """The bytes by which the memory in use grew after the first rounds: on the GPU, and on the host."""
    plain, ngram, mtp = (random_model(QWEN3_5_0_8B | LAYERS, "nvfp4", each)[0] for each in (None, "ngram", "auto"))
    gpu, ways = driver.Device.get(0), [partial(in_context, plain.context(ROUND + 50))]
    if gpu.kernels.has_bf16:
        ways += [partial(in_requests, *each) for each in ((plain, 4, 0), (plain, 7, 0), (ngram, 1, 5), (mtp, 1, 3))]
    runs = [partial(way, seed) for way in ways for seed in (0, 1)]  # greedy and sampled

    def in_use() -> tuple[int, int]:
        for model in (plain, ngram, mtp):
            model._engine.settle()  # its pools shrink a moment after the last reply
        return -gpu.memory()[0], 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    expected = [run() for run in runs]  # with the GPU to itself
    with busy_neighbor():
        before = in_use()
        for i in range(-(-tokens // ROUND)):
            if runs[i % len(runs)]() != expected[i % len(runs)]:
                raise SystemExit(f"round {i} gave other tokens or logits")
        after = in_use()
    return after[0] - before[0], after[1] - before[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=int, nargs="?", default=1_000_000)
    tokens, began = parser.parse_args().tokens, time.perf_counter()
    on_gpu, on_host = soak(tokens)
    print(f"{tokens:,} tokens in {time.perf_counter() - began:.0f} s, with the same bits after each reset")
    print(f"memory grew by {on_gpu:,} bytes on the GPU and {on_host:,} on the host")
    if on_gpu > 0 or on_host > 4 << 20:
        raise SystemExit("memory leaked")


if __name__ == "__main__":
    main()
