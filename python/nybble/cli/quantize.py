"""`nybble quantize`."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nybble.checkpoint import Checkpoint, companions, compressed, writer
from nybble.checkpoint.destination import Destination, real_path
from nybble.checkpoint.gguf_source import is_gguf
from nybble.cli import options
from nybble.cli.compare import measure, show
from nybble.cli.progress import progress
from nybble.engine import memory
from nybble.engine.devices import _gpu
from nybble.engine.limits import check_gpu_limits
from nybble.quantization import documents, layerwise
from nybble.quantization.conversion import Conversion
from nybble.quantization.gptq import UnfitInputsError
from nybble.quantization.job import Job, Settings
from nybble.quantization.layerwise import Layerwise
from nybble.text import Text
from nybble.weights.arguments import choice, either

if TYPE_CHECKING:
    from nybble.runtime.driver import Device

_MOST_TOKENS = 1 << 22


def quantize(
    model: Annotated[str, Argument(help="A hub id, or a folder with config.json and safetensors.")],
    format: Annotated[str, Option(help=f"{either(compressed.FORMATS)}.")],
    output: Annotated[str, Option("--output", "-o", help="The folder to make.")],
    calibration: Annotated[
        str | None,
        Option(
            metavar="FILE|self|none",
            help="The text to calibrate on: a file of text or JSONL, the model's own, or none. "
            "By default self, unless that would take hours.",
        ),
    ] = None,
    tokens: Annotated[
        int | None, Option(min=1, max=_MOST_TOKENS, help="The most to calibrate on. By default it suits the model.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Decides which text is written, or taken from the file.")] = 0,
    bits: Annotated[
        float | None, Option(max=16, help="Mix a 4-bit format with int8, up to this mean for each weight.")
    ] = None,
    keep: Annotated[str | None, Option(help="body or head, which stays as it is. A tied head does by default.")] = None,
    compare: Annotated[Path | None, Option(help="Compare the result with the original on this text file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier result in the output folder.")] = False,
    device: options.Device = "auto",
) -> None:
    """Write a model in a low-bit format, as a compressed-tensors checkpoint."""
    began = time.perf_counter()
    _check(format, keep, calibration, tokens, bits)
    held_out = None if compare is None else documents.read("--compare", compare)
    given = None if calibration in (None, "self", "none") else documents.read("--calibration", str(calibration))
    gpu = _gpu(device)
    if output and real_path(output) == real_path(model):
        raise ValueError(f"--output is {output!r}, which is the model itself; choose another folder")
    destination = Destination(output, overwrite)
    if is_gguf(model):
        raise ValueError(f"{model} is GGUF, but must be a model with config.json and safetensors; start from that")
    checkpoint = Checkpoint(model)
    if (text := Text.find(checkpoint)) is None and (held_out or given):
        option = "--compare" if held_out else "--calibration"
        raise ValueError(f"{option} needs a tokenizer, but {model} has no tokenizer.json")
    conversion = Conversion(checkpoint, format, keep, is_mixed=bits is not None)
    for document in held_out or ():  # so that one which the model cannot take fails before the work
        assert text
        documents.encode(document, text, conversion.architecture.vocab_size)
    if unfit := conversion.unfit:
        options.note(
            f"{len(unfit)} of {len(unfit) + len(conversion.chosen)} matrices stay as they are stored, since {format} "
            f"cannot hold their K: {unfit[0].name} has {unfit[0].shape[-1]}"
        )
    if conversion.obstacle:
        options.note(
            f"transformers cannot unpack {conversion.obstacle} and will refuse the result; open it with nybble"
        )
    copied = _companions(checkpoint)
    job, settings = None, Settings(given, tokens, seed, bits)
    if calibration != "none":
        job_on = partial(Job, conversion, text=text, settings=settings, destination=destination, progress=progress)
        is_asked_for = (calibration, tokens, bits) != (None,) * 3
        job = _choose_job(job_on, conversion, gpu, destination, is_asked_for, names_device=device != "auto")
    index = None if gpu is None else gpu.index

    held, calibrating = (job.journal.held(), _calibrating(job)) if job else (nullcontext(), nullcontext())
    with _exit_on_termination(), held, calibrating, destination.staged() as folder:
        calibrated = job.run() if job else None
        files = writer.Writer(folder)
        with progress("Packing" if job else "Quantizing", conversion.elements) as advance:
            for tensors, count in conversion.run(index, calibrated):
                with destination.writing():
                    files.add(tensors)
                advance(count)
        with destination.writing():
            companions.copy(copied, checkpoint.folder, folder)
            size = files.finish(conversion.config())
    method = f"calibrated on {sum(map(len, job.sample)):,} tokens" if job else "not calibrated"
    where = job.model.device if job else "cpu" if index is None else f"cuda:{index}"
    del job  # a comparison needs its memory
    options.note(
        f"Wrote {output} in {time.perf_counter() - began:.1f} s on {where}: "
        f"{_formats(conversion)}, {method}, {size / 1e6:,.1f} MB from {conversion.source_bytes / 1e6:,.1f} MB"
    )
    if held_out:
        rows = measure(model, destination.path, held_out, device)
        show({label: rows[label] for label in ("Tokens", "KL divergence", "Top-1 agreement")})


def _check(format: str, keep: str | None, calibration: str | None, tokens: int | None, bits: float | None) -> None:
    compressed.check_format(format)
    if keep is not None:
        choice("--keep", keep, ("body", "head"))
    if calibration == "none" and (tokens, bits) != (None, None):
        raise ValueError(f"{'--tokens' if tokens else '--bits'} needs text, but --calibration is none")
    if bits is not None and compressed.FORMATS[format].bits != 4:
        raise ValueError(f"--bits mixes a 4-bit format with int8, but --format is {format}")


def _choose_job(
    job_on: Callable[[Layerwise], Job],
    conversion: Conversion,
    gpu: "Device | None",
    destination: Destination,
    is_asked_for: bool,
    names_device: bool,
) -> Job | None:
    """On the GPU, on the CPU, or none. A lesser way is taken only unasked, and never in place of an interrupted run."""
    architecture, is_interrupted = conversion.architecture, destination.has_beside("resume-")
    if reason := layerwise.obstacle(architecture):
        if is_asked_for:
            raise ValueError(f"{reason}; use --calibration none")
        options.note(f"Rounding without calibration, since {reason}")
        return None

    job, refusal = _gpu_job(job_on, conversion, gpu) if gpu else (None, "")
    if not job:
        job = job_on(Layerwise(architecture, conversion.arrays))
        if refusal and ((is_asked_for and names_device) or (is_interrupted and not job.resumes())):
            raise ValueError(f"{refusal}; try --device cpu")
        if refusal:
            options.note(refusal)
        if (reason := job.memory_shortage()) and (is_asked_for or is_interrupted):
            raise MemoryError(f"{reason}; try fewer --tokens, or --calibration none")
    if not reason and not is_asked_for and job.is_slow() and not job.resumes():
        size = f"{memory.parameters(architecture) / 1e9:.1f} billion parameters"
        reason = f"{size} would take hours on {job.model.hardware}; --calibration self asks for it"
    if not reason:
        return job
    options.note(f"Rounding without calibration, since {reason}")
    return None


def _gpu_job(job_on: Callable[[Layerwise], Job], conversion: Conversion, gpu: "Device") -> tuple[Job | None, str]:
    """Or else why there is none."""
    from nybble.quantization.gpu_layerwise import GpuLayerwise

    try:
        check_gpu_limits(conversion.architecture)
        model = GpuLayerwise(conversion.architecture, conversion.arrays, gpu)
    except (ValueError, MemoryError) as error:
        return None, f"{gpu.name} cannot calibrate this model: {error}"
    if reason := (job := job_on(model)).memory_shortage():
        return None, f"{gpu.name} cannot calibrate this model: {reason}"
    return job, ""


@contextmanager
def _calibrating(job: Job) -> Iterator[None]:
    """Says what is about to happen, and keeps the journal only if another run could finish it."""
    if job.journal.has_progress:
        options.note(f"Resuming from {job.journal.folder}")
    if 0 < (count := sum(map(len, job.sample))) < job.tokens:
        options.note(f"The text has only {count:,} of the {job.tokens:,} tokens wanted, so it will help less")
    options.note(f"Calibrating on {job.model.hardware}. --calibration none is faster, and less accurate")
    try:
        yield
    except BaseException as error:
        if isinstance(error, UnfitInputsError):
            job.journal.delete()
        elif job.journal.has_progress:
            options.note(f"The same command will resume from {job.journal.folder}")
        raise
    job.journal.delete()


def _formats(conversion: Conversion) -> str:
    scheme, schemes = conversion.scheme, list(map(conversion.scheme_of, conversion.chosen))
    text = (
        f"{scheme.format} with a scale for {f'every {scheme.group_size} weights' if scheme.group_size else 'each row'}"
    )
    if wide := len(schemes) - schemes.count(scheme):
        bits = sum(own.bits(tensor.shape) for own, tensor in zip(schemes, conversion.chosen, strict=True))
        text += f", but int8 for {wide} of {len(schemes)} matrices, {bits / conversion.elements:.2f} bits a weight"
    return text


def _companions(checkpoint: Checkpoint) -> list[str]:
    """Without the hub, a model that has been loaded before still has the files that decide its usual prompts."""
    try:
        companions.fetch(checkpoint)
    except (ConnectionError, ValueError) as error:
        if not any((checkpoint.folder / name).exists() for name in ("tokenizer.json", "tiktoken.model")):
            raise
        options.note(f"The result may lack the settings for images, a license or further chat templates: {error}")
    return companions.find(checkpoint.folder)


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
