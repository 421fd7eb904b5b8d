"""One rank's part of a model: its share of each layer that can be cut, and the collectives that join the results."""

from dataclasses import dataclass, fields, replace
from typing import Any

from nybble.collectives.exchanges import Exchange
from nybble.frameworks import Array
from nybble.layers.gemma4 import SideExperts
from nybble.layers.mhc import WithMhc
from nybble.layers.parameters import Linear, Tensor, Vector
from nybble.layers.ranks import Partial, Ranks
from nybble.layers.transformer import Architecture, Layer


@dataclass
class Summed:
    """Stands in for a mixer or an MLP, of which it has this rank's share."""

    share: Any
    exchange: Exchange
    defers: bool  # the sum to the residual stream, which is all that gets the result

    def __call__(self, *arguments: Any, **options: Any) -> Array:
        term = self.share(*arguments, **options)
        return Partial(term, self.exchange) if self.defers else self.exchange.sum(term)


class _Head(Linear):
    """Each rank has some of its rows, and gets all logits."""

    def __init__(self, rows: Tensor, exchange: Exchange) -> None:
        super().__init__(rows)
        self._exchange = exchange

    def __call__(self, x: Array, out_dtype: str | None = None, bias: Vector | None = None) -> Array:
        return self._exchange.gather(super().__call__(x, out_dtype, bias))


def sharded(model: Architecture, ranks: Ranks) -> Architecture:
    """Without an MTP head. Every rank has the whole embedding, of which a step reads only a row for each token."""
    rows = None if model.vocab_size % ranks.size else ranks.share(model.vocab_size)
    layers = tuple(
        _with_shares(layer, ranks, type(layer) is Layer and not isinstance(model, WithMhc)) for layer in model.layers
    )
    own = replace(model, layers=layers, head=rows.of(model.head) if rows else model.head, mtp=None)
    if rows:
        own.lm_head = _Head(own.head, ranks.exchange)
    return own


def _with_shares(holder: Any, ranks: Ranks, defers: bool = False) -> Any:
    """`holder` only calls its mixers and MLPs."""
    changes = {}
    for field in fields(holder):
        part = getattr(holder, field.name)
        if isinstance(part, SideExperts):
            changes[field.name] = _with_shares(part, ranks)
        elif "shard" in vars(type(part)) and (share := part.shard(ranks)):  # a subclass has a forward of its own
            changes[field.name] = Summed(share, ranks.exchange, defers)
    return replace(holder, **changes)
