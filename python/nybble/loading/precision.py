"""Which of a model's tensors are quantized, and which stay as they are stored."""

from nybble._checks import show
from nybble.layers import Architecture, DeltaNet, Experts, Kda, Layer, Linear, Mtp, Tensor, find
from nybble.layers.compressed import Compressor, LightningIndexer
from nybble.layers.gated_streams import GatedMix
from nybble.layers.sparse_attention import MeanIndexer
from nybble.weights.arguments import choice
from nybble.weights.quantizers import _KINDS


def check_options(format: object, keep: object) -> None:
    """The keywords ``quantize`` and ``keep``, which need no model to be checked."""
    if keep is not None:
        choice("keep", keep, ("body", "head"))
    if format is not None:
        choice("quantize", format, _KINDS)
    elif keep is not None:
        raise ValueError(f"keep is {show(keep)}, but there is nothing to keep it from; give a format to quantize to")


def quantized_tensors(
    architecture: Architecture, format: str, keep: str | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """The matrices to quantize to `format`, and those that are passed over because it cannot hold their K.

    The body is the layers' projections. A tied head is the embedding, and an untied embedding is never quantized: a
    step reads one row of it. `keep` leaves out "body" or "head".
    """
    check_options(format, keep)
    wanted = [] if keep == "body" else [tensor for layer in architecture.layers for tensor in _projections(layer)]
    wanted += [] if keep == "head" else [architecture.head]
    multiple = _KINDS[format].packing
    unfit = [tensor for tensor in wanted if tensor.shape[-1] % multiple]
    if unfit == wanted:
        raise ValueError(
            f"{format} needs K to be a multiple of {multiple}, but no matrix has that: {unfit[0].name} has "
            f"{unfit[0].shape[-1]}"
        )
    return [tensor for tensor in wanted if tensor not in unfit], unfit


def quantized_mtp_tensors(mtp: Mtp | None, format: str, keep: str | None) -> list[Tensor]:
    """While loading, an MTP head counts as part of the body."""
    wanted = _projections(mtp) if mtp and keep != "body" else []
    return [tensor for tensor in wanted if tensor.shape[-1] % _KINDS[format].packing == 0]


def _projections(layer: Layer | Mtp) -> list[Tensor]:
    """Without the gates of DeltaNet and KDA, which have few rows and whose errors the state would accumulate.

    And without the router and the shared expert's gate, hyper-connections and indexers, which are small and decide what
    a token meets.
    """
    kept = {tensor for mixer in find(DeltaNet, layer) for tensor in mixer.ba}
    kept |= {tensor for mixer in find(Kda, layer) for tensor in (*mixer.gates_down, mixer.beta)}
    kept |= {tensor for mlp in find(Experts, layer) for tensor in mlp.routing.parts}
    kept |= {tensor for mix in find(GatedMix, layer) for tensor in find(Tensor, mix)}
    kept |= {indexer.qk for indexer in find(MeanIndexer, layer)}
    kept |= {tensor for compressor in find(Compressor, layer) for tensor in compressor.in_proj.parts}
    kept |= {indexer.head_weights for indexer in find(LightningIndexer, layer)}
    return [tensor for linear in find(Linear, layer) for tensor in linear.parts if tensor not in kept]
