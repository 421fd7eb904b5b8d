"""`nybble.head_topk` beside `nybble.linear`, and the other sampling ops beside torch.compile of their formulas.

Run from the repository's root: python -m benchmarks.sampling

A time is the median over replays of a CUDA graph of several calls, with random weights and bf16 inputs. Weights are
cold: the calls take turns among copies, or among rows, that are several times the size of the L2 cache. The ratio is
nybble's time over its peer's. The difference is the largest among the results: the relative L2 distance for floats,
and the share that differs for ids.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from benchmarks.graphs import replay_microseconds
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import nybble
from nybble.ops.dispatch import call

TOKENS = [1, 8]
HEADS = [(248320, 1024), (62080, 5120)]
FORMATS = ["nvfp4", "fp8", "bf16"]
VOCABULARY, SHARD, HIDDEN = 248320, 62080, 5120
TOP_K, TOP_P, CANDIDATES, BASE, TAIL = 20, 0.95, 64, 98304, 512
CALLS, COLD_BYTES = 32, 250e6
DEVICE = "cuda"


class Row(NamedTuple):
    """`ours` and `formula` take each of `inputs` in turn. They have their own copies of a state, if there is one."""

    ours: Callable[..., Any]
    formula: Callable[..., Any]
    inputs: list[tuple[Any, ...]]
    state: Tensor | None = None

    def calls(self, function: Callable[..., Any]) -> list[Callable[[], Any]]:
        state = () if self.state is None else (self.state.clone(),)
        return [partial(function, *inputs, *state) for inputs in self.inputs] * -(-CALLS // len(self.inputs))


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def distinct(high: int, *shape: int) -> Tensor:
    return torch.randperm(high, device=DEVICE, dtype=torch.int32)[: torch.Size(shape).numel()].reshape(shape)


@cache
def matrix_of(rows: int, columns: int) -> Tensor:
    return normal(rows, columns, dtype=torch.bfloat16).mul_(columns**-0.5)


@cache
def weight_of(rows: int, columns: int, format: str) -> nybble.Weight:
    matrix = matrix_of(rows, columns)
    return nybble.Weight.from_dense(matrix) if format == "bf16" else nybble.quantize(matrix, format)


def difference(ours: Any, theirs: Any) -> float:
    pairs = zip(tree_leaves(ours), tree_leaves(theirs), strict=True)
    each = [(a - b).norm() / b.norm() if a.is_floating_point() else (a != b).float().mean() for a, b in pairs]
    return float(torch.stack(each).max())


def topk(tokens: int, width: int) -> Row:
    if width == VOCABULARY:
        return Row(partial(nybble.topk, k=TOP_K), lambda values: tuple(values.topk(TOP_K)), [(normal(tokens, width),)])

    def formula(values: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        best, columns = values.topk(TOP_K)
        return best, ids.gather(1, columns)

    inputs = normal(tokens, width), distinct(VOCABULARY, tokens, width)
    return Row(lambda values, ids: nybble.topk(values, TOP_K, ids=ids), formula, [inputs])


def indexed_logits(tokens: int) -> Row:
    matrix, x = matrix_of(SHARD, HIDDEN), normal(tokens, HIDDEN, dtype=torch.bfloat16)
    turns = int(COLD_BYTES // (tokens * CANDIDATES * matrix[0].nbytes)) + 1

    def formula(x: Tensor, matrix: Tensor, ids: Tensor) -> Tensor:
        return (matrix[ids].float() * x[:, None].float()).sum(-1)

    inputs = [(x, matrix, ids.clone()) for ids in distinct(SHARD, turns, tokens, CANDIDATES)]
    return Row(lambda x, _, ids: nybble.indexed_logits(x, weight_of(SHARD, HIDDEN, "bf16"), ids), formula, inputs)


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
    return Row(ours, formula, [(3 * normal(tokens, width), normal(tokens, VOCABULARY).exponential_(), *tables)])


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
    return Row(ours, formula, inputs, ids[BASE:])


def draft_merge(tokens: int) -> Row:
    def formula(values: Tensor, indices: Tensor, base_ids: Tensor, logits: Tensor, tail: Tensor) -> tuple[Tensor, ...]:
        ids = torch.cat([base_ids[indices], tail.expand(len(values), -1)], 1)
        best, columns = torch.cat([values, logits], 1).masked_fill(ids < 0, -torch.inf).topk(TOP_K)
        places = torch.where(columns < TOP_K, indices.gather(1, columns.clamp(max=TOP_K - 1)), columns - TOP_K + BASE)
        return best, ids.gather(1, columns), places

    ids = distinct(VOCABULARY, BASE + TAIL)
    of_base = normal(tokens, 4 * TAIL).topk(TOP_K).values, distinct(BASE, tokens, TOP_K), ids[:BASE].sort().values
    inputs = *of_base, normal(tokens, TAIL), ids[BASE:].clone()
    return Row(lambda *arrays: call("draft_merge", arrays, ()), formula, [inputs])


def rows() -> Iterator[tuple[str, Callable[[], Row]]]:
    makers: dict[str, Callable[[int], Row]] = {
        **{f"topk, {TOP_K} of {width}": partial(topk, width=width) for width in (VOCABULARY, CANDIDATES)},
        f"indexed_logits, {CANDIDATES} x {HIDDEN}": indexed_logits,
        **{f"sample, {TOP_K} of {width}": partial(sample, width=width) for width in (VOCABULARY, 4 * TOP_K)},
        f"draft update, tail of {TAIL}": draft_update,
        f"draft merge, tail of {TAIL}": draft_merge,
    }
    for (label, make), tokens in product(makers.items(), TOKENS):
        yield f"{label}, M = {tokens}", partial(make, tokens)


def compiled_calls(row: Row) -> list[Callable[[], Any]]:
    torch.compiler.reset()
    return row.calls(torch.compile(row.formula, dynamic=False, fullgraph=True))


def beside_formula(make: Callable[[], Row]) -> str:
    row = make()
    ours, theirs = row.calls(row.ours), compiled_calls(row)
    distance = difference(ours[0](), theirs[0]())
    return figures(replay_microseconds(ours), replay_microseconds(theirs), distance)


def warm(make: Callable[[], Row]) -> str:
    compiled_calls(make())[0]()
    return "compiled"


def beside_linear(shape: tuple[int, int], format: str, k: int, tokens: int) -> str:
    w, x = weight_of(*shape, format), normal(tokens, shape[1], dtype=torch.bfloat16)
    copies = [w, *(tree_map_only(Tensor, torch.clone, w) for _ in range(int(COLD_BYTES // w.nbytes)))]
    logits = x.new_empty(tokens, shape[0], dtype=torch.float32)
    distance = difference(nybble.head_topk(x, w, k)[0], nybble.linear(x, w, out=logits).topk(k).values)

    def microseconds(op: Callable[..., Any]) -> float:
        return replay_microseconds([partial(op, x, copy) for copy in copies] * -(-8 // len(copies)))

    ours, theirs = map(microseconds, (partial(nybble.head_topk, k=k), partial(nybble.linear, out=logits)))
    return figures(ours, theirs, distance)


def figures(ours: float, theirs: float, distance: float) -> str:
    return f"{ours:>9.2f} {theirs:>13.2f} {ours / theirs:>6.2f} {distance:>11.1e}"


def report(peer: str, lines: Sequence[tuple[str, Callable[[], str]]]) -> None:
    print(f"\n{'us':<48} {'nybble':>9} {peer:>13} {'ratio':>6} {'difference':>11}")
    for label, measure in lines:
        try:
            result = measure()
        except Exception as error:  # the other rows are still worth having
            result = f"{type(error).__name__}: {error}"
        print(f"{label:<48} {result}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warm", metavar="N/M", help="only compile the N-th of M shares of the peers, from 1 to M")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose label holds this")
    options = parser.parse_args()
    torch.manual_seed(0)
    chosen = [(label, make) for label, make in rows() if options.only in label]
    if options.warm:
        share, shares = map(int, options.warm.split("/"))
        report(
            "torch.compile", [(label, partial(warm, make)) for label, make in chosen[(share - 1) % shares :: shares]]
        )
        return
    info = nybble.device_info()
    print(f"{info.name}, tier {info.tier}, torch {torch.__version__}")
    heads = [
        (f"head_topk, {n} x {k} {format}, k = {count}, M = {m}", partial(beside_linear, (n, k), format, count, m))
        for (n, k), format, count, m in product(HEADS, FORMATS, (1, TOP_K), TOKENS)
    ]
    report("linear", [(label, measure) for label, measure in heads if options.only in label])
    report("torch.compile", [(label, partial(beside_formula, make)) for label, make in chosen])


if __name__ == "__main__":
    main()
