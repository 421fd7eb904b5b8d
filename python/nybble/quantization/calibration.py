"""Quantizing a model layer by layer, on the activations of a sample of text.

The text goes through both the original and the model as quantized so far. A layer runs on the activations of the
first, and its ops are recorded. They then run again on those of the second, and each matrix is rounded just before
its turn, when both of its inputs are known. So a layer takes two passes, however many matrices it has.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from nybble.layers import Experts, Layer, Linear, Tensor, find
from nybble.ops.calibration import expert_glu
from nybble.quantization.gptq import Moments, UnfitInputsError, round_in_place
from nybble.quantization.grids import Grid, Packed
from nybble.quantization.layerwise import Carry, Layerwise, Op, copied, rows_of
from nybble.quantization.matrices import Matrix, apply
from nybble.quantization.sequences import Chunk, Sample, with_caches

Results = dict[Tensor, Packed]


class State(NamedTuple):
    """What has left some layers, for each chunk of the sample."""

    layers: int
    original: list[Carry]
    quantized: list[Carry]

    def map(self, function: Callable[[Matrix], Matrix]) -> "State":
        sides = (
            [{name: function(x) for name, x in carry.items()} for carry in side]
            for side in (self.original, self.quantized)
        )
        return State(self.layers, *sides)


class Calibration:
    def __init__(self, model: Layerwise, grids: Mapping[Tensor, Grid], sample: Sample) -> None:
        """`grids` has the tensors that are to be quantized. The parts of one `Linear` have the same grid."""
        self._model, self._grids, self._sample = model, grids, sample
        trigrams = {tuple(ids[max(end - 3, 0) : end]) for ids in sample for end in range(1, len(ids) + 1)}
        self._variety = len(trigrams) / sum(map(len, sample))  # text that repeats itself tells no more than once

    def run(self, saved: State | None = None) -> Iterator[tuple[Results, State]]:
        """A step for each layer that a state on the host has not been through. The head counts as one more."""
        model, architecture = self._model, self._model.architecture
        chunks = [Chunk(model, sample) for sample in _chunks(self._sample, model.chunk_tokens)]
        state = saved.map(model.put) if saved else State(0, *([chunk.entering() for chunk in chunks] for _ in range(2)))
        for layer in architecture.layers[state.layers :]:
            with model.loaded(layer), np.errstate(all="ignore"):
                results = self._layer(layer, chunks, state)
            state = state._replace(layers=state.layers + 1)
            yield results, state
        if state.layers == len(architecture.layers) and architecture.head in self._grids:
            model.trim()
            head = architecture.lm_head
            with model.loaded(head), model.editing(head) as matrices, np.errstate(all="ignore"):
                original, quantized = (
                    np.concatenate(
                        [model.head_input(carry, chunk.batch) for carry, chunk in zip(side, chunks, strict=True)]
                    )
                    for side in (state.original, state.quantized)
                )
                # A tied head is also the embedding, which must not move to make up for the layers' errors.
                moments = Moments.of(quantized if head is architecture.embed_tokens else original, quantized)
                results = self._round(head, matrices, [moments])
            yield results, state._replace(layers=state.layers + 1)

    def _layer(self, layer: Layer, chunks: list[Chunk], state: State) -> Results:
        """Moves the state's carries past the layer."""
        linears, recordings = [linear for linear in find(Linear, layer) if self._grids.keys() & linear.parts], []
        mixtures = {linear: mlp for mlp in find(Experts, layer) for linear in (mlp.in_proj, mlp.out_proj)}
        for i, chunk in enumerate(chunks):
            entering, caches = state.original[i], chunk.caches_of(layer)
            leaving, recorded = self._model.record(layer, entering, with_caches(chunk.batch, caches), linears)
            state.original[i] = copied(leaving)
            for name, array in entering.items():
                array[:] = state.quantized[i][name]
            for cache in caches.values():
                cache.fill(0)
            state.quantized[i] = leaving  # once the ops have run again
            recordings.append(recorded)

        results = Results()
        for ops in zip(*recordings, strict=True):  # one op of the layer, in every chunk
            if linear := ops[0].linear:
                mlp = mixtures.get(linear)
                results |= self._round_experts(mlp, ops) if mlp else self._round_dense(linear, ops)
            for op in ops:
                op.repeat()
        state.quantized[:] = map(copied, state.quantized)  # out of the recordings' memory
        return results

    def _round_dense(self, linear: Linear, ops: Sequence[Op]) -> Results:
        with self._model.editing(linear) as matrices:
            return self._round(linear, matrices, [Moments.of(*_inputs(ops))])

    def _round_experts(self, mlp: Experts, ops: Sequence[Op]) -> Results:
        """An expert sees the tokens that the quantized model sends it, each as strongly as it counts in the sum."""
        original, quantized = _inputs(ops)
        ids, shares = (np.concatenate([np.asarray(op.inputs[i]) for op in ops]) for i in (1, 2))
        everyone, usual = Moments.of(original, quantized), np.sqrt(np.square(shares).mean())
        experts = range(mlp.down.shape[0])
        tokens = [np.nonzero(ids == expert)[0] for expert in experts]

        def weighted(expert: int, *inputs: Matrix) -> Moments:
            weights = shares[ids == expert][:, None] / usual
            moments, squares = Moments.of(*(x * weights for x in inputs)), np.square(weights, dtype=np.float64)
            moments.tokens = squares.sum() ** 2 / np.square(squares).sum() if squares.any() else 0  # in effect
            return moments

        def steadied(expert: int) -> Moments:
            """All tokens together count as many as the matrix has columns, which steadies an expert with few."""
            own = weighted(expert, original[tokens[expert]], quantized[tokens[expert]])
            share = min(original.shape[1] / len(ids), 1)
            own.gram += share * everyone.gram
            own.drift += share * everyone.drift
            own.tokens += share * everyone.tokens
            return own

        with self._model.editing(mlp.in_proj) as gate_up, self._model.editing(mlp.out_proj) as down:
            before = [_hidden(mlp, i, gate_up[i], original[tokens[i]]) for i in experts]
            results = self._round(mlp.in_proj, gate_up, map(steadied, experts))
            moments = (weighted(i, before[i], _hidden(mlp, i, gate_up[i], quantized[tokens[i]])) for i in experts)
            return results | self._round(mlp.out_proj, down, moments)

    def _round(self, linear: Linear, matrices: list[Matrix], moments: Iterable[Moments]) -> Results:
        """Rounds the chosen parts in place, as one matrix, so that they share NVFP4's global scale.

        There is one matrix with its moments, or one for each expert.
        """
        places = {part: rows for part, rows in rows_of(linear, matrices[0]).items() if part in self._grids}
        if not places:
            return {}
        first, each = next(iter(places)), []
        ends = list(accumulate((part.shape[-2] for part in places), initial=0))
        for matrix, own in zip(matrices, moments, strict=True):
            own.tokens *= self._variety
            values = matrix if ends[-1] == len(matrix) else matrix[np.r_[tuple(places.values())]]
            try:
                each.append(round_in_place(values, self._grids[first], own))
            except UnfitInputsError as error:
                raise UnfitInputsError(f"tensor {first.name}: {error}; try --calibration none") from None
            for rows, (start, end) in zip(places.values(), pairwise(ends), strict=True) if values is not matrix else ():
                matrix[rows] = values[start:end]
        is_stack = len(first.shape) == 3
        whole = [np.stack(arrays) if is_stack else arrays[0] for arrays in zip(*each, strict=True)]
        pieces = zip(*(np.split(array, ends[1:-1], axis=int(is_stack)) for array in whole), strict=True)
        return {part: Packed(*arrays) for part, arrays in zip(places, pieces, strict=True)}


def _inputs(ops: Sequence[Op]) -> tuple[Matrix, Matrix]:
    """In the original model and in the quantized one."""
    return np.concatenate([op.first_x for op in ops]), np.concatenate([op.inputs[0] for op in ops])


def _hidden(mlp: Experts, expert: int, gate_up: Matrix, x: Matrix) -> Matrix:
    """The input of an expert's second matrix, which `moe` keeps to itself."""
    both, (gate, up) = x @ gate_up.T, mlp.gate_and_up
    biased = [np.full(len(x), expert, np.int32), *mlp.bias_arrays[:2]] if mlp.biases else []
    return apply(expert_glu, both[:, gate], both[:, up], mlp.activation, mlp.limit, *biased)


def _chunks(sample: Sample, most_tokens: int) -> list[Sample]:
    chunks, room = list[list[Sequence[int]]](), 0
    for ids in sample:
        if len(ids) > room:
            chunks.append([])
            room = most_tokens
        chunks[-1].append(ids)
        room -= len(ids)
    return list(chunks)
