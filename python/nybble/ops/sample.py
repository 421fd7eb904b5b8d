"""From logits to a token."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer, number, show
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import checked, float_bits, float_from, given
from nybble.frameworks import Array, is_array
from nybble.ops.sampling import MOST_RANKED
from nybble.reference import ranking
from nybble.reference import sampling as reference
from nybble.reference.types import Floats

_OP = "sample"
_LARGEST = 1e6  # of a temperature or a penalty
_PER_ROW = -1  # in place of a float's bits


def sample(
    logits: Array,
    *,
    top_k: Array | int | None = None,
    top_p: Array | float = 1.0,
    min_p: Array | float = 0.0,
    temperature: Array | float = 1.0,
    seed: Array | int | None = None,
    positions: Array | None = None,
    history: Array | None = None,
    prompt_lengths: Array | None = None,
    repetition_penalty: Array | float = 1.0,
    presence_penalty: Array | float = 0.0,
    frequency_penalty: Array | float = 0.0,
    bias: Array | None = None,
    mask: Array | None = None,
    logprobs: int | None = None,
    ids: Array | None = None,
    noise: Array | None = None,
    noise_index: Array | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, ...]:
    """Draw a token for each row, and return ``(tokens, ids, probabilities)``.

    ``tokens`` is int32 ``[M]``, and -1 where none can be drawn. With a number for ``top_k``, the draw is from a
    shortlist: ``ids`` and the float32 ``probabilities`` are ``[M, top_k]``, the candidates as `topk` ranks them and the
    distribution that the token was drawn from. Otherwise it is from the whole vocabulary, and those two are ``[M, 0]``.

    The draw needs either ``seed`` and ``positions``, or ``noise``. Each float option is a number or floats ``[M]``.

    Args:
        logits: ``[M, V]`` in bfloat16, float16 or float32. Minus infinity masks a token. A row with NaN or plus
            infinity gets the token -1.
        top_k: From 1 to 512. Or integers ``[M]`` of any size, of which 0 keeps all; equal logits then stay together.
        top_p: Above 0 and at most 1. A token stays if it is the first, or if those before it have less mass than this.
        min_p: From 0 to 1. A token stays if it is at least this likely, relative to the likeliest.
        temperature: Divides the logits: up to 1e6. Unless it is above 0, the likeliest token wins.
        seed: From 0 to ``2**64 - 1``, or integers ``[M]``. The noise is that of `Context.decode`, a hash of seed,
            position and id.
        positions: int32 or int64 ``[M]``: how many tokens come before the one that is drawn.
        history: int32 or int64 ``[M, L]``, the tokens that the penalties count. Ids out of range are padding.
        prompt_lengths: ``[M]``. So many first tokens of ``history`` count only for the repetition penalty.
        repetition_penalty: Divides the positive logits of tokens that have occurred, and multiplies the negative ones.
        presence_penalty, frequency_penalty: Subtracted from their logits once, and once for each occurrence.
        bias: Floats ``[M, V]`` or ``[V]``, added to the logits before the penalties.
        mask: int32 ``[M, ceil(V / 32)]``. Token ``i`` is allowed if bit ``i % 32`` of word ``i // 32`` is set.
        logprobs: From 0 to 512. Adds two results of ``[M, 1 + logprobs]``: the ids of the drawn token and of the
            likeliest ones, and their log-softmax of ``logits`` as they came.
        ids: As for `topk`, with a shortlist only.
        noise: Exp(1) floats, ``[M, n]`` or ``[n]``, with a shortlist only. The winner has the largest probability over
            its noise.
        noise_index: int32 or int64 ``[M, V]``: the column of ``noise`` for each logit, by default its own. One that is
            out of range scores 0.
        out, stream: As for `linear`. ``out`` takes the tokens.
    """
    arguments = sample_arguments(
        logits,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        temperature=temperature,
        seed=seed,
        positions=positions,
        history=history,
        prompt_lengths=prompt_lengths,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        bias=bias,
        mask=mask,
        logprobs=logprobs,
        ids=ids,
        noise=noise,
        noise_index=noise_index,
    )
    return call(_OP if logprobs is None else "sample_logprobs", *arguments, out=out, stream=stream)


def sample_arguments(
    logits: Array,
    *,
    top_k: Any = None,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    temperature: Any = 1.0,
    seed: Any = None,
    positions: Array | None = None,
    history: Array | None = None,
    prompt_lengths: Array | None = None,
    repetition_penalty: Any = 1.0,
    presence_penalty: Any = 0.0,
    frequency_penalty: Any = 0.0,
    bias: Array | None = None,
    mask: Array | None = None,
    logprobs: object = None,
    ids: Array | None = None,
    noise: Array | None = None,
    noise_index: Array | None = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op, in the order in which cpp/ops/sampling.cpp reads them."""
    _check_randomness(seed, positions, noise, noise_index)
    shortlist = 0 if top_k is None or is_array(top_k) else integer(f"{_OP}: top_k", top_k, 1, MOST_RANKED)
    if not shortlist and (ids is not None or noise is not None):
        raise ValueError(f"{_OP}: got {'noise' if ids is None else 'ids'}, which needs a number for top_k")
    if ids is not None and any(option is not None for option in (history, bias, mask, logprobs)):
        raise ValueError(f"{_OP}: got ids, but history, bias, mask and logprobs need logits whose columns are the ids")
    arrays, integers = checked(_OP, logits=logits), [shortlist]

    def optional(name: str, array: Array | None) -> None:
        if array is not None:
            arrays.extend(checked(_OP, **{name: array}))
        integers.append(0 if array is None else 1)

    def per_row(name: str, value: Any, low: float, high: float, *, above: bool = False) -> None:
        if _is_number(name, value):
            integers.append(float_bits(number(f"{_OP}: {name}", value, low, high, above=above)))
        else:
            arrays.append(value)
            integers.append(_PER_ROW)

    optional("top_k", None if shortlist else top_k)
    optional("ids", ids)
    per_row("top_p", top_p, 0, 1, above=True)
    is_greedy = _is_number("temperature", temperature) and not temperature > 0
    per_row("temperature", 0.0 if is_greedy else temperature, 0, _LARGEST)
    per_row("min_p", min_p, 0, 1)
    optional("noise", noise)
    arrays += given(_OP, positions=positions)
    optional("noise_index", noise_index)
    optional("seed", seed if is_array(seed) else None)
    key = 0 if seed is None or is_array(seed) else integer(f"{_OP}: seed", seed, 0, 2**64 - 1)
    integers += [key % 2**32, key // 2**32]
    for name, array in {"history": history, "prompt_lengths": prompt_lengths, "bias": bias, "mask": mask}.items():
        optional(name, array)
    per_row("repetition_penalty", repetition_penalty, 1 / _LARGEST, _LARGEST)
    per_row("presence_penalty", presence_penalty, -_LARGEST, _LARGEST)
    per_row("frequency_penalty", frequency_penalty, -_LARGEST, _LARGEST)
    if history is None and (prompt_lengths is not None or integers[-3:] != [float_bits(1.0), 0, 0]):
        raise ValueError(f"{_OP}: got a penalty or prompt_lengths, but no history of the tokens to count")
    return arrays, (*integers, 0 if logprobs is None else integer(f"{_OP}: logprobs", logprobs, 0, MOST_RANKED))


def _check_randomness(seed: object, positions: object, noise: object, noise_index: object) -> None:
    if (noise is None) == (seed is None):
        came = "neither noise nor seed" if noise is None else "both noise and seed"
        raise ValueError(f"{_OP}: got {came}, but needs exactly one of them")
    if (seed is None) != (positions is None):
        came = "positions without a seed" if seed is None else "a seed without positions"
        raise ValueError(f"{_OP}: got {came}, but they go together")
    if noise is None and noise_index is not None:
        raise ValueError(f"{_OP}: got noise_index with a seed, but it needs noise")


def _is_number(name: str, value: object) -> bool:
    if isinstance(value, (float, Real)) and not isinstance(value, bool):
        return True
    if not is_array(value):
        raise TypeError(f"{_OP}: {name} is {show(value)}, but must be a number or an array of floats")
    return False


class _Reader:
    """Takes the arguments apart again."""

    def __init__(self, arrays: list[NDArray[Any]], integers: Sequence[int]) -> None:
        self.arrays: Iterator[NDArray[Any]] = iter(arrays[1:])
        self.integers, self._rows = iter(integers), len(arrays[0])

    def optional(self) -> NDArray[Any] | None:
        return next(self.arrays) if next(self.integers) else None

    def per_row(self) -> Floats:
        """``[M, 1]``."""
        if (bits := next(self.integers)) == _PER_ROW:
            return next(self.arrays).astype(np.float32)[:, None]
        return np.full((self._rows, 1), float_from(bits), np.float32)


def _sample(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    logits, read = arrays[0].astype(np.float32), _Reader(arrays, integers)
    shortlist, top_k, ids = next(read.integers), read.optional(), read.optional()
    options = reference.Options(top_p=read.per_row(), temperature=read.per_row(), min_p=read.per_row())
    noise = read.optional()
    positions = next(read.arrays).tolist() if noise is None else []
    noise_index, each_seed, seed = read.optional(), read.optional(), next(read.integers) | next(read.integers) << 32
    seeds = [seed] * len(logits) if each_seed is None else each_seed.tolist()
    history, prompt_lengths, bias, mask = (read.optional() for _ in range(4))
    if bias is not None:
        logits += bias.astype(np.float32)
    if history is not None:
        logits = reference.penalized(logits, history, prompt_lengths, *(read.per_row() for _ in range(3)))
    if mask is not None:
        logits = reference.masked(logits, mask)

    if not shortlist:
        tokens = reference.draw(
            logits, np.zeros(len(logits), int) if top_k is None else top_k, options, seeds, positions
        )
        return tokens, np.empty((len(logits), 0)), np.empty((len(logits), 0))
    ids, columns, probabilities = reference.shortlist(
        logits, np.arange(logits.shape[1]) if ids is None else ids, shortlist, options
    )
    if noise is None:
        noise = reference.seeded_noise(seeds, positions, ids)
    else:
        places = columns if noise_index is None else ranking.take(noise_index, columns, -1)
        noise = ranking.take(noise.astype(np.float32), places, np.inf)
    return reference.race(ids, probabilities, noise), ids, probabilities


def _sample_logprobs(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    drawn = _sample(arrays, integers)
    return *drawn, *reference.logprobs(arrays[0].astype(np.float32), drawn[0], integers[-1])


def _sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    rows = shapes[0][:1]
    return [(rows, "int32"), ((*rows, integers[0]), "int32"), ((*rows, integers[0]), "float32")]


def _sizes_with_logprobs(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return _sizes(shapes, integers) + [((*shapes[0][:1], 1 + integers[-1]), dtype) for dtype in ("int32", "float32")]


TRAITS["sample"] = Traits(sizes=_sizes, reference=_sample)
TRAITS["sample_logprobs"] = Traits(sizes=_sizes_with_logprobs, reference=_sample_logprobs)
