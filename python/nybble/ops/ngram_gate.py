"""The gate through which an n-gram layer's embeddings enter the residual streams."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Traits
from nybble.dispatch.options import checked, eps_bits, float_from, given
from nybble.frameworks import Array
from nybble.frameworks.numpy import dtype_name
from nybble.reference.hyper import inject
from nybble.reference.ngram import gated_values
from nybble.reference.rounding import rounded


def ngram_gate(
    residual: Array,
    key: Array,
    value: Array,
    weights: Sequence[Array],
    *,
    y: Array | None = None,
    logits: Array | None = None,
    eps: float = 1e-6,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array]:
    """Add ``value`` to each residual stream, as far as the stream agrees with its key. Returns ``(normed, residual)``.

    With ``norm(x, w) = rms(x) * (1 + w)``, a stream's score is ``s = norm(key, weights[0]) . norm(residual,
    weights[1]) / sqrt(D)``. It gains ``v = sigmoid(sign(s) * sqrt(max(|s|, 1e-6))) * value``, and ``normed`` is
    ``norm(v, weights[2])``. Both results are new arrays like ``residual``.

    Args:
        residual: ``[M, n, D]`` in bfloat16 or float16, or on the CPU also float32. The others are of any float type.
        key, value: ``[M, n, D]`` and ``[M, D]``.
        weights: A list of three arrays ``[n * D]``.
        y, logits: As for `hyper_mix`: the previous block's result, which the streams take in first.
        eps: Of the three norms.
        out, stream: As for `linear`. ``out`` receives ``normed``.
    """
    arrays, integers = gate_arguments(residual, key, value, weights, y=y, logits=logits, eps=eps)
    normed, residual = call("ngram_gate", arrays, integers, out=out, stream=stream)
    return normed, residual


def gate_arguments(
    residual: Array,
    key: Array,
    value: Array,
    weights: object,
    *,
    y: Array = None,
    logits: Array = None,
    eps: object = 1e-6,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    op = "ngram_gate"
    if not isinstance(weights, (list, tuple)) or len(weights) != 3:
        raise TypeError(f"{op}: weights must be a list of three arrays: for the keys, the streams and the result")
    arrays = checked(op, residual=residual, key=key, value=value, **{f"weights[{i}]": weights[i] for i in range(3)})
    if (y is None) != (logits is None):
        raise ValueError(f"{op}: {'y' if y is None else 'logits'} is None, but y and logits must be given together")
    return arrays + given(op, y=y, logits=logits), (eps_bits(op, eps), 0 if y is None else 1)


def _ngram_gate(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    residual, key, value, *rest = (array.astype(np.float32, copy=False) for array in arrays)
    if integers[1]:
        residual = rounded(inject(residual, *rest[3:]), dtype_name(arrays[0]))
    gated, normed = gated_values(residual, key, value, rest[:3], float_from(integers[0]))
    return normed, residual + gated


TRAITS["ngram_gate"] = Traits(sizes=lambda shapes, _: [(shapes[0], None)] * 2, reference=_ngram_gate)
