"""From a checkpoint of floats to the tensors and config of a quantized one."""

import copy
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nybble
from nybble import frameworks
from nybble.checkpoint import Checkpoint
from nybble.checkpoint.compressed import Scheme
from nybble.checkpoint.quantized import QuantizedTensors
from nybble.checkpoint.schemes import Schemes
from nybble.checkpoint.tensors import naming
from nybble.engine.loading import _with_stored_head
from nybble.engine.values import check_names, checked
from nybble.models import describe
from nybble.models.decoder import EMBEDDING, HEAD
from nybble.models.description import Architecture, Attention, Tensor
from nybble.models.precision import quantized_tensors

Arrays = dict[str, NDArray[Any]]


class Conversion:
    """What becomes of each tensor. Whatever the names and shapes can reveal is refused before the work starts."""

    def __init__(self, checkpoint: Checkpoint, format: str, keep: str | None) -> None:
        self._config = checkpoint.config()
        if Schemes.of_folder(checkpoint.folder).settings:
            raise ValueError(
                f"{checkpoint.name} is quantized already, and errors would add up; start from its original"
            )
        quantized_tensors(describe(self._config), format, keep)  # refuses what it can before any weights are downloaded
        self._arrays = arrays = checkpoint.tensors()
        model = _with_stored_head(describe(self._config, arrays), QuantizedTensors(arrays, checkpoint.folder))
        check_names(model, arrays)
        for tensor in model.tensors():
            checked(tensor, arrays[tensor.name], None)

        self._architecture = model
        self.chosen, self.unfit = quantized_tensors(model, format, keep)
        self.scheme = Scheme.fit(format, [tensor.shape[1] for tensor in self.chosen])
        # transformers cannot tie a packed head to an embedding, so a head that is quantized gets a tensor of its own.
        self._tied = model.head == model.embedding and model.head not in self.chosen
        replaced = {self._new_name(tensor) for tensor in self.chosen}
        self._copied = [name for name in arrays if name not in replaced and not (self._tied and name == HEAD)]

    @property
    def elements(self) -> int:
        """How many numbers are to be quantized."""
        return sum(prod(tensor.shape) for tensor in self.chosen)

    @property
    def source_bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def run(self, gpu: int | None) -> Iterator[tuple[Arrays, int]]:
        """The new tensors, a few at a time, each time with the count of the numbers that were quantized for them."""
        for name in self._copied:
            yield {name: self._arrays[name]}, 0
        for batch in self._batches():
            for tensor, weight in zip(batch, self._quantized(batch, gpu), strict=True):
                yield self.scheme.tensors(self._new_name(tensor), weight), prod(tensor.shape)

    def config(self) -> dict[str, Any]:
        config = copy.deepcopy(self._config)
        text, vision = config.get("text_config"), config.get("vision_config")
        # Without a dtype, transformers takes that of the first tensor, which may now be a scale.
        stored = self._arrays[self._architecture.embedding.name].dtype.name
        dtype = self.scheme.required_dtype or config.get("dtype") or config.get("torch_dtype") or stored
        for level in (level for level in (config, text, vision) if level and isinstance(level, dict)):
            level |= {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in level else {})
            if level is not vision:
                level["tie_word_embeddings"] = self._tied
        return config | {"quantization_config": self.scheme.config(self._ignored())}

    def _new_name(self, tensor: Tensor) -> str:
        return HEAD if tensor == self._architecture.head else tensor.name

    def _batches(self) -> list[tuple[Tensor, ...]]:
        """Engines that fuse the projections of one input apply one global scale to them all, so these must share it."""
        fused = _fused(self._architecture) if self.scheme.has_global_scale else ()
        batch_of = {tensor: batch for batch in fused for tensor in batch}
        return list(dict.fromkeys(batch_of.get(tensor, (tensor,)) for tensor in self.chosen))

    def _quantized(self, batch: tuple[Tensor, ...], gpu: int | None) -> list[nybble.Weight]:
        matrices = [self._arrays[tensor.name] for tensor in batch]
        if len({matrix.dtype for matrix in matrices}) > 1:
            matrices = [matrix.astype(np.float32) for matrix in matrices]
        joined = np.concatenate(matrices) if len(batch) > 1 else matrices[0]
        with naming(" + ".join(tensor.name for tensor in batch)):
            weight = nybble.quantize(_on(gpu, joined), self.scheme.format, group_size=self.scheme.group_size or -1)
        weight = weight.to(np.empty(0))
        if len(batch) == 1:
            return [weight]
        return [weight.slice(0, *rows) for rows in pairwise(accumulate(map(len, matrices), initial=0))]

    def _ignored(self) -> list[str]:
        """The matrices that stay as they are, by pattern: the prefix of a name depends on the class that loads it."""
        embedding = self._architecture.embedding.name
        prefix = embedding.removesuffix(EMBEDDING)
        ignored = ["lm_head"] if self._tied or HEAD in self._copied else []
        for name in self._copied:
            if name in (embedding, HEAD) or not name.endswith(".weight") or self._arrays[name].ndim != 2:
                continue
            if name.startswith(prefix + "layers."):
                module = name.removeprefix(prefix + "layers.").removesuffix(".weight").partition(".")[2]
                ignored.append(rf"re:.*\.{re.escape(module)}$")
            else:  # a whole part that is not the text model, such as "visual" or "mtp"
                part = name.removeprefix(prefix).removeprefix("model.").partition(".")[0]
                ignored.append(rf"re:(.*\.)?{re.escape(part)}(\..*)?$")
        return sorted(set(ignored))


def _fused(architecture: Architecture) -> Iterator[tuple[Tensor, ...]]:
    for layer in architecture.layers:
        mixer = layer.mixer
        yield (mixer.query, mixer.key, mixer.value) if isinstance(mixer, Attention) else (mixer.qkv, mixer.gate)
        yield layer.mlp.gate, layer.mlp.up


def _on(gpu: int | None, matrix: NDArray[Any]) -> frameworks.Array:
    if gpu is None:
        return matrix
    from nybble.frameworks.dlpack import DeviceArray

    return frameworks.like(matrix, DeviceArray((1,), "uint8", gpu))
