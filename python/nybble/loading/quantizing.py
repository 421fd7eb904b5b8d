"""Quantizing a model's matrices while it loads."""

import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import prod
from typing import Any

from nybble import frameworks
from nybble.checkpoint.tensors import naming
from nybble.layers import EACH, Architecture, Tensor
from nybble.loading.pieces import Pieces, sample, whole
from nybble.loading.precision import quantized_mtp_tensors, quantized_tensors
from nybble.loading.values import Value
from nybble.runtime.arrays import DeviceArray
from nybble.weights import Weight, quantize

Read = Callable[[Tensor], Value | Pieces]


@contextmanager
def quantizing(
    architecture: Architecture, read: Read, format: str, keep: str | None, gpu: int | None, runs_ahead: bool = True
) -> Iterator[Read]:
    """Gives a `read` whose matrices are in `format`. A GPU quantizes each on demand, and the CPU may run ahead."""
    chosen, unfit = quantized_tensors(architecture, format, keep)
    if unfit:
        warnings.warn(
            f"{len(unfit)} of {len(chosen) + len(unfit)} matrices stay as they are stored, since {format} cannot hold "
            f"their K: {unfit[0].name} has {unfit[0].shape[-1]}",
            stacklevel=9,
        )

    def source(tensor: Tensor) -> Value | Pieces:
        value = read(tensor)
        if isinstance(first := sample(value), Weight) and first.format != format:
            part = "head" if tensor == architecture.head else "body"
            raise ValueError(
                f"tensor {tensor.name} is {first.format} already, and quantizing it to {format} would add a second "
                f"error; leave out quantize, or set keep to {part!r}"
            )
        return value

    of_mtp = quantized_mtp_tensors(architecture.mtp, format, keep)

    def on_demand(tensor: Tensor) -> Value | Pieces:
        if tensor in of_mtp:  # in whatever low-bit format it has already, it is good enough for drafts
            return _quantized(tensor, read(tensor), format, gpu)
        return _quantized(tensor, source(tensor), format, gpu) if tensor in chosen else read(tensor)

    if gpu is not None or not runs_ahead:
        yield on_demand
        return
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        ahead = [tensor for tensor in chosen if EACH not in tensor.name]  # a gathered stack would wait as a copy
        largest_first = sorted(ahead, key=lambda tensor: -prod(tensor.shape))
        jobs = {tensor: pool.submit(_quantized, tensor, source(tensor), format, None) for tensor in largest_first}
        yield lambda tensor: jobs[tensor].result() if tensor in jobs else on_demand(tensor)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _quantized(tensor: Tensor, value: Value | Pieces, format: str, gpu: int | None) -> Value | Pieces:
    if isinstance(sample(value), Weight):
        return value
    if isinstance(value, Pieces) and len(tensor.shape) == 3:
        return Pieces(tensor, lambda experts: _quantized(tensor, value.read(experts), format, gpu), value.step)
    matrix: Any = whole(value)  # NVFP4 has one scale for all of it
    if gpu is not None and frameworks.cuda_device(matrix) is None:
        matrix = frameworks.like(matrix, DeviceArray.empty((1,), "uint8", gpu))
    with naming(tensor.name):
        return quantize(matrix, format)
