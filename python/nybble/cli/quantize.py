"""`nybble quantize`."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nybble
from nybble.checkpoint import Checkpoint, companions, compressed, writer
from nybble.checkpoint.destination import Destination, real_path
from nybble.checkpoint.gguf_source import is_gguf
from nybble.cli import options
from nybble.engine.devices import _gpu
from nybble.quantization import comparison
from nybble.quantization.conversion import Conversion
from nybble.text import Text
from nybble.weights.arguments import choice, either

_LOG_SECONDS = 5


def quantize(
    model: Annotated[str, Argument(help="A hub id, or a folder with config.json and safetensors.")],
    format: Annotated[str, Option(help=f"{either(compressed.FORMATS)}.")],
    output: Annotated[str, Option("--output", "-o", help="The folder to make.")],
    keep: Annotated[str | None, Option(help="body or head, which stays as it is. A tied head does by default.")] = None,
    compare: Annotated[Path | None, Option(help="Compare the result with the original on this text file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier result in the output folder.")] = False,
    device: options.Device = "auto",
) -> None:
    """Write a model in a low-bit format, as a compressed-tensors checkpoint."""
    began = time.perf_counter()
    compressed.check_format(format)
    if keep is not None:
        choice("--keep", keep, ("body", "head"))
    text = None if compare is None else _sample(compare)
    gpu = _gpu(device)
    index = None if gpu is None else gpu.index
    if output and real_path(output) == real_path(model):
        raise ValueError(f"--output is {output!r}, which is the model itself; choose another folder")
    destination = Destination(output, overwrite)
    if is_gguf(model):
        raise ValueError(f"{model} is GGUF, but must be a model with config.json and safetensors; start from that")
    checkpoint = Checkpoint(model)
    if Text.find(checkpoint) is None and text is not None:
        raise ValueError(f"--compare needs a tokenizer, but {model} has no tokenizer.json")
    conversion = Conversion(checkpoint, format, keep)
    if unfit := conversion.unfit:
        options.note(
            f"{len(unfit)} of {len(unfit) + len(conversion.chosen)} matrices stay as they are stored, since {format} "
            f"cannot hold their K: {unfit[0].name} has {unfit[0].shape[-1]}"
        )
    if not conversion.suits_transformers:
        options.note("transformers cannot unpack these experts and will refuse the result; open it with nybble")
    copied = _companions(checkpoint)

    with _exit_on_termination(), destination.staged() as folder:
        files = writer.Writer(folder)
        with _progress("Quantizing", conversion.elements) as advance:
            for tensors, count in conversion.run(index):
                with destination.writing():
                    files.add(tensors)
                advance(count)
        with destination.writing():
            companions.copy(copied, checkpoint.folder, folder)
            size = files.finish(conversion.config())
    group = conversion.scheme.group_size
    options.note(
        f"Wrote {output} in {time.perf_counter() - began:.1f} s on {'cpu' if index is None else f'cuda:{index}'}: "
        f"{format} with a scale for {f'every {group} weights' if group else 'each row'}, "
        f"{size / 1e6:,.1f} MB from {conversion.source_bytes / 1e6:,.1f} MB"
    )
    if text is not None:
        _report(nybble.load(model, device=device), nybble.load(destination.path, device=device), text)


def _sample(path: Path) -> str:
    """Read whole and once, since it may be a pipe."""
    try:
        text = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")  # noqa: PTH111 (as in real_path)
    except OSError as error:
        raise ValueError(f"--compare is {str(path)!r}, which cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"--compare is {str(path)!r}, which is not UTF-8 text (byte {error.start})") from None
    if not text.strip():
        raise ValueError(f"--compare is {str(path)!r}, which is empty, but must have some text")
    return text


def _companions(checkpoint: Checkpoint) -> list[str]:
    """Without the hub, a model that has been loaded before still has the files that decide its usual prompts."""
    try:
        companions.fetch(checkpoint)
    except (ConnectionError, ValueError) as error:
        if not (checkpoint.folder / "tokenizer.json").exists():
            raise
        options.note(f"The result may lack the settings for images, a license or further chat templates: {error}")
    return companions.find(checkpoint.folder)


def _report(original: nybble.Model, quantized: nybble.Model, text: str) -> None:
    with _progress("Comparing", len(original.tokenize(text))) as advance:
        result = comparison.compare(original, quantized, text, advance)
    print(f"Tokens           {result.tokens:,}")
    print(f"KL divergence    {result.divergence:.4g}")
    print(f"Top-1 agreement  {result.agreement:.1%}")


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """By default `kill` and a closed terminal end Python at once, with no chance to clean up."""
    caught = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. A log gets a line every few seconds."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, shown = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if time.monotonic() - shown >= _LOG_SECONDS:
            shown = time.monotonic()
            options.note(f"{label} {done / total:.0%}")

    yield advance
