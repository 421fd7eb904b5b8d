"""New values for the tensors of a loaded model, from a mapping that may name and divide them in another way."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nybble import frameworks
from nybble.layers import Architecture, Linear, Tensor, find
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
        joined = np.concatenate([frameworks.to_numpy(value) for value in values], axis=-2)
        return joined[..., first_row : first_row + tensor.shape[-2], :]


def _correspondence(ours: object, theirs: object) -> dict[Tensor, tuple[tuple[Tensor, ...], int]]:
    """For each of our tensors, those of theirs that hold it, and its first row in them.

    Both come from one config. They differ only in names, and in whether the experts' gate and up are one tensor or two.
    """
    sources: dict[Tensor, tuple[tuple[Tensor, ...], int]] = {}
    for own, other in zip(find(Linear, ours), find(Linear, theirs), strict=True):
        is_alike = len(own.parts) == len(other.parts)
        if not is_alike and "interleaved" in (own.order, other.order):
            raise ValueError(f"tensor {other.parts[0].name} must be divided as {own.parts[0].name} was")
        for i, part in enumerate(own.parts):
            sources[part] = ((other.parts[i],), 0) if is_alike else (other.parts, i * part.shape[-2])
    pairs = zip(_outside_linears(ours), _outside_linears(theirs), strict=True)
    return sources | {own: ((other,), 0) for own, other in pairs}


def _outside_linears(node: object) -> list[Tensor]:
    inside = {part for linear in find(Linear, node) for part in linear.parts}
    return [tensor for tensor in dict.fromkeys(find(Tensor, node)) if tensor not in inside]
