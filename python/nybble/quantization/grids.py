"""From the levels and scales of a calibrated matrix to its stored form."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nybble.checkpoint.compressed import Scheme
from nybble.reference.types import Floats
from nybble.weights.fields import join_nibbles
from nybble.weights.integers import pack_signed

_SCALE_DTYPES = {
    "nvfp4": ml_dtypes.float8_e4m3fn,
    "mxfp4": ml_dtypes.float8_e8m0fnu,
    "mxfp8": ml_dtypes.float8_e8m0fnu,
    "fp8": np.float32,
    "int4": ml_dtypes.bfloat16,
    "int8": ml_dtypes.bfloat16,
}
_NVFP4_PEAK = 6.0 * 448.0  # the largest level times the largest scale


class Packed(NamedTuple):
    """A quantized matrix, or a stack of them. Each array has the rows of the original, and is cut as that is."""

    codes: NDArray[Any]
    scales: NDArray[Any]
    multipliers: Floats  # one for each row


class Grid:
    """A weight is ``level * scale * multiplier``. A group of columns shares a scale, and a matrix the multiplier."""

    def __init__(self, scheme: Scheme) -> None:
        self.format, self.group_size = scheme.format, scheme.group_size
        self._bits = 8 if scheme.format.endswith("8") else 4

    def multiplier(self, peak: float) -> np.float32:
        return np.float32(max(peak / _NVFP4_PEAK, float(np.finfo(np.float32).tiny)) if self.format == "nvfp4" else 1)

    def pack(self, levels: Floats, scales: Floats, multiplier: np.float32) -> Packed:
        """Of ``[N, K]`` levels and ``[N, groups]`` scales."""
        stored = scales.astype(_SCALE_DTYPES[self.format], order="C")
        stored = stored.view(np.uint8) if stored.itemsize == 1 else stored
        return Packed(self._codes(levels), stored, np.full(len(stored), multiplier))

    def export(self, packed: Packed, columns: int) -> dict[str, Any]:
        """What `Weight.export` gives for such a matrix."""
        export = {"format": self.format, "shape": [len(packed.codes), columns], "scales": packed.scales}
        if self.format.startswith("int"):
            sizes = {"bits": self._bits, "group_size": self.group_size or -1, "columns": columns}
            return export | sizes | {"packed": packed.codes}
        return (
            export
            | {"codes": packed.codes}
            | ({"global_scale": packed.multipliers[0]} if self.format == "nvfp4" else {})
        )

    def _codes(self, levels: Floats) -> NDArray[Any]:
        if self.format.startswith("int"):
            return pack_signed(levels.astype(np.int8, order="C"), self._bits)
        if self._bits == 8:
            return levels.astype(ml_dtypes.float8_e4m3fn, order="C").view(np.uint8)
        return join_nibbles(levels.astype(ml_dtypes.float4_e2m1fn, order="C").view(np.uint8))
