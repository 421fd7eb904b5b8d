"""The record of quantized activations."""

from collections.abc import Iterable
from dataclasses import dataclass

from nybble import frameworks
from nybble._checks import show
from nybble.dispatch import adapter_of
from nybble.dispatch.options import choice, given
from nybble.frameworks import Array
from nybble.frameworks.imports import IMPORTED

FORMATS = ("fp8", "mxfp8", "nvfp4", "int8", "q8_1")
INPUT_FORMATS = (None, *FORMATS)  # of a GEMM
SCALE_LAYOUTS = ("rows", "128x4", "columns", "exponents")
# The frameworks' own names for the bytes of a format's codes and of its scales.
_BYTE_TYPES = {
    "fp8": ("float8_e4m3fn", None),
    "mxfp8": ("float8_e4m3fn", "float8_e8m0fnu"),
    "nvfp4": ("float4_e2m1fn_x2", "float8_e4m3fn"),
    "int8": ("int8", None),
    "q8_1": (None, None),
}


@dataclass(frozen=True, eq=False)
class Activations:
    """``[..., K]`` activations that are quantized, in G groups a row. It holds the arrays as they are.

    `nybble.quantize_activations` makes them, and `nybble.linear` and `nybble.moe` take ``[M, K]`` ones in "nvfp4",
    "mxfp8" and "q8_1", and in "fp8" and "int8" without groups. Minifloats may come as their bytes.

    Attributes:
        format: "fp8", "int8", "q8_1", "mxfp8" or "nvfp4".
        codes: E4M3 or int8 ``[..., K]``. For "nvfp4" uint8 ``[..., K/2]``, the even column in the low nibble, and for
            "q8_1" uint8 ``[..., K/32 * 36]``.
        scales: For "nvfp4" E4M3 and for "mxfp8" E8M0 ``[..., G]``. For "fp8" and "int8" float32: one for all, ``[...]``
            or ``[..., G]``. Empty for "q8_1", whose codes hold them.
        global_scale: For "nvfp4" only: float32, one for all or ``[...]``, which multiplies the values. None means 1.
        scale_layout: "rows". For "nvfp4" and "mxfp8" also "128x4", in any contiguous shape of the padded size. For
            groups of "fp8" and "int8" also "columns" or "exponents".
    """

    format: str
    codes: Array
    scales: Array
    global_scale: Array | None = None
    scale_layout: str = "rows"

    def __post_init__(self) -> None:
        """Looks at no array, since JAX and torch rebuild pytrees around placeholders."""
        codes_of("Activations", self.format, self.scale_layout)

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


def codes_of(op: str, format: object, scale_layout: object) -> tuple[int, int]:
    """The places in FORMATS and in SCALE_LAYOUTS, of a pair that goes together."""
    codes = choice(f"{op}: format", format, FORMATS), choice(f"{op}: scale_layout", scale_layout, SCALE_LAYOUTS)
    owners = ("mxfp8", "nvfp4") if scale_layout == "128x4" else ("fp8", "int8")
    if scale_layout != "rows" and format not in owners:
        kind = "tiles" if scale_layout == "128x4" else scale_layout
        raise ValueError(
            f"{op}: scale_layout is {scale_layout!r}, but {format!r} has no {kind} of scales; leave it out"
        )
    return codes


def native_input(op: str, x: Activations, input_format: object) -> tuple[list[Array], int, int]:
    """The codes, the scales and any global scale, as unsigned bytes; the place in INPUT_FORMATS; the packing."""
    packing = 1 + choice(f"{op}: x.scale_layout", x.scale_layout, SCALE_LAYOUTS[:2])
    if input_format is not None and input_format != x.format:
        raise ValueError(f"{op}: input_format is {show(input_format)}, but x is {x.format!r}; leave it out")
    if x.global_scale is not None and x.format != "nvfp4":
        raise ValueError(f"{op}: x has a global_scale, but {x.format!r} takes none; leave it out")
    codes, scales = _BYTE_TYPES[x.format]
    arrays = [_as_bytes(f"{op}: x.codes", x.codes, codes), _as_bytes(f"{op}: x.scales", x.scales, scales)]
    return arrays + given(op, **{"x.global_scale": x.global_scale}), INPUT_FORMATS.index(x.format), packing


def _as_bytes(name: str, x: Array, dtype: str | None) -> Array:
    if adapter_of(x, name).dtype_name(x) != dtype or not hasattr(x, "view"):
        return x
    torch = IMPORTED["torch"]
    return x.view(torch.uint8 if torch is not None and isinstance(x, torch.Tensor) else "uint8")


frameworks.register_pytree(Activations)
