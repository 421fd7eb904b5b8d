"""The large models at their published widths, with as many layers as fit: decode beside the read limit, and vLLM.

Run from the repository's root: python -m benchmarks.large [PATTERN] [--vllm] [--layers N]

The method is that of benchmarks/batches.py. Layers fit if their weights take at most 70% of the card. A limit counts
the weights once, and of the experts those that a batch meets when tokens are routed uniformly.
"""

import argparse
import re
from math import prod
from typing import Any

import torch
from benchmarks import batches, vllm_models
from benchmarks.models import FP8_BODY, random_value
from tests.support import shapes

from nybble.engine import speed
from nybble.layers import Experts, find
from nybble.loading.precision import quantized_tensors
from nybble.models import describe
from nybble.runtime import driver, meters

BATCHES, SHARE = (1, 64), 0.7
ROWS = {
    "MiniMax-M2": shapes.MINIMAX_M2,
    "DeepSeek-V3": shapes.DEEPSEEK_V3,
    "GLM-4.7-Flash": shapes.GLM_4_7_FLASH,
    "Kimi Linear": shapes.KIMI_LINEAR,
    "Qwen3.8-Flash-Next": shapes.QWEN3_8_FLASH_NEXT | {"ple_layer_ids": []},  # benchmarks/ngram.py has its table
    "GLM-5.3-Flash": shapes.GLM_5_3_FLASH,
    "DeepSeek-V4-Flash": shapes.DEEPSEEK_V4_FLASH,
}


def first_layers(config: dict[str, Any], count: int) -> dict[str, Any]:
    depth = config["num_hidden_layers"]
    lists = {key: value[:count] for key, value in config.items() if isinstance(value, list) and len(value) >= depth}
    if kinds := config.get("linear_attn_config"):  # Kimi's lists the layers of each kind, from 1
        kept = {key: [i for i in kinds[key] if i <= count] for key in ("full_attn_layers", "kda_layers")}
        lists["linear_attn_config"] = kinds | kept
    return config | lists | {"num_hidden_layers": count}


def low_bit_bytes(config: dict[str, Any]) -> dict[str, int]:
    return {tensor.name: prod(tensor.shape) for tensor in quantized_tensors(describe(config), "fp8", "head")[0]}


def layers_that_fit(config: dict[str, Any], memory: int) -> int:
    def fits(count: int) -> bool:
        low = low_bit_bytes(part := first_layers(config, count))
        return sum(low.get(t.name, 2 * prod(t.shape)) for t in describe(part).tensors()) <= SHARE * memory

    return next(filter(fits, range(config["num_hidden_layers"], 0, -1)))


def step_bytes(config: dict[str, Any], batch: int) -> float:
    model, low = describe(config), low_bit_bytes(config)
    weights, one = (
        speed.bytes_per_token(model, position, low) for position in (0, batches.PROMPT + batches.TOKENS // 2)
    )
    total = weights + batch * (one - weights)
    for mlp in find(Experts, model):
        share = mlp.router.top_k / mlp.down.shape[0]
        total += sum(low[stack.name] for stack in (*mlp.gate_up, mlp.down)) * (1 - (1 - share) ** batch - share)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the names of the models to measure")
    parser.add_argument("--vllm", action="store_true", help="also measure vLLM, for the first two")
    parser.add_argument("--layers", type=int, help="in place of as many as fit")
    arguments = parser.parse_args()
    gpu = driver.Device.get(0)
    bandwidth = meters.read_limit(gpu)
    print(f"{gpu.name}, {bandwidth / 1e12:.2f} TB/s")
    print(f"{'tokens/s at a batch of':<32}", *(f"{batch:>7}" for batch in BATCHES), "prefill")
    for name in (name for name in ROWS if re.search(arguments.only, name)):
        layers = arguments.layers or layers_that_fit(ROWS[name], gpu.memory()[1])
        config = first_layers(ROWS[name], layers)
        model = batches.with_tokenizer(config, FP8_BODY)
        random_value.cache_clear(), torch.cuda.empty_cache()
        batches.report(f"{name}, {layers} layers", batches.measure(batches.own(model), 1, BATCHES))
        limits = {batch: batch * bandwidth / step_bytes(config, batch) for batch in BATCHES}
        batches.report("  limit", batches.Rates(limits))
        del model
        if arguments.vllm and name in vllm_models.CONFIGS:
            options = {"hf_overrides": {"num_hidden_layers": layers}, "gpu_memory_utilization": 0.9}
            batches.report("  vLLM", batches.peer_rates(name, 1, BATCHES, **options))


if __name__ == "__main__":
    main()
