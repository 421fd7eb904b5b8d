"""A model's tensors on their way to a backend: checked against its layers, and read only when asked for."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import frameworks
from nybble.checkpoint.tensors import Tensors
from nybble.layers import EACH, Architecture, Tensor, find
from nybble.loading.pieces import Pieces, pieces_of, sample, whole
from nybble.loading.pieces import Value as Value
from nybble.models.decoder import EMBEDDING, head_beside
from nybble.weights import Weight, dense, dequantize
from nybble.weights.arguments import FLOATS, check_has_values

Advance = Callable[[], object]
"""Called whenever some of a value has been loaded."""

# Frequencies are computed from the config, and activations and caches are never rounded to a checkpoint's scales.
_UNNEEDED = re.compile(
    r"\.(rotary_emb\.inv_freq|(input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)"
    r"|[kv]_bias|\w+_quantizer\._amax)$"
)


class Values(Tensors[Value | Pieces]):
    """Holds only the value that was read last, so a large checkpoint never lies in memory whole."""

    def __init__(self, tensors: Iterable[Tensor], read: Callable[[Tensor], Value | Pieces]) -> None:
        self._entries = {tensor.name: tensor for tensor in tensors}
        self._read = read
        self._last: dict[str, Value | Pieces] = {}
        self._seen: set[Tensor] = set()
        self.low_bit_bytes: dict[str, int] = {}

    def __getitem__(self, name: str) -> Value | Pieces:
        if name not in self._last:
            self._last = {}
            self._last[name] = value = self._read(self._entries[name])
            self._seen.add(self._entries[name])
            if isinstance(first := sample(value), Weight):
                self.low_bit_bytes[name] = first.nbytes * self._entries[name].shape[0] // first.shape[0]
        return self._last[name]

    def share_read(self) -> float:
        """Of the parameters. Bytes would not do: a tensor's are unknown until it has been imported or quantized."""
        seen, total = (sum(prod(tensor.shape) for tensor in part) for part in (self._seen, self._entries.values()))
        return seen / total


def read_floats(arrays: Mapping[str, Value], tensor: Tensor) -> NDArray[np.float32]:
    value = whole(arrays[tensor.name])
    floats = dequantize(value.to(np.empty(0))) if isinstance(value, Weight) else value
    return frameworks.to_numpy(floats).astype(np.float32)


def stored_tensors(architecture: Architecture) -> list[Tensor]:
    return [part for tensor in architecture.tensors() for part in tensor.stored()]


def with_stored_head(architecture: Architecture, arrays: Mapping[str, Value]) -> Architecture:
    """A tied model's head may have been trained or quantized apart, with the config left as it was. Then it wins."""
    embedding, head = architecture.embedding, head_beside(architecture.embedding.name)
    if architecture.head != embedding or head not in arrays or embedding.name not in arrays:
        return architecture
    if _are_equal(arrays[head], arrays[embedding.name]):
        return architecture
    return replace(architecture, head=Tensor(head, embedding.shape))


def check_mtp(architecture: Architecture, arrays: Mapping[str, Value], gpu: int | None) -> None:
    """Raises unless there is an MTP head, whole and in a form that can be read."""
    if not (tensors := find(Tensor, architecture.mtp)):
        raise ValueError("the checkpoint has no MTP head that nybble knows")
    for part in (part for tensor in tensors for part in tensor.stored()):
        if part.name not in arrays:
            raise ValueError(f"tensor {part.name} of the MTP head is missing")
    for tensor in tensors:
        for _ in pieces_of(streamed(tensor, arrays, gpu)):
            pass


def check_names(architecture: Architecture, arrays: Mapping[str, Value]) -> None:
    """A tensor that is missing, or left over in the text model, means a config that is not this checkpoint's."""
    needed = {tensor.name: tensor for tensor in stored_tensors(architecture)}
    for name, tensor in needed.items():
        if name not in arrays:
            raise ValueError(f"tensor {name} is missing, but the config needs it, with shape {list(tensor.shape)}")
    prefix = architecture.embedding.name.removesuffix(EMBEDDING).removesuffix("embed.weight")  # or DeepSeek-V4's
    head = head_beside(architecture.embedding.name)
    modules = (*(f"{prefix}{module}." for module in ("embed_tokens", "layers", "norm")), head.removesuffix("weight"))
    modules += (f"{prefix}embed_tokens_per_layer.",)
    for name in sorted(arrays.keys() - needed.keys() - {head}):  # a tied model may hold a copy of its embedding
        if not name.startswith(modules) or name.startswith(architecture.unused) or _UNNEEDED.search(name):
            continue
        weight = name.removesuffix(".bias") + ".weight"
        if not (
            name.endswith(".bias") and (weight in needed or weight == head) and _is_zero(arrays[name])
        ):  # GPTQ's writers give every module one
            raise ValueError(f"there is a tensor {name}, but the config has no place for it")


def streamed(tensor: Tensor, arrays: Mapping[str, Value], gpu: int | None) -> Value | Pieces:
    """Like `gathered`, but on its way to a GPU a large tensor comes in pieces, if it can be read so."""
    if gpu is None or len(tensor.shape) < 2 or tensor.shape[0] <= Pieces.step_for(tensor):
        return gathered(tensor, arrays, gpu)
    if EACH in tensor.name:
        stored = tensor.stored()
        return Pieces(tensor, lambda rows: _stacked(tensor, stored, rows, arrays), Pieces.step_for(tensor))
    if isinstance(arrays, Tensors) and not tensor.runs and arrays.length(tensor.name) == tensor.shape[0]:

        def read(rows: range) -> Value:
            piece = arrays.piece(tensor.name, slice(rows.start, rows.stop))
            return checked(replace(tensor, shape=(len(rows), *tensor.shape[1:])), piece, gpu)

        with suppress(ValueError):  # the error should be about the whole tensor
            sample(pieces := Pieces(tensor, read, Pieces.step_for(tensor)))
            return pieces
    return gathered(tensor, arrays, gpu)


def gathered(tensor: Tensor, arrays: Mapping[str, Value], gpu: int | None) -> Value:
    """The checked value of `tensor`. Experts that are stored one by one become one stack, on the host."""
    if EACH not in tensor.name:
        return checked(tensor, arrays[tensor.name], gpu)
    return _stacked(tensor, tensor.stored(), range(tensor.shape[0]), arrays)


def _stacked(tensor: Tensor, stored: list[Tensor], experts: range, arrays: Mapping[str, Value]) -> Value:
    parts: list[Any] = [checked(stored[i], arrays[stored[i].name], None) for i in experts]
    formats = [part.format if isinstance(part, Weight) else part.dtype.name for part in parts]
    try:
        for i, format in enumerate(formats):
            if format != formats[0]:
                raise ValueError(f"weights[{i}] is {format}, but weights[0] is {formats[0]}")
        return Weight.concat(parts, axis=-3) if isinstance(parts[0], Weight) else np.stack(parts)
    except ValueError as error:
        cause = re.sub(r"weights\[(\d+)\]", lambda match: f"expert {experts[int(match[1])]}", str(error))
        raise ValueError(f"the tensors {tensor.name} cannot be stacked: {cause}") from None


def checked(tensor: Tensor, value: Value, gpu: int | None) -> Value:
    """`value`, if it fits `tensor`: left where it is if that is the GPU `gpu`, and otherwise in NumPy."""
    if tensor.transposed and not isinstance(value, Weight):
        *stack, rows, columns = tensor.shape
        return np.asarray(checked(Tensor(tensor.name, (*stack, columns, rows)), value, None)).mT
    if tensor.runs:
        value = checked(Tensor(tensor.name, tensor.shape), value, None)
        return value._take(0, tensor.stored_rows()) if isinstance(value, Weight) else value[tensor.stored_rows()]
    name = f"tensor {tensor.name}"
    if isinstance(value, Weight):
        data = value._arrays[0]
    elif not frameworks.is_array(data := value):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be an array or a Weight")
    elif (dtype := frameworks.dtype_name(value)) not in (dtypes := ("int32", "int64") if tensor.integers else FLOATS):
        raise TypeError(f"{name} has dtype {dtype}, but must have one of {', '.join(dtypes)}")
    if (shape := frameworks.shape(value)) != tensor.shape:
        raise ValueError(f"{name} has shape {list(shape)}, but the config needs {list(tensor.shape)}")
    check_has_values(name, data)

    stays = gpu is not None and frameworks.cuda_device(data) == gpu
    if not isinstance(value, Weight):
        return value if stays else frameworks.to_numpy(value)
    if value.format in dense.DTYPES:
        return value.to(np.empty(0)).export()["matrix"]
    if tensor.name.endswith("conv1d.weight"):
        raise TypeError(f"{name} is a {value.format} Weight, but only matrices can be quantized")
    return value if stays else value.to(np.empty(0))


def _are_equal(a: Value, b: Value) -> bool:
    if isinstance(a, Weight) or isinstance(b, Weight):
        return type(a) is type(b) and a._meta == b._meta and all(map(_are_equal, a._arrays, b._arrays))
    shares_memory = a is b or (frameworks.kind(a) == frameworks.kind(b) == "torch" and a.data_ptr() == b.data_ptr())
    return bool(shares_memory or np.array_equal(frameworks.to_numpy(a), frameworks.to_numpy(b)))


def _is_zero(x: Value) -> bool:
    return frameworks.is_array(x) and not frameworks.to_numpy(x).any()
