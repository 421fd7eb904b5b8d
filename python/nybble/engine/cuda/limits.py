"""The sizes that the decode kernel takes. The CPU takes any."""

from nybble.engine.cuda.records import kernel, round_up
from nybble.models.description import Architecture, Attention, Experts

_MIN_SLOTS = 2  # a page of keys and one of values


def check_gpu_limits(architecture: Architecture, shared_memory: int) -> None:
    """Refuses what the shapes alone rule out, so it needs no weights. `shared_memory` is the most that a block gets."""
    for mlp in (layer.mlp for layer in architecture.layers):
        if isinstance(mlp, Experts):
            experts, _, width = mlp.down.shape
            _need("the number of experts", experts, 1, kernel.MAX_EXPERTS)
            _need("num_experts_per_tok", mlp.top_k, 1, kernel.MAX_PICKS)
            _need("an expert's width", width, 8, kernel.PICKED_CHUNKS // mlp.top_k * kernel.CHUNK_COLUMNS)
    for mixer in (layer.mixer for layer in architecture.layers):
        if isinstance(mixer, Attention):
            _need("head_dim", mixer.head_dim, 16, kernel.MAX_HEAD_DIM)
            continue
        _need("linear_key_head_dim", mixer.key_dim, 4, kernel.MAX_KEY_DIM)
        _need("linear_value_head_dim", mixer.value_dim, 4, kernel.MAX_VALUE_DIM)
        if mixer.value_dim.bit_count() != 1:
            raise ValueError(f"linear_value_head_dim is {mixer.value_dim}, but on a GPU it must be a power of two")
        _need("linear_conv_kernel_dim", mixer.conv.shape[2], 1, kernel.TAPS)
    ring_slots(input_bytes(architecture), shared_memory)


def input_bytes(architecture: Architecture, stored_columns: int = 0) -> int:
    """The shared memory for the widest input of any GEMV. A weight's layout may need `stored_columns`."""
    widths = [stored_columns, *(tensor.shape[-1] for tensor in architecture.tensors() if len(tensor.shape) == 2)]
    for mlp in (layer.mlp for layer in architecture.layers):
        if isinstance(mlp, Experts):
            widths.append(mlp.top_k * round_up(mlp.down.shape[-1], kernel.CHUNK_COLUMNS))
    return int(max(2 * round_up(max(widths), kernel.CHUNK_COLUMNS), kernel.QUERY_BYTES))


def ring_slots(input_bytes: int, shared_memory: int) -> int:
    """How many slots of the ring fit beside the input."""
    spare = shared_memory - kernel.CONTROL_BYTES - input_bytes
    slots = int(min(spare // kernel.SLOT_BYTES, kernel.MAX_SLOTS) // kernel.PRODUCERS * kernel.PRODUCERS)
    if slots < _MIN_SLOTS:
        raise too_wide(input_bytes // 2)
    return slots


def too_wide(columns: int) -> ValueError:
    return ValueError(f"a layer needs room for {columns} inputs, which is too wide for this GPU's shared memory")


def can_prefill(architecture: Architecture) -> bool:
    """The chunked delta rule copies 16 bytes of a head at a time."""
    mixers = (layer.mixer for layer in architecture.layers)
    return all(isinstance(mixer, Attention) or mixer.key_dim % 8 == mixer.value_dim % 8 == 0 for mixer in mixers)


def _need(name: str, size: int, multiple: int, most: int) -> None:
    if size % multiple or size > most:
        rule = f"at most {most}" if multiple == 1 else f"a multiple of {multiple} up to {most}"
        raise ValueError(f"{name} is {size}, but on a GPU it must be {rule}")
