"""A calibration from start to end: its text, its budget of bits and its layers, each taken up where it was left."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import numpy as np

import nybble
from nybble.checkpoint.destination import Destination
from nybble.checkpoint.tensors import naming
from nybble.engine import memory
from nybble.layers import Tensor
from nybble.loading.values import stored_tensors
from nybble.quantization import budget, footprint, samples
from nybble.quantization.calibration import Calibration
from nybble.quantization.conversion import Conversion
from nybble.quantization.documents import Document
from nybble.quantization.gptq import peak
from nybble.quantization.grids import Grid, Packed
from nybble.quantization.journal import Journal
from nybble.quantization.layerwise import Layerwise
from nybble.text import Text

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""From a label and a total to a function that counts what is done."""

_MOST_PARAMETERS = 10e9
_READERS = 8  # threads


class Settings(NamedTuple):
    documents: Sequence[Document] | None  # None lets the model write its own
    tokens: int | None  # by default as many as suit the model and the device
    seed: int
    bits: float | None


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
        self.model, self._destination, self.tokens = model, destination, settings.tokens or samples.usual_tokens(model)
        if settings.bits is not None:
            budget.spare_bits(settings.bits, conversion.chosen, conversion.scheme)
        self.sample: list[list[int]] = []
        if text and settings.documents:
            self.sample = samples.from_documents(
                settings.documents, text, model.architecture, self.tokens, settings.seed
            )

    @cached_property
    def journal(self) -> Journal:
        return Journal(self._destination, self._digest(self._destination.path.name))

    def needed_bytes(self) -> int:
        model, architecture = self.model, self.model.architecture
        size = (
            (sum(map(len, self.sample)), len(self.sample))
            if self.sample
            else (self.tokens, samples.most_sequences(architecture, self.tokens))
        )
        phases = [footprint.rounding(model, layer, *size) for layer in architecture.layers]
        if architecture.head in self._conversion.chosen:
            phases.append(footprint.rounding(model, architecture.lm_head, *size))
        if not self.sample:
            phases.append(footprint.writing(model, *samples.at_once(self.tokens)))
        if self._settings.bits is not None:
            phases.append(footprint.choosing(model, budget.MOST_TOKENS))
        return max(phases)

    def memory_shortage(self) -> str | None:
        if (needed := self.needed_bytes()) <= (room := self.model.free_bytes()):
            return None
        return (
            f"calibrating takes about {memory.size_text(needed)} of memory, but {memory.size_text(room)} is available"
        )

    def is_slow(self) -> bool:
        """Whether it would take hours. On a GPU it does if layers have to be uploaded again for each token written."""
        model = self.model
        if memory.parameters(model.architecture) <= _MOST_PARAMETERS:
            return False
        resident = model.resident_layers(footprint.beside_the_layers(model, *samples.at_once(self.tokens)))
        return model.device == "cpu" or len(resident) < len(model.architecture.layers)

    def resumes(self) -> bool:
        """Only beside some run's journal does this read the weights, to tell whether that is its own."""
        return self._destination.has_beside("resume-") and self.journal.has_progress

    def run(self) -> dict[str, Packed]:
        """The quantized tensors, by their names in the original."""
        conversion, journal, tokens, (*_, seed, bits) = self._conversion, self.journal, self.tokens, self._settings
        model, layers = self.model, conversion.architecture.layers

        def write() -> list[list[int]]:
            with self._progress("Writing text", tokens) as advance:
                return samples.written(model, self._text, tokens, seed, advance)

        def widen() -> list[str]:
            assert bits is not None
            model.trim()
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
        conversion, tokens, (*_, seed, bits) = self._conversion, self.tokens, self._settings
        prompts = samples.prompts(self._text, conversion.architecture, np.random.default_rng(0))
        text = self.sample or [next(prompts) for _ in range(3)]
        options = [nybble.__version__, output, conversion.config(), [tensor.name for tensor in conversion.chosen]]
        digest = hashlib.sha256(json.dumps([options, self.model.hardware, text, tokens, seed, bits]).encode())
        tensors = stored_tensors(conversion.architecture)
        with (
            self._progress("Checking", memory.parameters(conversion.architecture)) as advance,
            ThreadPoolExecutor(_READERS) as pool,
        ):
            for tensor, own in zip(tensors, pool.map(self._checked_digest, tensors), strict=True):
                digest.update(own)
                advance(conversion.arrays[tensor.name].size)
        return digest.hexdigest()

    def _checked_digest(self, tensor: Tensor) -> bytes:
        array = self._conversion.arrays[tensor.name]
        if not tensor.integers:
            with naming(tensor.name):
                peak(array.reshape(-1, array.shape[-1]))
        return hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
