"""`nybble.ngram_ids`."""

from collections.abc import Sequence

from nybble import frameworks
from nybble._checks import integer, show
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import checked, given
from nybble.frameworks import Array

Integers = Sequence[int] | Array


def ngram_ids(
    tokens: Array,
    *,
    multipliers: Integers,
    sizes: Integers,
    eos: int,
    offsets: Array | None = None,
    history: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The rows of an `NgramTable` that hold each token's n-grams: int32 ``[T, heads]``.

    An n-gram's hash is the xor of ``tokens[t - i] * multipliers[i]`` for i below n, in wrapping int64. Tokens before an
    earlier ``eos`` count as ``eos``, and negative ones as 0. Head h reads row ``sum(sizes[:h]) + hash % sizes[h]``.

    Args:
        tokens: int32 or int64 ``[T]``, on the host like the other arrays.
        multipliers: One for each token of the longest n-gram.
        sizes: The rows of each head. The heads are shared evenly among the lengths from 2 up.
        eos: The token that ends a text.
        offsets: ``[S + 1]``, from 0. Sequence s has the tokens from ``offsets[s]`` up to ``offsets[s + 1]``. Tokens
            after the last get row 0. By default there is one sequence.
        history: ``[S, len(multipliers) - 1]``: the tokens before each sequence, oldest first. By default ``eos``.
    """
    return call("ngram_ids", *arguments(tokens, multipliers, sizes, eos, offsets, history), out=out)[0]


def arguments(
    tokens: Array, multipliers: Integers, sizes: Integers, eos: int, offsets: Array | None, history: Array | None
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    arrays = checked("ngram_ids", tokens=tokens) + given("ngram_ids", offsets=offsets, history=history)
    multipliers, sizes, eos = hash_of("ngram_ids", multipliers, sizes, eos)
    return arrays, (len(multipliers), *multipliers, len(sizes), *sizes, eos, 0 if offsets is None else 1)


def hash_of(op: str, multipliers: Integers, sizes: Integers, eos: int) -> tuple[list[int], list[int], int]:
    return (
        _integers(f"{op}: multipliers", multipliers, -(2**63), 2**63 - 1),
        _integers(f"{op}: sizes", sizes, 1, 2**31),
        integer(f"{op}: eos", eos, 0, 2**31 - 1),
    )


def _integers(name: str, values: Integers, low: int, high: int) -> list[int]:
    if not isinstance(values, (list, tuple, range)):
        if not frameworks.is_array(values) or len(frameworks.shape(values)) != 1:
            raise TypeError(f"{name} is {show(values)}, but must be a list or a vector of integers")
        values = frameworks.to_numpy(values).tolist()
    return [integer(f"{name}[{i}]", value, low, high) for i, value in enumerate(values)]


def _sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [((*shapes[0][:1], integers[integers[0] + 1]), "int32")]


TRAITS["ngram_ids"] = Traits(sizes=_sizes)
