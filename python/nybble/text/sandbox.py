"""Runs chat templates in worker processes, within limits.

A template comes with a checkpoint, so it is a stranger's program. Jinja's sandbox keeps it from files and from Python's
internals, but not from ``9 ** 9 ** 9`` or from comparing two huge lists, which no thread can interrupt. Only the
operating system can bound those. Workers start on first use, serve one call after another, and end with this process.
"""

import atexit
import json
import marshal
import os
import queue
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
import markupsafe

from nybble._checks import one_line

_SECONDS = 3.0  # of processor time, so that a busy machine changes nothing
_MEMORY = 512 << 20
_OUTPUT, _OUTPUT_PER_INPUT = 1_000_000, 8  # characters, and more for each byte of the variables
_WORKERS = 4  # further threads wait for their turn


class TemplateError(ValueError):
    """A template failed on its input, within its limits."""


def run(source: str, variables: dict[str, Any], now: datetime) -> str:
    """Render a template. `variables` hold only built-in types, and `now` is the time that ``strftime_now`` gives."""
    longest = _OUTPUT + _OUTPUT_PER_INPUT * len(marshal.dumps(variables))
    request = marshal.dumps((source, variables, now.isoformat(), longest))
    worker = _idle.get()
    try:
        answer = worker.ask(request)
    finally:
        _idle.put(worker)
    if "limit" in answer:
        limits = {
            "time": f"{_SECONDS:g} seconds",
            "memory": f"{_MEMORY >> 20} MiB of memory",
            "output": f"{longest:,} characters of output",
            "depth": "nesting and recursion",
        }
        raise ValueError(f"the chat template went past its limit of {limits[answer['limit']]} on this prompt")
    if "error" in answer:
        message = "".join(c for c in one_line(answer["error"]) if c.isprintable())
        raise TemplateError(f"the chat template failed on this prompt: {message}")
    return answer["text"]


class _Worker:
    def __init__(self) -> None:
        self._process: Any = None

    def ask(self, request: bytes) -> dict[str, str]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = _start()
        answer: dict[str, str] = {}
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.write(len(request).to_bytes(8) + request)
                self._process.stdin.flush()
            line = self._process.stdout.readline()
            if line.endswith(b"\n"):
                answer = json.loads(line)
            elif (status := self._process.wait()) == -signal.SIGPROF:
                answer = {"limit": "time"}
            else:
                answer = {"error": f"the process that runs it ended with status {status}"}
            return answer
        finally:
            if not answer or "limit" in answer:  # after Ctrl-C, its late answer would go to the next caller
                self.stop()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:  # closes the pipes, and waits
                process.kill()


def _start() -> "subprocess.Popen[bytes]":
    # The worker skips site-packages, which is quicker, and is told where this process found Jinja.
    folders = [str(Path(package.__path__[0]).parent) for package in (jinja2, markupsafe)]
    launch = f"import runpy, sys; sys.path += {folders!a}; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    script = Path(__file__).with_name("template_worker.py")
    return subprocess.Popen(
        [sys.executable, "-S", "-P", "-c", launch, script, str(_MEMORY), str(_SECONDS)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C in a terminal is not meant for it
    )


def _new_workers() -> None:
    """Also after a fork, since two processes cannot share a pipe."""
    global _idle
    _idle = queue.LifoQueue()  # the last one used comes first, so a single thread needs a single process
    for _ in range(_WORKERS):
        _idle.put(_Worker())


@atexit.register
def stop_workers() -> None:
    for worker in list(_idle.queue):
        worker.stop()


_idle: "queue.LifoQueue[_Worker]"
_new_workers()
os.register_at_fork(after_in_child=_new_workers)
