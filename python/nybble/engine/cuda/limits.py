"""The sizes that the decode kernel takes. The CPU takes any."""

from nybble.engine.cuda.records import kernel
from nybble.models.description import Architecture, Attention, Experts


def check_sizes(architecture: Architecture) -> None:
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


def can_prefill(architecture: Architecture) -> bool:
    """The chunked delta rule copies 16 bytes of a head at a time."""
    mixers = (layer.mixer for layer in architecture.layers)
    return all(isinstance(mixer, Attention) or mixer.key_dim % 8 == mixer.value_dim % 8 == 0 for mixer in mixers)


def _need(name: str, size: int, multiple: int, most: int) -> None:
    if size % multiple or size > most:
        rule = f"at most {most}" if multiple == 1 else f"a multiple of {multiple} up to {most}"
        raise ValueError(f"{name} is {size}, but on a GPU it must be {rule}")
