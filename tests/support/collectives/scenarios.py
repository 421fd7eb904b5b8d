"""What the kernels are put through. Each function takes a `World`."""

import os
import re
import signal
import time
import weakref
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np

import nybble
from nybble import _core
from nybble.collectives import buffers, ipc
from nybble.collectives import communicator as communicator_module
from nybble.dispatch.declared import OPS
from nybble.ops.hyper import hyper_mix_arguments
from support.collectives import steps
from support.collectives.steps import BF16, F16, F32


@contextmanager
def raises(kind, pattern):
    message = "nothing was raised"
    try:
        yield
    except kind as error:
        message = str(error)
    assert re.search(pattern, message), message


def small_messages(world):
    with world.communicators() as communicators:
        world.run(communicators, steps.small(world.ranks))


def large_messages(world):
    with world.communicators() as communicators:
        world.run(communicators, steps.large(world.ranks))
        if not world.is_emulated:  # where each thread has several pieces
            fullest = steps.all_reduce(world.ranks, (steps.MAX_BYTES // 2,), BF16)
            world.run(communicators, [fullest, steps.all_reduce_norm(world.ranks, (70, 5120), BF16)])


def a_sum_within_hyper_mix(world):
    """Against the op without ranks, on the whole y. That runs first, so that its kernels are loaded."""
    ys = [steps.normal(rank, (3, 520), F16) for rank in range(world.ranks)]
    residual, norm_weight, logits = (steps.normal(9, shape, F16) for shape in [(3, 4, 520), 2080, (3, 4)])
    weights = [
        nybble.Weight.from_dense((steps.normal(8, shape, F32) / 32).astype(BF16)) for shape in [(20, 2080), (2080, 16)]
    ]

    def prepared(name, y, peers=()):
        arrays, integers = hyper_mix_arguments(residual, norm_weight, *weights, y=y, logits=logits)
        arguments = list(map(world.put, arrays)), peers + integers
        results = [world.put(np.full(shape, 99, dtype)) for shape, dtype in OPS[name].plan(*arguments)]
        return partial(OPS[name].run, *arguments, results, None), results[:3]

    with world.communicators() as communicators:
        alone, expected = prepared("hyper_mix", steps.ordered_sum(ys))
        calls = {rank: prepared("all_reduce_hyper_mix", ys[rank], each._peers) for rank, each in communicators.items()}
        world.meet()
        alone(world.streams[world.local[0]])
        world.meet()
        for rank, (call, _) in calls.items():
            call(world.streams[rank])
        world.synchronize()
        for rank, (_, results) in calls.items():
            communicators[rank].check()
            for ours, theirs, bound in zip(results, expected, (4e-3, 4e-3, 0), strict=True):
                steps.assert_within(world.get(ours), world.get(theirs).astype(float), bound)


def the_limit(world):
    """With no process group, what does not fit is refused, and that is no failure."""
    with world.communicators(max_bytes=10_240) as communicators:
        for of_ranks in world.prepare_all(communicators, steps.largest(world.ranks, 10_240, beyond=1)):
            for call, _ in of_ranks.values():
                with raises(ValueError, "max_bytes is 10240; raise that, or make the Communicator from a process"):
                    call()
        world.run(communicators, steps.largest(world.ranks, 10_240))


def one_rank_has_no_limit(world):
    """Its buffer is made small here, so that small messages exceed it."""
    with patch.object(communicator_module, "_USUAL_BYTES", 4096), world.communicators(max_bytes=0) as communicators:
        assert communicators[0]._max_bytes == 4096
        world.run(communicators, steps.largest(1, 10_240, beyond=1))


def back_to_back(world):
    """Each call reads another window of a pool, and has an output of its own. Nothing waits until the end."""
    ranks, rng, count = world.ranks, np.random.default_rng(0), 150 if world.is_emulated else 10_000
    sizes = (2 ** rng.uniform(0, 12, count)).astype(int)
    sizes[49::250] = rng.integers(60_000, 300_000, sizes[49::250].size)
    starts, gathers = rng.integers(0, 100_000, count), (rng.random(count) < 0.2) & (sizes < 1000)
    ends = np.cumsum(np.where(gathers, ranks, 1) * sizes)
    pools = [steps.normal(rank, 400_000, F16) for rank in range(ranks)]
    calls = list(zip(sizes.tolist(), starts.tolist(), gathers.tolist(), ends.tolist(), strict=True))

    def window(view, start, size):
        return _core.View.from_address(view.address + 2 * start, (size,), "float16", 0)

    with world.communicators() as communicators:
        memory = {rank: (world.put(pools[rank]), world.put(np.full(ends[-1], 99, F16))) for rank in communicators}
        world.meet()
        for size, start, is_gather, end in calls:
            length = size * ranks if is_gather else size
            for rank, communicator in communicators.items():
                (pool, outputs), method = (
                    memory[rank],
                    communicator.all_gather if is_gather else communicator.all_reduce,
                )
                method(window(pool, start, size), out=window(outputs, end - length, length), stream=world.streams[rank])
        world.synchronize()
        total = steps.ordered_sum(pools)
        expected = np.concatenate(
            [x[i : i + n] for n, i, is_gather, _ in calls for x in (pools if is_gather else [total])]
        )
        for rank, communicator in communicators.items():
            communicator.check()
            wrong = np.flatnonzero(world.get(memory[rank][1]) != expected)
            assert not wrong.size, f"rank {rank} is wrong from call {np.searchsorted(ends, wrong[0], 'right')}"


def run_all(calls):
    for call in calls:
        call()


def graph_replay(world):
    """The graph has an odd number of calls, and the replays have eager calls between them."""
    some = [*steps.one_of_each(world.ranks), *steps.large(world.ranks)[:2]]
    with world.communicators() as communicators:
        world.run(communicators, some)
        prepared = world.prepare_all(communicators, some)
        replays = [world.capture(r, partial(run_all, [each[r][0] for each in prepared])) for r in communicators]
        written = [(view, world.get(view)) for each in prepared for _, views in each.values() for view in views]
        for _ in range(2):
            for view, before in written:
                world.device.upload(view.address, before)
            world.meet()
            run_all(replays)
            world.verify(communicators, some, prepared)
            world.run(communicators, steps.one_of_each(world.ranks)[:2])


def the_epoch_wraps(world):
    """Each call adds other integers to a residual, which so records them all. The emulator starts just before."""
    length, rounds = (7, 3) if world.is_emulated else (101, 660)
    xs = np.random.default_rng(0).integers(-8, 9, (world.ranks, length, 1, 64)).astype(BF16)
    with world.communicators() as communicators:
        world.run(communicators, [steps.all_reduce_norm(world.ranks, (1, 64), BF16)] * 2)
        replays, residuals = [], []
        for rank, communicator in communicators.items():
            if world.is_emulated:
                world.device.upload(communicator._buffers.addresses[rank], np.uint32([0xFFF5_FFFF]))
            residuals.append(world.put(np.zeros((1, 64), F32)))
            options = {"residual": residuals[-1], "out": world.put(xs[0, 0]), "stream": world.streams[rank]}
            calls = [partial(communicator.all_reduce_norm, world.put(x), **options) for x in xs[rank]]
            replays.append(world.capture(rank, partial(run_all, calls)))
        world.meet()
        for i in range(rounds):
            run_all(replays)
            if i % 4 == 3:  # before a queue of launches is full
                world.synchronize()
        world.synchronize()
        for residual in residuals:
            assert np.array_equal(world.get(residual), rounds * xs.astype(float).sum((0, 1)))
        world.run(communicators, steps.one_of_each(world.ranks))


def a_late_rank(world):
    some = [*steps.one_of_each(world.ranks), *steps.large(world.ranks)[:1]]
    with world.communicators() as communicators:
        world.run(communicators, some)  # which loads the kernels
        prepared = world.prepare_all(communicators, some)
        for rank in sorted(communicators, reverse=True):
            time.sleep(0.3 if rank == 0 else 0)
            run_all(each[rank][0] for each in prepared)
        world.verify(communicators, some, prepared)


def another_call(world):
    """The last rank differs in size, dtype, codec or kind. All hear of it, and long before the timeout."""
    ranks, odd = world.ranks, world.ranks - 1
    usual = steps.all_reduce(ranks, (1000,), BF16)
    for other in (
        steps.all_reduce(ranks, (200_000,), BF16),
        steps.all_reduce(ranks, (999,), BF16),
        steps.all_reduce(ranks, (1000,), F16),
        steps.all_reduce(ranks, (1000,), BF16, codec="int8"),
        steps.all_gather(ranks, (1000,), BF16, 0),
    ):
        with world.communicators() as communicators:
            if not world.is_emulated:
                world.run(communicators, [usual, other])  # which loads the kernels
            calls = [world.prepare(each, other if rank == odd else usual)[0] for rank, each in communicators.items()]
            world.meet()
            run_all(calls)
            world.synchronize()
            for rank, call in zip(communicators, calls, strict=True):
                with raises(RuntimeError, rf"rank {r'[0-6]' if rank == odd else odd} made another call"):
                    call()


def closing_frees(world):
    with world.communicators() as communicators:
        world.run(communicators, steps.one_of_each(world.ranks)[:1])
        owned = [weakref.ref(each._buffers._own) for each in communicators.values()]
        (prepared,) = world.prepare_all(communicators, steps.one_of_each(world.ranks)[:1])
        assert all(buffer() for buffer in owned)
    assert not any(buffer() for buffer in owned)
    for rank, (call, _) in prepared.items():
        communicators[rank].close()
        with raises(RuntimeError, "is closed"):
            call()


def no_peer_access(world):
    """One process cannot map its peers, and all do without the kernels."""

    def refuse(device, handle):
        raise RuntimeError("no peer access")

    attach = ipc.attach
    ipc.attach = refuse if 1 in world.local else attach
    try:
        with world.communicators() as communicators:
            for rank, (call, _) in world.prepare_all(communicators, steps.one_of_each(world.ranks))[0].items():
                with raises(RuntimeError, r"rank 1 cannot reach .* \(no peer access\); make the Communicator from a"):
                    call()
                assert communicators[rank].all_gather(np.int32([rank])).tolist() == list(range(world.ranks))
    finally:
        ipc.attach = attach


def a_dead_rank(world):
    """A process is killed, so this comes last. A stream just falls silent."""
    dead, some = world.ranks - 1, steps.one_of_each(world.ranks)[:1]
    with world.communicators() as communicators:
        world.run(communicators, some)  # which loads the kernel, with time to spare
    with world.communicators(timeout=world.patience) as communicators:
        world.run(communicators, some)
        (prepared,) = world.prepare_all(communicators, some)
        if world.local == [dead]:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5 if world.all_gather else 0)
        start, calls = time.monotonic(), [call for rank, (call, _) in prepared.items() if rank != dead]
        run_all(calls)
        world.synchronize()
        assert 0.9 * world.patience < time.monotonic() - start < world.patience + 10
        for call in calls[:-1]:
            with raises(RuntimeError, f"rank {dead} did not answer rank . within {world.patience:g} s"):
                call()
        with raises(RuntimeError, f"rank {dead} did not answer"):  # nothing has told this one yet
            communicators[max(set(communicators) - {dead})].close()
    assert len(buffers._STILL_MAPPED) == (1 if world.all_gather else 0)
