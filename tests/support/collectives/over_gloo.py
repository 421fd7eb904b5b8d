"""What the processes of a group of torch.distributed are put through. Each function takes the name of a device."""

import os
import signal
import time
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

import nybble
from nybble.collectives import calls, through_group
from nybble.frameworks.torch import view
from support.collectives import steps
from support.collectives.scenarios import raises
from support.collectives.steps import BF16, F32


def put(device, array):
    if array.dtype == BF16:
        return put(device, array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array, order="C")).to(device)


def get(device, x):
    assert x.device.type == device
    return x.view(torch.int16).cpu().numpy().view(BF16) if x.dtype == torch.bfloat16 else x.cpu().numpy()


def run(communicator, some, put, get, is_ours):
    for i, step in enumerate(some):
        results = steps.run_in_framework(communicator, step, put, get, with_out=i % 2)
        steps.check(step, communicator.rank, results, is_ours)
        others = [None] * communicator.size
        dist.all_gather_object(others, steps.shared_bits(step, results))
        assert len(set(others)) == 1


def communicator_on(device, **options):
    return nybble.Communicator(dist.group.WORLD, device=device, **{"timeout": 30} | options)


def tensors(device):
    with communicator_on(device) as communicator:
        assert (communicator.rank, communicator.size) == (dist.get_rank(), dist.get_world_size())
        run(communicator, steps.small(communicator.size), partial(put, device), partial(get, device), True)
        x = put(device, steps.normal(communicator.rank, 1000, F32))
        y = communicator.all_reduce(x)
        dist.all_reduce(x)
        torch.testing.assert_close(y, x)


def a_subgroup(device):
    members = [0, dist.get_world_size() - 1]
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        with raises(TypeError, "must be a process group that this rank is in"):
            nybble.Communicator(group, device=device)
        return
    with nybble.Communicator(group, device=device) as communicator:
        assert communicator.all_gather(torch.tensor([dist.get_rank()], device=device)).tolist() == members


def the_group_takes_what_the_kernels_cannot(device):
    """On the CPU nothing leads there, so the host path is replaced by it."""

    def as_on_a_gpu(call, ranks, gather):
        views = list(map(view, call.arrays))
        planned = calls.plan(call, views, list(map(view, call.outs)), ranks)
        outputs = call.outs or [torch.empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in planned]
        through_group.run(dist.group.WORLD, call, views, list(map(view, outputs)), 0)
        return *outputs, *calls.states_of(call)

    host, original = nybble.collectives.host, nybble.collectives.host.run
    host.run = as_on_a_gpu if device == "cpu" else original
    try:
        with communicator_on(device, max_bytes=0) as communicator:
            run(communicator, steps.small(communicator.size), partial(put, device), partial(get, device), False)
    finally:
        host.run = original


def cupy_arrays(device):
    """Through the kernels and through the group, on the default stream and on another."""
    import cupy

    def get(x):
        assert type(x) is cupy.ndarray
        return x.get()

    for max_bytes in (steps.MAX_BYTES, 0):
        for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
            with communicator_on(device, max_bytes=max_bytes) as communicator, stream:
                some = steps.one_of_each(communicator.size) * 2
                run(communicator, some, lambda array: cupy.asarray(np.array(array, order="C")), get, max_bytes > 0)


def jax_arrays(device):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    place = jax.devices("gpu")[0]
    with communicator_on(device) as communicator:
        for step in steps.one_of_each(communicator.size):
            results = steps.run_in_framework(communicator, step, lambda x: jax.device_put(x.copy(), place), np.array)
            steps.check(step, communicator.rank, results)


def a_group_of_nccl(device):
    """Its ranks cannot share a GPU, so each is alone in its group."""
    groups = [dist.new_group([rank], backend="nccl") for rank in range(dist.get_world_size())]
    with nybble.Communicator(groups[dist.get_rank()], device=device) as communicator:
        for place in (device, "cpu"):
            x = torch.arange(float(steps.MAX_BYTES), device=place)
            assert torch.equal(communicator.all_reduce(x, x), 2 * x)


def a_torch_graph(device):
    with communicator_on(device) as communicator:
        x, graph = torch.zeros(5000, device=device), torch.cuda.CUDAGraph()
        communicator.all_gather(communicator.all_reduce(x))
        with torch.cuda.graph(graph):
            y = communicator.all_gather(communicator.all_reduce(x))
        for turn in range(3):
            x.fill_(turn + communicator.rank)
            graph.replay()
            assert y.tolist() == [sum(range(turn, turn + communicator.size))] * 5000 * communicator.size


def a_sliced_mixer(device):
    with communicator_on(device) as communicator:
        residual, norm_weight = put(device, steps.normal(0, (5, 4, 64), BF16)), put(device, steps.normal(1, 256, BF16))
        rank, size = communicator.rank, communicator.size
        shapes = [(80 * size, 256), (4, 256), (256, 80 * size)]
        down, inject, up = (nybble.quantize(steps.normal(2, s, F32) / 4, "nvfp4").to(residual) for s in shapes)
        block = {"y": put(device, steps.normal(3, (5, 64), BF16)), "logits": put(device, steps.normal(4, (5, 4), F32))}
        expected = nybble.hyper_mix(residual, norm_weight, (down, inject), up, **block)
        down, up = down.slice(0, 80 * rank, 80 * rank + 80), up.slice(1, 80 * rank, 80 * rank + 80)
        results = nybble.hyper_mix(residual, norm_weight, (down, inject), up, **block, communicator=communicator)
        for result, whole in zip(results, expected, strict=True):
            assert (result.float() - whole.float()).norm() < 5e-3 * whole.float().norm()


def a_late_and_a_dead_process(device):
    """A process is killed, so this comes last."""
    communicator, x = communicator_on(device), torch.ones(3, device=device)
    is_last = communicator.rank == communicator.size - 1
    time.sleep(0.5 * is_last)
    assert communicator.all_reduce(x).tolist() == [communicator.size] * 3
    dist.barrier()
    hasty = communicator_on(device, timeout=1)
    if is_last:
        time.sleep(4)  # at first it is only silent
        os.kill(os.getpid(), signal.SIGKILL)
    with raises(RuntimeError, "(?i)did not hear from all its peers.*timed out"):
        hasty.all_reduce(x)
    for call in (lambda: communicator.all_reduce(x), communicator.check):
        with raises(RuntimeError, "did not hear from all its peers"):
            call()
    communicator.close()
