"""The `nybble` command. Text goes to stdout; progress, speed and errors go to stderr."""

import io
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import nybble
from nybble._checks import one_line
from nybble.cli.bench import bench
from nybble.cli.chat import chat
from nybble.cli.compare import compare
from nybble.cli.generate import generate
from nybble.cli.info import info
from nybble.cli.quantize import quantize
from nybble.cli.serve import serve
from nybble.cli.terminal import note

app = typer.Typer(
    help="Run language models, fast.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for _command in (generate, chat, serve, quantize, compare, bench, info):
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"nybble {nybble.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", "-v", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Declares the options that come before a command."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    if sys.stdout is None:  # print would drop the text without an error
        _fail("stdout is closed, so the result would be lost", 1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write what the locale cannot encode. Only a terminal has to make do with that.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        with warnings.catch_warnings(action="always", category=UserWarning):
            warnings.showwarning = lambda message, *_, **__: note(f"nybble: {one_line(message)}")
            # Typer itself ends quietly on Ctrl-C and on a closed pipe.
            sys.exit(app(arguments or ["--help"], prog_name="nybble", standalone_mode=False) or 0)
    except (ValueError, TypeError, MemoryError, RuntimeError, OSError) as error:
        _fail(str(error) or type(error).__name__, 1)
    except Exception as error:
        # Usage errors are of Click's classes or of Typer's private copies, depending on Typer's version.
        if not hasattr(error, "format_message"):
            sys.excepthook = lambda *failure: note("".join(traceback.format_exception(*failure)), end="")
            raise
        _fail(error.format_message(), 2)


def _fail(message: str, status: int) -> NoReturn:
    note(f"nybble: {one_line(message)}")
    sys.exit(status)
