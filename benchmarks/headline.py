"""The headline figures, each beside its peer and the card's limit, and the plots of them in docs/.

Run from the repository's root, after `pip install humming-kernels matplotlib`: python -m benchmarks.headline

The methods are those of the modules that it calls. A limit is the longer of two times: that of reading the weights
once, at the rate of a kernel that only reads, and that of the GEMMs, at the rate of cuBLAS in bf16.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from benchmarks import decode, linear, models, moe
from benchmarks.plots import Figure, draw
from benchmarks.torch_decoder import TorchDecoder
from tests.support.shapes import LLAMA_3_2_1B, QWEN3_5_0_8B, QWEN3_5_35B_A3B

import nybble
from nybble.engine import speed
from nybble.layers import Attention
from nybble.models import describe
from nybble.runtime import driver, meters

PROMPT, TOKENS = models.PROMPT, models.TOKENS


class Card(NamedTuple):
    bytes_per_second: float
    operations_per_second: float

    @classmethod
    def measure(cls, gpu: driver.Device) -> "Card":
        x = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
        elapsed = linear.microseconds(linear.cublas(x), x[:4096], torch.empty_like(x[:4096]))
        return cls(meters.read_limit(gpu), x.numel() * len(x) / elapsed * 1e6)

    def seconds(self, nbytes: float, operations: float = 0) -> float:
        return max(nbytes / self.bytes_per_second, operations / self.operations_per_second)


def torch_decode_rate() -> float:
    peer = TorchDecoder(describe(QWEN3_5_0_8B), decode.random_arrays(QWEN3_5_0_8B), PROMPT + TOKENS)
    return statistics.median(decode.torch_rate(peer, list(range(PROMPT))) for _ in range(3))


def whole_models(card: Card) -> Iterator[Figure]:
    for name, config, format in [
        ("Qwen3.5-0.8B", QWEN3_5_0_8B, "nvfp4"),
        ("Llama-3.2-1B", LLAMA_3_2_1B, "bf16"),
        ("Qwen3.5-35B-A3B", QWEN3_5_35B_A3B, "nvfp4"),
        ("Qwen3.5-0.8B", QWEN3_5_0_8B, "bf16"),
    ]:
        model, nbytes = models.random_model(config, format)
        rate = models.decode_rate(model, PROMPT + TOKENS, 7)
        peer = ("torch.compile", torch_decode_rate()) if (config, format) == (QWEN3_5_0_8B, "bf16") else ("", None)
        yield Figure("decode", f"{name}, {format}", rate, 1 / card.seconds(nbytes), *peer)
        models.random_value.cache_clear()

    architecture, context = describe(config), model.context(decode.LONG_PROMPT + TOKENS)
    context.prefill([1] * (decode.LONG_PROMPT - 1))
    limit = 1 / card.seconds(speed.bytes_per_token(architecture, decode.LONG_PROMPT + TOKENS // 2))
    yield Figure("decode", f"{name}, {format}, after 32,768", speed.tokens_per_second(context, TOKENS), limit)

    body = sum(prod(t.shape) for t in architecture.tensors() if t not in (architecture.embedding, architecture.head))
    mixers = [layer.mixer for layer in architecture.layers if isinstance(layer.mixer, Attention)]
    for length in (PROMPT, models.LONG_PROMPT):
        operations = 2 * length * (body + length * sum(mixer.heads * mixer.head_dim for mixer in mixers))
        rate = models.prefill_rate(context, length, 7)
        yield Figure("prefill", f"{name}, {format}, {length:,} tokens", rate, length / card.seconds(nbytes, operations))


def products(card: Card) -> Iterator[Figure]:
    for n, k in linear.SHAPES:
        matrix = torch.randn(n, k, device="cuda", dtype=torch.bfloat16) * k**-0.5
        x = torch.randn(max(linear.TOKENS), k, device="cuda", dtype=torch.bfloat16)
        y, kernels = (
            x.new_empty(len(x), n),
            (linear.ours(nybble.quantize(matrix, "nvfp4")), linear.humming(matrix, "nvfp4")),
        )
        for m in linear.TOKENS:
            ours, peer = (linear.microseconds(each, x[:m], y[:m]) for each in kernels)
            limit = 1e6 * card.seconds(n * k * moe.NVFP4_BYTES, 2 * m * n * k)
            yield Figure("linear", f"{n} x {k}, M = {m:,}", ours, limit, "Humming", peer)


def experts(card: Card) -> Iterator[Figure]:
    for count, hidden, width in moe.SHAPES[:2]:
        batches = moe.random_batches(count, hidden, width)
        ours, _, peers = (measurements for _, measurements in moe.kernels(batches, with_humming=True))
        for batch, (own, _), (peer, _) in zip(batches, ours, peers, strict=True):
            size, used = 3 * hidden * width, statistics.mean(len(ids.unique()) for ids in batch.routings)
            limit = 1e6 * card.seconds(used * size * moe.NVFP4_BYTES, 2 * moe.TOP_K * batch.tokens * size)
            yield Figure("moe", f"{count} experts of {width}, M = {batch.tokens:,}", own, limit, "Humming", peer)


def measure() -> tuple[str, list[Figure]]:
    torch.manual_seed(0)
    gpu, figures = driver.Device.get(0), []
    card = Card.measure(gpu)
    rates = f"reads {card.bytes_per_second / 1e12:.2f} TB/s, cuBLAS {card.operations_per_second / 1e12:.0f} TFLOP/s"
    print(f"{gpu.name}, tier {gpu.tier}: {rates}\n{'':<48} {'nybble':>9} {'limit':>9} {'peer':>9}")
    for part in (whole_models, products, experts):
        for figure in part(card):
            figures.append(figure)
            peer = f"{figure.peer:>9.1f} {figure.peer_name}" if figure.peer else ""
            print(f"{figure.task:<8} {figure.label:<39} {figure.ours:>9.1f} {figure.limit:>9.1f} {peer}", flush=True)
    return gpu.name, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="also write the figures to this JSON file")
    parser.add_argument("--load", type=Path, help="measure nothing, and draw the figures of this file")
    parser.add_argument("--plots", type=Path, default=Path("docs"), help="the folder for the plots")
    options = parser.parse_args()
    card, figures = json.loads(options.load.read_text()) if options.load else measure()
    if options.save:
        options.save.write_text(json.dumps([card, figures]))
    draw(card, [Figure(*figure) for figure in figures], options.plots)


if __name__ == "__main__":
    main()
