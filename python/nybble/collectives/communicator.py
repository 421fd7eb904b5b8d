"""The `Communicator` class."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, prod
from typing import TYPE_CHECKING, Any, NoReturn, Self

from nybble import dispatch
from nybble._checks import gpu_index, integer, number, one_line, show
from nybble.collectives import alone, calls, host
from nybble.collectives.calls import MOST_BYTES, Call, outline
from nybble.collectives.group import group_from
from nybble.dispatch.declared import OPS
from nybble.dispatch.options import checked, choice, eps_bits, given, offset_bits
from nybble.frameworks import Array
from nybble.frameworks.imports import IMPORTED

if TYPE_CHECKING:
    from nybble.collectives.buffers import Buffers
    from nybble.runtime.driver import Device

_CODECS, _CODEC_BITS = (None, "int8", "int6", "int4"), (0, 8, 6, 4)
_USUAL_BYTES, _DAY = 2 << 20, 86400
_MOST_BLOCKS = 31  # kMostWorkers of cuda/collectives/peer_buffers.cuh
_SILENCE = 1  # the other cause of a kernel's failure is a mismatch
_START_OVER = "close the Communicator and make a new one on every rank"


class Communicator:
    """Collectives among the ranks that share a model. Every rank makes one, and then the same calls in the same order.

    Small messages among up to 8 GPUs of one host go through kernels that write to each other's memory. They run on the
    current stream, of which a rank uses one at a time, and can be captured in a graph. Other GPU arrays go to the
    process group. Host arrays are gathered through the group, and reduced by NumPy.

    Args:
        group: A process group of torch.distributed, or a function that takes an object and returns the list of every
            rank's, such as mpi4py's ``allgather``.
        device: "cuda:N" is this rank's GPU, "cuda" the current one, and "cpu" none. "auto" is "cuda" if there is a GPU.
        max_bytes: The largest message that the kernels take, the same on all ranks and at most 128 MiB. A rank sets
            aside four times as much GPU memory.
        timeout: The seconds for which a call waits for a peer, before it takes it to be dead.
    """

    def __init__(
        self, group: Any, *, device: str = "auto", max_bytes: int = _USUAL_BYTES, timeout: float = 60.0
    ) -> None:
        max_bytes = integer("Communicator: max_bytes", max_bytes, 0, MOST_BYTES)
        self._timeout_ms = ceil(1000 * number("Communicator: timeout", timeout, 0, _DAY, above=True))
        gpu, failure = None, None
        try:
            gpu = _open(device)
        except RuntimeError as error:  # for all to hear, or they would wait for this rank
            failure = str(error)
        self._gpu = None if gpu is None else gpu.index
        self._group = group_from(group, self._gpu)
        self._size = self._group.size
        _agree(self._group.gather((failure, gpu is not None, max_bytes)))

        self._status, self._fault = ctypes.c_int32(0), ""
        self._max_bytes, self._obstacle = -1, ""
        self._peers: tuple[int, ...] = ()
        self._buffers: Buffers | None = None
        if gpu is not None:
            self._connect(gpu, max_bytes if self._size > 1 else max(max_bytes, _USUAL_BYTES))

    def _connect(self, gpu: "Device", max_bytes: int) -> None:
        from nybble.collectives.buffers import connect

        buffers, process = connect(self._group, gpu, max_bytes), os.getpid()
        if isinstance(buffers, str):
            self._obstacle = buffers
            return
        self._buffers, self._status, self._max_bytes = buffers, buffers.status, max_bytes
        status = ctypes.addressof(buffers.status)
        self._peers = (self.rank, self._size, max_bytes, self._timeout_ms, status, *buffers.addresses)
        # The child of a fork cannot call the driver.
        self._finalizer = weakref.finalize(self, lambda: os.getpid() == process and buffers.release(patient=False))
        self._finalizer.atexit = False

    @property
    def rank(self) -> int:
        """This rank's number in the group."""
        return self._group.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    def all_reduce(
        self,
        x: Array,
        addend: Array | None = None,
        *,
        codec: str | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """Sum ``x`` over the ranks, in float32 and in their order, so that all get the same bits.

        Args:
            x: A contiguous array of bfloat16, float16 or float32. The result has its shape and dtype.
            addend: Like ``x``. Each rank first adds its own, and rounds the sum to the dtype.
            codec: "int8", "int6" or "int4" sends integers, with a scale for every 32 values, and so loses precision.
                What goes to the process group is sent as it is.
            out, stream: As for `linear`.
        """
        shape, itemsize, gpu = outline(x, "all_reduce: x")
        arrays = [x] if addend is None else [x, *checked("all_reduce", addend=addend)]
        bits = 0 if codec is None else _CODEC_BITS[choice("all_reduce: codec", codec, _CODECS)]
        integers = len(arrays) - 1, bits if self._size > 1 else 0
        return self._run("all_reduce", arrays, integers, out, stream, gpu, prod(shape) * itemsize)[0]

    def all_reduce_norm(
        self,
        x: Array,
        weight: Array | None = None,
        *,
        residual: Array,
        eps: float = 1e-6,
        offset: float = 0.0,
        out: Array | None = None,
        stream: Any = None,
    ) -> tuple[Array, Array]:
        """Compute ``rms_norm(all_reduce(x), weight, residual=residual)`` at once, and return ``(y, residual)``.

        Args:
            x: ``[..., D]`` in bfloat16, float16 or float32.
            weight, residual, eps, offset: As for `rms_norm`. The residual is updated in place, except in JAX.
            out, stream: As for `linear`.
        """
        name = "all_reduce_norm"
        shape, itemsize, gpu = outline(x, "all_reduce_norm: x")
        arrays = [x, *given(name, weight=weight), *checked(name, residual=residual)]
        integers = _norm_options(name, eps, offset, weight is not None)
        nbytes = prod(shape[:-1]) * -(-shape[-1] // 8) * 8 * itemsize if shape else 0
        y, residual = self._run(name, arrays, integers, out, stream, gpu, nbytes)
        return y, residual

    def sharded_rms_norm(
        self,
        x: Array | Sequence[Array],
        weight: Array | Sequence[Array] | None = None,
        *,
        eps: float = 1e-6,
        offset: float = 0.0,
        out: Array | Sequence[Array] | None = None,
        stream: Any = None,
    ) -> Array:
        """Compute this rank's columns of `rms_norm`, for rows whose columns are spread over the ranks.

        Args:
            x: ``[..., d]`` in bfloat16, float16 or float32, where d may differ among the ranks. Or a ``(q, k)`` pair of
                the same leading shape, each normalized on its own. ``weight``, ``out`` and the result are then pairs.
            weight: ``[d]``, for this rank's columns.
            eps, offset: As for `rms_norm`.
            out, stream: As for `linear`.
        """
        name = "sharded_rms_norm"
        integers = _norm_options(name, eps, offset, weight is not None)
        if not isinstance(x, (list, tuple)):
            shape, _, gpu = outline(x, "sharded_rms_norm: x")
            arrays = [x, *given(name, weight=weight)]
            return self._run(name, arrays, integers, out, stream, gpu, 8 * prod(shape[:-1]) * self._size)[0]
        arrays = _pair("x", x)
        shape, _, gpu = outline(x[0], "sharded_rms_norm: x[0]")
        if weight is not None:
            arrays = [array for part in zip(arrays, _pair("weight", weight), strict=True) for array in part]
        outs = None if out is None else _pair("out", out)
        return self._run(f"{name}_pair", arrays, integers, outs, stream, gpu, 16 * prod(shape[:-1]) * self._size)

    def all_gather(self, x: Array, *, axis: int = -1, out: Array | None = None, stream: Any = None) -> Array:
        """Join every rank's ``x`` along an axis, in their order and bit for bit.

        Args:
            x: A contiguous array of any dtype, and of the same shape on all ranks.
            out, stream: As for `linear`.
        """
        shape, itemsize, gpu = outline(x, "all_gather: x")
        if not shape:
            raise ValueError("all_gather: x is a single number, but needs an axis to be joined along")
        axis = integer("all_gather: axis", axis, -len(shape), len(shape) - 1) % len(shape)
        return self._run("all_gather", [x], (axis,), out, stream, gpu, prod(shape) * itemsize * self._size)[0]

    def all_argmax(self, values: Array, ids: Array, *, out: Array | None = None, stream: Any = None) -> Array:
        """From one candidate of each rank for each row, return the id of the highest value.

        Ties go to the lowest id, and NaN loses to any number. A negative id does not count, and a row that has no other
        gives -1.

        Args:
            values: ``[T]`` in bfloat16, float16 or float32.
            ids: int32 or int64 ``[T]``. The result has their dtype.
            out, stream: As for `linear`.
        """
        shape, _, gpu = outline(values, "all_argmax: values")
        arrays = [values, *checked("all_argmax", ids=ids)]
        return self._run("all_argmax", arrays, (), out, stream, gpu, 16 * prod(shape) * self._size)[0]

    def check(self) -> None:
        """Raise RuntimeError if a call has failed, which ends the communicator's use.

        Kernels report to the host without being waited for, so synchronize first to hear of the latest. Every call
        starts with this check.
        """
        if status := self._status.value:
            self._end(self._fault or self._explain(status))
            raise RuntimeError(self._fault)

    def close(self) -> None:
        """Wait for the work on this rank's GPU, and free the buffers. It needs no peer to answer.

        Graphs that captured a call must not be replayed afterwards. It raises a failure that no call has raised.
        """
        buffers, self._buffers, is_known = self._buffers, None, bool(self._fault)
        self._end("the Communicator is closed")
        if buffers is not None:
            self._finalizer.detach()
            if (status := buffers.release(patient=True)) and not is_known:
                raise RuntimeError(self._explain(status))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is not None:
            self._end("the Communicator is closed")  # so that close hides no exception behind its own
        self.close()

    def __repr__(self) -> str:
        place = "the CPU" if self._gpu is None else f"cuda:{self._gpu}"
        unused = f", without its kernels: {self._obstacle}" if self._obstacle else ""
        return f"<Communicator of rank {self.rank} of {self._size} on {place}{unused}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be copied or pickled; each rank makes its own")

    def _run(
        self,
        name: str,
        arrays: list[Array],
        integers: tuple[int, ...],
        out: Any,
        stream: Any,
        gpu: int | None,
        nbytes: int,
    ) -> tuple[Array, ...]:
        """`nbytes` is what the op holds against max_bytes, and `out` is a list for an op with several outputs."""
        torch = IMPORTED["torch"]
        if torch is not None and torch.compiler.is_dynamo_compiling():
            # A compiler would drop or move a call whose result it does not need, and the peers would wait for it.
            untraced: Callable[..., tuple[Array, ...]] = torch.compiler.disable(self._run)
            return untraced(name, arrays, integers, out, stream, gpu, nbytes)
        if self._status.value:
            self.check()
        has_outs = type(out) is list and OPS[name].outputs > 1
        if gpu == self._gpu and nbytes <= self._max_bytes and not has_outs:
            return dispatch.call(name, arrays, self._peers + integers, out=out, stream=stream)
        call = Call(name, arrays, integers, out if has_outs else given(name, out=out), stream)
        if gpu is None:
            return host.run(call, self._size, self._gather)
        if gpu != self._gpu:
            own = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
            raise ValueError(f"{name}: the arrays are on cuda:{gpu}, but the Communicator's device is {own}")
        return calls.run_on_gpu(call, gpu, self._size, self._work(call, nbytes))

    def _fused_message(self, streams: Array) -> tuple[int | None, int] | None:
        """Its GPU and bytes, if the first kernel of `hyper_mix` can sum a branch, which it sends for each stream."""
        shape, itemsize, gpu = outline(streams, "hyper_mix: residual")
        rows = prod(shape[:-1])
        nbytes = rows * -(-prod(shape[-1:]) // 8) * 8 * itemsize
        return (gpu, nbytes) if gpu == self._gpu and 0 < rows <= _MOST_BLOCKS and nbytes <= self._max_bytes else None

    def _work(self, call: Call, nbytes: int) -> calls.Work:
        if nbytes <= self._max_bytes:
            integers = self._peers + call.integers
            return lambda views, outs, stream: OPS[call.name].run(views, integers, outs, None, stream)
        if self._size == 1:
            return partial(alone.run, self._peers, call)
        if self._group.process_group is not None:
            from nybble.collectives import through_group

            return partial(through_group.run, self._group.process_group, call)
        remedy = "make the Communicator from a process group of torch.distributed"
        if self._obstacle:
            raise RuntimeError(f"{call.name}: {self._obstacle}; {remedy}")
        raise ValueError(
            f"{call.name}: the message takes {nbytes} bytes, but max_bytes is {self._max_bytes}; raise that, or "
            + remedy
        )

    def _gather(self, item: object) -> list[Any]:
        try:
            return self._group.gather(item, self._timeout_ms / 1000)
        except Exception as error:  # whatever it was, the ranks are no longer in step
            self._end(f"rank {self.rank} did not hear from all its peers ({one_line(error)}); {_START_OVER}")
            raise RuntimeError(self._fault) from error

    def _explain(self, status: int) -> str:
        peer, seconds = status >> 8, self._timeout_ms / 1000
        if status & 0xFF == _SILENCE:
            cause = f"rank {peer} did not answer rank {self.rank} within {seconds:g} s"
        else:
            cause = f"rank {peer} made another call than rank {self.rank}: of another kind, size, dtype or codec"
        return f"{cause}; the results since then are not valid, so {_START_OVER}"

    def _end(self, fault: str) -> None:
        self._status, self._fault = ctypes.c_int32(-1), fault


def _open(device: str) -> "Device | None":
    if (index := gpu_index("Communicator: device", device)) is None:
        return None
    from nybble.collectives import ipc
    from nybble.runtime import driver

    if device == "auto" and not driver.fault() and not driver.device_count():
        return None
    return driver.Device.get(ipc.current_gpu() if ":" not in device and driver.device_count() else index)


def _agree(settings: list[tuple[str | None, bool, int]]) -> None:
    failures, have_gpus, limits = map(list, zip(*settings, strict=True))
    for rank, failure in enumerate(failures):
        if failure:
            raise RuntimeError(f"Communicator: rank {rank} has no device: {failure}")
    if len(set(have_gpus)) > 1:
        raise ValueError(
            f"Communicator: device is a GPU on rank {have_gpus.index(True)} and the CPU on rank "
            f"{have_gpus.index(False)}, but must be of one kind on all"
        )
    if len(set(limits)) > 1:
        raise ValueError(f"Communicator: max_bytes is {limits} on the ranks, but must be the same on all")


def _norm_options(name: str, eps: object, offset: object, has_weight: bool) -> tuple[int, ...]:
    integers = eps_bits(name, eps), offset_bits(name, offset), int(has_weight)
    if offset and not has_weight:
        raise ValueError(f"{name}: offset is {show(offset)}, but there is no weight to add it to; leave it out")
    return integers


def _pair(name: str, pair: object) -> list[Array]:
    if not isinstance(pair, (list, tuple)) or len(pair) != 2:
        needed = "one array or a (q, k) pair" if name == "x" else "a pair like x"
        raise ValueError(f"sharded_rms_norm: {name} is {show(pair)}, but must be {needed}")
    return checked("sharded_rms_norm", **{f"{name}[0]": pair[0], f"{name}[1]": pair[1]})
