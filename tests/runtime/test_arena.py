"""The arena, and graphs of ops that take their results from it."""

from itertools import pairwise

import numpy as np

import nybble
from nybble.runtime.arena import Arena, Region
from support.frameworks import normal


def test_live_arrays_never_overlap_and_dead_ones_are_reused(device):
    arena, rng, live, most = Arena(device, "a test"), np.random.default_rng(0), [], 0
    for _ in range(400):
        if len(live) > 5:
            del live[rng.integers(len(live))]
        live.append(arena.empty((int(rng.integers(2, 50_000)),), "float32")[1:])  # a view alone keeps its bytes
        spans = sorted((x.address, x.address + x.nbytes) for x in live)
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
        most = max(most, sum(x.nbytes for x in live))
    assert arena.nbytes <= 2 * most + device.granularity


def test_a_region_keeps_its_address_and_its_values_as_it_grows(device):
    region, values = Region(device), np.arange(1000, dtype=np.int32)
    region.grow(values.nbytes, "a test")
    device.upload(region.address, values)
    size = region.nbytes
    region.grow(3 * size + 1, "a test")
    device.copy(region.address + 3 * size - 8, region.address, values.nbytes)
    device.download(moved := np.empty_like(values), region.address + 3 * size - 8)
    np.testing.assert_array_equal(moved, values)
    region.shrink(size)
    assert region.nbytes == size


def test_a_graph_of_ops_replays_on_new_values(device):
    arena, launches = Arena(device, "a test"), []
    x = arena.empty((3, 64), "float32")
    with arena.serving(launches.append):
        y = nybble.rms_norm(nybble.rms_norm(x[1:], eps=0)[:, 32:], eps=1)
    graph = device.capture(launches)
    for seed in (1, 2):
        device.upload(x.address, values := normal(3, 64, dtype=np.float32, seed=seed))
        graph.replay()
        device.download(result := np.empty((2, 32), np.float32), y.address)
        half = values[1:, 32:] / np.sqrt((values[1:] ** 2).mean(1, keepdims=True))
        np.testing.assert_allclose(result, half / np.sqrt((half**2).mean(1, keepdims=True) + 1), rtol=1e-5)
