"""What calibration takes of a GPU's memory at real sizes. Ops are planned and get their memory, but none runs."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from nybble.checkpoint.compressed import Scheme
from nybble.layers import Experts, find
from nybble.loading.precision import quantized_tensors
from nybble.loading.values import stored_tensors
from nybble.models import describe
from nybble.quantization import budget, footprint, gpu_layerwise, samples
from nybble.quantization.calibration import Calibration
from nybble.quantization.gpu_layerwise import GpuLayerwise
from nybble.quantization.grids import Grid, Packed
from nybble.quantization.matrices import GpuMatrix
from nybble.runtime.driver import Buffer
from support import shapes

USUAL, SHORT, MANY = [512] * 48, [12] * 2000 + [512], [512] * 192


def ones(shape, dtype=ml_dtypes.bfloat16):
    return np.broadcast_to(np.ones((), dtype), shape)


class CountingDevice:
    index, name, tier, granularity, stream_handle = 0, "a counting GPU", "none", 2 << 20, 0
    kernels, current = SimpleNamespace(has_bf16=True), nullcontext

    def __init__(self):
        self.held, self.peak, self._next = 0, 0, 0

    def memory(self):
        return 0, 1 << 38  # so that no layer stays loaded

    def reserve(self):
        self._next += 1 << 38
        return Buffer(self._next, 1 << 38, int)

    def map(self, addresses, offset, nbytes, purpose):
        self.held += nbytes
        self.peak = max(self.peak, self.held)
        return Buffer(addresses.address + offset, nbytes, lambda: setattr(self, "held", self.held - nbytes))

    def allocate(self, nbytes, purpose):
        return self.map(self.reserve(), 0, nbytes, purpose)

    def _nothing(self, *arguments, **options):
        pass

    launch = upload = download = zero = copy_rows = synchronize = _nothing


@pytest.fixture
def counted(emulate, monkeypatch):
    """Gives a function from a config and a slice of its layers to the model and its device."""

    def make(config, layers):
        architecture = describe(config)
        architecture = replace(architecture, layers=architecture.layers[layers])
        experts = max((mlp.down.shape[0] for mlp in find(Experts, architecture)), default=1)

        def downloaded(x, dtype=None, copy=None):
            if x.array.strides[-1] != x.dtype.itemsize:
                x.copy()
            return (
                np.random.default_rng(0).integers(experts, size=x.shape)
                if x.dtype == np.int32
                else ones(x.shape, x.dtype)
            )

        monkeypatch.setattr(GpuMatrix, "__array__", downloaded)
        arrays = {
            part.name: ones(part.shape).mT if part.transposed else ones(part.shape)
            for part in stored_tensors(architecture)
        }
        return GpuLayerwise(architecture, arrays, device := CountingDevice()), device

    emulate(90)
    monkeypatch.setattr(Grid, "pack", lambda self, levels, *_: Packed(*[ones((len(levels), 0))] * 3))
    monkeypatch.setattr(budget, "divergences", lambda *_: np.ones(1))
    return make


def check(device, estimate):
    """Half of the headroom is for the driver."""
    assert estimate / 2 < device.peak < estimate + gpu_layerwise._HEADROOM / 2


@pytest.mark.parametrize(
    ("name", "layers", "lengths"),
    [
        ("QWEN3_5_0_8B", slice(4), USUAL),
        ("QWEN3_5_0_8B", slice(2, 4), SHORT),
        ("QWEN3_5_9B", slice(2, 4), USUAL),
        ("QWEN3_5_9B", slice(2, 4), USUAL[:8]),
        ("GEMMA_3_1B", slice(2), MANY),
        ("QWEN2_5_1_5B", slice(2), MANY),
        ("GRANITE_1B_A400M", slice(2), MANY),
        ("GPT_OSS_20B", slice(1), USUAL),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value) if isinstance(value, list) else "",
)
def test_rounding(counted, name, layers, lengths):
    model, device = counted(getattr(shapes, name), layers)
    architecture = model.architecture
    is_tied = architecture.head == architecture.embedding
    chosen, _ = quantized_tensors(architecture, "nvfp4", "head" if is_tied else None)
    for _ in Calibration(model, dict.fromkeys(chosen, Grid(Scheme("nvfp4", 16))), [[1] * n for n in lengths]).run():
        pass
    parts = [*architecture.layers, *([] if is_tied else [architecture.lm_head])]
    estimate = max(footprint.rounding(model, part, sum(lengths), len(lengths)) for part in parts)
    check(device, estimate)


@pytest.mark.parametrize("name", ["QWEN3_5_9B", "GEMMA_3_1B"])
def test_choosing(counted, name):
    model, device = counted(getattr(shapes, name), slice(2))
    schemes, (chosen, _) = (Scheme("nvfp4", 16), Scheme("int8", 128)), quantized_tensors(model.architecture, "nvfp4")
    budget.widened(model, chosen, schemes, 6, [[1] * n for n in USUAL], int)
    check(device, footprint.choosing(model, budget.MOST_TOKENS))


def test_writing_holds_one_layer_if_there_is_no_room_for_more(counted):
    model, device = counted(shapes.QWEN3_5_9B, slice(8))
    samples.written(model, None, 96, 0, int)
    check(device, footprint.writing(model, *samples.at_once(96)))
