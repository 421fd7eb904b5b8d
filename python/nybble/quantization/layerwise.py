"""A model's forward, cut into layers, so that only one of them need be in memory. `Layerwise` runs it on the CPU.

This is the one place in the folder that knows what `Architecture.__call__` does around the layers.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.dispatch.adapters.numpy import Call, observing, replay
from nybble.engine import memory
from nybble.frameworks import Array
from nybble.layers import Architecture, Batch, Cache, HeadLinear, Layer, Linear, Norm, Tensor, find
from nybble.layers.ngram import NgramEmbedding
from nybble.layers.norm import Residual
from nybble.loading.host import load_on_host
from nybble.loading.values import Values, gathered
from nybble.ops.activations import soft_cap
from nybble.quantization.matrices import Matrix, apply, bare

_HEAD_ROWS = 2048  # that are converted to float32 at once

Carry = dict[str, Matrix]
"""What one layer hands to the next for some tokens: the residual, and any keys and values that layers share."""


def obstacle(architecture: Architecture) -> str | None:
    return "nybble cannot calibrate a model with an n-gram table" if find(NgramEmbedding, architecture) else None


def copied(carry: Carry) -> Carry:
    return {name: array.copy() for name, array in carry.items()}


def weights_of(part: Layer | Linear) -> int:
    return sum(prod(tensor.shape) for linear in find(Linear, part) for tensor in linear.parts)


class Op(NamedTuple):
    """An op that has run. It reads and writes the same arrays each time, whatever they hold by then."""

    repeat: Callable[[], object]
    linear: Linear | None  # one whose weights it takes, if it is `linear` or `moe`
    inputs: list[Matrix]  # for those two: x, and for `moe` also the selected experts and their weights
    first_x: Matrix  # a copy from when the op was recorded


class Layerwise:
    """Carries and logits are on the device."""

    device = "cpu"
    hardware = "the CPU"  # on other hardware, the same steps round differently
    chunk_tokens = 1024  # whole sequences run together up to so many, which keeps activations in the cache
    dtype, wide_dtype = "float32", "float32"  # as in `Batch`

    def __init__(self, architecture: Architecture, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.architecture, self.arrays = architecture, arrays
        users = Counter(cache for layer in architecture.layers for cache in dict.fromkeys(find(Cache, layer)))
        self.shared_caches = {cache: f"cache {i}" for i, (cache, count) in enumerate(users.items()) if count > 1}
        outside = [part for part in vars(architecture).values() if isinstance(part, Linear | Norm)]
        self._tables = [part for part in outside if isinstance(part, Linear) and part.parts[0] in architecture.tables]
        for part in outside:
            if part is not architecture.lm_head and not any(part is table for table in self._tables):
                self._load(part)

    def free_bytes(self) -> float:
        return memory.available()

    def trim(self) -> None:
        """Gives back the memory that earlier work has left unused."""

    def resident_layers(self, other_bytes: int) -> Sequence[Layer]:
        """The first ones, which there is room to keep loaded while text is written. The rest load at each step."""
        return self.architecture.layers if 4 * memory.parameters(self.architecture) < self.free_bytes() / 3 else ()

    def put(self, array: NDArray[Any]) -> Matrix:
        return array

    def zeros(self, shape: Sequence[int], dtype: str) -> Matrix:
        return np.zeros(shape, dtype)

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

    def enter(self, batch: Batch, tokens: NDArray[np.int32], embedding: Matrix = None) -> tuple[Batch, Carry]:
        """The batch as the layers take it, and what enters the first. Only the tokens' embeddings are loaded."""
        for table in self._tables:
            is_replaced = embedding is not None and table is self.architecture.embed_tokens
            rows = (embedding if is_replaced else self.arrays[table.parts[0].name])[tokens]
            table.weights = [bare(self.put(np.asarray(rows, np.float32)))]
        with self._running():
            numbered = replace(batch, tokens=bare(self.put(np.arange(len(tokens), dtype=np.int32))))
            numbered = self.architecture.prepared(numbered)
            carry = self._carry(self.architecture.residual(numbered))
        for table in self._tables:
            table.weights = []
        return replace(numbered, tokens=batch.tokens), copied(carry)

    def run(self, layer: Layer, carry: Carry, batch: Batch) -> Carry:
        """What leaves the layer. It may overwrite `carry`. Each of its caches is either there or in the batch."""
        with self._running():
            return self._run(layer, carry, batch)

    def record(self, layer: Layer, carry: Carry, batch: Batch, linears: Sequence[Linear]) -> tuple[Carry, list[Op]]:
        """Like `run`, and also gives the ops that ran. Those that multiply by one of the `linears` say so."""
        ops = []

        def note(call: Call) -> None:
            assert isinstance(call, partial)
            arrays = call.args[2] if callable(call.args[1]) else []  # an op without a reference has no weights
            used = next((linear for array in arrays for linear in linears if _is(array, linear.weight)), None)
            ops.append(Op(partial(replay, [call]), used, arrays[:3], arrays[0].copy() if used else None))

        with observing(note):
            return self._run(layer, carry, batch), ops

    def head_input(self, carry: Carry, batch: Batch) -> Matrix:
        with self._running():
            x = self._wrap(self._residual(carry, batch).normalized(self.architecture.final_norm))
        return x * np.float32(self.architecture.logit_scale)

    def logits(self, head_input: Matrix, head: Matrix) -> Matrix:
        logits = self._project(head_input, head)
        return apply(soft_cap, logits, cap) if (cap := self.architecture.logit_cap) else logits

    def draw(self, logits: Matrix, rng: np.random.Generator) -> list[int]:
        """A token for each row, at temperature 1. It is -1 where the logits are not finite."""
        peaks = logits.max(axis=1, keepdims=True)
        totals = np.exp(logits - peaks).cumsum(axis=1, dtype=np.float64)
        return [int(row.searchsorted(rng.random() * row[-1])) if np.isfinite(row[-1]) else -1 for row in totals]

    def _project(self, x: Matrix, head: Matrix) -> Matrix:
        slices = (head[start : start + _HEAD_ROWS] for start in range(0, len(head), _HEAD_ROWS))
        return np.hstack([x @ part.astype(np.float32).T for part in slices])

    def _running(self) -> AbstractContextManager[object]:
        """Where ops find memory for their results."""
        return nullcontext()

    def _wrap(self, array: Array) -> Matrix:
        return array

    def _run(self, layer: Layer, carry: Carry, batch: Batch) -> Carry:
        shared = {cache: name for cache, name in self.shared_caches.items() if name in carry}
        batch = replace(batch, caches={**batch.caches, **{cache: bare(carry[name]) for cache, name in shared.items()}})
        layer(residual := self._residual(carry, batch), batch)
        return self._carry(residual) | {name: carry[name] for name in shared.values()}

    def _carry(self, residual: Residual) -> Carry:
        return {name: self._wrap(array) for name, array in residual.suspended().items()}

    def _residual(self, carry: Carry, batch: Batch) -> Residual:
        arrays = {name: bare(array) for name, array in carry.items() if name not in self.shared_caches.values()}
        return self.architecture.resumed(batch, **arrays)

    def _load(self, part: object) -> None:
        load_on_host(part, self._values(part), lambda: None)

    def _values(self, part: object) -> Values:
        tensors = part.parts if isinstance(part, Linear) else find(Tensor, part)
        return Values(tensors, lambda tensor: gathered(tensor, self.arrays, None))


def rows_of(linear: Linear, matrix: Matrix) -> dict[Tensor, slice]:
    """Where each part lies in a matrix from `editing`."""
    counts = [part.shape[-2] for part in linear.parts]
    starts = accumulate(counts, initial=0) if len(matrix) == sum(counts) else linear.offsets
    return {part: slice(at, at + count) for part, at, count in zip(linear.parts, starts, counts, strict=False)}


def _is(array: NDArray[Any], weight: NDArray[Any]) -> bool:
    return array.shape == weight.shape and np.may_share_memory(array, weight)
