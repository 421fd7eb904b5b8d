"""`Communicator` on host arrays, with threads as ranks."""

import copy
import ctypes
import gc
import subprocess
import sys
import weakref
from unittest.mock import Mock

import jax
import numpy as np
import pytest
import torch
from transformers.models.minimax_m2.modeling_minimax_m2 import MiniMaxM2RMSNorm
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

import emulator
import nybble
from nybble.collectives import ipc
from nybble.runtime import driver
from support.collectives import steps
from support.collectives.steps import BF16, F32, normal
from support.collectives.threads import on_host_ranks, on_threads
from support.frameworks import framework as framework
from support.frameworks import in_each

X = normal(0, (3, 8), F32)


@pytest.fixture
def alone():
    with nybble.Communicator(lambda item: [item], device="cpu") as communicator:
        yield communicator


def check_all(ranks, some, put, get, **options):
    def work(communicator):
        return [steps.run_in_framework(communicator, step, put, get, **options) for step in some]

    for step, *of_ranks in zip(some, *on_host_ranks(ranks, work), strict=True):
        for rank, results in enumerate(of_ranks):
            steps.check(step, rank, results)
        assert len({steps.shared_bits(step, results) for results in of_ranks}) == 1


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 9])
def test_every_op(ranks):
    check_all(ranks, steps.small(ranks), lambda array: array.copy(), lambda y: y)


@in_each(["numpy", "torch", "jax", "dlpack"])
def test_results_are_of_the_kind_of_the_inputs(framework):
    check_all(2, steps.one_of_each(2), framework.put, framework.get)


@in_each(["numpy", "torch", "dlpack"])
def test_out(framework):
    check_all(2, steps.one_of_each(2), framework.put, framework.get, with_out=True)


def test_a_message_beyond_the_largest_max_bytes(alone):
    x = np.resize(np.arange(251, dtype=np.uint8), (129 << 20))
    assert np.array_equal(alone.all_gather(x), x)
    with pytest.raises(ValueError, match=r"out has shape \[5\]"):
        alone.all_gather(x, out=np.empty(5, np.uint8))


def test_all_reduce_norm_is_the_norm_of_qwen():
    xs, residual, oracle = torch.randn(4, 5, 96), torch.randn(5, 96), Qwen3_5RMSNorm(96, eps=1e-3)
    weight, total = oracle.weight.detach().normal_(), xs.sum(0) + residual

    def work(each):
        return each.all_reduce_norm(xs[each.rank], weight, residual=residual.clone(), eps=1e-3, offset=1)

    for results in on_host_ranks(4, work):
        torch.testing.assert_close(results, (oracle(total), total))


@pytest.mark.parametrize("ranks", [2, 8])
def test_sharded_rms_norm_is_the_norm_of_minimax(ranks):
    q, k, v = (torch.randn(33, width) * torch.rand(width) for width in (6144, 1024, 1024))
    oracles = [MiniMaxM2RMSNorm(x.shape[1]) for x in (q, k)]
    weights = [oracle.weight.detach().normal_() for oracle in oracles]

    def work(each):
        parts = [x.chunk(ranks, -1)[each.rank] for x in (q, k, v)]
        own_q, own_k, _ = torch.cat(parts, -1).split([part.shape[1] for part in parts], -1)
        return each.sharded_rms_norm((own_q, own_k), [weight.chunk(ranks)[each.rank] for weight in weights])

    for oracle, x, parts in zip(oracles, (q, k), zip(*on_host_ranks(ranks, work), strict=True), strict=True):
        torch.testing.assert_close(torch.cat(parts, -1), oracle(x))


@pytest.mark.parametrize(
    "other",
    [
        lambda each: each.all_reduce(X[:2]),
        lambda each: each.all_reduce(X.astype(BF16)),
        lambda each: each.all_reduce(X, codec="int4"),
        lambda each: each.all_gather(X),
    ],
    ids=["size", "dtype", "codec", "kind"],
)
def test_another_call_is_an_error_on_all_ranks(other):
    def work(each):
        with pytest.raises(RuntimeError, match=f"rank {0 if each.rank == 2 else 2} made another call"):
            other(each) if each.rank == 2 else each.all_reduce(X)
        return each.all_reduce(np.float32([each.rank])).item()

    assert on_host_ranks(3, work) == [3] * 3


def test_a_group_that_fails_ends_the_communicator():
    peers = [[]]
    communicator = nybble.Communicator(lambda item: [item, *peers[0]], device="cpu")
    peers.clear()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"did not hear from all its peers \(list index"):
            communicator.all_reduce(X)
        peers.append([])


def test_ranks_must_agree_on_max_bytes():
    def work(rank, all_gather):
        with pytest.raises(ValueError, match=r"max_bytes is \[0, 1024\] on the ranks"):
            nybble.Communicator(all_gather, device="cpu", max_bytes=1024 * rank)

    on_threads(2, work)


def test_all_hear_of_a_rank_that_lacks_its_gpu():
    def work(rank, all_gather):
        with pytest.raises(RuntimeError, match="rank 1 has no device: cannot use cuda:999"):
            nybble.Communicator(all_gather, device="cuda:999" if rank else "cpu")

    on_threads(2, work)


def test_ranks_must_agree_on_using_gpus(monkeypatch):
    monkeypatch.setattr(driver.Device, "get", lambda index: type("Gpu", (), {"index": index}))

    def work(rank, all_gather):
        with pytest.raises(ValueError, match="a GPU on rank 1 and the CPU on rank 0"):
            nybble.Communicator(all_gather, device="cuda:1" if rank else "cpu")

    on_threads(2, work)


@pytest.mark.parametrize(("ranks", "reason"), [(2, "on several hosts"), (9, "at most 8 ranks, and there are 9")])
def test_where_the_kernels_cannot_run_a_function_is_not_enough(monkeypatch, ranks, reason):
    hosts = iter(range(ranks))
    monkeypatch.setattr("socket.gethostname", lambda: f"host{next(hosts)}")
    monkeypatch.setattr(driver.Device, "get", lambda index: type("Gpu", (), {"index": index}))

    def work(rank, all_gather):
        communicator = nybble.Communicator(all_gather, device="cuda:1")
        assert reason in repr(communicator)
        with pytest.raises(RuntimeError, match=f"{reason}; make the Communicator from a process group"):
            communicator.all_reduce(nybble._core.View.from_address(0, (8,), "float16", 1))
        with pytest.raises(ValueError, match="on cuda:0, but the Communicator's device is cuda:1"):
            communicator.all_reduce(nybble._core.View.from_address(0, (8,), "float16", 0))

    on_threads(ranks, work)


def test_threads_share_their_buffers_until_the_last_has_gone(monkeypatch):
    device, enabled = emulator.EmulatedDevice(Mock()), []
    monkeypatch.setattr(driver.Device, "get", lambda index: Mock(wraps=device, index=index))
    monkeypatch.setattr(ipc, "fill", lambda device, address, byte, nbytes: ctypes.memset(address, byte, nbytes))
    monkeypatch.setattr(ipc, "export", lambda device, buffer: b"")
    monkeypatch.setattr(ipc, "finish_work", Mock())
    monkeypatch.setattr(ipc, "enable_peer_access", lambda *pair: enabled.append(tuple(each.index for each in pair)))
    made = on_threads(3, lambda rank, all_gather: nybble.Communicator(all_gather, device=f"cuda:{rank // 2}"))
    assert sorted(enabled) == [(0, 1), (0, 1), (1, 0), (1, 0)]
    buffers = [weakref.ref(each._buffers._own) for each in made]
    assert {tuple(each._buffers.addresses) for each in made} == {tuple(buffer().address for buffer in buffers)}
    made[0].close(), made[1].close()
    assert all(buffer() for buffer in buffers)
    made.clear()  # the last was never closed
    gc.collect()
    assert not any(buffer() for buffer in buffers)


@pytest.mark.parametrize(
    ("group", "options", "kind", "message"),
    [
        (None, {}, TypeError, "group is None, but must be a process group"),
        (lambda item: item, {}, ValueError, "must return a list with each rank's object once"),
        (lambda item: [item, item], {}, ValueError, "must return a list with each rank's object once"),
        (list, {"device": 0}, TypeError, "device is 0"),
        (list, {"max_bytes": 2**28}, ValueError, "max_bytes is 268435456, but must be from 0 to"),
        (list, {"timeout": 0}, ValueError, "timeout is 0, but must be above 0"),
    ],
)
def test_bad_settings(group, options, kind, message):
    with pytest.raises(kind, match=message):
        nybble.Communicator(group, **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda c: c.all_reduce([1.0]), TypeError, "all_reduce: x: got a list"),
        (lambda c: c.all_reduce(X, 1.0), TypeError, "all_reduce: addend: got a float"),
        (lambda c: c.all_reduce(X.astype(int)), TypeError, "x is int64, but must be bfloat16"),
        (lambda c: c.all_reduce(X.astype(">f4")), ValueError, "byte-swapped"),
        (lambda c: c.all_reduce(X.T), ValueError, "must be contiguous"),
        (lambda c: c.all_reduce(X, X[:1]), ValueError, "addend has shape"),
        (lambda c: c.all_reduce(X, torch.zeros(3, 8)), TypeError, "another input is of torch"),
        (lambda c: c.all_reduce(X, codec="fp8"), ValueError, "codec is 'fp8', but must be None, 'int8'"),
        (lambda c: c.all_reduce(X, out=X), ValueError, "out overlaps an input"),
        (lambda c: c.all_reduce(X, stream=0), ValueError, "got a stream"),
        (lambda c: c.all_reduce(torch.ones(2, requires_grad=True)), TypeError, "no gradient"),
        (lambda c: jax.jit(c.all_reduce)(X), TypeError, "use jax.lax.psum"),
        (lambda c: c.all_reduce_norm(X, residual=None), TypeError, "residual: got a NoneType"),
        (lambda c: c.all_reduce_norm(X, residual=X[:1].copy()), ValueError, "residual has shape"),
        (lambda c: c.all_reduce_norm(X, residual=X.copy(), offset=1), ValueError, "no weight to add it to"),
        (lambda c: c.sharded_rms_norm(X, X[0, :4]), ValueError, "weight has shape"),
        (lambda c: c.sharded_rms_norm((X, X, X)), ValueError, r"one array or a \(q, k\) pair"),
        (lambda c: c.sharded_rms_norm((X, X), X[0]), ValueError, "weight is .*, but must be a pair like x"),
        (lambda c: c.sharded_rms_norm((X, X[:1])), ValueError, "the second x has shape"),
        (lambda c: c.all_gather(X, axis=2), ValueError, "axis is 2, but must be from -2 to 1"),
        (lambda c: c.all_gather(np.ones(())), ValueError, "x is a single number"),
        (lambda c: c.all_gather(X, out=X.astype(BF16)), TypeError, "out is bfloat16, but must be float32"),
        (lambda c: c.all_gather(X, out=np.empty((8, 3), F32).T), ValueError, "out has strides"),
        (lambda c: c.all_argmax(X[0], X[1]), TypeError, "ids is float32, but must be int32 or int64"),
        (lambda c: c.all_argmax(X, np.arange(3)), ValueError, "values has shape"),
        (copy.deepcopy, TypeError, "each rank makes its own"),
    ],
)
def test_a_refused_call_changes_nothing(alone, call, kind, message):
    with pytest.raises(kind, match=message):
        call(alone)
    assert np.array_equal(alone.all_reduce(X), normal(0, (3, 8), F32))


def test_a_closed_communicator_refuses_calls(alone):
    alone.check(), alone.close(), alone.close()
    for call in (alone.check, lambda: alone.all_gather(X)):
        with pytest.raises(RuntimeError, match="is closed"):
            call()


def test_torch_compile_keeps_a_call_whose_result_is_unused():
    gathered = []
    communicator = nybble.Communicator(lambda item: gathered.append(item) or [item], device="cpu")

    @torch.compile(backend="aot_eager")
    def layer(x):
        communicator.all_gather(x)
        return communicator.all_reduce(x + 1, x) * 2

    for value in (1, 2):
        gathered.clear()
        assert layer(torch.full((2,), value, dtype=torch.bfloat16)).tolist() == [4 * value + 2] * 2
        assert len(gathered) == 2


def test_a_function_as_the_group_needs_no_framework():
    code = "c = nybble.Communicator(lambda x: [x]); c.all_reduce(numpy.ones(2, 'f4')); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", f"import sys, numpy, nybble; {code}"], capture_output=True, check=True)
    assert {"nybble", "torch", "jax", "cupy"} & set(run.stdout.decode().split()) == {"nybble"}
