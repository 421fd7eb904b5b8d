"""On a GPU, a model's forward is captured in a CUDA graph for each bucket of sizes, when that is first needed."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from nybble.dispatch import choices
from nybble.engine.batching import BatchShape, Drawn, Segment
from nybble.frameworks import Array
from nybble.layers import Architecture, Batch, Cache, DeltaNet, Experts, Kda, LatentAttention, Linear, find
from nybble.runtime.arena import Arena, Work
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Device, Graph

# With fewer tokens in a prefill chunk, a small model's attention has too few blocks to even out their lengths. More
# gain little.
_MOST_TOKENS = 4096
_ACTIVATION_BYTES = 256 << 20
_CHUNK_MULTIPLE = 256  # the widest tile of `linear`
_FEW_TOKENS = 8  # its narrowest
_FIRST_LAUNCHES = 24
_MOST_GRAPHS = 128
_LEAST_TABLE_WIDTH = 32

Forward = Callable[[Batch], tuple[Array, ...]]


class _Captured(NamedTuple):
    graphs: list[Graph]
    indices: DeviceArray
    results: tuple[DeviceArray, ...]


class Graphs:
    """Replays take turns on the device's stream, so all graphs share one arena for their activations."""

    def __init__(
        self,
        forward: Forward,
        caches: Mapping[Cache, Array],
        table_width: int,
        device: Device,
        history: tuple[int, ...] = (),
        arena: Arena | None = None,
    ) -> None:
        self.arena = arena or Arena(device, "the activations")
        self._forward, self._caches, self._table_width, self._device = forward, caches, table_width, device
        self._history, self._selects_keys = history, any(cache.ratio > 1 for cache in caches)
        self._captured = OrderedDict[BatchShape, _Captured]()

    def beside(self, forward: Forward, caches: Mapping[Cache, Array]) -> "Graphs":
        """Those of another forward, in the same arena."""
        return Graphs(forward, caches, self._table_width, self._device, arena=self.arena)

    def run(self, segments: list[Segment], all_logits: bool, drawn: Iterable[Drawn] = ()) -> tuple[DeviceArray, ...]:
        """Enqueues a step. Its results last until the arena is next used, so the caller holds the device's lock."""
        shape = self._padded(BatchShape.of(segments, all_logits))
        if shape not in self._captured:
            self._captured[shape] = self._capture(shape)
            if len(self._captured) > _MOST_GRAPHS:
                self._captured.popitem(last=False)
        self._captured.move_to_end(shape)
        graphs, indices, results = self._captured[shape]
        self._device.upload(indices.address, shape.pack(segments))
        for row, tokens in drawn:
            self._device.copy(indices.address + 4 * row, tokens.address, tokens.nbytes)
        for graph in graphs:
            graph.replay()
        return results

    def _padded(self, shape: BatchShape) -> BatchShape:
        shape = shape._replace(history=self._history) if self._history else shape
        tokens, sequences = shape.tokens, shape.sequences
        if shape.has_snapshots:  # padding would choose other kernels than a step of one token has
            return shape._replace(table_width=self._table_width, has_token_lengths=True)
        if sequences == 1 and not (self._selects_keys and tokens > _FEW_TOKENS):
            return shape._replace(tokens=bucket(tokens), table_width=self._table_width)
        # `paged_attention` splits the keys by the table's width, and `select_keys` scores a table's width of them for
        # each token. So the table is not much wider than the longest sequence needs.
        width = _LEAST_TABLE_WIDTH
        while width < shape.table_width:
            width *= 4
        if sequences == 1:
            tokens = bucket(tokens)
        elif tokens == sequences:
            tokens = sequences = _rounded_up(sequences, 8) if sequences > 4 else _rounded_up(sequences, 2)
        else:
            tokens, sequences = _rounded_up(tokens, 64), 1 << (sequences - 1).bit_length()
        return shape._replace(tokens=tokens, sequences=sequences, table_width=min(width, self._table_width))

    def _capture(self, shape: BatchShape) -> _Captured:
        device, launches = self._device, list[Work]()
        memory = device.allocate(4 * sum(shape.sizes), "a step's indices")
        indices = DeviceArray(memory.address, (sum(shape.sizes),), "int32", device.index, memory)
        with self.arena.serving(launches.append):
            results = self._forward(shape.batch(indices, self._caches, activation_dtype(device), "bfloat16"))
        # These views do not own their bytes, so other graphs can have them.
        results = tuple(DeviceArray(each.address, each.shape, "float32", device.index, self.arena) for each in results)
        # The GPU is idle when a lone prompt comes, and would be until the driver had launched all of a long graph.
        cut = _FIRST_LAUNCHES if shape.sequences == 1 < shape.tokens else 0
        return _Captured([device.capture(part) for part in (launches[:cut], launches[cut:]) if part], indices, results)


def verifies_exactly(architecture: Architecture) -> bool:
    """Whether a token has the same bits in a step with drafts as in one without.

    `moe` divides its sums by the number of tokens, as `mla_attention` does and a tuned `linear` may. The delta rule has
    kernels for one token, and the layers of models with several streams do not attend token by token.
    """
    is_tuned = any(tokens <= _FEW_TOKENS for tokens, *_ in list(choices.TUNED))
    if architecture.streams > 1:
        return False
    return not is_tuned and not any(
        isinstance(part, Experts | DeltaNet | Kda | LatentAttention) for part in architecture.parts
    )


def activation_dtype(device: Device) -> str:
    return "bfloat16" if device.kernels.has_bf16 else "float16"


def bucket(tokens: int) -> int:
    """The padded size of a step of one sequence.

    A GEMM's time rises in steps of 128 tokens, except that `linear` gives a few tokens past such a step a cheap launch
    of their own. The other ops take time in proportion, so there is a bucket halfway too.
    """
    if tokens == 1:
        return tokens
    step = 16 if tokens <= 64 else _FEW_TOKENS if tokens % 128 <= 16 else 64
    return -(-tokens // step) * step


def _rounded_up(size: int, least_step: int) -> int:
    """Batches come in all sizes, so they get only four buckets for each doubling."""
    step = max(1 << (size - 1).bit_length() >> 3, least_step)
    return -(-size // step) * step


def chunk_tokens(architecture: Architecture) -> int:
    """As many as keep the activations within their budget. About two copies of the widest are alive at once."""
    hidden, layers = architecture.hidden_size, architecture.layers
    quarters = {None: 4, "swiglu": 2}  # of the outputs. Other activations read them from scratch, in float32
    widths = [linear.offsets[-1] * quarters.get(linear.activation, 5) // 4 for linear in find(Linear, layers)]
    widths += [mlp.router.top_k * (mlp.down.shape[-1] + hidden) // 2 for mlp in find(Experts, architecture)]
    fitting = (
        _ACTIVATION_BYTES // (4 * max(widths) + 12 * hidden * architecture.streams) // _CHUNK_MULTIPLE * _CHUNK_MULTIPLE
    )
    return min(max(fitting, _CHUNK_MULTIPLE), _MOST_TOKENS)
