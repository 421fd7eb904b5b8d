"""From a hub id, a folder or a GGUF file to a `Model`."""

from collections.abc import Callable, Mapping
from pathlib import Path

from nybble.checkpoint import Checkpoint, Source, find_gguf
from nybble.checkpoint.quantized import QuantizedTensors
from nybble.checkpoint.schemes import Schemes
from nybble.engine.devices import Placement, rank_devices
from nybble.engine.model import Model
from nybble.layers import Architecture
from nybble.loading.values import Value, stored_tensors, with_stored_head
from nybble.models import describe
from nybble.text import Text
from nybble.text.stops import find_stop_tokens

_Contents = tuple[Architecture, Mapping[str, Value], Text | None, frozenset[int]]


def load(
    source: Source,
    *,
    device: str = "auto",
    quantize: str | None = None,
    keep: str | None = None,
    blocks: int | None = None,
    prefix_cache: bool = False,
    cache_memory: int | None = None,
    speculate: str | None = "auto",
    tensor_parallel: int = 1,
) -> Model:
    """Load a model with its tokenizer and chat template.

    Args:
        source: A hub id; a folder with config.json and safetensors, or with one GGUF model; or a .gguf file, which on
            the hub is "owner/name:Q4_K_M" or "owner/name/file.gguf".
        device: "cpu", "cuda" or "cuda:N". "auto" is the first GPU, or the CPU where there is none.
        quantize: A format of `nybble.quantize`, to which the body and the head are quantized as they load.
        keep: "body" or "head", which `quantize` then leaves as it is stored.
        blocks: The megakernel's grid, up to `Model.max_blocks`. By default it fits the GPU.
        prefix_cache: Keep what requests have read, so that a later prompt that begins alike reads only the rest.
        cache_memory: The most bytes that the caches of all requests and contexts may take together.
        speculate: Where a request that runs alone gets drafts of its next tokens: "mtp" from the model's MTP head, or
            "ngram" from its own earlier tokens. "auto" takes the head if there is one, and None makes no drafts.
        tensor_parallel: Divide every layer among so many ranks, each a process, of which this one is the first. They
            take GPUs in turn from that of `device`, or as it lists them, such as "cuda:2,3".
    """
    devices = rank_devices(device, tensor_parallel, blocks, speculate)
    placement = Placement(devices[0], blocks, quantize, keep, cache_memory, speculate)
    if path := find_gguf(source):
        contents, config = _open_gguf(path), None
    else:
        contents, config = _open_safetensors(checkpoint := Checkpoint(source), placement.check), checkpoint.config()
    architecture, tensors, text, stop_tokens = contents
    if len(devices) > 1:
        from nybble.engine.parallel import lead

        backend = lead(placement, devices, path or checkpoint.folder, architecture, tensors)
    else:
        backend = placement.backend(architecture, tensors)
    return Model(backend, text, stop_tokens, placement, config, prefix_cache)


def open_weights(files: Path) -> tuple[Architecture, Mapping[str, Value]]:
    """For a further rank, which needs no tokenizer: a GGUF file or a folder that `load` has opened already."""
    if files.is_dir():
        return _open_safetensors(Checkpoint(files), with_text=False)[:2]
    from nybble.checkpoint.gguf import Gguf
    from nybble.models.gguf import GgufModel

    tensors = GgufModel(Gguf(files))
    return tensors.architecture, tensors


def _open_gguf(path: Path) -> _Contents:
    from nybble.checkpoint.gguf import Gguf
    from nybble.models.gguf import GgufModel
    from nybble.text.gguf import read_text

    file = Gguf(path)
    tensors = GgufModel(file)
    return tensors.architecture, tensors, *read_text(file, tensors.architecture.vocab_size)


def _open_safetensors(
    checkpoint: Checkpoint, check: Callable[[Architecture], None] = lambda _: None, with_text: bool = True
) -> _Contents:
    """A model that is unsupported, or that `check` raises for, is refused before its weights are downloaded."""
    config = checkpoint.config()
    architecture = describe(config)
    Schemes.of_folder(checkpoint.folder)
    check(architecture)
    text = Text.find(checkpoint) if with_text else None
    stop_tokens = find_stop_tokens(config, checkpoint, text, architecture.vocab_size) if with_text else frozenset[int]()
    tensors = QuantizedTensors(checkpoint.tensors(), checkpoint.folder)
    tensors.check_claim()
    architecture = with_stored_head(describe(config, tensors), tensors)
    tensors.fetch(tensor.name for tensor in stored_tensors(architecture) if tensor.name in tensors)
    return architecture, tensors, text, stop_tokens
