"""`nybble.hyper_mix` and `nybble.mhc` between two blocks, beside torch.compile of their formulas, with random weights.

Run from the repository's root: python -m benchmarks.hyper

The sizes are those of Qwen3.8-Flash-Next (4 streams of 2560, rank 320) and GLM-5.3-Flash (4 streams of 4096). The peer
of `hyper_mix` always has bf16 weights. The difference is the largest relative L2 distance between the results, and for
FP8 it includes the quantization.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from benchmarks.contest import Contest, main, normal
from torch import Tensor

import nybble

STREAMS, RANK, EPS, ITERATIONS = 4, 320, 1e-6, 20


def rms(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def mix_arguments(tokens: int, width: int = 2560) -> tuple[Tensor, ...]:
    columns = STREAMS * width
    weights = normal(RANK + STREAMS, columns) * columns**-0.5, normal(columns, RANK) * RANK**-0.5
    return (
        normal(tokens, STREAMS, width),
        normal(columns),
        normal(tokens, width),
        torch.randn(tokens, STREAMS),
        *weights,
    )


def with_weights(make: Callable[[Tensor], nybble.Weight], *arrays: Tensor) -> tuple[Any, ...]:
    return *arrays[:-2], *map(make, arrays[-2:])


def our_mix(residual: Tensor, norm_weight: Tensor, y: Tensor, logits: Tensor, *weights: nybble.Weight) -> Any:
    return nybble.hyper_mix(residual, norm_weight, *weights, y=y, logits=logits)


def mix(residual: Tensor, norm_weight: Tensor, y: Tensor, logits: Tensor, down: Tensor, up: Tensor) -> Any:
    residual = (residual + 2 * (logits / STREAMS).sigmoid()[..., None] * y[:, None]).to(y.dtype)
    normed = (rms(residual.float()) * (1 + norm_weight.float().view(STREAMS, -1))).to(y.dtype)
    low, logits = F.linear(normed.flatten(1), down).float().split([RANK, STREAMS], -1)
    gates = F.linear(F.silu(low / STREAMS).to(y.dtype), up).float().sigmoid()
    return (gates.view_as(normed) * normed).mean(1).to(y.dtype), logits, residual


def mhc_arguments(tokens: int, width: int = 4096) -> tuple[Tensor, ...]:
    rows, columns = STREAMS * (2 + STREAMS), STREAMS * width
    parameters = torch.randn(rows, columns) * columns**-0.5, torch.randn(rows), torch.rand(3), normal(width)
    block = normal(tokens, width), 2 * torch.rand(tokens, STREAMS), torch.randn(tokens, STREAMS, STREAMS).softmax(-1)
    return normal(tokens, STREAMS, width), *parameters, *block


def our_mhc(*arrays: Tensor) -> Any:
    return nybble.mhc(*arrays[:5], y=arrays[5], post=arrays[6], comb=arrays[7], iterations=ITERATIONS)


def mhc(*arrays: Tensor) -> Any:
    residual, weight, base, scale, norm_weight, y, post, comb = arrays
    unrounded = post[..., None] * y[:, None] + (comb[..., None] * residual[:, :, None]).sum(1)
    residual, parts = unrounded.to(y.dtype), [STREAMS, STREAMS, STREAMS**2]
    products = F.linear(rms(unrounded.flatten(1)), weight).split(parts, -1)
    pre, post, comb = (scale[i] * products[i] + base.split(parts)[i] for i in range(3))
    comb = comb.view(-1, STREAMS, STREAMS).softmax(-1) + EPS
    for axis in [-2, *[-1, -2] * (ITERATIONS - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + EPS)
    x = rms(((pre.sigmoid() + EPS)[..., None] * residual).sum(1)) * norm_weight
    return x.to(y.dtype), 2 * post.sigmoid(), comb, residual


FORMATS = {
    "bf16": partial(with_weights, nybble.Weight.from_dense),
    "fp8": partial(with_weights, lambda matrix: nybble.quantize(matrix, "fp8")),
}
CONTESTS = [
    *(Contest(f"hyper_mix, M = {m}", partial(mix_arguments, m), our_mix, mix, FORMATS) for m in (1, 8)),
    *(Contest(f"mhc, M = {m}", partial(mhc_arguments, m), our_mhc, mhc) for m in (1, 8)),
]

if __name__ == "__main__":
    main(CONTESTS, __doc__)
