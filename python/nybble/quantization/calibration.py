"""Quantizing a model layer by layer, on the activations of a sample of text.

Two residual streams go through the model: the original's, and that of the model as quantized so far. A layer runs on
the first, and its ops are recorded. They then run again on the second, and each matrix is rounded just before its turn,
when both of its inputs are known. So a layer takes two passes, however many matrices it has.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from nybble.dispatch.adapters.numpy import replay
from nybble.layers import Layer, Linear, Tensor, find
from nybble.quantization.gptq import Moments, round_in_place
from nybble.quantization.grids import Grid, Packed
from nybble.quantization.layerwise import Layerwise, Sequences, rows_of
from nybble.quantization.recording import Op, record
from nybble.reference.types import Floats

Sample = Sequence[Sequence[int]]
Results = dict[Tensor, Packed]

_CHUNK_TOKENS = 1024  # whole sequences run together up to so many, which keeps activations in the cache


class OverflowingError(ValueError):
    """The model's activations are not finite, and would not be in another run."""


class State(NamedTuple):
    """The two streams, ``[tokens, hidden]``, after some layers."""

    layers: int
    original: Floats
    quantized: Floats


class Calibration:
    def __init__(self, model: Layerwise, grids: Mapping[Tensor, Grid], sample: Sample) -> None:
        """`grids` has the tensors that are to be quantized. The parts of one `Linear` have the same grid."""
        self._model, self._grids, self._sample = model, grids, sample
        trigrams = {tuple(ids[max(end - 3, 0) : end]) for ids in sample for end in range(1, len(ids) + 1)}
        self._variety = len(trigrams) / sum(map(len, sample))  # text that repeats itself tells no more than once

    def run(self, state: State | None = None) -> Iterator[tuple[Results, State]]:
        """A step for each layer that `state` has not been through. The head counts as one more."""
        architecture = self._model.architecture
        if state is None:
            stream = self._model.embed(chain(*self._sample))
            state = State(0, stream, stream.copy())
        for layer in architecture.layers[state.layers :]:
            with self._model.loaded(layer), np.errstate(all="ignore"):
                results = self._layer(layer, state)
            state = state._replace(layers=state.layers + 1)
            yield results, state
        if state.layers == len(architecture.layers) and architecture.head in self._grids:
            head = architecture.lm_head
            with self._model.loaded(head), np.errstate(all="ignore"):
                original, quantized = map(self._model.head_input, (state.original, state.quantized))
                # A tied head is also the embedding, which must not move to make up for the layers' errors.
                moments = Moments.of(quantized if head is architecture.embed_tokens else original, quantized)
                results = self._round(head, [moments])
            yield results, state._replace(layers=state.layers + 1)

    def _layer(self, layer: Layer, state: State) -> Results:
        """Moves the state's streams past the layer."""
        linears, recordings, start = list(dict.fromkeys(find(Linear, layer))), [], 0
        for chunk in _chunks(self._sample):
            lengths = list(map(len, chunk))
            rows, start = slice(start, start + sum(lengths)), start + sum(lengths)
            sequences, stream = Sequences([layer], lengths), state.quantized[rows]
            entering, stream[:] = stream.copy(), state.original[rows]
            recordings.append(record(partial(self._model.run, layer, stream, sequences.append(chunk)), linears))
            state.original[rows], stream[:] = stream, entering
            for cache in sequences.caches.values():
                cache.fill(0)

        results = Results()
        for ops in zip(*recordings, strict=True):  # one op of the layer, in every chunk
            used = ops[0].linears
            if any(part in self._grids for linear in used for part in linear.parts):
                results |= self._round_experts(ops) if used[1:] else self._round(used[0], [Moments.of(*_inputs(ops))])
            replay([op.call for op in ops])
        return results

    def _round_experts(self, ops: Sequence[Op]) -> Results:
        """An expert sees the tokens that the quantized model sends it, each as strongly as it counts in the sum."""
        (gate_up, down), (original, quantized) = ops[0].linears, _inputs(ops)
        ids, shares = (np.concatenate([op.arrays[i] for op in ops]) for i in (1, 2))
        before = [op.hidden(op.first_input) for op in ops if op.first_input is not None]

        def weighted(expert: int, *inputs: Floats) -> Moments:
            weights = shares[ids == expert][:, None] / np.sqrt(np.square(shares).mean())
            moments = Moments.of(*(x * weights for x in inputs))
            squares = np.square(weights, dtype=np.float64)
            moments.tokens = (
                squares.sum() ** 2 / np.square(squares).sum() if squares.any() else 0
            )  # the effective count
            return moments

        everyone, experts = Moments.of(original, quantized), range(len(down.weight))

        def first(expert: int) -> Moments:
            """All tokens together count as many as the matrix has columns, which steadies an expert with few."""
            tokens, _ = np.nonzero(ids == expert)
            own, share = weighted(expert, original[tokens], quantized[tokens]), min(original.shape[1] / len(ids), 1)
            own.gram += share * everyone.gram
            own.drift += share * everyone.drift
            own.tokens += share * everyone.tokens
            return own

        results = self._round(gate_up, map(first, experts))
        after = [op.hidden(op.arrays[0]) for op in ops]
        none = np.empty((0, down.weight.shape[-1]), np.float32)

        def second(expert: int) -> Moments:
            return weighted(expert, *(np.concatenate([h.get(expert, none) for h in side]) for side in (before, after)))

        return results | self._round(down, map(second, experts))

    def _round(self, linear: Linear, moments: Iterable[Moments]) -> Results:
        """Rounds the chosen parts in place, as one matrix, so that they share NVFP4's global scale.

        `moments` has one item, or one for each expert.
        """
        places = {part: rows for part, rows in rows_of(linear).items() if part in self._grids}
        if not places:
            return {}
        first, rows = next(iter(places)), np.r_[tuple(places.values())]
        chosen = slice(None) if len(rows) == linear.weight.shape[-2] else rows  # a view, where that can be
        is_stack, each = linear.weight.ndim == 3, []
        for matrix, own in zip(linear.weight if is_stack else [linear.weight], moments, strict=True):
            if not (np.isfinite(own.gram).all() and np.isfinite(own.drift).all()):
                raise OverflowingError(f"the inputs of {first.name} overflow float32; try --calibration none")
            own.tokens *= self._variety
            values = matrix[chosen]
            each.append(round_in_place(values, self._grids[first], own))
            matrix[chosen] = values
        whole = [np.stack(arrays) if is_stack else arrays[0] for arrays in zip(*each, strict=True)]
        ends = list(accumulate(part.shape[-2] for part in places))[:-1]
        pieces = zip(*(np.split(array, ends, axis=int(is_stack)) for array in whole), strict=True)
        return {part: Packed(*arrays) for part, arrays in zip(places, pieces, strict=True)}


def _inputs(ops: Sequence[Op]) -> tuple[Floats, Floats]:
    """In the original model and in the quantized one."""
    originals = [op.first_input for op in ops if op.first_input is not None]
    return np.concatenate(originals), np.concatenate([op.arrays[0] for op in ops])


def _chunks(sample: Sample) -> list[Sample]:
    step = max(_CHUNK_TOKENS // max(map(len, sample)), 1)
    return [sample[start : start + step] for start in range(0, len(sample), step)]
