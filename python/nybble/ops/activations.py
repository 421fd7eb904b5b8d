"""Activations that arrive quantized."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from nybble import frameworks
from nybble.frameworks import Array
from nybble.ops.dispatch import route_of
from nybble.ops.options import choice

FORMATS = ("fp8", "mxfp8", "nvfp4")
SCALE_LAYOUTS = ("rows", "128x4")
# The frameworks' own names for the bytes of a format's codes and of its scales.
_MINIFLOATS = {
    "fp8": ("float8_e4m3fn", None),
    "mxfp8": ("float8_e4m3fn", "float8_e8m0fnu"),
    "nvfp4": ("float4_e2m1fn_x2", "float8_e4m3fn"),
}


@dataclass(frozen=True, eq=False)
class Activations:
    """``[M, D]`` activations that are already quantized, as `nybble.moe` takes them. It holds the arrays as they are.

    Attributes:
        format: "nvfp4", "mxfp8" or "fp8".
        codes: For "nvfp4" uint8 ``[M, D/2]``, the even column in the low nibble. Else E4M3, or its bytes: ``[M, D]``.
        scales: For "nvfp4" E4M3 ``[M, D/16]``, and for "mxfp8" E8M0 ``[M, D/32]``, or their bytes. For "fp8" float32:
            ``[]``, ``[1]``, ``[M]`` or ``[M, 1]``.
        global_scale: For "nvfp4" only: float32 ``[]`` or ``[1]``, which multiplies the values. None means 1.
        scale_layout: "rows", or for "nvfp4" and "mxfp8" also "128x4", in any contiguous shape of the padded size.
    """

    format: str
    codes: Array
    scales: Array
    global_scale: Array | None = None
    scale_layout: str = "rows"

    def __post_init__(self) -> None:
        """Looks at no array, since JAX and torch rebuild pytrees around placeholders."""
        choice("Activations: format", self.format, FORMATS)
        if choice("Activations: scale_layout", self.scale_layout, SCALE_LAYOUTS) and self.format == "fp8":
            raise ValueError("Activations: scale_layout is '128x4', but 'fp8' has no tiles of scales; leave it out")

    @property
    def _meta(self) -> tuple[str, str]:
        return self.format, self.scale_layout

    @property
    def _arrays(self) -> tuple[Array, ...]:
        return self.codes, self.scales, self.global_scale

    @classmethod
    def _assemble(cls, meta: tuple[str, str], arrays: Iterable[Array]) -> "Activations":
        codes, scales, global_scale = arrays
        return cls(meta[0], codes, scales, global_scale, meta[1])


def native_arrays(op: str, x: Activations) -> tuple[Array, Array]:
    """The codes and the scales, with minifloats as bytes."""
    if x.global_scale is not None and x.format != "nvfp4":
        raise ValueError(f"{op}: x has a global_scale, but {x.format!r} takes none; leave it out")
    codes, scales = _MINIFLOATS[x.format]
    return _as_bytes(f"{op}: x.codes", x.codes, codes), _as_bytes(f"{op}: x.scales", x.scales, scales)


def _as_bytes(name: str, x: Array, minifloat: str | None) -> Array:
    if route_of(x, name).dtype_name(x) != minifloat or not hasattr(x, "view"):
        return x
    torch = sys.modules.get("torch")
    return x.view(torch.uint8 if torch is not None and isinstance(x, torch.Tensor) else "uint8")


frameworks.register_pytree(Activations)
