"""`nybble compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nybble
from nybble.cli import options
from nybble.cli.progress import progress
from nybble.quantization import comparison, documents


def compare(
    original: Annotated[str, Argument(help=options.SOURCES)],
    other: Annotated[str, Argument(help="Another, with the same vocabulary.")],
    text: Annotated[
        Path | None, Option(help="A file of text, or JSONL of texts or chats. By default the original writes some.")
    ] = None,
    device: options.Device = "auto",
) -> None:
    """Measure how far one model's predictions are from another's."""
    given = None if text is None else documents.read("--text", text)
    rows = measure(original, other, given, device)
    sizes = [comparison.stored_bytes(source) / 1e6 for source in (other, original)]
    show(rows | {"Size": f"{sizes[0]:,.1f} MB, from {sizes[1]:,.1f} MB"})


def measure(
    original: str, other: str | Path, given: Sequence[documents.Document] | None, device: str
) -> dict[str, str]:
    first, second = (nybble.load(source, device=device, speculate=None) for source in (original, other))
    if given is None:
        options.note("Comparing on the original's own text, which favors a model calibrated on such; see --text")
    ids = comparison.own_text(first) if given is None else comparison.tokenized(first, given)
    with progress("Comparing", sum(map(len, ids))) as advance:
        (result,) = comparison.compare(first, [second], ids, advance)
    return {
        "Tokens": f"{result.tokens:,}",
        "KL divergence": f"{result.divergence:.4g}",
        "Standard error": "unknown, from one document" if result.error is None else f"{result.error:.2g}",
        "99th percentile": f"{result.percentile_99:.4g}",
        "Top-1 agreement": f"{result.agreement:.1%}",
    }


def show(rows: dict[str, str]) -> None:
    for label, text in rows.items():
        print(f"{label:<17}{text}")
