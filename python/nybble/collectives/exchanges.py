"""The collectives of a tensor-parallel model's forward: on the CPU, through our kernels, and through NCCL.

On a GPU they run within an arena's scope, like every op of a forward.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nybble._checks import show
from nybble.collectives.communicator import Communicator
from nybble.dispatch import call
from nybble.dispatch.adapters.numpy import perform
from nybble.dispatch.options import DTYPES, eps_bits, offset_bits
from nybble.frameworks import Array
from nybble.runtime.arena import SCOPE, launch_in_scope
from nybble.runtime.arrays import DeviceArray

if TYPE_CHECKING:
    from nybble.runtime.driver import Device

Gather = Callable[[Any], list[Any]]

_MOST_BYTES = 8 << 20  # of one kernel's message; a prefill's are sent some rows at a time
_TIMEOUT = 30.0  # for a rank that hangs. One that dies is noticed at once


class Exchange(ABC):
    """Arrays are ``[T, width]``, of the same shape on all ranks, and contiguous except in `norm`."""

    is_batch_invariant = True  # a row's sum has the same bits whatever rows come with it

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    @abstractmethod
    def sum(self, x: Array) -> Array: ...

    @abstractmethod
    def gather(self, x: Array) -> Array:
        """The columns of all ranks."""

    def sum_and_norm(self, x: Array, residual: Array, weight: Array, eps: float) -> Array:
        """``rms_norm(sum(x), weight, residual=residual)``."""
        return call("add_rms_norm", [self.sum(x), weight, residual], _norm_options(x, eps))[0]

    def norm(self, xs: Sequence[Array], weights: Sequence[Array], eps: float) -> Sequence[Array]:
        """This rank's columns of ``rms_norm(gather(x))``, for a pair. A weight is its own, once for each rank."""
        pairs = zip(xs, weights, strict=True)
        wholes = (call("rms_norm", [self.gather(x), weight], _norm_options(x, eps))[0] for x, weight in pairs)
        return [y.reshape(len(y), self.size, -1)[:, self.rank] for y in wholes]

    def fused_with(self, streams: Array) -> Communicator | None:
        """For `hyper_mix`, if it can sum a branch on its way to these residual streams."""
        return None

    def check(self) -> None:  # noqa: B027 - only our kernels report later
        """Raises if a call that has ended has failed."""

    def abort(self) -> None:  # noqa: B027 - the CPU's calls end with their sockets
        """From any thread, when a peer has died: end the calls that wait for it."""

    def close(self) -> None:
        self.abort()


def connect(rank: int, size: int, gather: Gather, device: "Device | None") -> Exchange:
    """Every rank calls this, and all come to the same choice."""
    if (choice := os.environ.get("NYBBLE_COLLECTIVES", "")) not in ("", "nccl"):
        raise ValueError(f"NYBBLE_COLLECTIVES is {show(choice)}, but must be 'nccl' or empty")
    if device is None:
        return _OnHost(Communicator(gather, device="cpu"))
    if choice:
        return _ThroughNccl(rank, size, gather, device, "NYBBLE_COLLECTIVES is 'nccl'")
    communicator = Communicator(gather, device=f"cuda:{device.index}", max_bytes=_MOST_BYTES, timeout=_TIMEOUT)
    if communicator._obstacle:
        return _ThroughNccl(rank, size, gather, device, communicator._obstacle)
    return _OverPeerMemory(communicator)


def _norm_options(x: Array, eps: float) -> tuple[int, ...]:
    return eps_bits("rms_norm", eps), offset_bits("rms_norm", 0.0), 1, 0, DTYPES.index(x.dtype.name)


class _OnHost(Exchange):
    """Its calls are replayed with a step's ops, so their results stay in place."""

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(communicator.rank, communicator.size)
        self._communicator = communicator

    def sum(self, x: Array) -> Array:
        y = np.empty(x.shape, x.dtype)
        perform(partial(self._communicator.all_reduce, x, out=y))
        return y

    def gather(self, x: Array) -> Array:
        y = np.empty((len(x), self.size * x.shape[1]), x.dtype)
        perform(lambda: self._communicator.all_gather(np.ascontiguousarray(x), out=y))
        return y


class _OverPeerMemory(Exchange):
    def __init__(self, communicator: Communicator) -> None:
        super().__init__(communicator.rank, communicator.size)
        self._communicator = communicator

    def sum(self, x: Array) -> Array:
        y = _empty(x.shape, x)
        for rows in _messages(y):
            self._communicator.all_reduce(x[rows], out=y[rows])
        return y

    def gather(self, x: Array) -> Array:
        y = _empty((len(x), self.size * x.shape[1]), x)
        for rows in _messages(y):
            self._communicator.all_gather(x[rows], out=y[rows])
        return y

    def sum_and_norm(self, x: Array, residual: Array, weight: Array, eps: float) -> Array:
        y = _empty(x.shape, x)
        for rows in _messages(y):
            self._communicator.all_reduce_norm(x[rows], weight, residual=residual[rows], eps=eps, out=y[rows])
        return y

    def norm(self, xs: Sequence[Array], weights: Sequence[Array], eps: float) -> Sequence[Array]:
        own = [weight[: x.shape[1]] for x, weight in zip(xs, weights, strict=True)]
        return cast(Sequence[Array], self._communicator.sharded_rms_norm(xs, own, eps=eps))

    def fused_with(self, streams: Array) -> Communicator | None:
        return self._communicator if self._communicator._fused_message(streams) else None

    def check(self) -> None:
        self._communicator.check()

    def abort(self) -> None:
        if buffers := self._communicator._buffers:
            buffers.give_up()

    def close(self) -> None:
        self._communicator.close()


def _messages(y: DeviceArray) -> Iterator[slice]:
    step = max(_MOST_BYTES // (-(-y.shape[1] // 8) * 8 * y.dtype.itemsize), 1)
    return (slice(start, start + step) for start in range(0, len(y), step))


class _ThroughNccl(Exchange):
    def __init__(self, rank: int, size: int, gather: Gather, device: "Device", reason: str) -> None:
        from nybble.collectives import nccl

        super().__init__(rank, size)
        try:
            nccl.library()
        except RuntimeError as error:
            raise RuntimeError(f"{reason}, and {error}") from None
        self._nccl = nccl.Nccl(rank, size, gather, device)
        self.is_batch_invariant = size == 2  # NCCL's order of the terms depends on the message's size

    def sum(self, x: Array) -> Array:
        y = _empty(x.shape, x)
        launch_in_scope(partial(self._nccl.all_reduce, x, y))
        return y

    def gather(self, x: Array) -> Array:
        """NCCL joins whole arrays, so each rank's is then copied to its columns."""
        copy_rows = self._nccl.copy_rows
        parts, y = _empty((self.size, *x.shape), x), _empty((len(x), self.size * x.shape[1]), x)
        launch_in_scope(partial(copy_rows, parts[self.rank], x))
        launch_in_scope(partial(self._nccl.all_gather, parts[self.rank], parts))
        for rank in range(self.size):
            launch_in_scope(partial(copy_rows, y.reshape(len(x), self.size, -1)[:, rank], parts[rank]))
        return y

    def abort(self) -> None:
        self._nccl.abort()


def _empty(shape: Sequence[int], like: DeviceArray) -> DeviceArray:
    scope = SCOPE.get()
    assert scope
    return scope.arena.empty(shape, like.dtype.name)
