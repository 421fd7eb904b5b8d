"""From a checkpoint of floats to the tensors and config of a quantized one."""

import copy
import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import nybble
from nybble import frameworks
from nybble.checkpoint import Checkpoint
from nybble.checkpoint.compressed import Scheme
from nybble.checkpoint.schemes import Schemes
from nybble.checkpoint.tensors import naming
from nybble.layers import EACH, Experts, Kda, Tensor, find
from nybble.layers.mhc import WithMhc
from nybble.layers.ngram import NgramEmbedding
from nybble.loading.precision import quantized_tensors
from nybble.loading.values import check_names, checked, gathered, stored_tensors, with_stored_head
from nybble.models import describe
from nybble.models.decoder import EMBEDDING, NESTED_PREFIX, head_beside
from nybble.quantization.grids import Grid, Packed

Arrays = dict[str, NDArray[Any]]

# Within one module, the projections of one input.
_FUSED = re.compile(r"\.(([qkv]|gate|up)_proj|in_proj_(qkv|z)|q_a_proj|kv_a_proj_with_mqa)\.weight$")
_ONLY_STACKS = ("granitemoe", "gpt_oss", "gemma4", "gemma4_text")


class _Matrix(NamedTuple):
    """A tensor of the result, and the part of a tensor of the original that it is made from."""

    name: str
    source: str
    part: tuple[int | slice, ...] = ()


class Conversion:
    """What becomes of each tensor. Whatever the names and shapes can reveal is refused before the work starts."""

    def __init__(self, checkpoint: Checkpoint, format: str, keep: str | None, is_mixed: bool = False) -> None:
        """A mix may `widen` some tensors, and quantizes a tied embedding as the one tensor that it is."""
        self._config = checkpoint.config()
        if Schemes.of_folder(checkpoint.folder).settings:
            raise ValueError(
                f"{checkpoint.name} is quantized already, and errors would add up; start from its original"
            )
        quantized_tensors(describe(self._config), format, keep)  # refuses what it can before any weights are downloaded
        self.arrays = arrays = checkpoint.tensors()
        model = with_stored_head(describe(self._config, arrays), arrays)
        check_names(model, arrays)
        for tensor in stored_tensors(model):
            checked(tensor, arrays[tensor.name], None)

        self.architecture, self._head = model, head_beside(model.embedding.name)
        self._tensors = {tensor.name: tensor for tensor in model.tensors()}
        # transformers cannot tie a packed head to an embedding, so a head that is quantized gets a tensor of its own.
        # That makes a tied model both larger and less accurate, so it takes `keep="body"` to ask for it.
        keep = keep or ("head" if model.head == model.embedding and not is_mixed else None)
        self.chosen, self.unfit = quantized_tensors(model, format, keep)
        self.scheme = Scheme.fit(format, [tensor.shape[-1] for tensor in self.chosen])
        self.wide_scheme = Scheme.fit("int8", [tensor.shape[-1] for tensor in self.chosen])
        self._wide: set[str] = set()  # of the original's tensors
        self._tied = model.head == model.embedding and (is_mixed or model.head not in self.chosen)
        stacks: dict[Tensor, list[_Matrix]] = {}
        self._stacked: dict[str, tuple[Tensor, ...]] = {}
        for mlp in find(Experts, model):
            if {*mlp.gate_up, mlp.down} & set(self.chosen):
                stacks |= _one_by_one(mlp)
            elif len(mlp.gate_up) > 1:  # in a quantized model, transformers finds dense experts only in its own form
                block = _block_of(mlp)
                self._stacked |= {
                    f"{block}.experts.gate_up_proj": mlp.gate_up,
                    f"{block}.experts.down_proj": (mlp.down,),
                }
        names = {} if self._tied else {model.head: self._head}
        self._chosen = [
            matrix
            for tensor in self.chosen
            for matrix in stacks.get(tensor) or [_Matrix(names.get(tensor, tensor.name), tensor.name)]
        ]
        replaced = {matrix.name for matrix in self._chosen} | ({self._head} if self._tied else set())
        replaced |= {matrix.source for matrix in self._chosen} - {model.embedding.name}
        replaced |= {matrix.source for matrices in stacks.values() for matrix in matrices}
        replaced |= {part.name for tensors in self._stacked.values() for tensor in tensors for part in tensor.stored()}
        self._copied = [_Matrix(name, name) for name in arrays if name not in replaced]
        self._copied += [matrix for tensor in self.unfit for matrix in stacks.get(tensor, ())]
        # transformers drops an expert's global scale, cannot apply MXFP8's scales, knows some models' experts only as
        # stacks, and expects all three projections to be packed.
        suits_transformers = not stacks or (
            format not in ("nvfp4", "mxfp8")
            and not is_mixed
            and self._config["model_type"] not in _ONLY_STACKS
            and stacks.keys().isdisjoint(self.unfit)
        )
        self.obstacle = None if suits_transformers else "these experts"  # what transformers cannot unpack
        if find(NgramEmbedding, model):  # it cannot join the table's shards in a quantized model
            self.obstacle = self.obstacle or "this n-gram table"
        if self._tied and model.head in self.chosen:
            self.obstacle = self.obstacle or "this tied embedding"
        if isinstance(model, WithMhc):  # it renames their tensors, but not the patterns that say which are packed
            self.obstacle = self.obstacle or "these layers"
        if find(Kda, model):  # it joins their convolutions only in a checkpoint of floats
            self.obstacle = self.obstacle or "these KDA layers"

    @property
    def elements(self) -> int:
        """How many numbers are to be quantized."""
        return sum(prod(tensor.shape) for tensor in self.chosen)

    @property
    def source_bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def widen(self, names: set[str]) -> None:
        """These of the chosen tensors get `wide_scheme`."""
        self._wide = {part.name for tensor in self.chosen if tensor.name in names for part in tensor.stored()}

    def scheme_of(self, tensor: Tensor) -> Scheme:
        return self.wide_scheme if tensor.stored()[0].name in self._wide else self.scheme

    def run(self, gpu: int | None, calibrated: Mapping[str, Packed] | None) -> Iterator[tuple[Arrays, int]]:
        """The new tensors, a few at a time, each time with the count of the numbers that were quantized for them."""
        for matrix in self._copied:
            yield {matrix.name: self._read(matrix)}, 0
        for name, tensors in self._stacked.items():
            yield {name: np.concatenate([gathered(tensor, self.arrays, None) for tensor in tensors], axis=1)}, 0
        for batch in self._batches():
            exports = self._quantized(batch, gpu) if calibrated is None else [self._cut(m, calibrated) for m in batch]
            for matrix, export in zip(batch, exports, strict=True):
                yield self._scheme(matrix).tensors(matrix.name, export), prod(export["shape"])

    def config(self) -> dict[str, Any]:
        config = copy.deepcopy(self._config)
        config.pop("transformers_weights", None)  # the name of the original's file
        text, vision = config.get("text_config"), config.get("vision_config")
        # Without a dtype, transformers takes that of the first tensor, which may now be a scale.
        stored = self.arrays[self.architecture.embedding.name].dtype.name
        dtype = self.scheme.required_dtype or config.get("dtype") or config.get("torch_dtype") or stored
        for level in (level for level in (config, text, vision) if level and isinstance(level, dict)):
            level |= {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in level else {})
            if level is not vision:
                level["tie_word_embeddings"] = self._tied
        exceptions: dict[Scheme, set[str]] = {}
        embedding = self.architecture.embedding.name
        for matrix in (each for each in self._chosen if each.source in self._wide or each.name == embedding):
            module = matrix.name.removeprefix(embedding.removesuffix(EMBEDDING)).removesuffix(".weight")
            exceptions.setdefault(self._scheme(matrix), set()).add(f"re:{_pattern_of(module)}")
        return config | {"quantization_config": self.scheme.config(self._ignored(), self.obstacle, exceptions)}

    def _scheme(self, matrix: _Matrix) -> Scheme:
        return self.wide_scheme if matrix.source in self._wide else self.scheme

    def _cut(self, matrix: _Matrix, calibrated: Mapping[str, Packed]) -> dict[str, Any]:
        tensor = self._tensors.get(matrix.source)
        part = (np.argsort(tensor.stored_rows()),) if tensor and tensor.runs else matrix.part
        packed = Packed(*(array[*part, ...] for array in calibrated[matrix.source]))
        return Grid(self._scheme(matrix)).export(packed, self._read(matrix).shape[-1])

    def _read(self, matrix: _Matrix) -> NDArray[Any]:
        array = self.arrays[matrix.source]
        return (array.mT if matrix.part and self._tensors[matrix.source].transposed else array)[*matrix.part, ...]

    def _batches(self) -> list[list[_Matrix]]:
        """Engines that fuse the projections of one input apply one global scale to them all, so these must share it."""
        batches: dict[str, list[_Matrix]] = {}
        for matrix in self._chosen:
            key = _FUSED.sub("", matrix.name) if self.scheme.has_global_scale else matrix.name
            batches.setdefault(key, []).append(matrix)
        return list(batches.values())

    def _quantized(self, batch: list[_Matrix], gpu: int | None) -> list[dict[str, Any]]:
        matrices = [self._read(matrix) for matrix in batch]
        if len({matrix.dtype for matrix in matrices}) > 1:
            matrices = [matrix.astype(np.float32) for matrix in matrices]
        joined = np.concatenate(matrices) if len(batch) > 1 else matrices[0]
        with naming(" + ".join(dict.fromkeys(matrix.source for matrix in batch))):
            weight = nybble.quantize(_on(gpu, joined), self.scheme.format, group_size=self.scheme.group_size or -1)
        weight = weight.to(np.empty(0))
        if len(batch) == 1:
            return [weight.export()]
        return [weight.slice(0, *rows).export() for rows in pairwise(accumulate(map(len, matrices), initial=0))]

    def _ignored(self) -> list[str]:
        """The matrices that stay as they are, by pattern: the prefix of a name depends on the class that loads it."""
        embedding = self.architecture.embedding.name
        prefix = embedding.removesuffix(EMBEDDING).removesuffix("embed.weight")  # or DeepSeek-V4's
        packed = {matrix.name.removesuffix(".weight") for matrix in self._chosen}
        catches_packed = cache(lambda pattern: any(map(re.compile(pattern).match, packed)))
        copied = {matrix.name: self._read(matrix).ndim for matrix in self._copied}
        head = r"re:(.*\.)?lm_head$" if prefix == NESTED_PREFIX else "lm_head"
        ignored = [head] if self._tied or self._head in copied else []
        for name, rank in copied.items():
            if name in (embedding, self._head) or not name.endswith(".weight") or rank != 2:
                continue
            module = name.removeprefix(prefix).removesuffix(".weight")
            if module.startswith("layers."):  # in all layers at once
                words = module.split(".")[2:]
                pattern = r".*\." + r"\.".join(r"\d+" if word.isdigit() else re.escape(word) for word in words) + "$"
            else:  # a whole part that is not the text model, such as "visual" or "mtp"
                pattern = rf"(.*\.)?{re.escape(module.removeprefix('model.').partition('.')[0])}(\..*)?$"
            if catches_packed(pattern):  # as for an MTP head that is stored as one more layer
                pattern = _pattern_of(module)
            ignored.append(f"re:{pattern}")
        return sorted(set(ignored))


def _pattern_of(module: str) -> str:
    """Under any prefix, and one for all experts of a stack."""
    return r"(.*\.)?" + re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(module)) + "$"


def _block_of(mlp: Experts) -> str:
    return re.sub(r"\.(experts\..*|output_linear\.weight)$", "", mlp.down.name)


def _one_by_one(mlp: Experts) -> dict[Tensor, list[_Matrix]]:
    """The matrices of each stack. compressed-tensors knows only linear layers, so every expert becomes three."""
    block, rows = _block_of(mlp), mlp.gate_and_up if len(mlp.gate_up) == 1 else (slice(None), slice(None))
    parts = {"gate": (mlp.gate_up[0], rows[0]), "up": (mlp.gate_up[-1], rows[1]), "down": (mlp.down, slice(None))}
    stacks: dict[Tensor, list[_Matrix]] = {}
    for part, (stack, cut) in parts.items():
        names = [f"{block}.experts.{i}.{part}_proj.weight" for i in range(stack.shape[0])]
        if EACH in stack.name:
            stacks[stack] = [_Matrix(each.name, each.name) for each in stack.stored()]
        else:
            stacks.setdefault(stack, []).extend(_Matrix(name, stack.name, (i, cut)) for i, name in enumerate(names))
    return stacks


def _on(gpu: int | None, matrix: NDArray[Any]) -> frameworks.Array:
    if gpu is None:
        return matrix
    from nybble.runtime.arrays import DeviceArray

    return frameworks.like(matrix, DeviceArray.empty((1,), "uint8", gpu))
