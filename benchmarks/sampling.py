"""`nybble.head_topk` beside `nybble.linear`, and the other sampling ops beside torch.compile of their formulas.

Run from the repository's root: python -m benchmarks.sampling

benchmarks/compiled.py says how the figures are taken, but here only weights are cold: logits stay in the L2 cache, as
the head leaves them. For ids, the difference is the share that differs.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from benchmarks import compiled
from benchmarks.compiled import COLD_BYTES, Row, cloned, relative_l2
from torch import Tensor

import nybble
from nybble.dispatch import call

TOKENS = [1, 8]
HEADS = [(248320, 1024), (62080, 5120)]
FORMATS = ["nvfp4", "fp8", "bf16"]
VOCABULARY, SHARD, HIDDEN = 248320, 62080, 5120
TOP_K, TOP_P, CANDIDATES, BASE, TAIL = 20, 0.95, 64, 98304, 512
CALLS = 32

normal = partial(compiled.normal, dtype=torch.float32)


def distinct(high: int, *shape: int) -> Tensor:
    return torch.randperm(high, device=compiled.DEVICE, dtype=torch.int32)[: torch.Size(shape).numel()].reshape(shape)


@cache
def matrix_of(rows: int, columns: int) -> Tensor:
    return normal(rows, columns, dtype=torch.bfloat16).mul_(columns**-0.5)


@cache
def weight_of(rows: int, columns: int, format: str) -> nybble.Weight:
    matrix = matrix_of(rows, columns)
    return nybble.Weight.from_dense(matrix) if format == "bf16" else nybble.quantize(matrix, format)


def distance(ours: Tensor, theirs: Tensor) -> Tensor:
    return relative_l2(ours, theirs) if ours.is_floating_point() else (ours != theirs).float().mean()


def in_turn(ours: Callable[..., Any], formula: Callable[..., Any], inputs: list[tuple], *states: Tensor) -> Row:
    """The calls take each of `inputs` in turn, and share one copy of the `states`."""

    def turns() -> list[tuple]:
        copies = cloned(states)
        return [(*each, *copies) for each in inputs] * -(-CALLS // len(inputs))

    return Row(ours, formula, (*inputs[0], *states), distance=distance, turns=turns)


def head_topk(shape: tuple[int, int], format: str, k: int, tokens: int) -> Row:
    def best(result: Any) -> list[Tensor]:
        return [result.topk(k).values if isinstance(result, Tensor) else result[0]]

    weight, x = weight_of(*shape, format), normal(tokens, shape[1], dtype=torch.bfloat16)
    logits = x.new_empty(tokens, shape[0], dtype=torch.float32)
    return Row(partial(nybble.head_topk, x, k=k), partial(nybble.linear, x, out=logits), (weight,), weight.nbytes, best)


def topk(tokens: int, width: int) -> Row:
    if width == VOCABULARY:
        return in_turn(partial(nybble.topk, k=TOP_K), lambda x: tuple(x.topk(TOP_K)), [(normal(tokens, width),)])

    def formula(values: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        best, columns = values.topk(TOP_K)
        return best, ids.gather(1, columns)

    inputs = normal(tokens, width), distinct(VOCABULARY, tokens, width)
    return in_turn(lambda values, ids: nybble.topk(values, TOP_K, ids=ids), formula, [inputs])


def indexed_logits(tokens: int, as_weight: bool) -> Row:
    matrix, x = matrix_of(SHARD, HIDDEN), normal(tokens, HIDDEN, dtype=torch.bfloat16)
    turns = int(COLD_BYTES // (tokens * CANDIDATES * matrix[0].nbytes)) + 1

    def formula(x: Tensor, matrix: Tensor, ids: Tensor) -> Tensor:
        return (matrix[ids].float() * x[:, None].float()).sum(-1)

    inputs = [(x, matrix, ids.clone()) for ids in distinct(SHARD, turns, tokens, CANDIDATES)]
    head = weight_of(SHARD, HIDDEN, "bf16") if as_weight else matrix
    return in_turn(lambda x, _, ids: nybble.indexed_logits(x, head, ids), formula, inputs)


def sample(tokens: int, width: int) -> Row:
    def ours(logits: Tensor, noise: Tensor, ids: Tensor | None, index: Tensor | None) -> tuple[Tensor, ...]:
        return nybble.sample(logits, top_k=TOP_K, top_p=TOP_P, ids=ids, noise=noise, noise_index=index)

    def formula(logits: Tensor, noise: Tensor, ids: Tensor | None, index: Tensor | None) -> tuple[Tensor, ...]:
        values, columns = logits.topk(TOP_K)
        p = values.softmax(-1)
        p = torch.where(p.cumsum(-1) - p < TOP_P, p, 0)
        p = p / p.sum(-1, keepdim=True)
        best, places = (columns if table is None else table.gather(1, columns).long() for table in (ids, index))
        return best.gather(1, (p / noise.gather(1, places)).argmax(-1, keepdim=True))[:, 0], best, p

    # The short row is four shards' best, with their ids and their places in the noise.
    tables = (None if width == VOCABULARY else distinct(VOCABULARY, tokens, width) for _ in range(2))
    return in_turn(ours, formula, [(3 * normal(tokens, width), normal(tokens, VOCABULARY).exponential_(), *tables)])


def draft_update(tokens: int) -> Row:
    def ours(mask: Tensor, observed: Tensor, candidates: Tensor, tail: Tensor) -> Tensor:
        return call("draft_update", [mask, observed, candidates, tail], [0])[1]

    def formula(mask: Tensor, observed: Tensor, candidates: Tensor, tail: Tensor) -> Tensor:
        ids = torch.cat([tail, observed, candidates])
        valid = (ids >= 0) & (ids < len(mask)) & (mask[ids.clamp(0, len(mask) - 1)] == 0)
        order = torch.arange(len(ids), device=ids.device)
        last = valid & ~((ids[:, None] == ids) & (order[:, None] < order)).any(1)
        places = last.cumsum(0) - 1 - (last.sum() - TAIL).clamp(min=0)
        places = torch.where(last & (places >= 0), places, TAIL)
        return tail.copy_(ids.new_full((TAIL + 1,), -1).scatter(0, places, ids)[:TAIL])

    ids = distinct(VOCABULARY, BASE + TAIL)
    mask = ids.new_zeros(VOCABULARY, dtype=torch.uint8).index_fill_(0, ids[:BASE].long(), 1)
    inputs = [(mask, distinct(VOCABULARY, tokens), distinct(VOCABULARY, tokens * TOP_K)) for _ in range(CALLS)]
    return in_turn(ours, formula, inputs, ids[BASE:])


def draft_merge(tokens: int) -> Row:
    def formula(values: Tensor, indices: Tensor, base_ids: Tensor, logits: Tensor, tail: Tensor) -> tuple[Tensor, ...]:
        ids = torch.cat([base_ids[indices], tail.expand(len(values), -1)], 1)
        best, columns = torch.cat([values, logits], 1).masked_fill(ids < 0, -torch.inf).topk(TOP_K)
        places = torch.where(columns < TOP_K, indices.gather(1, columns.clamp(max=TOP_K - 1)), columns - TOP_K + BASE)
        return best, ids.gather(1, columns), places

    ids = distinct(VOCABULARY, BASE + TAIL)
    of_base = normal(tokens, 4 * TAIL).topk(TOP_K).values, distinct(BASE, tokens, TOP_K), ids[:BASE].sort().values
    inputs = *of_base, normal(tokens, TAIL), ids[BASE:].clone()
    return in_turn(lambda *arrays: call("draft_merge", arrays, ()), formula, [inputs])


MAKERS: dict[str, Callable[[int], Row]] = {
    **{f"topk, {TOP_K} of {width}": partial(topk, width=width) for width in (VOCABULARY, CANDIDATES)},
    f"indexed_logits, {CANDIDATES} x {HIDDEN}": partial(indexed_logits, as_weight=False),
    f"indexed_logits, {CANDIDATES} x {HIDDEN} of a Weight": partial(indexed_logits, as_weight=True),
    **{f"sample, {TOP_K} of {width}": partial(sample, width=width) for width in (VOCABULARY, 4 * TOP_K)},
    f"draft update, tail of {TAIL}": draft_update,
    f"draft merge, tail of {TAIL}": draft_merge,
}
BESIDE_TORCH = [(f"{label}, M = {m}", partial(make, m)) for (label, make), m in product(MAKERS.items(), TOKENS)]
BESIDE_LINEAR = [
    (f"head_topk, {n} x {k} {format}, k = {count}, M = {m}", partial(head_topk, (n, k), format, count, m))
    for (n, k), format, count, m in product(HEADS, FORMATS, (1, TOP_K), TOKENS)
]

if __name__ == "__main__":
    compiled.main(__doc__, BESIDE_TORCH, uncompiled=BESIDE_LINEAR)
