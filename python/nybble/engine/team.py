"""The processes of a tensor-parallel model's other ranks, as rank 0 sees them. They live and die together."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from nybble._checks import one_line
from nybble.collectives.exchanges import Exchange
from nybble.runtime.interrupts import uninterrupted

# It takes this process's path, so that it finds the same nybble.
PROGRAM = "import sys; sys.path[:] = sys.argv[4:]; from nybble.engine.follower import main; main()"
_GRACE = 2.0  # the seconds that a rank has to end by itself


class Team:
    """Each follower has a socket, on which it gets commands in one order, and answers those that are questions.

    Attributes:
        fault: Why the team is no more.
        exchange: To be aborted then.
    """

    def __init__(self, size: int) -> None:
        self.size, self.fault, self._pid = size, "", os.getpid()
        self.exchange: Exchange | None = None
        self._sockets: list[socket.socket] = []
        self._lines: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._outbox, self._sending, self._ending = deque[bytes](), threading.Lock(), threading.RLock()

    def start(self) -> None:
        for rank in range(1, self.size):
            ours, theirs = socket.socketpair()
            ours.setblocking(True)  # whatever the program's default timeout
            theirs.setblocking(True)
            self._sockets.append(ours)
            self._lines.append(Connection(os.dup(ours.fileno())))
            command = [sys.executable, "-c", PROGRAM, *map(str, (rank, theirs.fileno(), self._pid, *sys.path))]
            with theirs, uninterrupted():  # in a session of its own, since Ctrl-C in a terminal is not meant for it
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
                )
                self._processes.append(process)
            threading.Thread(target=self._watch, args=(rank,), name=f"nybble rank {rank}", daemon=True).start()

    def check(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("this process is a fork, but the model's ranks belong to its parent; load it again")
        if self.fault:
            raise RuntimeError(self.fault)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Once the others have begun something, nothing may keep this rank from it.

        Ctrl-C waits. Any other exception, as from a timer's signal, leaves the ranks out of step, and so ends them.
        """
        self.check()
        with uninterrupted():
            try:
                yield
            except BaseException as error:
                self.end(f"a step failed on rank 0 ({one_line(repr(error))}); load the model again")
                if not isinstance(error, Exception):
                    raise
                raise RuntimeError(self.fault) from error

    def tell(self, *command: object) -> None:
        """It is on its way on return."""
        self._outbox.append(pickle.dumps(command))
        self._flush(wait=True)
        self.check()

    def mention(self, *command: object) -> None:
        """It never raises, nor waits for a `tell`, in the middle of which the garbage collector may call it."""
        self._outbox.append(pickle.dumps(command))
        self._flush(wait=False)

    def ask(self, *command: object) -> list[Any]:
        with self.in_step():
            self.tell(*command)
            answers = self._receive_all()
        return _without_errors(answers)

    def answers(self) -> list[Any]:
        """One of each follower. If any is an error, it is raised once all have been read."""
        return _without_errors(self._receive_all())

    def gather(self, item: object) -> list[Any]:
        """Every rank's item. The followers' side is `follower.Line.gather`."""
        items = [item, *self.answers()]
        self.tell("gathered", items)
        return items

    def end(self, fault: str, *, gently: bool = False) -> None:
        """Only the first reason counts. On return no follower is left."""
        if os.getpid() != self._pid:
            return
        with self._ending:
            if self.fault:
                return
            self.fault, exchange, self.exchange = fault, self.exchange, None
            for each in self._sockets:
                with each, suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
            with suppress(RuntimeError):  # of a GPU that has failed
                if exchange:
                    exchange.close() if gently else exchange.abort()
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE if gently else 0)
                process.kill()
            for process in self._processes:
                process.wait()

    def _flush(self, wait: bool) -> None:
        with uninterrupted():
            while self._outbox and self._sending.acquire(wait):
                try:
                    while self._outbox:
                        self._send(self._outbox.popleft())
                finally:
                    self._sending.release()
                wait = False

    def _send(self, message: bytes) -> None:
        for rank, line in enumerate(self._lines if os.getpid() == self._pid else (), 1):
            try:
                line.send_bytes(message)
            except OSError:
                self._lose(rank)

    def _receive_all(self) -> list[Any]:
        return [self._receive(rank) for rank in range(1, self.size)]

    def _receive(self, rank: int) -> Any:
        try:
            return self._lines[rank - 1].recv()
        except (EOFError, OSError):
            self._lose(rank)
            raise RuntimeError(self.fault) from None

    def _watch(self, rank: int) -> None:
        self._processes[rank - 1].wait()
        self._lose(rank)

    def _lose(self, rank: int) -> None:
        if not self.fault:
            with suppress(subprocess.TimeoutExpired):
                self._processes[rank - 1].wait(_GRACE)
            status = self._processes[rank - 1].returncode or 0
            cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            self.end(f"rank {rank} of {self.size} {cause}; load the model again")


def _without_errors(answers: list[Any]) -> list[Any]:
    for rank, answer in enumerate(answers, 1):
        if isinstance(answer, Exception):
            raise type(answer)(f"rank {rank}: {answer}")
    return answers
