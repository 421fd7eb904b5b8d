"""A model's forward, cut into layers, so that only one of them need be in memory. `Layerwise` runs it on the CPU.

This is the one place in the folder that knows what `Architecture.__call__` does around the layers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.dispatch.adapters.numpy import Call, observing, replay
from nybble.engine import memory
from nybble.engine.batching import BatchShape, Segment
from nybble.frameworks import Array
from nybble.layers import Architecture, Batch, Cache, Experts, HeadLinear, Layer, Linear, Tensor, find
from nybble.layers.batch import PAGE_TOKENS
from nybble.layers.norm import Residual
from nybble.loading.host import load_on_host
from nybble.loading.values import Values, gathered
from nybble.ops.activations import soft_cap
from nybble.quantization.matrices import Matrix, apply

_HEAD_ROWS = 2048  # that are converted to float32 at once


def obstacle(architecture: Architecture) -> str | None:
    """Why the layers cannot run one by one, with only the residual stream between them."""
    caches = [cache for layer in architecture.layers for cache in set(find(Cache, layer))]
    if len(set(caches)) < len(caches) or len(architecture.tables) > 1:
        return "nybble cannot calibrate layers that share keys and values or have embeddings of their own"
    if architecture.streams > 1:
        return "nybble cannot calibrate a model with several residual streams"
    return None


class Sizes(NamedTuple):
    """Of a layer or of the head."""

    weights: int
    outputs: int  # of its matrices for one token, without the logits
    widest: int  # of their inputs
    routed: int  # what its experts compute for one token


def sizes_of(part: Layer | Linear) -> Sizes:
    shapes = [tensor.shape for linear in find(Linear, part) for tensor in linear.parts]
    outputs = 0 if isinstance(part, Linear) else sum(shape[-2] for shape in shapes)
    routed = sum(mlp.router.top_k * sum(mlp.down.shape[1:]) for mlp in find(Experts, part))
    return Sizes(sum(map(prod, shapes)), outputs, max(shape[-1] for shape in shapes), routed)


class Op(NamedTuple):
    """An op that has run. It reads and writes the same arrays each time, whatever they hold by then."""

    repeat: Callable[[], object]
    linears: list[Linear]  # whose weights it takes: one for `linear`, two for `moe`, and otherwise none
    inputs: list[Matrix]  # for those two: x, and for `moe` also the selected experts and their weights
    first_x: Matrix  # a copy from when the op was recorded


class Layerwise:
    """Streams and logits are matrices on the device."""

    device = "cpu"
    hardware = "the CPU"  # on other hardware, the same steps round differently
    chunk_tokens = 1024  # whole sequences run together up to so many, which keeps activations in the cache
    dtype, wide_dtype = "float32", "float32"  # as in `Batch`

    def __init__(self, architecture: Architecture, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.architecture, self.arrays = architecture, arrays
        self._load(architecture.final_norm)

    def free_bytes(self) -> float:
        return memory.available()

    def needed_bytes(self, part: Layer | Linear, tokens: int) -> int:
        """The most that calibrating a layer or the head takes."""
        weights, outputs, widest, routed = sizes_of(part)
        # Weights in float32, and packed. Moments, and their factors in float64. Both models' activations.
        activations = outputs + 4 * widest + routed + 8 * self.architecture.hidden_size
        return 6 * weights + 48 * widest**2 + 4 * tokens * activations

    def trim(self) -> None:
        """Gives back the memory that earlier work has left unused."""

    def resident_layers(self, other_bytes: int) -> Sequence[Layer]:
        """The first ones, which there is room to keep loaded while text is written. That changes only the speed."""
        return self.architecture.layers if 4 * memory.parameters(self.architecture) < self.free_bytes() / 3 else ()

    def put(self, array: NDArray[Any]) -> Matrix:
        return array

    def indices(self, array: NDArray[np.int32]) -> Array:
        return array

    def zeros(self, shape: Sequence[int], dtype: str) -> Array:
        return np.zeros(shape, dtype)

    def clear(self, array: Array) -> None:
        array.fill(0)

    @contextmanager
    def loaded(self, part: Layer | Linear) -> Iterator[None]:
        """In this block the part has its weights, in memory of its own."""
        self._load(part)
        try:
            yield
        finally:
            for linear in find(Linear, part):
                linear.weights = []
            for heads in find(HeadLinear, part):
                heads.array = None

    @contextmanager
    def editing(self, linear: Linear) -> Iterator[list[Matrix]]:
        """The matrix of a loaded `Linear`, or each expert's, to be changed once. That takes effect after the block."""
        yield list(linear.weight) if linear.weight.ndim == 3 else [linear.weight]

    def embed(self, tokens: Iterable[int], embedding: Matrix = None) -> Matrix:
        """The residual stream before the first layer."""
        model = self.architecture
        rows = (self.arrays[model.embedding.name] if embedding is None else embedding)[np.fromiter(tokens, np.int32)]
        return self.put(np.asarray(rows, np.float32) * np.float32(model.embedding_scale / model.branch_scale))

    def run(self, layer: Layer, stream: Matrix, batch: Batch) -> None:
        """Adds a layer's branches to the stream, in place."""
        apply(self._run, stream, layer, batch)

    def record(self, layer: Layer, stream: Matrix, batch: Batch) -> list[Op]:
        """Likewise, and gives the ops that did so."""
        ops, linears = [], list(dict.fromkeys(find(Linear, layer)))

        def note(call: Call) -> None:
            assert isinstance(call, partial)
            arrays = call.args[2] if callable(call.args[1]) else []  # an op without a reference has no weights
            used = [linear for array in arrays for linear in linears if _is(array, linear.weight)]
            ops.append(Op(partial(replay, [call]), used, arrays[:3], arrays[0].copy() if used else None))

        with observing(note):
            self.run(layer, stream, batch)
        return ops

    def head_input(self, stream: Matrix) -> Matrix:
        x = apply(lambda array: self._residual(array).normalized(self.architecture.final_norm), stream)
        return x * np.float32(self.architecture.logit_scale)

    def logits(self, stream: Matrix, head: Matrix) -> Matrix:
        logits = self._project(self.head_input(stream), head)
        return apply(soft_cap, logits, cap) if (cap := self.architecture.logit_cap) else logits

    def draw(self, logits: Matrix, rng: np.random.Generator) -> list[int]:
        """A token for each row, at temperature 1. It is -1 where the logits are not finite."""
        peaks = logits.max(axis=1, keepdims=True)
        totals = np.exp(logits - peaks).cumsum(axis=1, dtype=np.float64)
        return [int(row.searchsorted(rng.random() * row[-1])) if np.isfinite(row[-1]) else -1 for row in totals]

    def _project(self, x: Matrix, head: Matrix) -> Matrix:
        slices = (head[start : start + _HEAD_ROWS] for start in range(0, len(head), _HEAD_ROWS))
        return np.hstack([x @ part.astype(np.float32).T for part in slices])

    def _run(self, stream: Array, layer: Layer, batch: Batch) -> None:
        residual = self._residual(stream)
        layer(residual, batch)
        residual.normalized(self.architecture.final_norm)  # a branch is added only by the norm that follows it

    def _residual(self, stream: Array) -> Residual:
        return Residual(stream, self.architecture.branch_scale, self.dtype, self.wide_dtype)

    def _load(self, part: object) -> None:
        load_on_host(part, self._values(part), lambda: None)

    def _values(self, part: object) -> Values:
        tensors = part.parts if isinstance(part, Linear) else find(Tensor, part)
        return Values(tensors, lambda tensor: gathered(tensor, self.arrays, None))


class Sequences:
    """The caches of some layers, for sequences that grow to these lengths."""

    def __init__(self, model: Layerwise, layers: Iterable[Layer], lengths: Sequence[int]) -> None:
        ends = list(accumulate((-(-length // PAGE_TOKENS) for length in lengths), initial=0))
        self._model, self._pages = model, [list(range(*span)) for span in pairwise(ends)]
        self._lengths = [0] * len(lengths)
        kinds = {"paged": (ends[-1], model.dtype), "state": (len(lengths), "float32")}
        self._caches = {
            cache: model.zeros((kinds[cache.kind][0], *cache.entry_shape), kinds[cache.kind][1])
            for layer in layers
            for cache in find(Cache, layer)
        }

    def append(self, tokens: Sequence[Sequence[int]]) -> Batch:
        """The step that adds some tokens to each sequence."""
        segments = [Segment(own, self._lengths[i], self._pages[i], i) for i, own in enumerate(tokens)]
        self._lengths = [segment.end for segment in segments]
        shape, model = BatchShape.of(segments, all_logits=False), self._model
        indices = model.indices(np.resize(shape.pack(segments), sum(shape.sizes)))
        return shape.batch(indices, self._caches, model.dtype, model.wide_dtype)

    def clear(self) -> None:
        """So that the first step can run again."""
        for cache in self._caches.values():
            self._model.clear(cache)


def rows_of(linear: Linear, matrix: Matrix) -> dict[Tensor, slice]:
    """Where each part lies in a matrix from `editing`."""
    counts = [part.shape[-2] for part in linear.parts]
    starts = accumulate(counts, initial=0) if len(matrix) == sum(counts) else linear.offsets
    return {part: slice(at, at + count) for part, at, count in zip(linear.parts, starts, counts, strict=False)}


def _is(array: NDArray[Any], weight: NDArray[Any]) -> bool:
    return array.shape == weight.shape and np.may_share_memory(array, weight)
