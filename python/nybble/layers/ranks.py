"""How a mixer or an MLP says what each rank of a tensor-parallel model takes of it.

Its class defines ``shard(self, ranks)``, which returns the same layer with only this rank's heads or neurons, or None
if it has too few. That layer gets the whole input, and its outputs on all ranks must add up to the original's. A class
that does not itself define `shard` runs whole on every rank. `sharding` does the rest.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

from nybble.collectives.exchanges import Exchange
from nybble.frameworks import Array
from nybble.layers.batch import Cache
from nybble.layers.parameters import TILE_ROWS, Cut, Tensor

_BLOCK_COLUMNS = 128  # a Weight is padded to blocks of so many, and hardly any group of scales is wider

_Optional = TypeVar("_Optional", Tensor, Tensor | None)


class Partial(NamedTuple):
    """This rank's term of a branch, which `Residual` sums in the kernel that adds and normalizes it."""

    term: Array
    exchange: Exchange


class Share(NamedTuple):
    """A rank's runs of `total` things, such as heads."""

    runs: tuple[range, ...]
    total: int

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    def of(self, tensor: _Optional, axis: int = 0, *, repeats: int = 1) -> _Optional:
        """The axis has as many entries for each thing, and all of that `repeats` times, as a gate and up do."""
        if tensor is None:
            return None
        return cut_sections([tensor], [(self, tensor.shape[axis] // repeats)] * repeats, axis)[0]


def cut_sections(tensors: Sequence[Tensor], sections: Sequence[tuple[Share, int]], axis: int = 0) -> tuple[Tensor, ...]:
    """Tensors that follow each other on an axis, whose sections, such as queries and keys, have these lengths."""
    runs = [
        range(start + run.start * length // share.total, start + run.stop * length // share.total)
        for (share, length), start in zip(sections, accumulate((n for _, n in sections), initial=0), strict=False)
        for run in share.runs
    ]
    cut, first = [], 0
    for tensor in tensors:
        own = (range(max(run.start - first, 0), min(run.stop - first, tensor.shape[axis])) for run in runs)
        cut.append(tensor.cut(axis, tuple(filter(None, own))))
        first += tensor.shape[axis]
    return tuple(cut)


class Ranks:
    """One rank's place among those that share a model. Earlier ranks get the larger shares.

    Attributes:
        caches: What has become of each cache of the layers so far, for a layer that reads another's.
    """

    def __init__(self, exchange: Exchange) -> None:
        self.rank, self.size, self.exchange = exchange.rank, exchange.size, exchange
        self.caches: dict[Cache, Cache] = {}

    def share(self, total: int) -> Share | None:
        """None if some rank would get nothing."""
        return Share((_part(total, self.rank, self.size),), total) if total >= self.size else None

    def neurons(self, width: int) -> Share | None:
        """In whole blocks of the down projection if there are enough: that is uneven, but needs no padding."""
        for unit in (_BLOCK_COLUMNS, TILE_ROWS, 1):
            if (units := -(-width // unit)) >= self.size:
                own = _part(units, self.rank, self.size)
                return Share((range(own.start * unit, min(own.stop * unit, width)),), width)
        return None

    def heads(self, heads: int, kv_heads: int, *, tiled: bool = False) -> tuple[Share, Share] | None:
        """Of both. Where there are fewer KV heads than ranks, several ranks have a copy of one, and divide its group.

        Head ``j`` uses KV head ``j // group``, or ``j % kv_heads`` if `tiled`.
        """
        group = heads // kv_heads
        if group * kv_heads < self.size:
            return None
        if kv_heads >= self.size:
            own, members = _part(kv_heads, self.rank, self.size), range(group)
        else:
            teams = [_part(self.size, i, kv_heads) for i in range(kv_heads)]
            head, team = next((i, team) for i, team in enumerate(teams) if self.rank in team)
            own, members = range(head, head + 1), _part(group, team.index(self.rank), len(team))
        if tiled:
            runs = tuple(range(i * kv_heads + own.start, i * kv_heads + own.stop) for i in members)
        else:
            runs = (range(own[0] * group + members.start, own[-1] * group + members.stop),)
        return Share(runs, heads), Share((own,), kv_heads)

    def once(self, bias: _Optional) -> _Optional:
        """For what is added to a partial sum: zeros on all ranks but the first."""
        if bias is None or not self.rank:
            return bias
        return Tensor(f"{bias.name} (as zeros)", bias.shape, source=Cut(bias, 0, ()))


def _part(total: int, index: int, parts: int) -> range:
    size, extra = divmod(total, parts)
    return range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))
