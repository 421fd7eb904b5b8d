"""What only some models have: which of it the megakernel lacks, and which takes its instantiations with options."""

from collections.abc import Iterator, Mapping

from nybble.layers import Architecture, Attention, DeltaNet, Experts, Mlp, Router, find
from nybble.megakernel.records import Fields, kernel


def lacking(architecture: Architecture) -> Iterator[str]:
    """What the model's layers have, and the megakernel does not."""
    layers, mixers = architecture.layers, find(Attention, architecture)
    norms = {(each.mixer_norm, each.mlp_norm, each.post_mixer_norm, each.post_mlp_norm).count(None) for each in layers}
    is_dense = not any(isinstance(part, DeltaNet | Experts) for part in architecture.parts)
    activations = {mlp.activation for mlp in find(Mlp, architecture)}
    yield from _used(
        {
            "branches without a norm before them": not all(layer.mixer_norm and layer.mlp_norm for layer in layers),
            "norms after only some branches": norms != {2} and not (norms == {0} and is_dense),
            "GELU beside SiLU": "geglu" in activations and not (activations == {"geglu"} and is_dense),
            "attention sinks": any(mixer.sinks for mixer in mixers),
            "norms across heads": any(mixer.norms_span_heads for mixer in mixers),
            "query temperature that varies by layer": len({mixer.rotary.temperature for mixer in mixers}) > 1,
            "fused gate and up whose width is no multiple of 8": any(
                len(mlp.gate_up) == 1 and mlp.down.shape[1] % kernel.TILE_ROWS for mlp in find(Mlp, architecture)
            ),
        }
    )
    for mlp in find(Experts, architecture):
        router = mlp.router
        yield from _used(
            {
                "experts with biases or other activations": mlp.biases or mlp.activation != "swiglu" or mlp.limit,
                "routing but by a plain softmax": router != Router(router.weight, router.top_k, router.renormalize),
                "shared expert without a gate": mlp.shared and not mlp.shared_gate,
            }
        )


def options(architecture: Architecture) -> Fields:
    """The fields of the kernel's Options that belong to the model."""
    mixers = find(Attention, architecture) + find(Attention, architecture.mtp)
    temperature, period = next((mixer.rotary.temperature for mixer in mixers if mixer.rotary.temperature), (0, 1))
    gelu = any(mlp.activation == "geglu" for mlp in find(Mlp, architecture))
    own = {"gelu": gelu, "logit_cap": architecture.logit_cap or 0, "temperature": temperature}
    in_phases = architecture.layers[0].post_mlp_norm or any(
        each.window or each.in_bias or each.out_bias or each.soft_cap or each.rotary.long or each.rotary.scale != 1
        for each in mixers
    )
    return {**own, "temperature_period": period, "any": bool(in_phases or any(own.values()))}


def _used(features: Mapping[str, object]) -> Iterator[str]:
    return (name for name, is_used in features.items() if is_used)
