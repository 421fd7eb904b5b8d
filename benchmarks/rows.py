"""`nybble.rms_norm`, `swiglu` and `quantize_activations` in bf16: TB/s at 8,192 tokens, and beside torch at 1 and 8.

Run from the repository's root: python -m benchmarks.rows

benchmarks/compiled.py says how the figures are taken.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from benchmarks import compiled
from benchmarks.compiled import Row, normal, size_of
from torch import Tensor

import nybble

HIDDEN, MLP, SMALL_MLP, HEADS, DIM = 5120, 17408, 3584, 48, 128
LONG, LIMIT = 8192, 10.0
E4M3 = torch.float8_e4m3fn
QUANTIZINGS: dict[str, dict[str, Any]] = {
    "static fp8": {"format": "fp8"},
    "fp8": {"format": "fp8"},
    "fp8 by 128": {"format": "fp8", "group_size": 128},
    "int8": {"format": "int8"},
    "q8_1": {"format": "q8_1"},
    "mxfp8": {"format": "mxfp8"},
    "nvfp4": {"format": "nvfp4"},
    "static nvfp4": {"format": "nvfp4"},
    "fp8 by 128, exponents": {"format": "fp8", "group_size": 128, "scale_layout": "exponents"},
    "static nvfp4, 128x4": {"format": "nvfp4", "scale_layout": "128x4"},
}


def rms(x: Tensor) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)


def norm(tokens: int, offset: float = 0.0) -> Row:
    def formula(x: Tensor, w: Tensor) -> Tensor:
        return (rms(x) * (offset + w.float())).to(x.dtype)

    return Row(partial(nybble.rms_norm, offset=offset), formula, (normal(tokens, HIDDEN), normal(HIDDEN)))


def gated_norm(tokens: int) -> Row:
    def formula(x: Tensor, w: Tensor, gate: Tensor) -> Tensor:
        return (rms(x) * w * F.silu(gate.float())).to(x.dtype)

    inputs = normal(tokens, HEADS, DIM), normal(DIM), normal(tokens, HEADS, DIM)
    return Row(lambda x, w, gate: nybble.rms_norm(x, w, gate=gate), formula, inputs)


def added_norm(tokens: int, dtype: torch.dtype) -> Row:
    def formula(x: Tensor, w: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return (rms(residual.add_(x)) * w).to(x.dtype), residual

    inputs = normal(tokens, HIDDEN), normal(HIDDEN), normal(tokens, HIDDEN, dtype=dtype)
    return Row(lambda x, w, residual: nybble.rms_norm(x, w, residual=residual), formula, inputs)


def gated(x: Tensor, limit: float | None = None) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (F.silu(gate) * up).to(x.dtype)


def swiglu(tokens: int, width: int, limit: float | None = None) -> Row:
    return Row(partial(nybble.swiglu, limit=limit), partial(gated, limit=limit), (normal(tokens, 2 * width),))


def peaks(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True)


def e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(E4M3)


def quantized(x: Tensor, scale: Tensor | None, format: str, group_size: int | None = None) -> tuple[Tensor, ...]:
    """The arrays of `nybble.Activations`, with their scales in rows."""
    tokens, x = len(x), x.float()
    if format == "nvfp4":
        scale = peaks(x) / 2688 if scale is None else scale
        x = (x * (1 / scale)).view(tokens, -1, 16)
        steps = e4m3(peaks(x) / 6)
        size = x.abs() / steps.float()
        above = [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5]
        nibbles = (sum(above) + 8 * (x < 0)).view(tokens, -1, 2)
        return (nibbles[..., 0] + 16 * nibbles[..., 1]).to(torch.uint8), steps, scale
    x = x.view(tokens, -1, 32 if format in ("q8_1", "mxfp8") else group_size or x.shape[1])
    if format == "q8_1":
        step = peaks(x) / 127
        z = x * torch.where(step > 0, 1 / step, 0)
        return (z + 0.5 * z.sign()).to(torch.int8), step.half(), x.sum(-1).half()
    if format == "mxfp8":
        exponent = (peaks(x) / 448).log2().ceil().clamp(min=-126)
        return e4m3(x * torch.exp2(-exponent)), (exponent + 127).to(torch.uint8)
    if format == "int8":
        scale = (peaks(x) / 127).clamp(min=2.0**-23)
        return (x * (1 / scale)).round().clamp(-127, 127).to(torch.int8), scale
    scale = (peaks(x) / 448).clamp(min=1 / (448 * 512)) if scale is None else scale
    return e4m3(x * (1 / scale)), scale


def comparable(format: str, result: nybble.Activations | tuple[Tensor, ...]) -> list[Tensor]:
    """Flat, and with minifloats as bytes. torch is spared putting the fields of Q8_1 together."""
    if isinstance(result, nybble.Activations) and format == "q8_1":
        blocks = result.codes.view(-1, 36)
        result = blocks[:, 4:].view(torch.int8), *blocks[:, :4].view(torch.float16).T
    elif isinstance(result, nybble.Activations):
        result = result.codes, result.scales, result.global_scale
    return [(x.view(torch.uint8) if x.dtype == E4M3 else x).flatten() for x in result if x is not None]


def quantize(tokens: int, name: str, width: int | None = None) -> Row:
    """With a `width`, fused into `swiglu`."""
    options, x = QUANTIZINGS[name], normal(tokens, 2 * width if width else HIDDEN)
    scale = x.new_full((1,), 0.01, dtype=torch.float32) if name.startswith("static") else None

    def ours(x: Tensor, scale: Tensor | None) -> Any:
        return (nybble.swiglu if width else nybble.quantize_activations)(x, scale=scale, **options)

    def formula(x: Tensor, scale: Tensor | None) -> tuple[Tensor, ...]:
        return quantized(gated(x) if width else x, scale, **options)

    return Row(ours, formula, (x, scale), values=partial(comparable, options["format"]))


def masked(tokens: int, experts: int = 32, width: int = 2048) -> Row:
    """Three quarters of the rows are in use. The others are written, but not read."""
    x = normal(experts, tokens // experts, 2 * width)
    counts = x.new_full((experts,), x.shape[1] * 3 // 4, dtype=torch.int32)

    def ours(x: Tensor, counts: Tensor) -> Any:
        return nybble.swiglu(x, counts=counts, limit=LIMIT, **QUANTIZINGS["fp8 by 128, exponents"])

    return Row(ours, None, (x, counts), x.nbytes * 3 // 4 + size_of(ours(x, counts)))


SHARED: dict[str, Callable[[int], Row]] = {
    f"rms_norm {HIDDEN}": norm,
    f"rms_norm {HIDDEN}, 1 + w": partial(norm, offset=1.0),
    f"rms_norm {HEADS} x {DIM}, gated": gated_norm,
    f"rms_norm {HIDDEN}, bf16 residual": partial(added_norm, dtype=torch.bfloat16),
    f"rms_norm {HIDDEN}, fp32 residual": partial(added_norm, dtype=torch.float32),
    f"swiglu {SMALL_MLP}": partial(swiglu, width=SMALL_MLP),
    f"swiglu {MLP}, clamped": partial(swiglu, width=MLP, limit=LIMIT),
    **{f"swiglu {MLP} to {name}": partial(quantize, name=name, width=MLP) for name in ("fp8", "fp8 by 128")},
    **{f"quantize {HIDDEN} to {name}": partial(quantize, name=name) for name in list(QUANTIZINGS)[:8]},
}
LONG_ONLY: dict[str, Callable[[int], Row]] = {
    **{f"quantize {HIDDEN} to {name}": partial(quantize, name=name) for name in list(QUANTIZINGS)[8:]},
    **{f"swiglu {SMALL_MLP} to {name}": partial(quantize, name=name, width=SMALL_MLP) for name in ("q8_1", "nvfp4")},
    "swiglu 2048, 32 masked experts, to fp8": masked,
}
SMALL = [(f"{label}, T = {tokens}", partial(row, tokens)) for label, row in SHARED.items() for tokens in (1, 8)]
LARGE = [(f"{label}, T = {LONG}", partial(row, LONG)) for label, row in (SHARED | LONG_ONLY).items()]

if __name__ == "__main__":
    compiled.main(__doc__, SMALL, LARGE)
