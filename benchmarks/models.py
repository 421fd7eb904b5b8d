"""Decode and prefill speed by model and format, on random weights, by the wall clock and through `Context`.

Run from the repository's root: python -m benchmarks.models
"""

import argparse
import functools
import re
import statistics
import time
from typing import Any

import numpy as np
import torch
from tests.support import shapes
from tests.support.weights import random_stored

import nybble
from nybble.engine import speed
from nybble.layers import Router, Tensor, find
from nybble.loading.precision import quantized_mtp_tensors, quantized_tensors
from nybble.models import describe
from nybble.runtime import driver, meters

PROMPT, LONG_PROMPT, LONGEST_PROMPT, TOKENS = 520, 8192, 131072, 128
MIX, MX_EXPERTS, FP8_BODY = "Q4_K/Q6_K", "mxfp4/bf16", "fp8/bf16"
ROWS = [
    ("Qwen3.5-0.8B", shapes.QWEN3_5_0_8B, ["bf16", "nvfp4", MIX]),
    ("Llama-3.2-1B", shapes.LLAMA_3_2_1B, ["bf16", "nvfp4"]),
    ("Qwen3.5-9B", shapes.QWEN3_5_9B, ["bf16", "nvfp4"]),
    ("Qwen3.5-27B", shapes.QWEN3_5_27B, ["nvfp4"]),
    ("Granite-1B-A400M", shapes.GRANITE_1B_A400M, ["bf16", "nvfp4"]),
    ("Qwen3.5-35B-A3B", shapes.QWEN3_5_35B_A3B, ["nvfp4"]),
    ("Qwen2.5-1.5B", shapes.QWEN2_5_1_5B, ["bf16"]),
    ("Gemma-3-1B", shapes.GEMMA_3_1B, ["bf16"]),
    ("SmolLM3-3B", shapes.SMOLLM3_3B, ["bf16"]),
    ("Mistral-7B", shapes.MISTRAL_7B, ["bf16"]),
    ("gpt-oss-20b", shapes.GPT_OSS_20B, [MX_EXPERTS]),
]


@functools.cache
def random_value(shape: tuple[int, ...], format: str) -> Any:
    """Tensors of one shape have the same values. The engine gives each memory of its own."""
    if format.isupper():
        blocks = random_stored(format, 16, shape[1]).arguments["blocks"]
        return nybble.Weight.from_gguf(np.tile(blocks, (shape[0] // 16, 1)), format)
    array = torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)
    return array if format == "bf16" else nybble.quantize(array, format)


def format_of(tensor: Tensor, head: Tensor, format: str) -> str:
    """The mix has Q6_K in the head and, in every other layer, in the value and down projections."""
    if format == MX_EXPERTS:
        return "mxfp4" if len(tensor.shape) == 3 else "bf16"
    if format == FP8_BODY:
        return "bf16" if tensor == head else "fp8"
    if format != MIX:
        return format
    wider = re.search(r"[02468]\.\w+\.(v_proj|in_proj_qkv|down_proj)", tensor.name)
    return "Q6_K" if wider or tensor == head else "Q4_K"


def random_model(
    config: dict[str, Any], format: str, speculate: str | None = None, **options: Any
) -> tuple[nybble.Model, int]:
    """The model, and the bytes that it reads for a token. Random weights soon repeat themselves, so drafts are off."""
    architecture, mtp = describe(config), describe(config, ["mtp.fc.weight"]).mtp if speculate == "auto" else None
    low = quantized_tensors(architecture, "nvfp4")[0] + quantized_mtp_tensors(mtp, "nvfp4", None)
    formats = {t: format_of(t, architecture.head, format) for t in low}
    arrays = {t.name: random_value(t.shape, formats.get(t, "bf16")) for t in architecture.tensors() + find(Tensor, mtp)}
    # Random biases would send all tokens to the same experts.
    arrays |= {name: torch.zeros_like(array) for name, array in arrays.items() if name.endswith("bias")}
    for router in (router for router in find(Router, architecture) if router.table):
        arrays[router.table.name] = np.random.default_rng(0).integers(router.weight.shape[0], size=router.table.shape)
    low_bit = {name: value.nbytes for name, value in arrays.items() if isinstance(value, nybble.Weight)}
    model = nybble.Model.from_arrays(config, arrays, speculate=speculate, **options)
    return model, speed.bytes_per_token(architecture, PROMPT + TOKENS // 2, low_bit)


def prefill_rate(context: nybble.Context, length: int, runs: int) -> float:
    """The median, after one run to warm up. The context is left with the prompt."""
    tokens, seconds = np.random.default_rng(0).integers(32_000, size=length).tolist(), []
    for _ in range(runs + 1):
        context.reset()
        began = time.perf_counter()
        context.prefill(tokens)
        seconds.append(time.perf_counter() - began)
    return length / statistics.median(seconds[1:])


def decode_rate(model: nybble.Model, capacity: int, runs: int) -> float:
    context = model.context(capacity)
    prefill_rate(context, PROMPT - 1, 1)  # each run adds one
    return speed.tokens_per_second(context, TOKENS, runs=runs)


def report_longest(gpu: driver.Device) -> None:
    model, _ = random_model(shapes.QWEN3_5_0_8B, "bf16")
    context = model.context(LONGEST_PROMPT)
    before, rate = gpu.memory()[0], prefill_rate(context, LONGEST_PROMPT, 1)
    scratch = before - gpu.memory()[0]
    print(
        f"Qwen3.5-0.8B, bf16: {LONGEST_PROMPT:,} tokens at {rate:,.0f} a second, with {scratch / 1e6:.0f} MB of scratch"
    )
    for capacity in (PROMPT + TOKENS, LONGEST_PROMPT):
        rates = decode_rate(model, capacity, 7), prefill_rate(model.context(capacity), PROMPT, 7)
        print(f"with a capacity of {capacity:>7,}: decode {rates[0]:,.0f}, prefill of {PROMPT} {rates[1]:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the names of the models to measure")
    only = parser.parse_args().only
    torch.manual_seed(0)
    gpu = driver.Device.get(0)
    limit = meters.read_limit(gpu)
    print(f"{gpu.name}, tier {gpu.tier}: reads {limit / 1e12:.2f} TB/s")
    print(f"{'tokens/s':<27} decode after {PROMPT}  of the limit  prefill of {PROMPT}  of {LONG_PROMPT:,}")
    for name, config, formats in ROWS:
        for format in formats if re.search(only, name) else []:
            model, nbytes = random_model(config, format)
            runs = 7 if nbytes < 4e9 else 1
            decode, context = decode_rate(model, PROMPT + TOKENS, runs), model.context(LONG_PROMPT)
            short, long = (prefill_rate(context, length, runs) for length in (PROMPT, LONG_PROMPT))
            figures = f"{decode:>16,.0f} {decode * nbytes / limit:>13.0%} {short:>15,.0f} {long:>9,.0f}"
            print(f"{name:<16} {format:<10} {figures}", flush=True)
            del model, context
        random_value.cache_clear()
    if not only:
        report_longest(gpu)


if __name__ == "__main__":
    main()
