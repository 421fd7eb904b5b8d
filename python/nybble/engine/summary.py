"""What a model is and what it needs, from its headers, or from config.json alone while its weights are on the hub."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from nybble.checkpoint import Checkpoint, find_gguf
from nybble.checkpoint.quantized import QuantizedTensors
from nybble.checkpoint.schemes import Schemes
from nybble.engine import loading
from nybble.engine.limits import check_gpu_limits
from nybble.engine.memory import check_host_memory, size_text
from nybble.layers import Architecture, Tensor
from nybble.layers.parameters import TILE_ROWS
from nybble.loading.precision import quantized_tensors
from nybble.loading.values import Value, check_names, checked, stored_tensors
from nybble.models import describe
from nybble.text import Text
from nybble.weights import Weight

_MOST_SHARED_MEMORY = 227 << 10  # for one block, on any GPU


class Summary(NamedTuple):
    kind: str  # model_type, or GGUF's general.architecture
    architecture: Architecture
    formats: Counter[str]  # the parameters in each
    gpu_bytes: int  # of the weights; a GPU holds floats in 16 bits, and low-bit formats as they are
    estimated: bool = False  # from config.json alone


def summarize(source: str) -> Summary:
    """Raises as `nybble.load` would, for a model that nybble refuses. Downloads no weights."""
    try:
        with _offline():
            path = find_gguf(source)
    except ConnectionError:
        raise ValueError(
            f"{source} has not been downloaded, and a GGUF file keeps its settings with its weights; ask about the "
            "model that it was made from, or run it once"
        ) from None
    if path:
        return _of_gguf(path)
    with suppress(ConnectionError), _offline():
        return _of_safetensors(Checkpoint(source))
    return _of_config(Checkpoint(source))


def obstacles(summary: Summary) -> dict[str, str]:
    """For each device of this machine, why the model will not run there; empty if nothing is known to stop it."""
    from nybble.runtime import driver

    found = {"cpu": _failure(check_host_memory, summary.architecture)}
    return found | {f"cuda:{index}": _failure(_check_gpu, summary, index) for index in range(driver.device_count())}


def obstacle_on_every_gpu(summary: Summary) -> str:
    return _failure(check_gpu_limits, summary.architecture)


def decline_reason(summary: Summary) -> str:
    """Why the model decodes from graphs, and not in the megakernel: on this machine's GPU, or else on any."""
    from nybble.megakernel.limits import check_layers
    from nybble.runtime import driver

    shared_memory = _MOST_SHARED_MEMORY
    with suppress(RuntimeError):
        shared_memory = driver.Device.get(0).shared_memory
    return _failure(check_layers, summary.architecture, shared_memory)


def _check_gpu(summary: Summary, index: int) -> None:
    from nybble.runtime import driver

    gpu = driver.Device.get(index)
    check_gpu_limits(summary.architecture)
    if summary.gpu_bytes > (free := gpu.memory()[0]):
        raise MemoryError(f"the weights need {size_text(summary.gpu_bytes)}, but {gpu.name} has {size_text(free)} free")


def _failure(check: Callable[..., None], *arguments: object) -> str:
    try:
        check(*arguments)
    except (ValueError, RuntimeError, MemoryError) as error:
        return str(error)
    return ""


@contextmanager
def _offline() -> Iterator[None]:
    """What is not in the hub's cache then raises ConnectionError."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _of_gguf(path: Path) -> Summary:
    from nybble.checkpoint.gguf import Gguf
    from nybble.models.gguf import GgufModel
    from nybble.text.gguf import read_text

    model = GgufModel(file := Gguf(path))
    read_text(file, model.architecture.vocab_size)  # which may refuse the tokenizer
    samples = {}
    for tensor in model.architecture.tensors():
        name = model._entries[tensor.name].name
        samples[tensor] = file.read(name, slice(1) if len(file.shape(name)) > 1 else None)  # one row, or one expert
    return _from_samples(file.metadata["general.architecture"], model.architecture, samples)


def _of_safetensors(checkpoint: Checkpoint) -> Summary:
    """A quantized matrix shows its format only when it is read, so the smallest of each kind stands for the others."""
    architecture, tensors, *_ = loading._open_safetensors(checkpoint)
    assert isinstance(tensors, QuantizedTensors)
    check_names(architecture, tensors)
    stored, samples = checkpoint.tensors(), {}
    kinds: dict[object, Value] = {}
    for tensor in sorted(stored_tensors(architecture), key=lambda tensor: prod(tensor.shape)):
        kind: object = tensor
        if matrix := tensors._entries[tensor.name]:
            parts = {role: stored[name] for role, name in matrix.parts.items()}
            bits = round(8 * sum(part.nbytes for part in parts.values()) / prod(tensor.shape))
            kind = (tensor.shape[-1], bits, *((role, part.dtype) for role, part in parts.items()))
        if kind not in kinds:
            kinds[kind] = checked(tensor, tensors[tensor.name], None)
        samples[tensor] = kinds[kind]
    return _from_samples(checkpoint.config()["model_type"], architecture, samples)


def _from_samples(kind: str, architecture: Architecture, samples: Mapping[Tensor, Value]) -> Summary:
    """Each sample has its tensor's format and columns, but may have fewer rows."""
    formats, size = Counter[str](), 0
    for tensor, sample in samples.items():
        if isinstance(sample, Weight):
            formats[sample.format] += prod(tensor.shape)
            size += sample.nbytes * _tiles(tensor.shape) // _tiles(sample.shape)
        else:
            formats[sample.dtype.name] += prod(tensor.shape)
            size += 2 * prod(tensor.shape)
    return Summary(kind, architecture, formats, size)


def _tiles(shape: tuple[int, ...]) -> int:
    return prod(shape[:-2]) * -(-shape[-2] // TILE_ROWS)


def _of_config(checkpoint: Checkpoint) -> Summary:
    """Quantizers usually round the layers' projections and leave the rest, so that is what this assumes."""
    config = checkpoint.config()
    architecture, schemes = describe(config), Schemes.of_folder(checkpoint.folder)
    Text.find(checkpoint)  # which may refuse the tokenizer
    levels = {**(config.get("text_config") or {}), **config}
    dtype = str(levels.get("dtype") or levels.get("torch_dtype") or "floats")
    body = set(quantized_tensors(architecture, "int8", "head")[0]) if schemes.rounds_weights else set()
    bits, formats, size = _bits(schemes.settings), Counter[str](), 0
    for tensor in architecture.tensors():
        is_fp4 = ".experts." in tensor.name and levels.get("expert_dtype") == "fp4"  # as in DeepSeek-V4
        name, width = ("MXFP4", 4) if is_fp4 else (f"{bits}-bit {schemes.method}", bits)
        formats[name if tensor in body else dtype] += prod(tensor.shape)
        size += prod(tensor.shape) * (width if tensor in body else 16) // 8
    return Summary(config["model_type"], architecture, formats, size, estimated=True)


def _bits(settings: Mapping[str, Any]) -> int:
    """Of a quantized weight, where each method's settings say it."""
    widths = [(group.get("weights") or {}).get("num_bits") for group in (settings.get("config_groups") or {}).values()]
    named = 4 if "fp4" in f"{settings.get('quant_method')} {settings.get('quant_algo')}".lower() else 8
    return next(bits for bits in (settings.get("bits"), settings.get("w_bit"), *widths, named) if isinstance(bits, int))
