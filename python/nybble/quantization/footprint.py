"""The most memory that each phase of a calibration takes on its device, in bytes. These are estimates from above."""

from collections.abc import Iterable
from math import prod

from nybble.layers import Cache, Experts, Layer, Linear, find
from nybble.layers.batch import PAGE_TOKENS
from nybble.quantization.layerwise import Layerwise, weights_of
from nybble.runtime.dtypes import dtype_named


def beside_the_layers(model: Layerwise, tokens: int, sequences: int) -> int:
    """While so much text is written at once: the caches of all layers, and on a GPU the head."""
    head = model.arrays[model.architecture.head.name].nbytes * (model.device != "cpu")
    return head + _caches(model, find(Cache, model.architecture), tokens, sequences)


def writing(model: Layerwise, tokens: int, sequences: int) -> int:
    largest = max(map(weights_of, model.architecture.layers)) * dtype_named(model.dtype).itemsize
    return beside_the_layers(model, tokens, sequences) + largest


def choosing(model: Layerwise, tokens: int) -> int:
    """For a budget: the head, with and without rounding, beside a layer or some copies of the logits."""
    architecture = model.architecture
    layer = 4 * max(map(weights_of, architecture.layers))
    return 4 * weights_of(architecture.lm_head) + max(layer, 12 * tokens * architecture.vocab_size)


def rounding(model: Layerwise, part: Layer | Linear, tokens: int, sequences: int) -> int:
    """Of a layer or of the head."""
    architecture, linears = model.architecture, find(Linear, part)
    weights, widest = weights_of(part), max(linear.parts[0].shape[-1] for linear in linears)
    # These count the values of one token. Only SwiGLU is applied within its GEMM; the others read float32 scratch.
    outputs = sum(each.offsets[-1] * (1 if each.activation in (None, "swiglu") else 3) for each in linears)
    outputs *= part is not architecture.lm_head
    routed = sum(mlp.router.top_k * sum(mlp.down.shape[1:]) for mlp in find(Experts, part))
    carried = architecture.hidden_size * architecture.streams
    caches = _caches(model, find(Cache, part), tokens, sequences) + 4 * _caches(
        model, model.shared_caches, tokens, sequences
    )
    common = caches + 4 * tokens * sum(table.shape[1] for table in architecture.tables[1:])
    if model.device == "cpu":  # weights in float32, and packed; moments, and their factors in float64; activations
        return common + 6 * weights + 48 * widest**2 + 4 * tokens * (outputs + 4 * widest + routed + 8 * carried)
    # Weights as they multiply, and as they are edited; moments, and copies of them; activations
    return common + 4 * weights + 20 * widest**2 + tokens * (2 * outputs + 6 * widest + 5 * routed + 32 * carried)


def _caches(model: Layerwise, caches: Iterable[Cache], tokens: int, sequences: int) -> int:
    pages = tokens // PAGE_TOKENS + sequences
    sizes = {"paged": pages * dtype_named(model.dtype).itemsize, "state": sequences * 4}
    return sum(sizes[cache.kind] * prod(cache.entry_shape) for cache in set(caches))
