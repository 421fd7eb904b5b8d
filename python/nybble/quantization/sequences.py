"""Sequences on their way through a `Layerwise` model, with caches that belong to no pool."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise

import numpy as np

from nybble.engine.batching import BatchShape, Segment
from nybble.layers import Batch, Cache, Layer, find
from nybble.layers.batch import PAGE_TOKENS
from nybble.quantization.layerwise import Carry, Layerwise
from nybble.quantization.matrices import Matrix, bare

Sample = Sequence[Sequence[int]]


class Sequences:
    """They grow to these lengths, a step at a time."""

    def __init__(self, model: Layerwise, lengths: Sequence[int]) -> None:
        ends = list(accumulate((-(-length // PAGE_TOKENS) for length in lengths), initial=0))
        self._model, self._pages = model, [list(range(*span)) for span in pairwise(ends)]
        self._lengths = [0] * len(lengths)
        self._entries = {"paged": (ends[-1], model.dtype), "state": (len(lengths), "float32")}

    def new_caches(self, caches: Iterable[Cache]) -> dict[Cache, Matrix]:
        kinds = {cache: self._entries[cache.kind] for cache in caches}
        return {cache: self._model.zeros((count, *cache.entry_shape), dtype) for cache, (count, dtype) in kinds.items()}

    def append(self, tokens: Sample, embedding: Matrix = None) -> tuple[Batch, Carry]:
        """The step that adds some tokens to each, as yet without caches, and what enters its first layer."""
        segments = [Segment(own, self._lengths[i], self._pages[i], i) for i, own in enumerate(tokens)]
        self._lengths = [segment.end for segment in segments]
        shape, model = BatchShape.of(segments, all_logits=False), self._model
        indices = bare(model.put(np.resize(shape.pack(segments), sum(shape.sizes))))
        batch = shape.batch(indices, {}, model.dtype, model.wide_dtype)
        return model.enter(batch, np.fromiter(chain(*tokens), np.int32), embedding)


def with_caches(batch: Batch, caches: dict[Cache, Matrix]) -> Batch:
    return replace(batch, caches={cache: bare(array) for cache, array in caches.items()})


class Chunk:
    """Whole sequences in one step. So a layer's caches are needed only while it runs, unless others share them."""

    def __init__(self, model: Layerwise, sample: Sample) -> None:
        self._model, self._sample = model, sample
        self._sequences = Sequences(model, list(map(len, sample)))
        self.batch, _ = self._sequences.append(sample)

    def entering(self, embedding: Matrix = None) -> Carry:
        """What enters the first layer."""
        _, carry = Sequences(self._model, list(map(len, self._sample))).append(self._sample, embedding)
        names = self._model.shared_caches
        return carry | {names[cache]: array for cache, array in self._sequences.new_caches(names).items()}

    def caches_of(self, layer: Layer) -> dict[Cache, Matrix]:
        """New ones, of those that are its own."""
        return self._sequences.new_caches(
            cache for cache in find(Cache, layer) if cache not in self._model.shared_caches
        )
