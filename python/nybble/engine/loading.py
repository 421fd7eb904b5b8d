"""From a hub id or a folder to a `Model`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import show
from nybble.checkpoint import Checkpoint, Source
from nybble.engine.devices import Placement
from nybble.engine.model import Model
from nybble.engine.stops import find_stop_tokens
from nybble.engine.text import Text
from nybble.models import describe
from nybble.models.decoder import HEAD
from nybble.models.description import Architecture, Tensor


def load(source: Source, *, device: str = "auto", quantize: str | None = None, blocks: int | None = None) -> Model:
    """Load a model with its tokenizer and chat template.

    Args:
        source: A hub id, or a folder with config.json and safetensors.
        device: "cpu", "cuda" or "cuda:N". "auto" is the first GPU, or the CPU where there is none.
        quantize: Must be None, which keeps the weights as they are stored.
        blocks: The decode kernel's grid, up to `Model.max_blocks`. By default it fits the GPU.
    """
    if quantize is not None:
        raise ValueError(f"quantize is {show(quantize)}, but this version runs only unquantized weights; pass None")
    placement = Placement(device, blocks)
    checkpoint = Checkpoint(source)
    config = checkpoint.config()
    vocab_size = describe(config).vocab_size  # refuses an unsupported model before its weights are downloaded
    text = Text.find(checkpoint)
    stop_tokens = find_stop_tokens(config, checkpoint, text, vocab_size)
    tensors = checkpoint.tensors()
    architecture = _with_stored_head(describe(config, tensors), tensors)
    return Model(architecture, placement.backend(architecture, tensors), text, stop_tokens)


def _with_stored_head(architecture: Architecture, tensors: Mapping[str, NDArray[Any]]) -> Architecture:
    """Some fine-tunes train a tied model's head apart and leave the config as it was. Then the head wins."""
    embedding = architecture.embedding
    if architecture.head != embedding or HEAD not in tensors or embedding.name not in tensors:
        return architecture
    if np.array_equal(tensors[HEAD], tensors[embedding.name]):
        return architecture
    return replace(architecture, head=Tensor(HEAD, embedding.shape))
