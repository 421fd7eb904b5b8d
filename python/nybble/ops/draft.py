"""A small vocabulary for a draft model's head, which learns the tokens that it lacks."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import frameworks
from nybble._checks import integer, show
from nybble.dispatch import adapter_of, call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import checked, given
from nybble.frameworks import Array
from nybble.ops.sampling import head_rows, head_topk, indexed_logits, shard_start
from nybble.reference import draft as reference
from nybble.reference.ranking import rows_of
from nybble.weights import Weight
from nybble.weights.arguments import on_host

_LONGEST_TAIL = 1024


class DraftVocabulary:
    """Some rows of a head: a fixed base, and a tail of the tokens outside it that were seen last.

    It lives in the framework and on the device of the head, and is a pytree to JAX and torch.

    Args:
        head: A ``[V, K]`` weight of any format. The base's rows are copied exactly, and the tail's are read in place.
        base_ids: Distinct token ids in any order, as a list or an int32 or int64 array.
        tail_size: How many recent tokens to keep, from 1 to 1024.
        first_id: The id of the head's first row, if it is a shard. All ids are those of the whole vocabulary.

    Attributes:
        tail: int32 ``[tail_size]``: the recent tokens, oldest first, and then -1.
    """

    __slots__ = ("__weakref__", "_base", "_base_ids", "_first_id", "_head", "_mask", "tail")

    def __init__(
        self, head: Weight, base_ids: Array | Sequence[int], *, tail_size: int = 512, first_id: int = 0
    ) -> None:
        rows = head_rows("DraftVocabulary: head", head)
        self._first_id = shard_start("DraftVocabulary", first_id, rows)
        empty = np.full(integer("DraftVocabulary: tail_size", tail_size, 1, _LONGEST_TAIL), -1, np.int32)
        ids = _sorted_ids(base_ids, self._first_id, rows)
        mask = np.zeros(rows, np.uint8)
        mask[ids - self._first_id] = 1
        self._head, self._base = head, head._take(0, ids - self._first_id)
        self._base_ids, self._mask, self.tail = (frameworks.like(a, head._arrays[0]) for a in (ids, mask, empty))

    @property
    def _meta(self) -> int:
        return self._first_id

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return self._head, self._base, self._base_ids, self._mask, self.tail

    @classmethod
    def _assemble(cls, meta: int, arrays: Iterable[Any]) -> "DraftVocabulary":
        self = object.__new__(cls)
        self._first_id = meta
        self._head, self._base, self._base_ids, self._mask, self.tail = arrays
        return self

    def update(self, observed: Array, candidates: Array | None = None) -> "DraftVocabulary":
        """Visit the observed ids and then the candidates, and return the vocabulary: itself, or in JAX a new one.

        A visit moves an id to the end of the tail, which drops its oldest when it is full. Ids in the base or outside
        the head, such as -1, are skipped.

        Args:
            observed, candidates: Vectors of int32 or int64.
        """
        op = "DraftVocabulary.update"
        arrays = [self._mask, *checked(op, observed=observed), *given(op, candidates=candidates)]
        # On the host, NumPy holds the vocabulary of a caller whose framework is unknown.
        is_foreign = isinstance(self._mask, np.ndarray) and frameworks.kind(observed) == "dlpack"
        adapter = adapter_of(observed if is_foreign else self._mask, op)
        _, tail = adapter.update("draft_update", arrays + checked(op, tail=self.tail), (self._first_id,), None, None)
        return self if tail is self.tail else self._assemble(self._first_id, (*self._arrays[:-1], tail))

    def topk(self, x: Array, k: int) -> tuple[Array, Array, Array]:
        """As `head_topk` over the base and the tail. It returns ``(values, ids, noise_index)``, ready for `sample`.

        ``noise_index`` is int32 ``[M, k]``: a token's place in the sorted base followed by the tail, or -1 for none.
        """
        of_base = head_topk(x, self._base, k)
        of_tail = indexed_logits(x, self._head, self.tail, first_id=self._first_id)
        values, ids, noise_index = call("draft_merge", [*of_base, self._base_ids, of_tail, self.tail], ())
        return values, ids, noise_index

    def __repr__(self) -> str:
        return f"DraftVocabulary(head={self._head}, base={self._base.shape[0]}, first_id={self._first_id})"


def _sorted_ids(base_ids: Array | Sequence[int], first_id: int, rows: int) -> NDArray[np.int32]:
    name, last_id = "DraftVocabulary: base_ids", first_id + rows - 1
    if isinstance(base_ids, (list, tuple, range)):
        ids = np.array([integer(f"{name}[{i}]", token, first_id, last_id) for i, token in enumerate(base_ids)], int)
    else:
        ids = on_host(name, base_ids, ("int32", "int64"))
    if ids.ndim != 1 or not ids.size:
        raise ValueError(f"{name} has shape {ids.shape}, but must be a vector of at least one id")
    ids = np.sort(ids)
    if (outside := ids[rows_of(ids, first_id, rows) < 0]).size:
        raise ValueError(f"{name} holds {outside[0]}, but the head has the ids from {first_id} to {last_id}")
    if (repeated := ids[1:][ids[1:] == ids[:-1]]).size:
        raise ValueError(f"{name} repeats {show(np.unique(repeated).tolist())}, but must hold each id once")
    return ids.astype(np.int32)


def _update(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    mask, *visits, tail = arrays
    tail = reference.update(tail, np.concatenate(visits), mask, integers[0])
    return rows_of(tail, integers[0], len(mask)), tail


def _merge(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    values, indices, base_ids, tail_logits, tail = arrays
    return reference.merge(values.astype(np.float32), indices, base_ids, tail_logits.astype(np.float32), tail)


def _merge_sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    return [(shapes[0], dtype) for dtype in ("float32", "int32", "int32")]


TRAITS["draft_update"] = Traits(like=-1, reference=_update)
TRAITS["draft_merge"] = Traits(sizes=_merge_sizes, reference=_merge)
frameworks.register_pytree(DraftVocabulary)
