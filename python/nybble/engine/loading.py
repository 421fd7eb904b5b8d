"""From a hub id or a folder to a `Model`."""

from dataclasses import replace

import numpy as np

from nybble.checkpoint import Checkpoint, Source
from nybble.checkpoint.quantized import QuantizedTensors
from nybble.checkpoint.schemes import Schemes
from nybble.engine.devices import Placement
from nybble.engine.model import Model
from nybble.engine.stops import find_stop_tokens
from nybble.engine.text import Text
from nybble.models import describe
from nybble.models.decoder import HEAD
from nybble.models.description import Architecture, Tensor


def load(
    source: Source,
    *,
    device: str = "auto",
    quantize: str | None = None,
    keep: str | None = None,
    blocks: int | None = None,
) -> Model:
    """Load a model with its tokenizer and chat template.

    Args:
        source: A hub id, or a folder with config.json and safetensors.
        device: "cpu", "cuda" or "cuda:N". "auto" is the first GPU, or the CPU where there is none.
        quantize: A format of `nybble.quantize`, to which the body and the head are rounded as they load.
        keep: "body" or "head", which `quantize` then leaves as it is stored.
        blocks: The decode kernel's grid, up to `Model.max_blocks`. By default it fits the GPU.
    """
    placement = Placement(device, blocks, quantize, keep)
    checkpoint = Checkpoint(source)
    config = checkpoint.config()
    vocab_size = describe(config).vocab_size  # these two refuse an unsupported model before its weights are downloaded
    Schemes.of_folder(checkpoint.folder)
    text = Text.find(checkpoint)
    stop_tokens = find_stop_tokens(config, checkpoint, text, vocab_size)
    tensors = QuantizedTensors(checkpoint.tensors(), checkpoint.folder)
    architecture = _with_stored_head(describe(config, tensors), tensors)
    tensors.fetch(tensor.name for tensor in architecture.tensors() if tensor.name in tensors)
    return Model(architecture, placement.backend(architecture, tensors), text, stop_tokens)


def _with_stored_head(architecture: Architecture, tensors: QuantizedTensors) -> Architecture:
    """A tied model's head may have been trained or quantized apart, with the config left as it was. Then it wins."""
    embedding = architecture.embedding
    if architecture.head != embedding or HEAD not in tensors or embedding.name not in tensors:
        return architecture
    is_dense = not (tensors.is_quantized(HEAD) or tensors.is_quantized(embedding.name))
    if is_dense and np.array_equal(tensors[HEAD], tensors[embedding.name]):
        return architecture
    return replace(architecture, head=Tensor(HEAD, embedding.shape))
