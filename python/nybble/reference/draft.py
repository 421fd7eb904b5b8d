"""A draft vocabulary's tail of recent tokens, and its ranking together with the base."""

import numpy as np
from numpy.typing import NDArray

from nybble.reference.ranking import Ids, rows_of, take, topk
from nybble.reference.types import Floats


def update(tail: Ids, visits: Ids, in_base: NDArray[np.uint8], first_id: int) -> Ids:
    """The new tail: the ids that were visited last, in the order of their last visits, and then -1."""
    rows = rows_of(visits, first_id, len(in_base))
    rows = rows[rows >= 0]
    history = np.concatenate([tail[tail >= 0], first_id + rows[in_base[rows] == 0]])
    newest_first = history[::-1]
    ages = np.sort(np.unique(newest_first, return_index=True)[1])[: len(tail)]
    return np.pad(newest_first[ages[::-1]], (0, len(tail) - len(ages)), constant_values=-1)


def merge(values: Floats, indices: Ids, base_ids: Ids, tail_logits: Floats, tail: Ids) -> tuple[Floats, Ids, Ids]:
    """The best of the base's best and the tail: values, ids, and places in the base followed by the tail."""

    def pooled(of_base: Ids, of_tail: Ids) -> Ids:
        return np.hstack([of_base, np.broadcast_to(of_tail, tail_logits.shape)])

    ids = pooled(take(base_ids, indices, -1), tail)
    best, best_ids, columns = topk(np.hstack([values, tail_logits]), ids, values.shape[1])
    return best, best_ids, take(pooled(indices, len(base_ids) + np.arange(len(tail))), columns, -1)
