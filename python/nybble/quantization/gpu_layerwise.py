"""A model's layers, one at a time, on a GPU. They run as they do in a prefill: with 16-bit weights and activations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.engine.graphs import activation_dtype, chunk_tokens
from nybble.layers import Architecture, Batch, HeadLinear, Layer, Linear, Vector, find
from nybble.loading.matrices import Matrix as Placed
from nybble.loading.upload import Uploader
from nybble.loading.values import gathered
from nybble.ops.sample import sample
from nybble.quantization.layerwise import Carry, Layerwise, Op, rows_of, weights_of
from nybble.quantization.matrices import GpuMatrix, Matrix, Workspace, apply
from nybble.runtime.arena import Arena, Launch, Work
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Device

_HEADROOM = 1 << 30  # bytes for a step's activations, and for what the driver takes as it loads kernels


class GpuLayerwise(Layerwise):
    wide_dtype = "bfloat16"

    def __init__(self, architecture: Architecture, arrays: Mapping[str, NDArray[Any]], gpu: Device) -> None:
        self.device, self.hardware = f"cuda:{gpu.index}", f"{gpu.name} ({gpu.tier})"
        self.dtype, self.chunk_tokens = activation_dtype(gpu), chunk_tokens(architecture)
        self._gpu, self._workspace = gpu, Workspace(gpu)
        self._placed: dict[Linear, list[Placed]] = {}
        self._vectors: set[Vector] = set()  # they stay, since they are small and some belong to several layers
        super().__init__(architecture, arrays)

    def free_bytes(self) -> float:
        return max(self._gpu.memory()[0] - _HEADROOM, 0)

    def trim(self) -> None:
        self._workspace.arena.trim()

    def resident_layers(self, other_bytes: int) -> Sequence[Layer]:
        sizes = [2 * weights_of(layer) for layer in self.architecture.layers]
        room = self.free_bytes() - other_bytes - max(sizes)
        return self.architecture.layers[: sum(total <= room for total in accumulate(sizes))]

    def put(self, array: NDArray[Any]) -> GpuMatrix:
        return self._wrap(self._workspace.put(array))

    def zeros(self, shape: Sequence[int], dtype: str) -> GpuMatrix:
        (array := self._wrap(self._workspace.empty(shape, dtype))).fill(0)
        return array

    @contextmanager
    def editing(self, linear: Linear) -> Iterator[list[Matrix]]:
        """The layers' own copy is tiled, so this is a second one."""
        parts: list[Any] = [gathered(part, self.arrays, None) for part in linear.parts]
        dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else np.float32
        whole = self._workspace.put(np.concatenate(parts, axis=-2, dtype=dtype) if parts[1:] else parts[0])
        stack = whole.reshape(-1, *whole.shape[-2:])
        matrices = [self._wrap(stack[i]) for i in range(len(stack))]
        yield matrices
        edited = {part.name: whole[..., rows, :] for part, rows in rows_of(linear, matrices[0]).items()}
        Uploader(edited, self._gpu, lambda: None).linears([linear], self._placed)

    def record(self, layer: Layer, carry: Carry, batch: Batch, linears: Sequence[Linear]) -> tuple[Carry, list[Op]]:
        """The ops have an arena to themselves, so that those of several recordings can take turns."""
        ops, arena = [], Arena(self._gpu, "calibrating")
        by_address = {self._placed[linear][0].data: linear for linear in linears}

        def note(launch: Work) -> None:
            assert isinstance(launch, Launch)
            self._gpu.launch(launch)
            used = next((by_address[view.address] for view in launch.arrays if view.address in by_address), None)
            inputs = [self._wrap(DeviceArray.of(view)) for view in launch.arrays[:3]]
            repeat = partial(self._repeat, launch, (arena, carry, batch))
            ops.append(Op(repeat, used, inputs, inputs[0].copy() if used else None))

        with arena.serving(note):
            return self._run(layer, carry, batch), ops

    def draw(self, logits: Matrix, rng: np.random.Generator) -> list[int]:
        def draw(logits: DeviceArray, rows: DeviceArray) -> Any:
            return sample(logits, seed=int(rng.integers(1 << 63)), positions=rows)[0]

        return list(map(int, np.asarray(apply(draw, logits, np.arange(len(logits), dtype=np.int32)))))

    def _repeat(self, launch: Launch, owners: object) -> None:
        """A launch does not keep its arrays alive."""
        self._gpu.launch(launch)

    def _running(self) -> AbstractContextManager[object]:
        return self._workspace.arena.serving()

    def _wrap(self, array: DeviceArray) -> GpuMatrix:
        return GpuMatrix(array, self._workspace)

    def _project(self, x: Matrix, head: Matrix) -> Matrix:
        return x @ head.T

    def _load(self, part: object) -> None:
        uploader, heads = Uploader(self._values(part), self._gpu, lambda: None), find(HeadLinear, part)
        self._placed |= uploader.linears(list(dict.fromkeys(find(Linear, part))))
        new = [vector for vector in find(Vector, part) if vector not in self._vectors and vector not in heads]
        uploader.vectors(new)
        uploader.vectors(heads)
        self._vectors.update(new)
