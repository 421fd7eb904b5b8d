"""A calibration from start to end: its text, its budget of bits and its layers, each taken up where it was left."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

import nybble
from nybble.checkpoint.destination import Destination
from nybble.checkpoint.tensors import naming
from nybble.engine import memory
from nybble.layers import Layer, Linear, Tensor
from nybble.loading.values import stored_tensors
from nybble.quantization import budget, samples
from nybble.quantization.calibration import Calibration
from nybble.quantization.conversion import Conversion
from nybble.quantization.documents import Document
from nybble.quantization.gptq import peak
from nybble.quantization.grids import Grid, Packed
from nybble.quantization.journal import Journal
from nybble.quantization.layerwise import Layerwise, sizes_of
from nybble.runtime.dtypes import dtype_named
from nybble.text import Text

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""From a label and a total to a function that counts what is done."""

_MOST_PARAMETERS = 10e9


class Settings(NamedTuple):
    documents: Sequence[Document] | None  # None lets the model write its own
    tokens: int
    seed: int
    bits: float | None


def memory_shortage(conversion: Conversion, model: Layerwise, tokens: int) -> str | None:
    """Why the device cannot hold the largest layer with its activations and moments, if it cannot."""
    architecture, room = conversion.architecture, model.free_bytes()
    largest = max(sizes_of(layer).weights for layer in architecture.layers) * dtype_named(model.dtype).itemsize
    parts: list[Layer | Linear] = [
        *architecture.layers,
        *[architecture.lm_head] * (architecture.head in conversion.chosen),
    ]
    needed = max(samples.writing_bytes(model, tokens) + largest, *(model.needed_bytes(part, tokens) for part in parts))
    if needed <= room:
        return None
    return f"calibrating takes about {memory.size_text(needed)} of memory, but {memory.size_text(room)} is available"


def is_slow(model: Layerwise, tokens: int) -> bool:
    """Whether it would take hours. On a GPU it does if layers have to be uploaded again for each token written."""
    if memory.parameters(model.architecture) <= _MOST_PARAMETERS:
        return False
    resident = model.resident_layers(samples.writing_bytes(model, tokens))
    return model.device == "cpu" or len(resident) < len(model.architecture.layers)


class Job:
    def __init__(
        self,
        conversion: Conversion,
        model: Layerwise,
        text: Text | None,
        settings: Settings,
        destination: Destination,
        progress: Progress,
    ) -> None:
        self._conversion, self._text, self._settings, self._progress = conversion, text, settings, progress
        self.model = model
        if settings.bits is not None:
            budget.spare_bits(settings.bits, conversion.chosen, conversion.scheme)
        self.sample: list[list[int]] = []
        if text and settings.documents:
            self.sample = samples.from_documents(
                settings.documents, text, model.architecture, settings.tokens, settings.seed
            )
        self.journal = Journal(destination, self._digest(destination.path.name))

    def run(self) -> dict[str, Packed]:
        """The quantized tensors, by their names in the original."""
        conversion, journal, (_, tokens, seed, bits) = self._conversion, self.journal, self._settings
        model, layers = self.model, conversion.architecture.layers

        def write() -> list[list[int]]:
            with self._progress("Writing text", tokens) as advance:
                return samples.written(model, self._text, tokens, seed, advance)

        def widen() -> list[str]:
            assert bits is not None
            with self._progress("Choosing formats", len(layers)) as advance:
                schemes = conversion.scheme, conversion.wide_scheme
                return budget.widened(model, conversion.chosen, schemes, bits, self.sample, advance)

        self.sample = self.sample or journal.remembered("text", write)
        if bits is not None:
            conversion.widen(set(journal.remembered("widened", widen)))
        grids = {scheme: Grid(scheme) for scheme in (conversion.scheme, conversion.wide_scheme)}
        chosen: dict[Tensor, Grid] = {tensor: grids[conversion.scheme_of(tensor)] for tensor in conversion.chosen}
        model.trim()
        state = journal.state()
        steps = len(layers) + (conversion.architecture.head in chosen) - (state.layers if state else 0)
        with self._progress("Calibrating", steps) as advance:
            for step in Calibration(model, chosen, self.sample).run(state):
                journal.add(*step)
                advance(1)
        return journal.results()

    def _digest(self, output: str) -> str:
        """It reads every weight, and so also refuses a NaN before the work starts."""
        conversion, (_, tokens, seed, bits) = self._conversion, self._settings
        prompts = samples.prompts(self._text, conversion.architecture, np.random.default_rng(0))
        text = self.sample or [next(prompts) for _ in range(3)]
        options = [nybble.__version__, output, conversion.config(), [tensor.name for tensor in conversion.chosen]]
        digest = hashlib.sha256(json.dumps([options, self.model.hardware, text, tokens, seed, bits]).encode())
        with self._progress("Checking", memory.parameters(conversion.architecture)) as advance:
            for tensor in stored_tensors(conversion.architecture):
                array = conversion.arrays[tensor.name]
                digest.update(array.reshape(-1).view(np.uint8).data)
                if not tensor.integers:
                    with naming(tensor.name):
                        peak(array.reshape(-1, array.shape[-1]))
                advance(array.size)
        return digest.hexdigest()
