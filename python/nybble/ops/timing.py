"""Finds the fastest kernel for a matmul by running them all."""

from collections.abc import Sequence
from itertools import product
from statistics import median

import numpy as np

from nybble import _core
from nybble.dispatch.adapters.dlpack import view_of
from nybble.dispatch.choices import Choice, with_choice
from nybble.dispatch.declared import OPS
from nybble.frameworks import Array, streams
from nybble.runtime.driver import Buffer, Device
from nybble.runtime.dtypes import dtype_named

MAX_SPLITS = 8
_EVICTION_BYTES = 256 << 20  # several times any L2 cache
_REPEATS = 9
_WORTHWHILE = 0.97  # of the heuristic's time; a smaller gain may be noise


def fastest(device: Device, shape: tuple[int, int], weights: list[Array], integers: Sequence[int]) -> Choice:
    """`shape` is that of x, and `weights` are the op's arrays after it."""
    op, buffers = OPS["linear"], list[Buffer]()

    def allocate(shape: tuple[int, ...], dtype: str) -> _core.View:
        buffers.append(device.allocate(int(np.prod(shape)) * dtype_named(dtype).itemsize, "tuning"))
        return _core.View.from_address(buffers[-1].address, shape, dtype, device.index)

    streams.synchronize_all(device.index)
    x = allocate(shape, "bfloat16" if device.kernels.has_bf16 else "float16")
    eviction = allocate((_EVICTION_BYTES,), "uint8")
    # Tensor cores run faster on zeros than on real data.
    device.upload(x.address, np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype_named(x.dtype)))
    views = [x, *(view_of("tune", array, device.stream_handle) for array in weights)]
    results = [allocate(*result) for result in op.plan(views, integers)]

    def seconds(choice: Choice, repeats: int) -> float:
        spans = []
        for _ in range(repeats):
            # A model's other weights push this one out of the cache. Reading also lets the host get ahead of the GPU.
            for _ in range(2):
                device.kernels.read(eviction.address, _EVICTION_BYTES, device.stream)
            start = device.record()
            op.run(views, with_choice(integers, choice), results, None, device.stream_handle)
            spans.append((start, device.record()))
        return median(end.seconds_since(start) for start, end in spans)

    with device.lock, device.current():
        best, limit = (0, 0), _WORTHWHILE * seconds((0, 0), _REPEATS)
        for choice in product(range(1, device.kernels.linear_tiles + 1), range(1, MAX_SPLITS + 1)):
            seconds(choice, 1)  # a kernel's first launch loads it
            if seconds(choice, 1) < 1.25 * limit and (time := seconds(choice, _REPEATS)) < limit:
                best, limit = choice, time
    return best
