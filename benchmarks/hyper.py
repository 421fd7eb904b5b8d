"""`nybble.hyper_mix` and `nybble.mhc` between two blocks, beside torch.compile of their formulas, with random weights.

Run from the repository's root: python -m benchmarks.hyper

The sizes are those of Qwen3.8-Flash-Next (4 streams of 2560, rank 320) and GLM-5.3-Flash (4 streams of 4096). The peer
of `hyper_mix` always has bf16 weights, so for FP8 the difference includes the quantization. benchmarks/compiled.py
says how the figures are taken.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from benchmarks import compiled
from benchmarks.compiled import Row, normal, size_of
from torch import Tensor

import nybble

STREAMS, RANK, EPS, ITERATIONS = 4, 320, 1e-6, 20


def rms(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def mix(residual: Tensor, norm_weight: Tensor, y: Tensor, logits: Tensor, down: Tensor, up: Tensor) -> Any:
    residual = (residual + 2 * (logits / STREAMS).sigmoid()[..., None] * y[:, None]).to(y.dtype)
    normed = (rms(residual.float()) * (1 + norm_weight.float().view(STREAMS, -1))).to(y.dtype)
    low, logits = F.linear(normed.flatten(1), down).float().split([RANK, STREAMS], -1)
    gates = F.linear(F.silu(low / STREAMS).to(y.dtype), up).float().sigmoid()
    return (gates.view_as(normed) * normed).mean(1).to(y.dtype), logits, residual


def mix_row(tokens: int, format: str, width: int = 2560) -> Row:
    def ours(residual: Tensor, norm_weight: Tensor, y: Tensor, logits: Tensor, _: Any, weights: Any) -> Any:
        return nybble.hyper_mix(residual, norm_weight, *weights, y=y, logits=logits)

    columns = STREAMS * width
    matrices = normal(RANK + STREAMS, columns) * columns**-0.5, normal(columns, RANK) * RANK**-0.5
    weights = [nybble.Weight.from_dense(m) if format == "bf16" else nybble.quantize(m, format) for m in matrices]
    logits = normal(tokens, STREAMS, dtype=torch.float32)
    arrays = normal(tokens, STREAMS, width), normal(columns), normal(tokens, width), logits
    nbytes = size_of(arrays) + sum(weight.nbytes for weight in weights)
    return Row(ours, lambda *inputs: mix(*inputs[:4], *inputs[4]), (*arrays, matrices, weights), nbytes)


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


def mhc_row(tokens: int, width: int = 4096) -> Row:
    rows, columns = STREAMS * (2 + STREAMS), STREAMS * width
    with torch.device(compiled.DEVICE):
        parameters = torch.randn(rows, columns) * columns**-0.5, torch.randn(rows), torch.rand(3), normal(width)
        mixes = 2 * torch.rand(tokens, STREAMS), torch.randn(tokens, STREAMS, STREAMS).softmax(-1)
    inputs = normal(tokens, STREAMS, width), *parameters, normal(tokens, width), *mixes
    return Row(our_mhc, mhc, inputs, size_of(inputs))


ROWS = [
    *((f"hyper_mix, M = {m}, {format}", partial(mix_row, m, format)) for m in (1, 8) for format in ("bf16", "fp8")),
    *((f"mhc, M = {m}", partial(mhc_row, m)) for m in (1, 8)),
]

if __name__ == "__main__":
    compiled.main(__doc__, ROWS)
