"""Which models the megakernel takes. It declines the others with a reason, and they decode from graphs."""

from nybble.layers import Architecture, Attention, DeltaNet, Experts, Layer, Linear, Mlp, Norm, find
from nybble.loading.matrices import Matrices
from nybble.megakernel.options import lacking
from nybble.megakernel.records import kernel, round_up
from nybble.runtime.driver import Device

_MIN_SLOTS = 2  # a tile of keys and one of values
LEAST_SLOTS_OF_ROWS = 4  # a token and its drafts may lie in two tiles
_KNOWN = (Architecture, Layer, Norm, Attention, DeltaNet, Mlp, Experts)


class DeclinedError(ValueError):
    """Says why a model cannot decode in the megakernel."""


def check_layers(architecture: Architecture, shared_memory: int) -> None:
    """Declines what the layers alone rule out, so it needs no weights. `shared_memory` is what a block can get."""
    modules = [module for layer in architecture.layers for module in (layer, layer.mixer, layer.mlp)]
    for module in (architecture, *modules, *find(Norm, architecture), *find(Mlp, architecture)):
        if type(module) not in _KNOWN:  # a subclass has a forward of its own
            raise DeclinedError(f"the megakernel has no phases for {type(module).__name__}")
    for feature in lacking(architecture):
        raise DeclinedError(f"the megakernel has no {feature}")
    for mlp in find(Experts, architecture):
        experts, _, width = mlp.down.shape
        _need("the number of experts", experts, 1, kernel.MAX_EXPERTS)
        _need("num_experts_per_tok", mlp.router.top_k, 1, kernel.MAX_SELECTED)
        _need("an expert's width", width, 8, kernel.SELECTED_CHUNKS // mlp.router.top_k * kernel.CHUNK_COLUMNS)
    head_dims = sorted({mixer.head_dim for mixer in find(Attention, architecture)})
    if len(head_dims) > 1:
        raise DeclinedError(f"the layers' heads have the sizes {head_dims}, but the megakernel needs one")
    for head_dim in head_dims:
        _need("head_dim", head_dim, 16, kernel.MAX_HEAD_DIM)
    for mixer in find(DeltaNet, architecture):
        _need("linear_key_head_dim", mixer.key_dim, 4, kernel.MAX_KEY_DIM)
        _need("linear_value_head_dim", mixer.value_dim, 4, kernel.MAX_VALUE_DIM)
        if mixer.value_dim.bit_count() != 1:
            raise DeclinedError(f"linear_value_head_dim is {mixer.value_dim}, but the megakernel needs a power of two")
        _need("linear_conv_kernel_dim", mixer.conv.shape[2], 1, kernel.TAPS)
    _need("hidden_size", architecture.hidden_size, 1, kernel.BATCH_CHUNKS // 2 * kernel.CHUNK_COLUMNS)
    ring_slots(input_bytes(architecture), shared_memory)


def check_matrices(matrices: Matrices) -> None:
    for first, *others in matrices.values():
        if first.experts and (others or first.storage.order):
            fault = f"and {others[0].parts[0].name} differ in format" if others else "has its own order of columns"
            raise DeclinedError(f"tensor {first.parts[0].name} {fault}, which experts cannot in the megakernel")


def check_tier(device: Device) -> None:
    if not device.kernels.has_bf16:
        raise DeclinedError("before Ampere, the megakernel runs one token at a time")


def check_rows(architecture: Architecture, shared_memory: int, with_mtp: bool) -> None:
    """Declines what the layers alone rule out for even two tokens in a step."""
    if find(Experts, architecture):
        raise DeclinedError("the megakernel runs a mixture of experts one token at a time")
    widest = max(linear.parts[0].shape[-1] for linear in find(Linear, architecture))
    slots = ring_slots(input_bytes(architecture, tokens=2), shared_memory)
    if widest > kernel.BATCH_CHUNKS // kernel.MMA_TOKENS * kernel.CHUNK_COLUMNS or slots < LEAST_SLOTS_OF_ROWS:
        raise too_wide(2 * widest)
    if with_mtp and architecture.hidden_size % kernel.TILE_ROWS:
        raise DeclinedError("the megakernel needs a multiple of 8 for the hidden size of an MTP head")


def input_bytes(architecture: Architecture, matrices: Matrices | None = None, tokens: int = 1) -> int:
    """The shared memory for the widest input of any GEMV, padded so that the ring after it is aligned."""
    widths = [round_up(linear.parts[0].shape[-1], kernel.CHUNK_COLUMNS) for linear in find(Linear, architecture)]
    widths += [
        mlp.router.top_k * round_up(mlp.down.shape[-1], kernel.CHUNK_COLUMNS) for mlp in find(Experts, architecture)
    ]
    for storage in (matrix.storage for run in (matrices or {}).values() for matrix in run):
        # With an order of columns, the input is held twice.
        widths.append(round_up(storage.columns, kernel.CHUNK_COLUMNS) * (2 if storage.order else 1))
    columns = tokens * max(widths)
    if architecture.layers[0].post_mlp_norm:  # two terms in float32 wait beside the input
        columns = max(columns, (tokens + 4) * round_up(architecture.hidden_size, kernel.CHUNK_COLUMNS))
    end = round_up(kernel.CONTROL_BYTES + max(2 * columns, kernel.QUERY_BYTES), kernel.RING_ALIGNMENT)
    return int(end - kernel.CONTROL_BYTES)


def ring_slots(input_bytes: int, shared_memory: int) -> int:
    """How many slots of the ring fit beside the input."""
    spare = shared_memory - kernel.CONTROL_BYTES - input_bytes
    slots = int(min(spare // kernel.SLOT_BYTES, kernel.MAX_SLOTS) // kernel.PRODUCERS * kernel.PRODUCERS)
    if slots < _MIN_SLOTS:
        raise too_wide(input_bytes // 2 // kernel.CHUNK_COLUMNS * kernel.CHUNK_COLUMNS)
    return slots


def too_wide(columns: int) -> DeclinedError:
    return DeclinedError(f"a layer needs room for {columns} inputs, which is too wide for this GPU's shared memory")


def _need(name: str, size: int, multiple: int, most: int) -> None:
    if size % multiple or size > most:
        rule = f"at most {most}" if multiple == 1 else f"a multiple of {multiple} up to {most}"
        raise DeclinedError(f"{name} is {size}, but the megakernel needs {rule}")
