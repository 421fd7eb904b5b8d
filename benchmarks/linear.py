"""`nybble.linear` beside Humming and cuBLAS, with random weights and bf16 inputs.

Run from the repository's root, after `pip install humming-kernels`: python -m benchmarks.linear

A time is the median over replays of a CUDA graph that multiplies by each of some copies of the weight in turn. The
copies are several times the size of the L2 cache.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from benchmarks.graphs import replay_microseconds
from tests.support.weights import GGUF_FORMATS, random_stored
from torch.utils._pytree import tree_map_only

import nybble

SHAPES = [(8192, 8192), (14336, 4096)]
TOKENS = [1, 16, 128, 4096]
COPIES_BYTES = 250e6
HUMMING_CONFIGS = {
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "int4": {"dtype": "uint4", "group_size": 128},
}

Matmul = Callable[[torch.Tensor, torch.Tensor], object]
"""(x, y) -> nothing, with one copy of a weight"""


def microseconds(matmuls: Sequence[Matmul], x: torch.Tensor, y: torch.Tensor) -> float:
    repeats = 1 if len(x) > 512 else -(-32 // len(matmuls))
    return replay_microseconds([partial(matmul, x, y) for matmul in matmuls] * repeats)


def after_a_norm(matmuls: Sequence[Matmul], x: torch.Tensor, y: torch.Tensor) -> float:
    """Of both together. A kernel may start before the one before it has ended, so which that is matters."""
    scales, normed = torch.ones_like(x[0]), torch.empty_like(x)

    def both(matmul: Matmul) -> Matmul:
        return lambda x, y: matmul(nybble.rms_norm(x, scales, out=normed), y)

    return microseconds([both(matmul) for matmul in matmuls], x, y)


def copies(value: Any, nbytes: int) -> list[Any]:
    return [tree_map_only(torch.Tensor, torch.clone, value) for _ in range(int(COPIES_BYTES // nbytes) + 1)]


def ours(weight: nybble.Weight, **options: Any) -> list[Matmul]:
    return [lambda x, y, w=w: nybble.linear(x, w, out=y, **options) for w in copies(weight, weight.nbytes)]


def cublas(matrix: torch.Tensor) -> list[Matmul]:
    return [lambda x, y, w=w: torch.mm(x, w.T, out=y) for w in copies(matrix, matrix.nbytes)]


def humming(matrix: torch.Tensor, format: str) -> list[Matmul]:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    def matmul() -> Matmul:
        layer = HummingLayer(*matrix.shape, dict(HUMMING_CONFIGS[format]), torch_dtype=matrix.dtype).cuda()
        layer.load_from_unquantized(matrix)
        layer.transform()
        # Its own choices for these numbers of tokens. The others would only take time to compile.
        rows = [row for row in get_heuristics_config(layer.humming_config) if any(row[0] < m <= row[1] for m in TOKENS)]
        return lambda x, y: layer(x, outputs=y, tuning_config=rows)

    return [matmul() for _ in range(int(COPIES_BYTES // (matrix.numel() / 2)) + 1)]


def kernels(matrix: torch.Tensor, with_humming: bool) -> Iterator[tuple[str, list[Matmul]]]:
    for format in HUMMING_CONFIGS:
        yield f"nybble {format}", ours(nybble.quantize(matrix, format))
        if with_humming:
            yield f"Humming {format}", humming(matrix, format)
    yield "nybble fp8", ours(nybble.quantize(matrix, "fp8"))
    yield "nybble fp8, fp8 input", ours(nybble.quantize(matrix, "fp8"), input_format="fp8")
    yield "nybble bf16", ours(nybble.Weight.from_dense(matrix))
    yield "cuBLAS bf16", cublas(matrix)


def report_formats(n: int, k: int, with_humming: bool) -> None:
    matrix = torch.randn(n, k, device="cuda", dtype=torch.bfloat16) * k**-0.5
    x = torch.randn(max(TOKENS), k, device="cuda", dtype=torch.bfloat16)
    y, expected = x.new_empty(len(x), n), x.float() @ matrix.float().T
    print(f"\n{f'{n} x {k}, us':<24}", *(f"{f'M = {m}':>9}" for m in TOKENS), " TFLOP/s  error  norm and M = 1")
    for label, matmuls in kernels(matrix, with_humming):
        times, errors = [], []
        for m in TOKENS:
            times.append(microseconds(matmuls, x[:m], y[:m].fill_(torch.nan)))
            errors.append((y[:m] - expected[:m]).norm() / expected[:m].norm())
        rate, error = 2 * TOKENS[-1] * n * k / times[-1] / 1e6, torch.stack(errors).max()
        rest = f"{rate:>8.0f} {error:>6.3f} {after_a_norm(matmuls, x[:1], y[:1]):>15.1f}"
        print(f"{label:<24}", *(f"{time:>9.1f}" for time in times), rest, flush=True)


def gguf_weight(n: int, k: int, name: str) -> tuple[nybble.Weight, int]:
    """The weight, and its size in a file."""
    blocks = np.tile(random_stored(name, 64, k).arguments["blocks"], (n // 64, 1))
    return nybble.Weight.from_gguf(blocks, name), blocks.nbytes


def report_gguf(n: int, k: int) -> None:
    x = torch.randn(1, k, device="cuda", dtype=torch.bfloat16)
    with ThreadPoolExecutor() as pool:
        weights = list(pool.map(partial(gguf_weight, n, k), GGUF_FORMATS))
    print(f"\n{n} x {k}, M = 1: us, and TB/s of the bytes in a file")
    for name, (weight, nbytes) in zip(GGUF_FORMATS, weights, strict=True):
        elapsed = microseconds(ours(weight.to(x)), x, x.new_empty(1, n))
        print(f"{name:<8} {elapsed:>6.2f} {nbytes / elapsed / 1e6:>5.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-humming", action="store_true", help="skip Humming, which takes a while to compile")
    parser.add_argument("--no-gguf", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    info = nybble.device_info()
    print(f"{info.name}, tier {info.tier}. The error is against the matrix before it was quantized.")
    for n, k in SHAPES:
        report_formats(n, k, not options.no_humming)
        if not options.no_gguf:
            report_gguf(n, k)


if __name__ == "__main__":
    main()
