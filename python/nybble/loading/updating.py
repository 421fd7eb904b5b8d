"""New values for the tensors of a loaded model, from a mapping that may name and divide them in another way."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nybble import frameworks
from nybble.layers import Architecture, Kda, Linear, Tensor, find
from nybble.layers.ngram import NgramEmbedding
from nybble.loading.pieces import Form
from nybble.loading.values import Value, check_mtp, check_names, gathered, with_stored_head
from nybble.models import describe
from nybble.weights import Weight


class NewValues:
    """Called with a tensor of `architecture`, it gives the value for it. All are checked when this is made."""

    def __init__(
        self,
        architecture: Architecture,
        config: Mapping[str, Any],
        forms: Mapping[Tensor, Form],
        arrays: Mapping[str, Value],
        gpu: int | None,
    ) -> None:
        if find(NgramEmbedding, architecture):
            raise ValueError("a model with an n-gram table cannot be updated, since that stays in its files; load anew")
        theirs = with_stored_head(describe(config, arrays), arrays)
        if architecture.head == architecture.embedding and theirs.head != theirs.embedding:
            raise ValueError(
                f"tensor {theirs.head.name} differs from the embedding, but the model's head is tied to it"
            )
        check_names(theirs, arrays)
        self._arrays, self._gpu = arrays, gpu
        self._sources = _correspondence(architecture, theirs)
        if architecture.mtp and theirs.mtp:
            check_mtp(theirs, arrays, gpu)
            self._sources |= _correspondence(architecture.mtp, theirs.mtp)
        self.tensors = list(self._sources)  # without those of an MTP head that stays as it is
        for tensor, form in forms.items():
            if tensor in self._sources and (new := Form.of(self(tensor))) != form:
                raise ValueError(
                    f"tensor {tensor.name} is {new.name}, but the model was loaded from {form.beside(new)}"
                )

    def __call__(self, tensor: Tensor) -> Value:
        sources, first_row = self._sources[tensor]
        values = [gathered(source, self._arrays, self._gpu) for source in sources]
        if sources[0].shape == tensor.shape:
            return values[0]
        if any(isinstance(value, Weight) for value in values):
            raise ValueError(f"tensor {sources[0].name} is a Weight, so it must be divided as {tensor.name} was")
        axis = _row_axis(tensor)
        joined = np.concatenate([frameworks.to_numpy(value) for value in values], axis)
        return np.split(joined, [first_row, first_row + tensor.shape[axis]], axis)[1]


def _row_axis(tensor: Tensor) -> int:
    return 0 if tensor.name.endswith("conv1d.weight") else -2


def _correspondence(ours: object, theirs: object) -> dict[Tensor, tuple[tuple[Tensor, ...], int]]:
    """For each of our tensors, those of theirs that hold it, and its first row in them.

    Both come from one config. They differ only in names, and in whether the experts' gate and up, or KDA's
    convolutions, are joined.
    """
    sources: dict[Tensor, tuple[tuple[Tensor, ...], int]] = {}
    for own, other in zip(find(Linear, ours), find(Linear, theirs), strict=True):
        if len(own.parts) != len(other.parts) and "interleaved" in (own.order, other.order):
            raise ValueError(f"tensor {other.parts[0].name} must be divided as {own.parts[0].name} was")
    for parts, others in zip(_groups(ours), _groups(theirs), strict=True):
        for i, part in enumerate(parts):
            is_alike = len(parts) == len(others)
            sources[part] = ((others[i],), 0) if is_alike else (others, i * part.shape[_row_axis(part)])
    pairs = zip(_ungrouped(ours), _ungrouped(theirs), strict=True)
    return sources | {own: ((other,), 0) for own, other in pairs}


def _groups(node: object) -> list[tuple[Tensor, ...]]:
    return [linear.parts for linear in find(Linear, node)] + [kda.convs for kda in find(Kda, node)]


def _ungrouped(node: object) -> list[Tensor]:
    inside = {part for group in _groups(node) for part in group}
    return [tensor for tensor in dict.fromkeys(find(Tensor, node)) if tensor not in inside]
