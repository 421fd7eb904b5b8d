"""How far a long command has come, and how long it will still take."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from nybble.cli.terminal import note

_LOG_SECONDS = 5


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. A log gets a line every few seconds."""
    if sys.stderr and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        # By default the estimate looks back 30 s, which may be less than one step.
        with Progress(console=Console(stderr=True), transient=True, speed_estimate_period=3600) as bar:
            task = bar.add_task(label, total=total)
            bar.advance(task, 0)
            yield lambda count: bar.advance(task, count)
        return
    done, began = 0, time.monotonic()
    shown = began

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if done and time.monotonic() - shown >= _LOG_SECONDS:
            shown = time.monotonic()
            left = timedelta(seconds=round((shown - began) * (total - done) / done))
            note(f"{label} {done / total:.0%}, {left} left")

    yield advance
