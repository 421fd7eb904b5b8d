"""Times an op beside torch.compile of its formula, each in a CUDA graph over copies of its arguments that are together
several times the size of the L2 cache."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from benchmarks.graphs import replay_microseconds
from torch.utils._pytree import tree_leaves, tree_map_only

import nybble

DEVICE, COPIES_BYTES = "cuda", 250e6


@dataclass(frozen=True)
class Contest:
    """`op` and `formula` take what `arguments` makes, and give the same tuple. Each of `variants` is a row, and turns
    the arguments into those of `op`."""

    label: str
    arguments: Callable[[], tuple[Any, ...]]
    op: Callable[..., Any]
    formula: Callable[..., Any]
    variants: dict[str, Callable[..., tuple[Any, ...]]] = field(default_factory=lambda: {"": lambda *same: same})


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype)


def copy(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tree_map_only(torch.Tensor, torch.clone, arguments)


def microseconds(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    count = int(COPIES_BYTES // sum(leaf.nbytes for leaf in tree_leaves(arguments))) + 1
    return replay_microseconds([partial(function, *copy(arguments)) for _ in range(count)])


def difference(results: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    pairs = zip(results, theirs, strict=True)
    return float(torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max())


def report(contest: Contest, *, only_compile: bool) -> None:
    torch.compiler.reset()  # each formula comes at more sizes than one function may be compiled for
    with torch.device(DEVICE):
        arguments = contest.arguments()
    peer = torch.compile(contest.formula, dynamic=False, fullgraph=True)
    expected = peer(*copy(arguments))
    if only_compile:
        return
    theirs = microseconds(peer, arguments)
    for name, convert in contest.variants.items():
        label = f"{contest.label}{name and ', '}{name}"
        try:
            converted = convert(*arguments)
            distance, ours = difference(contest.op(*copy(converted)), expected), microseconds(contest.op, converted)
        except Exception as error:
            print(f"{label}: {error!r}", flush=True)
        else:
            print(f"{label:<36} {ours:>8.2f} {theirs:>14.2f} {theirs / ours:>6.2f} {distance:>11.1e}", flush=True)


@torch.no_grad()
def main(contests: Sequence[Contest], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--warm", metavar="N/M", help="only compile the N-th of M shares of the peers, counted from 1")
    warm = parser.parse_args().warm
    share, shares = map(int, (warm or "1/1").split("/"))
    if not 1 <= share <= shares:
        parser.error(f"--warm is {warm}, but N must be from 1 to M")
    torch.manual_seed(0)
    if not warm:
        info = nybble.device_info()
        print(f"{info.name}, tier {info.tier}, torch {torch.__version__}")
        print(f"{'us':<36} {'nybble':>8} {'torch.compile':>14} {'ratio':>6} {'difference':>11}")
    for contest in contests[share - 1 :: shares]:
        try:
            report(contest, only_compile=bool(warm))
        except Exception as error:
            print(f"{contest.label}: {error!r}", flush=True)
