"""The short causal convolution of Gated DeltaNet and KDA."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import frameworks
from nybble._checks import integer, show
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Traits
from nybble.dispatch.options import checked, given
from nybble.frameworks import Array
from nybble.ops.sequences import new_states, read_batch
from nybble.reference import recurrent as reference
from nybble.reference.activations import silu

_OP = "causal_conv"
_MOST_DILATION = 4096


def causal_conv(
    x: Array,
    weight: Array,
    state: Array | None = None,
    *,
    activation: str | None = None,
    dilation: int = 1,
    offsets: Array | None = None,
    slots: Array | None = None,
    accepted: Array | None = None,
    drafts: Array | None = None,
    checkpoints: Array | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, ...]:
    """Convolve each channel along the tokens, and return ``(y, state)``, or with drafts ``(y, state, drafts)``.

    Args:
        x: ``[T, channels]`` or ``[batch, T, channels]`` in bfloat16 or float16, or on the CPU also float32, with any
            strides. ``y`` has its shape and dtype.
        weight: ``[channels, taps]`` in bfloat16, float16 or float32. The last tap meets the current token. On a GPU
            there are at most 4.
        state: float32 ``[slots, channels, taps - 1]``, each slot contiguous: the inputs before ``x``, oldest first. It
            is updated in place, except in JAX. By default it starts as zeros.
        activation: ``"silu"`` is applied to the sums.
        dilation: The taps lie so many tokens apart, and ``state`` has so many times the columns. On a GPU those are
            then at most 32, whatever the taps. It does not go with drafts.
        offsets, checkpoints: As for `delta_rule`.
        slots: ``[N]``, the slot of each sequence; by default sequence ``i`` has slot ``i``. A sequence whose slot is
            out of range is skipped, and gives zeros.
        accepted: ``[N]``, how many of the previous call's tokens count. It needs drafts.
        drafts: A second state, float32 ``[slots, channels, n]`` with n at most 8. The accepted inputs in it are moved
            to ``state``, and the new inputs are only logged in their place.
        out: The destination of ``y``, which may have gaps between its rows.
        stream: The CUDA stream to run on, with ``out`` and ``state``. By default the current one of the framework.
    """
    indices = {"offsets": offsets, "slots": slots, "accepted": accepted, "checkpoints": checkpoints}
    arrays, integers = causal_conv_arguments(x, weight, activation=activation, dilation=dilation, **indices)
    if state is None:
        shape, past = frameworks.shape(x), [max(taps - 1, 0) * integers[-1] for taps in frameworks.shape(weight)[-1:]]
        state = new_states(_OP, x, shape[:-2], (*shape[-1:], *past), stream, drafts=drafts, **indices)
    arrays += checked(_OP, state=state) + given(_OP, drafts=drafts)
    return call(_OP if drafts is None else "conv_replay", arrays, integers, out=out, stream=stream)


def causal_conv_arguments(
    x: Array,
    weight: Array,
    *,
    activation: object = None,
    dilation: object = 1,
    offsets: Array | None = None,
    slots: Array | None = None,
    accepted: Array | None = None,
    checkpoints: Array | None = None,
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays of the native op that come before its states, and its integers."""
    if activation is not None and activation != "silu":
        raise ValueError(f"{_OP}: activation is {show(activation)}, but must be None or 'silu'")
    indices = {"offsets": offsets, "slots": slots, "accepted": accepted, "checkpoints": checkpoints}
    arrays = checked(_OP, x=x, weight=weight) + given(_OP, **indices)
    present = (0 if array is None else 1 for array in indices.values())
    return arrays, (1 if activation else 0, *present, integer(f"{_OP}: dilation", dilation, 1, _MOST_DILATION))


def _reference(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    has_silu, *has_indices, dilation = integers
    x, weight = (array.astype(np.float32, copy=False) for array in arrays[:2])
    states = arrays[2 + sum(has_indices) :]
    batch = read_batch(iter(arrays[2:]), has_indices, x.shape[:-1], len(states[0]))
    y = reference.causal_conv(x.reshape(-1, x.shape[-1]), weight, batch, *states, dilation=dilation)
    return (silu(y) if has_silu else y).reshape(x.shape), *states


TRAITS["causal_conv"] = TRAITS["conv_replay"] = Traits(like=0, reference=_reference)
