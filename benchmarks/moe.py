"""The whole of `nybble.moe` beside Humming's two GEMMs alone, with random NVFP4 weights and bf16 inputs.

Run from the repository's root, after `pip install humming-kernels`: python -m benchmarks.moe

A time is the median over replays of a CUDA graph. Each call in it has its own uniform routing, and the calls take
copies of the weights in turn, so many that no expert is read again within 200 MB. Humming gets the same routing already
sorted, and its time has neither the SwiGLU nor the weighted sum.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle
from math import ceil
from typing import Any

import torch
from benchmarks.graphs import replay_microseconds
from benchmarks.linear import HUMMING_CONFIGS
from torch.utils._pytree import tree_map_only

import nybble

SHAPES = [(128, 2048, 768), (256, 2048, 512), (288, 4096, 2048)]  # experts, hidden size, an expert's width
TOKENS = [1, 16, 512, 8192]
TOP_K = 8
COLD_BYTES = 200e6
NVFP4_BYTES, NVFP4_MAX = 9 / 16, 6 * 448

Measurement = tuple[float, torch.Tensor]
"""Microseconds, and the layer's result for the batch's last routing."""


def swiglu(h: torch.Tensor) -> torch.Tensor:
    gate, up = h.float().chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


@dataclass
class Batch:
    tokens: int
    gate_up: torch.Tensor
    down: torch.Tensor

    def __post_init__(self) -> None:
        experts, hidden, width = self.down.shape
        used = experts * (1 - (1 - TOP_K / experts) ** self.tokens)
        self.copies = 1 + ceil(COLD_BYTES / (used * 3 * hidden * width * NVFP4_BYTES))
        calls = self.copies * ceil({1: 32, 16: 16, 512: 4}.get(self.tokens, 1) / self.copies)
        self.x = torch.randn(self.tokens, hidden, dtype=torch.bfloat16, device=self.down.device)
        scores, ids = torch.rand(calls, self.tokens, experts, device=self.down.device).topk(TOP_K)
        self.routings, self.weights = [one.int() for one in ids], scores[0] / scores[0].sum(1, keepdim=True)

    @cached_property
    def expected(self) -> torch.Tensor:
        ids, out = self.routings[-1], torch.zeros_like(self.x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            h = swiglu(self.x[tokens].float() @ self.gate_up[expert].float().T)
            out[tokens] += self.weights[tokens, slots, None] * (h @ self.down[expert].float().T)
        return out

    def microseconds(self, run: Callable[[Any, Any], object], routings: Iterable[Any], copies: list[Any]) -> float:
        return replay_microseconds([partial(run, *pair) for pair in zip(routings, cycle(copies[: self.copies]))])


def copies_of(weights: Any, batches: list[Batch]) -> list[Any]:
    count = max(batch.copies for batch in batches)
    return [weights, *(tree_map_only(torch.Tensor, torch.clone, weights) for _ in range(count - 1))]


def ours(batch: Batch, copies: list[Any], **options: Any) -> Measurement:
    y = torch.full_like(batch.x, torch.nan)

    def run(ids: torch.Tensor, weights: list[nybble.Weight]) -> None:
        nybble.moe(batch.x, ids, batch.weights, *weights, out=y, **options)

    return batch.microseconds(run, batch.routings, copies), y


class HummingGemm:
    def __init__(self, matrices: torch.Tensor, top_k: int) -> None:
        """`top_k` routes read each row of the input."""
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        experts, n, k = matrices.shape
        config = dict(HUMMING_CONFIGS["nvfp4"])
        self.layer = HummingLayer(n, k, config, num_experts=experts, torch_dtype=matrices.dtype).cuda()
        self.layer.load_from_unquantized(matrices)
        self.layer.transform()
        self.experts, self.top_k = experts, top_k
        # Its own choices for these numbers of routes. The others would only take time to compile.
        routes = [TOP_K * tokens for tokens in TOKENS]
        self.rows = [
            [low, high, get_heuristics_config(self.layer.humming_config, shape_m=high, gemm_type="indexed")]
            for low, high in zip([0, *routes], routes, strict=False)
        ]

    def sort(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """The routes by expert, padded to the tile of this GEMM."""
        from humming.testing.data import generate_moe_tensors

        tile = next(config["block_shape"][0] for _, high, config in self.rows if high == ids.numel())
        tensors = generate_moe_tensors(ids, self.experts, "indexed", tile)[2:]
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tensors, strict=True))

    def __call__(self, weight: dict[str, Any], routing: dict[str, Any], x: torch.Tensor, y: torch.Tensor) -> None:
        options = {"top_k": self.top_k, "compute_config": {"gemm_type": "indexed"}, "tuning_config": self.rows}
        torch.func.functional_call(self.layer, weight, (x,), {"outputs": y, **routing, **options})


def humming(batch: Batch, first: HummingGemm, second: HummingGemm, copies: list[Any]) -> Measurement:
    routings = [(first.sort(ids), second.sort(ids)) for ids in batch.routings]
    gate_up, y = (batch.x.new_full((TOP_K * batch.tokens, w.shape[1]), torch.nan) for w in (batch.gate_up, batch.down))
    first(copies[0][0], routings[-1][0], batch.x, gate_up)
    h = swiglu(gate_up).to(y.dtype)

    def run(routing: list[Any], weights: list[Any]) -> None:
        first(weights[0], routing[0], batch.x, gate_up)
        second(weights[1], routing[1], h, y)

    elapsed = batch.microseconds(run, routings, copies)
    return elapsed, torch.einsum("tj,tjd->td", batch.weights, y.view(batch.tokens, TOP_K, -1).float())


def kernels(batches: list[Batch], with_humming: bool) -> Iterator[tuple[str, list[Measurement]]]:
    gate_up, down = batches[0].gate_up, batches[0].down
    copies = copies_of([nybble.quantize(matrices, "nvfp4") for matrices in (gate_up, down)], batches)
    yield "nybble", [ours(batch, copies) for batch in batches]
    # As a checkpoint has them: one scale for x, and one for each expert's h.
    scales = [torch.full((n,), peak / NVFP4_MAX, device=down.device) for n, peak in [(1, 6), (len(down), 30)]]
    yield "nybble, nvfp4 input", [ours(batch, copies, input_format="nvfp4", input_scales=scales) for batch in batches]
    if with_humming:
        del copies
        gemms = HummingGemm(gate_up, TOP_K), HummingGemm(down, 1)
        tensors = [{name: p.data for name, p in gemm.layer.named_parameters()} for gemm in gemms]
        copies = copies_of(tensors, batches)
        yield "Humming, two GEMMs", [humming(batch, *gemms, copies) for batch in batches]


def random_batches(experts: int, hidden: int, width: int) -> list[Batch]:
    gate_up, down = (
        torch.empty(experts, n, k, device="cuda", dtype=torch.bfloat16).normal_(std=k**-0.5)
        for n, k in [(2 * width, hidden), (hidden, width)]
    )
    return [Batch(tokens, gate_up, down) for tokens in TOKENS]


def report(experts: int, hidden: int, width: int, with_humming: bool) -> None:
    batches, times = random_batches(experts, hidden, width), {}
    title = f"E = {experts}, D = {hidden}, I = {width}, us"
    print(f"\n{title:<32}", *(f"{f'M = {m}':>9}" for m in TOKENS), " TFLOP/s  error")
    for label, measurements in kernels(batches, with_humming):
        times[label], results = zip(*measurements, strict=True)
        errors = [
            (y - batch.expected).norm() / batch.expected.norm() for y, batch in zip(results, batches, strict=True)
        ]
        rate, error = 6 * TOP_K * TOKENS[-1] * hidden * width / times[label][-1] / 1e6, torch.stack(errors).max()
        print(f"{label:<32}", *(f"{time:>9.1f}" for time in times[label]), f"{rate:>8.0f} {error:>6.3f}", flush=True)
    if with_humming:
        ratios = (peer / own for own, peer in zip(times["nybble"], times["Humming, two GEMMs"], strict=True))
        print(f"{'Humming / nybble':<32}", *(f"{ratio:>9.2f}" for ratio in ratios), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-humming", action="store_true", help="skip Humming, which takes a while to compile")
    parser.add_argument("--shape", type=int, action="append", choices=range(len(SHAPES)), help="only this shape")
    options = parser.parse_args()
    torch.manual_seed(0)
    info = nybble.device_info()
    print(f"{info.name}, tier {info.tier}, top {TOP_K}. The error is against the matrices before they were quantized.")
    for shape in options.shape or range(len(SHAPES)):
        report(*SHAPES[shape], not options.no_humming)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
