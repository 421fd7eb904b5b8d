"""The recipes of docs/several-gpus.md, against float64 results for the whole weights."""

import numpy as np
import pytest

import nybble
from nybble.ops.hyper import hyper_mix_arguments
from support import experts
from support.collectives.threads import on_host_ranks
from support.frameworks import error, normal, product, swiglu
from support.hyper import HyperMix
from support.kernels import run_kernels
from support.weights import random_weight

F32, N, K, E = np.float32, 48, 1024, 8
pytestmark = pytest.mark.parametrize("ranks", [2, 4])
formats = pytest.mark.parametrize("format", ["nvfp4", "Q4_K", "gptq-act-order"])


def share(communicator, size):
    return size * communicator.rank // communicator.size, size * (communicator.rank + 1) // communicator.size


def check(ranks, work, expected):
    first, *others = on_host_ranks(ranks, work)
    assert error(first, expected) < 1e-5
    assert all(other.tobytes() == first.tobytes() for other in others)


@formats
def test_linear_by_rows(ranks, format):
    x, bias, (w, values) = normal(3, K, dtype=F32), normal(N, dtype=F32), random_weight(format, N, K)

    def work(each):
        start, stop = share(each, N)
        return each.all_gather(nybble.linear(x, w.slice(0, start, stop), bias[start:stop]))

    check(ranks, work, product(x, values) + bias)


@formats
def test_linear_by_columns(ranks, format):
    x, bias, (w, values) = normal(3, K, dtype=F32), normal(N, dtype=F32), random_weight(format, N, K)

    def work(each):
        start, stop = share(each, K)
        return each.all_reduce(nybble.linear(x[:, start:stop], w.slice(1, start, stop), None if each.rank else bias))

    check(ranks, work, product(x, values) + bias)


class Sparse:
    def __init__(self, format):
        self.x, (self.ids, self.weights) = normal(5, 256, dtype=F32), experts.random_routing(5, E, 3)
        self.gate_up, first = experts.random_stack(format, E, 2 * K, 256)
        self.down, second = experts.random_stack(format, E, 256, K, seed=1)
        self.expected = [
            sum(float(w) * product(swiglu(product(x, first[e])), second[e]) for e, w in zip(ids, weights, strict=True))
            for x, ids, weights in zip(self.x, self.ids, self.weights, strict=True)
        ]


@formats
def test_moe_by_experts(ranks, format):
    layer = Sparse(format)

    def work(each):
        start, stop = share(each, E)
        own = (w.slice(0, start, stop) for w in (layer.gate_up, layer.down))
        return each.all_reduce(nybble.moe(layer.x, layer.ids - start, layer.weights, *own))

    check(ranks, work, layer.expected)


@formats
def test_moe_by_rows_and_columns(ranks, format):
    layer = Sparse(format)

    def work(each):
        start, stop = share(each, K)
        gate_up = nybble.Weight.concat([layer.gate_up.slice(1, at + start, at + stop) for at in (0, K)])
        return each.all_reduce(nybble.moe(layer.x, layer.ids, layer.weights, gate_up, layer.down.slice(2, start, stop)))

    check(ranks, work, layer.expected)


@formats
def test_head_topk_by_rows(ranks, format):
    x, (w, values) = normal(3, 256, dtype=F32), random_weight(format, 1001, 256)

    def work(each):
        start, stop = share(each, 1001)
        best, ids = nybble.head_topk(x, w.slice(0, start, stop), 5, first_id=start)
        _, ranked = nybble.topk(each.all_gather(best), 5, ids=each.all_gather(ids))
        return each.all_argmax(best[:, 0], ids[:, 0]).tolist(), ranked.tolist()

    expected = np.argsort(-product(x, values))[:, :5]
    assert on_host_ranks(ranks, work) == [(expected[:, 0].tolist(), expected.tolist())] * ranks


def sliced(layer, start, stop):
    """The arguments of one rank."""
    down, up = layer.down, layer.up.slice(1, start, stop)
    if isinstance(down, tuple):
        return *layer.arrays, (down[0].slice(0, start, stop), down[1]), up
    (rows, _), rank = down.shape, layer.up.shape[1]
    inject = [down.slice(0, rank, rows)] if rows > rank else []
    return *layer.arrays, nybble.Weight.concat([down.slice(0, start, stop), *inject]), up


@pytest.mark.parametrize(("inject", "block"), [("rows", True), ("pair", True), (None, False)])
@pytest.mark.parametrize("dtype", [F32, np.float16])
def test_hyper_mix_by_rows_and_columns(ranks, inject, block, dtype):
    layer = HyperMix(5, rank=320, dtype=dtype, formats=("fp8", "bf16", "nvfp4"), inject=inject, block=block)

    def work(each):
        return nybble.hyper_mix(*sliced(layer, *share(each, 320)), **layer.options, communicator=each)

    assert len({layer.check(results)[0].tobytes() for results in on_host_ranks(ranks, work)}) == 1


def test_the_kernels_of_a_sliced_hyper_mix(tier, ranks):
    layer = HyperMix(5, width=40, rank=64, dtype=np.float16, formats=("fp8", "fp8", "nvfp4"), inject="pair")
    step = 64 // ranks
    shares = (hyper_mix_arguments(*sliced(layer, at, at + step), **layer.options) for at in range(0, 64, step))
    parts = [run_kernels(tier, "hyper_gates", *arguments) for arguments in shares]
    _, logits, residual, normed = parts[-1]
    (x,) = run_kernels(tier, "mix_streams", [normed, sum(part[0] for part in parts)], (), gap=8)
    layer.check((x, logits, residual))


def test_hyper_mix_of_a_block_that_the_ranks_share(ranks):
    layer = HyperMix(5, dtype=F32)
    terms = np.random.default_rng(0).dirichlet(np.ones(ranks), layer.options["y"].shape).astype(F32)

    def work(each):
        options = layer.options | {"y": layer.options["y"] * terms[..., each.rank]}
        return nybble.hyper_mix(*layer.arguments, **options, sum_over=each)

    assert len({layer.check(results)[0].tobytes() for results in on_host_ranks(ranks, work)}) == 1


def test_what_hyper_mix_refuses(ranks):
    layer = HyperMix(1)
    with pytest.raises(TypeError, match=f"communicator is {ranks}, but must be a Communicator"):
        nybble.hyper_mix(*layer.arguments, communicator=ranks)
    with pytest.raises(ValueError, match="stream= does not go with a communicator"):
        on_host_ranks(ranks, lambda each: nybble.hyper_mix(*layer.arguments, communicator=each, stream=0))
