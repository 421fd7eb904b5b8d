"""The `nybble` command. Text goes to stdout; progress, speed and errors go to stderr."""

import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from nybble._checks import one_line
from nybble.cli.bench import bench
from nybble.cli.generate import chat, generate
from nybble.cli.info import info
from nybble.cli.quantize import quantize

app = typer.Typer(help="Run language models, fast.", add_completion=False, pretty_exceptions_enable=False)
for _command in (generate, chat, quantize, bench, info):
    app.command()(_command)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale cannot encode
    try:
        # Typer itself ends quietly on Ctrl-C and on a closed pipe.
        sys.exit(app(arguments or ["--help"], prog_name="nybble", standalone_mode=False) or 0)
    except (ValueError, TypeError, MemoryError, RuntimeError, OSError) as error:
        _fail(str(error) or type(error).__name__, 1)
    except Exception as error:
        # Usage errors are of Click's classes or of Typer's private copies, depending on Typer's version.
        if not hasattr(error, "format_message"):
            raise
        _fail(error.format_message(), 2)


def _fail(message: str, status: int) -> NoReturn:
    print(f"nybble: {one_line(message)}", file=sys.stderr)
    sys.exit(status)
