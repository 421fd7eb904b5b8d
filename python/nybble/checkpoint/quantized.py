"""Safetensors checkpoints, with the tensors of each quantized matrix gathered into one Weight."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nybble.checkpoint import modules
from nybble.checkpoint.schemes import Schemes
from nybble.checkpoint.tensors import Tensors, naming
from nybble.weights import Weight

# Each part's role, and what its name adds to the stem.
_WEIGHT_PARTS = {
    "scale": "_scale",
    "scale_inv": "_scale_inv",
    "scale_2": "_scale_2",
    "global_scale": "_global_scale",
    "zero_point": "_zero_point",
    "shape": "_shape",
    "g_idx": "_g_idx",
}
_WORD_PARTS = {role: role for role in ("qweight", "qzeros", "scales", "g_idx")}
# The weight is wrong without these, which change the input or add a low-rank term.
_UNSUPPORTED = ("pre_quant_scale", "input_quantizer._pre_quant_scale", "svdquant_lora_a", "svdquant_lora_b")


class _Matrix(NamedTuple):
    read: Callable[[modules.Parts, Schemes, str], Weight]
    parts: dict[str, str]  # the tensor in each role


class QuantizedTensors(Tensors[Any]):
    """Tensors are gathered by name alone, so that no shard is opened or downloaded before it is needed.

    `only` limits the entries to these tensors, and to the matrices whose codes they hold.
    """

    def __init__(self, tensors: Mapping[str, NDArray[Any]], folder: Path, only: Iterable[str] | None = None) -> None:
        self._tensors, self._schemes = tensors, Schemes.of_folder(folder)
        matrices = {name: found for name in tensors if (found := self._matrix_of(name))}
        gathered = {part for _, matrix in matrices.values() for part in matrix.parts.values()}
        self._entries = {}
        for name in tensors if only is None else only:
            key, matrix = matrices.get(name, (name, None))
            if matrix or name not in gathered:
                if key in self._entries:
                    raise ValueError(f"{folder} holds tensor {key} both quantized and not")
                self._entries[key] = matrix

    def _matrix_of(self, name: str) -> tuple[str, _Matrix] | None:
        """The matrix whose codes this tensor holds, and its name."""

        def present(stem: str, suffixes: dict[str, str]) -> dict[str, str]:
            return {role: stem + suffix for role, suffix in suffixes.items() if stem + suffix in self._tensors}

        last = name.rpartition(".")[2]
        prefix = name.removesuffix(last)
        if last == "qweight":
            return prefix + "weight", _Matrix(modules.read_words, present(prefix, _WORD_PARTS))
        if last == "weight_packed":
            parts = present(prefix + "weight", _WEIGHT_PARTS | {"codes": "_packed"})
            return prefix + "weight", _Matrix(modules.read_packed, parts)
        if name.endswith(("_blocks", ".blocks")):
            parts = present(name.removesuffix("blocks"), {"codes": "blocks", "scale": "scales"})
            if "scale" in parts or self._schemes.method == "mxfp4":
                return name[: -len("_blocks")], _Matrix(modules.read_blocks, parts)
        parts = present(name, _WEIGHT_PARTS if last == "weight" else {"scale_inv": "_scale_inv"})
        if last == "weight" and self._schemes.method == "fp8" and not parts:
            parts = present(prefix, {"scale_inv": "scale"})
        return (name, _Matrix(modules.read_scaled, parts | {"codes": name})) if parts else None

    @property
    def stored(self) -> Mapping[str, NDArray[Any]]:
        """The tensors as the files have them."""
        return self._tensors

    def file_of(self, name: str) -> Path:
        """Of one of those."""
        from nybble.checkpoint.safetensors import Safetensors, ShardedSafetensors

        assert isinstance(self._tensors, Safetensors | ShardedSafetensors)
        return self._tensors.file_of(name)

    def check_claim(self) -> None:
        """Of a whole model. A config that promises quantized weights and has none is that of another checkpoint."""
        if self._schemes.rounds_weights and not any(self._entries.values()):
            raise ValueError(
                f"the configuration says that the weights are quantized by {self._schemes.method}, but no tensor is"
            )

    def fetch(self, names: Iterable[str]) -> None:
        """Download and open the files that hold these entries, without importing any."""
        for name in names:
            for part in matrix.parts.values() if (matrix := self._entries[name]) else [name]:
                self._tensors[part]

    def length(self, name: str) -> int | None:
        """A quantized tensor has pieces only if it is a stack, of which each part has every expert's own values."""
        matrix = self._entries[name]
        shapes = [self._tensors[part].shape for part in (matrix.parts.values() if matrix else [name])]
        is_even = all(len(shape) >= (3 if matrix else 2) and shape[0] == shapes[0][0] for shape in shapes)
        return shapes[0][0] if is_even else None

    def piece(self, name: str, rows: slice) -> Any:
        return self._read(name, rows)

    def __getitem__(self, name: str) -> Any:
        return self._read(name, ...)

    def _read(self, name: str, rows: slice | EllipsisType) -> Any:
        matrix, module = self._entries[name], name.removesuffix(".weight")
        if matrix is None:
            array = self._tensors[name]
            is_float = array.dtype.name in ("bfloat16", "float16", "float32", "float64")
            if self._schemes.settings and module != name and not is_float:
                raise ValueError(
                    f"tensor {name} is {array.dtype.name}, but has no scales that nybble knows how to read"
                )
            return array[rows]
        parts = modules.Parts({role: self._tensors[part][rows] for role, part in matrix.parts.items()})
        with naming(name):
            for extra in _UNSUPPORTED:
                if f"{module}.{extra}" in self._tensors:
                    raise ValueError(f"it comes with {extra}, which nybble does not apply")
            weight = matrix.read(parts, self._schemes, module)
            parts.refuse_unread(weight.format)
            return weight
