"""How compressed-tensors names and describes quantized matrices, for writing them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nybble._checks import show
from nybble.weights.arguments import either


class _Format(NamedTuple):
    packing: str
    type: str
    bits: int
    groups: tuple[int | None, ...]  # the sizes to try, in order; None is the whole row
    scale_dtype: str | None = None  # None is any float


_INTEGER_GROUPS = (128, 64, 32, None)
FORMATS = {
    "nvfp4": _Format("nvfp4-pack-quantized", "float", 4, (16,), "torch.float8_e4m3fn"),
    "mxfp4": _Format("mxfp4-pack-quantized", "float", 4, (32,), "torch.uint8"),
    "mxfp8": _Format("mxfp8-quantized", "float", 8, (32,), "torch.uint8"),
    "fp8": _Format("float-quantized", "float", 8, (None,)),
    "int4": _Format("pack-quantized", "int", 4, _INTEGER_GROUPS),
    "int8": _Format("pack-quantized", "int", 8, _INTEGER_GROUPS),
}

# transformers loads tensors that it cannot unpack with wrong or random values, and no setting means "do not try".
# But it stops at a quantization_status that it does not know, and shows it in the error.
_NOT_FOR_TRANSFORMERS = "compressed; open {} with nybble"


def check_format(format: str) -> None:
    if format not in FORMATS:
        because = ": compressed-tensors has no format for FP4 with float16 scales" if format == "fp4" else ""
        raise ValueError(f"--format is {show(format)}, but must be {either(FORMATS)}{because}")


@dataclass(frozen=True)
class Scheme:
    """The format and group size of some quantized matrices."""

    format: str
    group_size: int | None

    @classmethod
    def fit(cls, format: str, columns: Iterable[int]) -> "Scheme":
        """For matrices with these numbers of columns: compressed-tensors cannot read a row that ends within a group."""
        divisor = gcd(*columns)
        return cls(format, next(size for size in FORMATS[format].groups if size is None or divisor % size == 0))

    @property
    def has_global_scale(self) -> bool:
        return self.format == "nvfp4"

    @property
    def required_dtype(self) -> str | None:
        """compressed-tensors unpacks weights with one-byte scales to bf16, and a model of another dtype then fails."""
        return "bfloat16" if FORMATS[self.format].scale_dtype else None

    def bits(self, shape: Sequence[int]) -> int:
        """That a matrix or a stack takes, with its groups' scales."""
        scale_bits = 8 if FORMATS[self.format].scale_dtype else 32 if self.format == "fp8" else 16
        return prod(shape) * FORMATS[self.format].bits + prod(shape) // (self.group_size or shape[-1]) * scale_bits

    def tensors(self, name: str, export: dict[str, Any]) -> dict[str, NDArray[Any]]:
        """What the checkpoint holds in place of the matrix `name`, which ends in "weight", from `Weight.export`."""
        return {name + suffix: array for suffix, array in self._parts(export).items()}

    def config(
        self, ignore: Iterable[str], obstacle: str | None, exceptions: Mapping["Scheme", set[str]]
    ) -> dict[str, Any]:
        """config.json's quantization_config: every linear layer but those of `ignore`, with activations left alone.

        `exceptions` has the patterns of further modules, or of those with another scheme. `obstacle` is what
        transformers cannot read.
        """
        targets = {self: ["Linear"]}
        for scheme, patterns in exceptions.items():
            targets.setdefault(scheme, []).extend(sorted(patterns))
        return {
            "quant_method": "compressed-tensors",
            "format": FORMATS[self.format].packing if len(targets) == 1 else "mixed-precision",
            "quantization_status": _NOT_FOR_TRANSFORMERS.format(obstacle) if obstacle else "compressed",
            "config_groups": {f"group_{i}": scheme._group(targets[scheme]) for i, scheme in enumerate(targets)},
            "ignore": list(ignore),
        }

    def _group(self, targets: list[str]) -> dict[str, Any]:
        format = FORMATS[self.format]
        weights = {
            "type": format.type,
            "num_bits": format.bits,
            "strategy": "tensor_group" if self.has_global_scale else "group" if self.group_size else "channel",
            "group_size": self.group_size,
            "symmetric": True,
            "dynamic": False,
        }
        if format.scale_dtype:
            weights["scale_dtype"] = format.scale_dtype
        return {"targets": targets, "format": format.packing, "weights": weights, "input_activations": None}

    def _parts(self, export: dict[str, Any]) -> dict[str, NDArray[Any]]:
        shape: Sequence[int] = export["shape"]
        scales = export["scales"]
        match self.format:
            case "nvfp4":
                divisor = np.reciprocal(export["global_scale"], dtype=np.float32).reshape(1)
                return {"_packed": export["codes"], "_scale": _e4m3(scales), "_global_scale": divisor}
            case "mxfp4":
                return {"_packed": export["codes"], "_scale": scales}
            case "mxfp8":
                return {"": _e4m3(export["codes"]), "_scale": scales}
            case "fp8":  # rows that all have the same scale are exported with one
                return {"": _e4m3(export["codes"]), "_scale": np.broadcast_to(scales.reshape(-1, 1), (shape[0], 1))}
            case _:
                return {"_packed": export["packed"], "_scale": scales, "_shape": np.array(shape, np.int64)}


def _e4m3(codes: NDArray[np.uint8]) -> NDArray[Any]:
    return np.asarray(codes.view(ml_dtypes.float8_e4m3fn))
