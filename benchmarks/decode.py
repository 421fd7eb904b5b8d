"""Decode speed on the shapes of Qwen3.5-0.8B with random bf16 weights, beside torch.compile and the card's limit.

Run from the repository's root: python -m benchmarks.decode
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from benchmarks.torch_decoder import TorchDecoder
from safetensors.torch import save_file
from tests.support.shapes import QWEN3_5_0_8B

import nybble
from nybble.engine import speed
from nybble.models import describe
from nybble.runtime import driver, meters

PROMPT, LONG_PROMPT, TOKENS = 520, 32768, 128


def random_arrays(config: dict[str, object]) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    return {
        tensor.name: (torch.randn(tensor.shape, device="cuda") * tensor.shape[-1] ** -0.5).bfloat16()
        for tensor in describe(config).tensors()
    }


def seconds_in_new_process(setup: str, statement: str) -> float:
    code = f"import time\n{setup}\nbegan = time.perf_counter()\n{statement}\nprint(time.perf_counter() - began)"
    return float(subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout)


def report_start_up(arrays: dict[str, torch.Tensor]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN3_5_0_8B))
        save_file(arrays, Path(folder, "model.safetensors"))
        imported = seconds_in_new_process("", "import nybble")
        loaded = seconds_in_new_process("import nybble", f"nybble.load({folder!r}, device='cuda')")
    print(f"import nybble: {imported:.2f} s; load from the page cache, CUDA's start included: {loaded:.2f} s")


def torch_rate(peer: TorchDecoder, prompt: list[int]) -> float:
    peer.prefill(prompt)
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(TOKENS):
        peer.step()
    torch.cuda.synchronize()
    return TOKENS / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peer", action="store_true", help="skip torch.compile, which takes a while to compile")
    with_peer = not parser.parse_args().no_peer
    gpu, architecture, arrays = driver.Device.get(0), describe(QWEN3_5_0_8B), random_arrays(QWEN3_5_0_8B)
    limit = meters.read_limit(gpu)
    print(f"{gpu.name}, tier {gpu.tier}: reads {limit / 1e12:.2f} TB/s")
    report_start_up(arrays)

    def report(label: str, length: int, rate: float) -> None:
        share = rate * speed.bytes_per_token(architecture, length + TOKENS // 2) / limit
        print(f"{label:<36} after {length:>6,}: {rate:>6,.0f} tokens/s, {share:.0%} of the read limit", flush=True)

    model = nybble.Model.from_arrays(QWEN3_5_0_8B, arrays)
    tokens = torch.randint(architecture.vocab_size, (LONG_PROMPT,)).tolist()
    for length in (PROMPT, LONG_PROMPT):
        context = model.context(length + TOKENS)
        context.prefill(tokens[: length - 1])  # each run adds one
        report("nybble, greedy", length, speed.tokens_per_second(context, TOKENS))
        if length == PROMPT:
            sampled = speed.tokens_per_second(context, TOKENS, temperature=1.0, top_k=20, top_p=0.95, seed=0)
            report("nybble, top-k 20 and top-p 0.95", length, sampled)
            print(f"{speed.tokens_per_joule(context, TOKENS, lambda: meters.joules(gpu)) or 0:.2f} tokens/J, greedy")

    if with_peer:
        peer, prompt = TorchDecoder(architecture, arrays, PROMPT + TOKENS), tokens[:PROMPT]
        report(
            "torch.compile, one graph a token", PROMPT, statistics.median(torch_rate(peer, prompt) for _ in range(3))
        )
        ours, theirs = torch.from_numpy(model.context().prefill(prompt)), peer.prefill(prompt).cpu()
        print(f"the two engines' logits differ by {(ours - theirs).norm() / ours.norm():.1%}")


if __name__ == "__main__":
    main()
