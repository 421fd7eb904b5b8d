"""A model's forward on the CPU, cut into layers, so that only one of them need be in memory.

This is the one place in the folder that knows what `Architecture.__call__` does around the layers.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.engine.batching import BatchShape, Segment
from nybble.layers import Architecture, Batch, Cache, Layer, Linear, Tensor, find
from nybble.layers.batch import PAGE_TOKENS
from nybble.layers.norm import Residual
from nybble.loading.host import load_on_host
from nybble.loading.values import Values, gathered
from nybble.reference.activations import soft_cap
from nybble.reference.types import Floats

_HEAD_ROWS = 2048  # that are converted to float32 at once


def obstacle(architecture: Architecture) -> str | None:
    """Why the layers cannot run one by one, with only the residual stream between them."""
    caches = [cache for layer in architecture.layers for cache in set(find(Cache, layer))]
    if len(set(caches)) < len(caches) or len(architecture.tables) > 1:
        return "nybble cannot calibrate layers that share keys and values or have embeddings of their own"
    if architecture.streams > 1:
        return "nybble cannot calibrate a model with several residual streams"
    return None


class Sequences:
    """The caches of some layers, for sequences that grow to these lengths."""

    def __init__(self, layers: Iterable[Layer], lengths: Sequence[int]) -> None:
        ends = list(accumulate((-(-length // PAGE_TOKENS) for length in lengths), initial=0))
        self._pages = [list(range(*span)) for span in pairwise(ends)]
        self._lengths = [0] * len(lengths)
        entries = {"paged": ends[-1], "state": len(lengths)}
        self.caches = {
            cache: np.zeros((entries[cache.kind], *cache.entry_shape), np.float32)
            for layer in layers
            for cache in find(Cache, layer)
        }

    def append(self, tokens: Sequence[Sequence[int]]) -> Batch:
        """The step that adds some tokens to each sequence."""
        segments = [Segment(own, self._lengths[i], self._pages[i], i) for i, own in enumerate(tokens)]
        self._lengths = [segment.end for segment in segments]
        shape = BatchShape.of(segments, all_logits=False)
        return shape.batch(np.resize(shape.pack(segments), sum(shape.sizes)), self.caches, "float32", "float32")


class Layerwise:
    def __init__(self, architecture: Architecture, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.architecture, self.arrays = architecture, arrays
        self._load(architecture.final_norm)

    @contextmanager
    def loaded(self, part: Layer | Linear) -> Iterator[None]:
        """In this block the part has its weights, as float32 arrays of its own."""
        self._load(part)
        try:
            yield
        finally:
            for linear in find(Linear, part):
                linear.weights = []

    def embed(self, tokens: Iterable[int], embedding: NDArray[Any] | None = None) -> Floats:
        """The residual stream before the first layer."""
        model = self.architecture
        rows: Floats = (self.arrays[model.embedding.name] if embedding is None else embedding)[list(tokens)]
        return rows.astype(np.float32) * np.float32(model.embedding_scale / model.branch_scale)

    def run(self, layer: Layer, stream: Floats, batch: Batch) -> None:
        """Adds a layer's branches to the stream, in place."""
        residual = self._residual(stream)
        layer(residual, batch)
        residual.normalized(self.architecture.final_norm)  # a branch is added only by the norm that follows it

    def head_input(self, stream: Floats) -> Floats:
        x: Floats = self._residual(stream).normalized(self.architecture.final_norm)
        return x * np.float32(self.architecture.logit_scale)

    def logits(self, stream: Floats, head: NDArray[Any] | None = None) -> Floats:
        x, rows = self.head_input(stream), self.arrays[self.architecture.head.name] if head is None else head
        slices = (rows[start : start + _HEAD_ROWS] for start in range(0, len(rows), _HEAD_ROWS))
        logits = np.hstack([x @ part.astype(np.float32).T for part in slices])
        return soft_cap(logits, cap) if (cap := self.architecture.logit_cap) else logits

    def _residual(self, stream: Floats) -> Residual:
        return Residual(stream, self.architecture.branch_scale, "float32", "float32")

    def _load(self, part: object) -> None:
        tensors = part.parts if isinstance(part, Linear) else find(Tensor, part)
        values = Values(tensors, lambda tensor: gathered(tensor, self.arrays, None))
        load_on_host(part, values, lambda: None)


def rows_of(linear: Linear) -> dict[Tensor, slice]:
    """Where each part lies in the array of a loaded `Linear`."""
    counts = [part.shape[-2] for part in linear.parts]
    starts = accumulate(counts, initial=0) if linear.weight.shape[-2] == sum(counts) else linear.offsets
    return {part: slice(at, at + count) for part, at, count in zip(linear.parts, starts, counts, strict=False)}
