"""A bar on stderr, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Share = float | Callable[[], float]
"""From 0 to 1. A function is called only if there is a bar."""


@contextmanager
def progress(title: str, is_wanted: bool = True) -> Iterator[Callable[[Share], object]]:
    """Gives a function that shows how much is done."""
    if not (is_wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=1)
        yield lambda share: bar.update(task, completed=share() if callable(share) else share)
